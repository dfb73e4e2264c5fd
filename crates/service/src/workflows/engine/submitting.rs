//! Gives each site the steps that are ready for it.

use super::Engine;
use crate::lock;
use crate::workflows::{
    jobs::{allowance, job},
    progress::{Progress, State},
};
use gridlore_model::SiteName;
use gridlore_scheduler::{Part, Scheduler, Spec};
use std::sync::Arc;

impl Engine {
    fn choose(
        &mut self,
        progress: &mut Progress,
    ) -> Vec<(usize, Spec, Arc<gridlore_scheduler::Candidates>)> {
        let (Some(agenda), home, mut chosen) = (&self.agenda, self.peer.name(), Vec::new()) else {
            return Vec::new();
        };
        for step in
            std::mem::take(&mut progress.fresh).into_iter().filter(|step| progress.is_ready(*step))
        {
            match agenda.places.get(&step).filter(|(site, ..)| {
                progress.records[step].shunned.last() != Some(site) || !self.is_stale
            }) {
                Some((site, start, _)) => {
                    _ = self.ready.entry(site.clone()).or_default().insert((*start, step))
                }
                None => self.is_stale = true,
            }
        }
        let mut room = agenda.slots.clone();
        for site in progress
            .open
            .difference(&self.busy)
            .filter_map(|step| progress.records[*step].site.as_ref())
        {
            room.entry(site.clone()).and_modify(|room| *room = room.saturating_sub(1));
        }

        for (site, ready) in &mut self.ready {
            let (room, mut held) = (room.entry(site.clone()).or_default(), Vec::new());
            while *room > 0
                && let Some((start, step)) = ready.pop_first()
            {
                let Ok(pattern) = &self.patterns[progress.charter.workflow.steps[step].kind] else {
                    continue;
                };
                let funds = progress.charter.workflow.budget.map(|budget| budget - progress.spent);
                let rate = agenda.places.get(&step).map_or(0.0, |place| place.2);
                let budget = funds.map(|funds| allowance(funds, progress.waiting, pattern, rate));
                let awaits_files = !self.silent.is_empty()
                    && progress
                        .loans(step, home)
                        .iter()
                        .any(|loan| self.silent.contains_key(&loan.site));
                if !progress.is_ready(step) {
                    continue;
                } else if self.busy.contains(&step) || awaits_files {
                    held.push((start, step));
                    continue;
                } else if budget == Some(None) && !progress.open.is_empty() {
                    held.push((start, step));
                    break;
                }
                let part = Part {
                    workflow: self.number,
                    step: step as u32,
                    round: progress.records[step].round,
                };
                let broke = || {
                    format!(
                        "the budget has {} credits left, too few for a run to its time limit",
                        funds.unwrap_or_default()
                    )
                };
                match budget
                    .map(|budget| budget.ok_or_else(broke))
                    .transpose()
                    .and_then(|budget| job(progress, part, pattern, [home, site], budget))
                {
                    Ok((spec, candidates)) => {
                        *room -= 1;
                        progress.hold(step, spec.wishes.budget.unwrap_or_default());
                        progress.set(step, State::Open);
                        let record = progress.change(step);
                        (record.site, record.times, record.job) =
                            (Some(site.clone()), [None; 2], None);
                        chosen.push((step, spec, candidates));
                    }
                    Err(why) => progress.give_up(step, State::Failed(why)),
                }
            }
            ready.extend(held);
        }
        // One site has a backlog while another has nothing to do.
        let is_idle = |(site, slots): (&SiteName, &usize)| {
            room.get(site) == Some(slots) && !self.silent.contains_key(site)
        };
        self.is_stale |= agenda.slots.iter().any(is_idle)
            && self
                .ready
                .iter()
                .any(|(site, ready)| !ready.is_empty() && room.get(site) == Some(&0));
        chosen
    }

    pub(super) async fn submit(&mut self) {
        let shared = self.shared.clone();
        let chosen = self.choose(&mut lock(&shared.progress));
        if chosen.is_empty() {
            return;
        }
        let submit = move |scheduler: &mut Scheduler, now, journal: &mut _| {
            chosen
                .into_iter()
                .map(|(step, spec, sites)| (step, scheduler.submit(now, spec, sites, journal)))
                .collect::<Vec<_>>()
        };
        let (submitted, mut progress) =
            (self.peer.scheduling.with(submit).await, lock(&shared.progress));
        for (step, id) in submitted {
            progress.change(step).job = id.as_ref().map(|id| id.number);
            match id {
                Some(id) if !progress.open.contains(&step) => progress.abandoned.push(id.number),
                Some(_) => {}
                None => progress.try_again(step, "its home had too many jobs waiting".into(), None),
            }
        }
    }
}
