//! Runs one workflow: gives each site the steps that are planned for it, and plans again when things go otherwise.

mod submitting;
mod watching;

use super::{
    Shared,
    jobs::Harvest,
    planning::{Agenda, plan, remainder},
    progress::State,
    terrain::Pattern,
};
use crate::{Caller, Peer, Result, live::Question, lock};
use gridlore_model::SiteName;
use gridlore_scheduler::Event;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};
use tokio::{
    task::{JoinError, JoinSet},
    time::Instant,
};

const TICK: Duration = Duration::from_secs(1);
/// Plans are no closer together than this, nor than five times what the last took, and no further apart than the second.
const REPLAN: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(60)];
/// A site that hears no other waits so many leases before it takes them for gone.
const ALONE: u32 = 20;

/// What work in the background has found.
enum News {
    Planned(Option<Agenda>, Vec<Result<Pattern>>, Duration),
    /// Of a step's round.
    Harvested(usize, u32, Result<Harvest>),
    /// The steps whose outputs their sites no longer have.
    Lost(usize, BTreeSet<usize>),
    /// Whether each site answered, and whether this one is cut off.
    Probed(Vec<(SiteName, bool)>, bool),
}

pub struct Engine {
    peer: Arc<Peer>,
    number: u64,
    shared: Arc<Shared>,
    background: JoinSet<News>,
    patterns: Vec<Result<Pattern>>,
    agenda: Option<Agenda>,
    /// For each site, the steps that are ready for it, by their planned starts.
    ready: BTreeMap<SiteName, BTreeSet<(u64, usize)>>,
    /// The steps whose outputs are being collected, or whose inputs are being looked for.
    busy: BTreeSet<usize>,
    silent: BTreeMap<SiteName, Instant>,
    gone: BTreeSet<SiteName>,
    /// When it may plan next, and when it must. `None` while it is planning.
    plan_between: Option<[Instant; 2]>,
    is_stale: bool,
    probe_at: Option<Instant>,
}

impl Engine {
    pub async fn run(peer: Arc<Peer>, number: u64, shared: Arc<Shared>) {
        let (background, patterns, agenda, ready, busy, silent, gone) = Default::default();
        let (plan_between, probe_at, mut changes) =
            (Some([Instant::now(); 2]), Some(Instant::now()), peer.scheduling.changes.clone());
        let mut this = Self {
            peer,
            number,
            shared,
            background,
            patterns,
            agenda,
            ready,
            busy,
            silent,
            gone,
            plan_between,
            is_stale: true,
            probe_at,
        };
        this.adopt().await;
        loop {
            changes.mark_unchanged();
            while let Some(news) = this.background.try_join_next() {
                this.take(news);
            }
            this.observe().await;
            this.submit().await;
            if this.peer.save_workflow(number, &this.shared).await {
                return;
            }
            this.look_around();
            let until = this
                .plan_between
                .filter(|_| this.is_stale)
                .map_or(Instant::now() + TICK, |[from, _]| from.min(Instant::now() + TICK));
            tokio::select! {
                Some(news) = this.background.join_next() => this.take(news),
                _ = async { (changes.changed().await, this.peer.workflows.take_turns().await) } => {}
                () = this.shared.wake.notified() => {}
                () = tokio::time::sleep_until(until) => {}
            }
        }
    }

    fn take(&mut self, news: Result<News, JoinError>) {
        let shared = self.shared.clone();
        let progress = &mut *lock(&shared.progress);
        let news = match news {
            Ok(news) => news,
            // What waits for that work would wait for ever.
            Err(error) => return progress.break_off(format!("gridlore has a fault: {error}")),
        };
        match news {
            News::Planned(agenda, patterns, took) => {
                let now = Instant::now();
                progress.summary.plans += u32::from(agenda.is_some());
                progress.summary.expected_end =
                    agenda.as_ref().map(|agenda| agenda.end).or(progress.summary.expected_end);
                progress.summary.reason = patterns.iter().find_map(|pattern| {
                    Some(format!("it waits for a site: {}", pattern.as_ref().err()?))
                });
                let latest = if progress.summary.reason.is_some() { TICK * 5 } else { REPLAN[1] };
                self.plan_between =
                    Some([now + REPLAN[0].max(took * 5), now + latest.max(took * 20)]);
                (self.agenda, self.patterns, self.ready) =
                    (agenda.or(self.agenda.take()), patterns, BTreeMap::new());
                progress.recount();
            }
            News::Harvested(step, round, harvest) if progress.records[step].round == round => {
                self.busy.remove(&step);
                match harvest {
                    Ok(Harvest::Made(made)) => progress.set(step, State::Done(made)),
                    Ok(Harvest::Lacks(why)) => progress.fail(step, why),
                    Err(error) => progress.try_again(
                        step,
                        format!("its outputs could not be collected: {error}"),
                        progress.records[step].site.clone(),
                    ),
                }
            }
            News::Harvested(step, ..) => _ = self.busy.remove(&step),
            News::Lost(step, lost) => {
                self.busy.remove(&step);
                progress.fresh.push(step);
                self.is_stale |= progress
                    .remake(|maker, loan| lost.contains(&maker) || self.gone.contains(&loan.site));
            }
            News::Probed(answers, is_alone) => {
                let lease = self.peer.settings.borrow().discovery.resolved().lease
                    * if is_alone { ALONE } else { 1 };
                let since =
                    |site: &SiteName| self.silent.get(site).copied().unwrap_or_else(Instant::now);
                let silent: BTreeMap<_, _> = answers
                    .into_iter()
                    .filter(|(_, answered)| !answered)
                    .map(|(site, _)| (site.clone(), since(&site)))
                    .collect();
                self.is_stale |= !silent.keys().eq(self.silent.keys());
                self.gone = silent
                    .iter()
                    .filter(|(_, since)| since.elapsed() >= lease)
                    .map(|(site, _)| site.clone())
                    .collect();
                (self.silent, self.probe_at) = (silent, Some(Instant::now() + TICK));
                self.abandon_gone(progress);
            }
        }
    }

    fn look_around(&mut self) {
        let (now, peer, shared) = (Instant::now(), self.peer.clone(), self.shared.clone());
        if self.probe_at.take_if(|at| *at <= now).is_some() {
            let progress = lock(&shared.progress);
            let holders = progress
                .records
                .iter()
                .flat_map(|record| record.made().iter().map(|loan| &loan.site));
            let runners =
                progress.open.iter().filter_map(|step| progress.records[*step].site.as_ref());
            let sites: BTreeSet<&SiteName> = holders
                .chain(runners)
                .chain(self.agenda.iter().flat_map(|agenda| agenda.slots.keys()))
                .collect();
            let (questions, peer) = (
                sites.into_iter().map(|site| (site.clone(), Question::Load)).collect(),
                peer.clone(),
            );
            self.background.spawn(async move {
                let answers = peer.ask_owners(questions, crate::live::DEADLINE).await;
                let is_alone = peer.network.traffic().await.connected == 0
                    && peer.network.roster().borrow().members().len() > 2;
                News::Probed(
                    answers.into_iter().map(|(site, reply)| (site, reply.is_some())).collect(),
                    is_alone,
                )
            });
        }
        if self
            .plan_between
            .take_if(|[from, until]| *until <= now || (self.is_stale && *from <= now))
            .is_some()
        {
            self.is_stale = false;
            self.background.spawn(async move {
                let charter = lock(&shared.progress).charter.clone();
                let (caller, kinds) = (
                    Caller { user: charter.user.clone(), is_admin: true },
                    charter.workflow.kinds(),
                );
                let patterns = peer.patterns(&caller, &kinds).await;
                let (terrain, began) = (peer.terrain(&patterns, &kinds).await, Instant::now());
                let agenda = peer.blocking(move |peer| {
                    let (left, seed) = {
                        let progress = lock(&shared.progress);
                        (remainder(&progress, terrain, peer.name()), progress.summary.plans)
                    };
                    Ok(left.map(|left| plan(left, seed.into())))
                });
                News::Planned(agenda.await.ok().flatten(), patterns, began.elapsed())
            });
        }
    }
}

impl Peer {
    pub(super) async fn cancel_jobs(&self, jobs: Vec<u64>) {
        if !jobs.is_empty() {
            self.scheduling.handle_all(jobs.into_iter().map(Event::Cancel)).await;
        }
    }
}
