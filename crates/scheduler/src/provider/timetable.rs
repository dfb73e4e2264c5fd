//! A site's calendar, for people.

use super::Provider;
use crate::{Placement, Time};
use gridlore_model::{SiteName, UserName, job::JobId};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

const MAX_BOOKINGS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Running,
    /// It was started ahead of a job that had a reservation.
    Backfilled,
    Reserved,
    /// A soft reservation.
    Next,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Booking {
    pub machine: SmolStr,
    pub standing: Standing,
    /// Its start and its latest end, in seconds from now.
    pub span: [f64; 2],
    pub cores: u32,
    pub gpus: u32,
    pub job: Option<(JobId, UserName)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timetable {
    pub bookings: Vec<Booking>,
    pub is_whole: bool,
    pub queued: u64,
}

impl Provider {
    /// Another site is told only which jobs are its own.
    pub fn timetable(&self, now: Time, asker: &SiteName) -> Timetable {
        let book = |placement: &Placement,
                    standing,
                    span: [Time; 2],
                    job: &JobId,
                    user: &UserName| Booking {
            machine: placement.machine.clone(),
            standing,
            span: span.map(|at| at.as_secs_f64() - now.as_secs_f64()),
            cores: placement.cores,
            gpus: placement.gpus.count_ones(),
            job: (*asker == self.site || *asker == job.home).then(|| (job.clone(), user.clone())),
        };
        let reserved =
            self.queue.planner.reserved_from(super::queue::Order::FIRST).filter_map(|order| {
                let waiter = &self.queue.entries.get(&order)?.waiter;
                let (reservation, ticket) = (waiter.reservation.as_ref()?, &waiter.ticket);
                let (standing, span) = (
                    if order.is_firm() { Standing::Reserved } else { Standing::Next },
                    [reservation.span.start, reservation.span.end],
                );
                let placements =
                    self.machines.placements(&self.site, &ticket.ask, &reservation.rooms);
                Some(
                    placements
                        .iter()
                        .map(|place| book(place, standing, span, &ticket.id.job, &ticket.ask.user))
                        .collect::<Vec<_>>(),
                )
            });
        let running = self.runs.all().filter(|run| run.ended.is_none()).flat_map(|run| {
            let standing = if run.is_backfilled { Standing::Backfilled } else { Standing::Running };
            run.placements.iter().map(move |place| {
                book(
                    place,
                    standing,
                    [run.since, run.booked_until],
                    &run.attempt.job,
                    &run.ask.user,
                )
            })
        });
        let mut all = reserved.flatten().chain(running);
        let bookings = all.by_ref().take(MAX_BOOKINGS).collect();
        Timetable { bookings, is_whole: all.next().is_none(), queued: self.queued() as u64 }
    }
}
