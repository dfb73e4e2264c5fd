//! Sites that each run the peer's scheduler, and learn of each other only by messages.
//!
//! Nothing is lost, so there are no heartbeats.

use crate::sites::{Seal, name, number};
use gridlore_model::{
    SiteName,
    job::{Attempt, Ending},
};
use gridlore_scheduler::{Event, Inventory, Message, Run, Scheduler, Step, Time};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::Duration,
};

pub const DELAY: Duration = Duration::from_millis(50);

pub struct Wire {
    pub names: Vec<SiteName>,
    pub schedulers: Vec<Scheduler>,
    /// For each site, the messages between sites about its users' jobs.
    pub sent: Vec<u64>,
    /// What has started, and where. The caller takes these, and says when each ends.
    pub started: Vec<(usize, Run)>,
    /// Its receipts stay for the caller to take.
    pub step: Step,
    /// The earliest of each site's wake-ups that are on the agenda.
    wakes: Vec<Option<Time>>,
    /// When, to whom and from whom. All take as long, so they stay in order.
    messages: VecDeque<(Time, usize, usize, Message)>,
    /// When a site wakes, and the attempt that then ends there.
    agenda: BinaryHeap<Reverse<(Time, usize, Option<Attempt>)>>,
}

impl Wire {
    pub fn new(inventories: impl Iterator<Item = Inventory>) -> Self {
        let start = |(site, inventory)| {
            let mut scheduler =
                Scheduler::new(name(site), 0, None, Time::ZERO, [], Box::new(Seal(name(site))));
            scheduler.handle(Time::ZERO, Event::Inventory(inventory), &mut Step::default());
            scheduler
        };
        let schedulers: Vec<_> = inventories.enumerate().map(start).collect();
        let (count, (started, step, messages, agenda)) = (schedulers.len(), Default::default());
        Self {
            names: (0..count).map(name).collect(),
            schedulers,
            sent: vec![0; count],
            wakes: vec![None; count],
            started,
            step,
            messages,
            agenda,
        }
    }

    pub fn act<T>(
        &mut self,
        now: Time,
        at: usize,
        action: impl FnOnce(&mut Scheduler, &mut Step) -> T,
    ) -> T {
        let (scheduler, step) = (&mut self.schedulers[at], &mut self.step);
        let outcome = action(scheduler, step);
        let mut wake = scheduler.advance(now, step);
        // What is stopped is gone at once.
        while let Some(run) = step.stop.pop() {
            scheduler.handle(
                now,
                Event::Ended(run.attempt, vec![Ending::Cancelled], Duration::ZERO),
                step,
            );
            wake = scheduler.advance(now, step);
        }
        if let Some(wake) = wake.filter(|wake| self.wakes[at].is_none_or(|known| *wake < known)) {
            self.wakes[at] = Some(wake);
            self.agenda.push(Reverse((wake, at, None)));
        }
        step.changes.clear();
        step.notes.clear();
        for (to, message) in step.messages.drain(..) {
            let to = number(&to);
            self.sent[if matches!(message, Message::ToHome(_)) { to } else { at }] += 1;
            self.messages.push_back((now + DELAY, to, at, message));
        }
        self.started.extend(step.start.drain(..).map(|run| (at, run)));
        outcome
    }

    pub fn tell(&mut self, now: Time, at: usize, event: Event) {
        self.act(now, at, |scheduler, step| scheduler.handle(now, event, step));
    }

    pub fn succeed_at(&mut self, end: Time, at: usize, attempt: Attempt) {
        self.agenda.push(Reverse((end, at, Some(attempt))));
    }

    /// Does the next thing that is due by `until`, and says when that was.
    pub fn proceed(&mut self, until: Time) -> Option<Time> {
        let (message, planned) =
            (self.messages.front().map(|first| first.0), self.agenda.peek().map(|first| first.0.0));
        let now = message.into_iter().chain(planned).min().filter(|now| *now <= until)?;
        if planned == Some(now) {
            match self.agenda.pop()?.0 {
                (_, at, Some(attempt)) => {
                    self.tell(now, at, Event::Ended(attempt, vec![Ending::SUCCESS], Duration::ZERO))
                }
                (_, at, None) if self.wakes[at] == Some(now) => {
                    self.wakes[at] = None;
                    self.act(now, at, |_, _| ());
                }
                _ => {}
            }
        } else {
            let at = self.messages[0].1;
            while let Some((.., from, message)) =
                self.messages.pop_front_if(|next| (next.0, next.1) == (now, at))
            {
                self.schedulers[at].handle(
                    now,
                    Event::Message(self.names[from].clone(), message),
                    &mut self.step,
                );
            }
            self.act(now, at, |_, _| ());
        }
        Some(now)
    }
}
