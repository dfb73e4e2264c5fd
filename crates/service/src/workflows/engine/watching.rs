//! What has become of a workflow's jobs, files and sites.

use super::{Engine, News};
use crate::workflows::progress::{Progress, State};
use crate::{
    lock,
    scheduling::Origin,
    transfer::{Reply, Request},
};
use gridlore_model::{
    SiteName,
    job::{Attempt, Ending, JobId, Loan},
    money::Credits,
};
use gridlore_scheduler::{Job, Part, Scheduler, Spec};
use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

/// A job as the scheduler has it.
struct Seen {
    site: Option<SiteName>,
    times: [Option<SystemTime>; 2],
    committed: Credits,
    ending: Option<Ending>,
    ran: Option<(Attempt, Arc<Spec>, Vec<SiteName>)>,
}

fn see(scheduler: &Scheduler, number: u64, origin: Origin) -> Seen {
    let (home, job) = (scheduler.home().site().clone(), scheduler.home().job(number));
    let last = job.and_then(|job| job.tries.last()).filter(|_| !job.is_some_and(Job::is_waiting));
    let (ended, sites) = (
        job.and_then(Job::ended),
        last.into_iter().flat_map(|tried| &tried.legs).map(|leg| leg.site.clone()),
    );
    Seen {
        site: sites.clone().next(),
        times: [last.and_then(|tried| tried.started_at()), ended.as_ref().map(|(at, _)| *at)]
            .map(|time| Some(origin.instant(time?))),
        committed: job.map_or(Credits::ZERO, Job::committed),
        ran: job.zip(last).filter(|_| ended.is_some()).map(|(job, tried)| {
            (
                Attempt { job: JobId { home, number }, number: tried.number },
                job.spec().clone(),
                sites.collect(),
            )
        }),
        ending: job.map_or(Some(Ending::Lost("its job is no longer remembered".into())), |_| {
            ended.map(|(_, ending)| ending)
        }),
    }
}

impl Engine {
    /// The journal knows of jobs that were submitted after the records were last saved.
    pub(super) async fn adopt(&mut self) {
        let workflow = self.number;
        let own = move |scheduler: &Scheduler, _| {
            let jobs = scheduler.home().jobs_before(u64::MAX);
            let tagged = jobs.filter_map(|job| {
                Some((job.spec().part.filter(|part| part.workflow == workflow)?, job))
            });
            tagged
                .map(|(part, job)| {
                    (
                        part,
                        job.submission.number,
                        job.has_ended(),
                        job.spec().wishes.budget,
                        job.committed(),
                    )
                })
                .collect::<Vec<_>>()
        };
        let (jobs, mut progress) =
            (self.peer.scheduling.read(own).await, lock(&self.shared.progress));
        for (Part { step, round, .. }, job, has_ended, budget, committed) in jobs.into_iter().rev()
        {
            let step = step as usize;
            if round < progress.records[step].round {
                progress.abandoned.extend((!has_ended).then_some(job));
                continue;
            } else if round > progress.records[step].round {
                progress.set(step, State::Waiting);
            }
            progress.set(step, State::Open);
            progress.hold(step, budget.filter(|_| !has_ended).unwrap_or(committed));
            let record = progress.change(step);
            (record.round, record.job) = (round, Some(job));
        }
        for step in progress.open.clone() {
            if progress.records[step].job.is_none() {
                progress.hold(step, Credits::ZERO);
                progress.set(step, State::Waiting);
            }
        }
        if progress.is_cancelled {
            progress.cancel(None);
        }
    }

    pub(super) async fn observe(&mut self) {
        let open: Vec<(usize, u64)> = {
            let progress = lock(&self.shared.progress);
            progress
                .open
                .difference(&self.busy)
                .filter_map(|step| Some((*step, progress.records[*step].job?)))
                .collect()
        };
        if open.is_empty() {
            return;
        }
        let look = move |scheduler: &Scheduler, now| {
            open.into_iter()
                .map(|(step, job)| (step, see(scheduler, job, Origin::at(now))))
                .collect::<Vec<_>>()
        };
        let (seen, shared) = (self.peer.scheduling.read(look).await, self.shared.clone());
        let progress = &mut *lock(&shared.progress);
        for (step, Seen { site, times, committed, ending, ran }) in seen {
            let record = &mut progress.records[step];
            if record.state != State::Open {
                continue;
            }
            self.is_stale |= site.is_some() && site != record.site;
            (record.site, record.times) = (site.or(record.site.take()), times);
            let (peer, charter, round) =
                (self.peer.clone(), progress.charter.clone(), record.round);
            match (ending, ran) {
                (None, _) => {}
                (Some(Ending::Exited(0)), Some(ran)) => {
                    progress.hold(step, committed);
                    self.busy.insert(step);
                    self.background.spawn(async move {
                        News::Harvested(step, round, peer.harvest(charter, step, ran).await)
                    });
                }
                (Some(ending), _) => {
                    progress.hold(step, committed);
                    progress.take_ending(step, &ending);
                    self.is_stale = true;
                    if matches!(ending, Ending::NotStarted { code: 125, .. }) {
                        self.look_for_inputs(progress, step);
                    }
                }
            }
        }
    }

    fn look_for_inputs(&mut self, progress: &Progress, step: usize) {
        let makers: BTreeSet<usize> = progress.charter.workflow.steps[step].makers().collect();
        let loans: Vec<(usize, Loan)> = makers
            .into_iter()
            .flat_map(|maker| {
                progress.records[maker].made().iter().map(move |loan| (maker, loan.clone()))
            })
            .collect();
        let (peer, user) = (self.peer.clone(), progress.charter.user.clone());
        self.busy.insert(step);
        self.background.spawn(async move {
            let (mut lost, mut silent) = (BTreeSet::new(), BTreeSet::new());
            for (maker, Loan { site, tree, .. }) in loans {
                let manifest = tokio::task::block_in_place(|| peer.files.manifest(&user, &tree))
                    .unwrap_or_default();
                let chunks: Vec<_> = manifest.chunks().chain(&tree.manifest).copied().collect();
                for some in
                    chunks.chunks(1 << 16).filter(|_| !silent.contains(&site)).collect::<Vec<_>>()
                {
                    match peer
                        .ask_files(
                            &site,
                            Request::Holds { user: user.clone(), chunks: some.into() },
                        )
                        .await
                    {
                        Ok(Reply::Holds(held)) => {
                            lost.extend(held.contains(&false).then_some(maker))
                        }
                        _ => _ = silent.insert(site.clone()),
                    }
                }
            }
            News::Lost(step, lost)
        });
    }

    /// Gives up the jobs that are at sites which are gone, or are still waiting for files from there.
    pub(super) fn abandon_gone(&mut self, progress: &mut Progress) {
        for step in
            progress.open.clone().into_iter().filter(|_| !self.gone.is_empty()).collect::<Vec<_>>()
        {
            let (record, loans) = (&progress.records[step], progress.loans(step, self.peer.name()));
            let lenders = loans.iter().map(|loan| &loan.site).filter(|_| record.times[0].is_none());
            if let Some(site) =
                record.site.iter().chain(lenders).find(|site| self.gone.contains(*site)).cloned()
            {
                progress.abandoned.extend(record.job);
                self.busy.remove(&step);
                progress.try_again(step, format!("{site} is gone"), None);
                self.is_stale = true;
            }
        }
        self.is_stale |=
            !self.gone.is_empty() && progress.remake(|_, loan| self.gone.contains(&loan.site));
    }
}
