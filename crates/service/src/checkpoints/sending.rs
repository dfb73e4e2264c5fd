//! Checkpoints at the site that runs a job: finding a moment when the folder is whole, and sending it home.

use super::{Checkpoints, Offer};
use crate::{
    Error, ErrorKind, Peer, Result,
    executor::Executor,
    transfer::{Reply, Request, unexpected},
};
use gridlore_executor::{
    WORK, rank_folder, working_folder,
    writers::{self, QUIET, Written},
};
use gridlore_files::{Copied, Survey};
use gridlore_model::job::{Attempt, Tree};
use gridlore_scheduler::Run;
use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

/// The pause after a copy is so many times as long as the copy took, within these bounds.
const RESTFULNESS: u32 = 20;
const PAUSE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(600)];

/// The pause while it looks for a good moment.
const LOOK: Duration = Duration::from_millis(130);

/// Where other machines write, open files cannot be seen, and quiet is all that there is to go by.
const QUIET_ELSEWHERE: Duration = Duration::from_secs(30);

/// A job is taken never to be quiet after the first, if it has been seen to write a file anew, and else after the second.
const RESTLESS: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(120)];

/// A file that stays open for this long, or while another is written anew, is no part of a checkpoint, and no longer holds one up.
const ALWAYS_OPEN: Duration = Duration::from_secs(600);

/// How long the last checkpoint waits for a home that does not answer.
const LAST_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Default)]
struct RankState {
    copied: Copied,
    sent: Option<Tree>,
    /// What has happened while each file has been seen open.
    open: BTreeMap<String, Waiting>,
    waiting: Option<Waiting>,
}

/// What is seen while waiting for quiet, or for a file to be closed.
struct Waiting {
    since: Instant,
    /// The longest quiet that it has seen.
    longest: Duration,
    /// Each file that has been the newest, and its time then.
    newest: BTreeMap<String, Duration>,
    has_come_round: bool,
}

impl Waiting {
    fn new() -> Self {
        Self {
            since: Instant::now(),
            longest: Duration::ZERO,
            newest: BTreeMap::new(),
            has_come_round: false,
        }
    }

    /// A file that is written twice shows that a whole checkpoint lies between.
    fn see(&mut self, newest: &Option<(String, Duration)>) {
        if let Some((path, at)) =
            newest.clone().filter(|_| !self.has_come_round && self.newest.len() < 4096)
        {
            self.has_come_round = self.newest.insert(path, at).is_some_and(|before| before != at);
        }
    }

    fn is_restless(&self) -> bool {
        self.longest < QUIET && self.since.elapsed() > RESTLESS[usize::from(!self.has_come_round)]
    }
}

pub struct Sender {
    run: Run,
    /// Empty once the last checkpoints are sent.
    ranks: tokio::sync::Mutex<Vec<RankState>>,
    trouble: Mutex<Option<String>>,
}

enum Found {
    Nothing,
    /// With the file that it waits for, if that has been a while.
    Busy(Option<String>),
    Whole(Tree, Copied),
}

impl Checkpoints {
    pub fn trouble(&self, attempt: &Attempt) -> Option<String> {
        crate::lock(&crate::lock(&self.senders).get(attempt)?.trouble).clone()
    }
}

impl Peer {
    /// For each of an attempt's ranks here.
    pub(crate) async fn last_checkpoints(self: &Arc<Self>, run: &Run) -> Result<Vec<Option<Tree>>> {
        let mut kept = BTreeMap::new();
        if run.launch.checkpoint.is_some() && run.attempt.number > 1 {
            let request = Request::Restore { attempt: run.attempt.clone(), task: task(run) };
            let Reply::Checkpoints(trees) = self.ask_files(&run.attempt.job.home, request).await?
            else {
                return Err(unexpected());
            };
            kept.extend(trees);
        }
        Ok(run.ranks(self.name()).iter().map(|rank| kept.remove(rank)).collect())
    }

    fn find_whole(
        &self,
        run: &Run,
        position: usize,
        state: &mut RankState,
        has_ended: bool,
    ) -> io::Result<Found> {
        let (attempt, folder) = (
            self.executor.attempts.folder(&run.attempt),
            run.launch.checkpoint.as_deref().unwrap_or_default(),
        );
        let work = working_folder(&attempt, position);
        let survey = Survey::take(&work, folder, WORK)?;
        // A job may delete its old checkpoint before it writes the next.
        if survey.is_copied(&state.copied) || !survey.has_files() {
            return Ok(Found::Nothing);
        }
        let mut logs = BTreeSet::new();
        let torn = writers::torn(&rank_folder(&attempt, position));
        // Between a signal and the end, nothing can be judged.
        if torn.is_some() != has_ended {
            return Ok(Found::Nothing);
        }
        let open: Vec<String> = if let Some(torn) = torn {
            if torn.has_crashed
                || (torn.was_restless && !state.waiting.as_ref().is_some_and(Waiting::is_restless))
            {
                return Ok(Found::Busy(None));
            }
            let is_closed_in_peace = |file: &Written| {
                torn.has_finished
                    && file.is_guarded
                    && !survey.has_shrunk(&file.path, &state.copied)
            };
            let files = torn.files.iter().filter(|file| {
                survey.inode_of(&file.path) == Some(file.inode) && !is_closed_in_peace(file)
            });
            files.map(|file| file.path.clone()).collect()
        } else {
            let supervisor =
                Executor::supervisor(&self.site.folder).filter(|_| run.pilot.is_none());
            let written =
                supervisor.into_iter().flat_map(|pid| writers::written(pid, &work, folder));
            written
                .filter(|file| !(file.is_log && logs.insert(file.path.clone())))
                .map(|file| file.path)
                .collect()
        };
        let mut before = std::mem::take(&mut state.open);
        state.open = open
            .into_iter()
            .map(|path| {
                let known = before.remove(&path);
                (path, known.unwrap_or_else(Waiting::new))
            })
            .collect();
        let unfinished: BTreeSet<String> = state.open.keys().cloned().collect();
        let changing = &logs | &unfinished;
        let newest = survey.newest(&changing);
        state.open.values_mut().for_each(|open| open.see(&newest));
        if let Some((path, open)) = state
            .open
            .iter()
            .find(|(_, open)| !open.has_come_round && open.since.elapsed() < ALWAYS_OPEN)
        {
            return Ok(Found::Busy(
                (has_ended || open.since.elapsed() > RESTLESS[0]).then(|| path.clone()),
            ));
        }
        let waiting = state.waiting.get_or_insert_with(Waiting::new);
        waiting.see(&newest);
        let quiet = survey.quiet(&changing);
        waiting.longest = quiet.max(waiting.longest);
        let enough = match run.pilot {
            _ if has_ended => Duration::ZERO,
            Some(_) => QUIET_ELSEWHERE,
            None if waiting.is_restless() => waiting.longest / 2,
            None => QUIET,
        };
        if quiet < enough || !survey.is_like(&Survey::take(&work, folder, WORK)?, &changing) {
            // A job whose pace has quickened may never be so quiet again.
            waiting.longest = waiting.longest.mul_f32(0.98);
            return Ok(Found::Busy(None));
        }
        let copy = survey.copy(
            &state.copied,
            [&unfinished, &logs],
            &mut self.files.adopter(&run.ask.user),
        )?;
        Ok(copy.map_or(Found::Busy(None), |(tree, copied)| Found::Whole(tree, copied)))
    }

    /// Says whether it is waiting for a good moment.
    async fn send_checkpoint(
        self: &Arc<Self>,
        sender: &Sender,
        (position, rank): (usize, u32),
        state: &mut RankState,
        has_ended: bool,
    ) -> Result<bool> {
        let (run, taken) = (&sender.run, self.scheduling.now());
        let (tree, copied) = match tokio::task::block_in_place(|| {
            self.find_whole(run, position, state, has_ended)
        }) {
            Ok(Found::Whole(tree, copied)) => (tree, copied),
            Ok(Found::Busy(Some(path))) => {
                return Err(Error::failed(format!("the job keeps {path} open for writing")));
            }
            Ok(Found::Busy(None)) if has_ended => {
                return Err(Error::failed("the job was stopped while it was writing it"));
            }
            Ok(found) => return Ok(matches!(found, Found::Busy(_))),
            // It has not begun, or has just removed a file.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            Err(error) => return Err(Error::failed(error)),
        };
        if state.sent.as_ref() != Some(&tree) {
            let offer = Offer {
                attempt: run.attempt.clone(),
                task: task(run),
                rank,
                taken,
                tree: tree.clone(),
            };
            let pushed = self
                .push(&run.attempt.job.home, |done| {
                    Some(Request::Keep { offer: offer.clone(), done })
                })
                .await;
            // The store may have lost a chunk that was taken for known.
            pushed.inspect_err(|_| state.copied = Copied::default())?;
            if let Some(old) = state.sent.replace(tree.clone()) {
                tokio::task::block_in_place(|| {
                    self.supersede(&run.ask.user, &old, [Some(&tree), run.launch.inputs.as_ref()])
                });
            }
        }
        // A job that is never quiet is not waited for again.
        state.waiting.take_if(|waiting| !waiting.is_restless());
        state.copied = copied;
        Ok(false)
    }

    /// It can be repeated.
    pub(crate) fn watch_checkpoints(self: &Arc<Self>, run: &Run) {
        if run.launch.checkpoint.is_none()
            || crate::lock(&self.checkpoints.senders).contains_key(&run.attempt)
        {
            return;
        }
        let ranks = run.placements.iter().map(|_| RankState::default()).collect();
        let (peer, sender) = (
            self.clone(),
            Arc::new(Sender {
                run: run.clone(),
                ranks: tokio::sync::Mutex::new(ranks),
                trouble: Mutex::default(),
            }),
        );
        crate::lock(&self.checkpoints.senders).insert(run.attempt.clone(), sender.clone());
        tokio::spawn(async move {
            let (numbers, mut pause) = (sender.run.ranks(peer.name()), LOOK);
            loop {
                tokio::time::sleep(pause).await;
                let (mut ranks, began) = (sender.ranks.lock().await, Instant::now());
                // What a job leaves when it has ended is judged otherwise.
                if ranks.is_empty() || peer.executor.attempts.has_ended(&sender.run.attempt) {
                    return;
                }
                let (mut is_waiting, mut trouble) = (false, None);
                for (rank, state) in numbers.iter().copied().enumerate().zip(ranks.iter_mut()) {
                    match peer.send_checkpoint(&sender, rank, state, false).await {
                        Ok(waits) => {
                            is_waiting |= waits;
                            let left_out =
                                state.open.keys().next().filter(|_| !waits).map(|path| {
                                    format!("{path} is not copied while the job keeps it open")
                                });
                            trouble = trouble.or(left_out);
                        }
                        Err(error) => trouble = Some(error.message),
                    }
                }
                *crate::lock(&sender.trouble) = trouble;
                pause = (began.elapsed() * RESTFULNESS)
                    .clamp(if is_waiting { LOOK } else { PAUSE[0] }, PAUSE[1]);
            }
        });
    }

    /// Sends what a job that was stopped has left, unless the signal may have torn it.
    pub(crate) async fn send_last_checkpoint(self: &Arc<Self>, attempt: &Attempt) {
        let Some(sender) = crate::lock(&self.checkpoints.senders).get(attempt).cloned() else {
            return;
        };
        let (mut ranks, began) = (sender.ranks.lock().await, Instant::now());
        for (rank, mut state) in
            sender.run.ranks(self.name()).into_iter().enumerate().zip(ranks.drain(..))
        {
            while let Err(error) = self.send_checkpoint(&sender, rank, &mut state, true).await {
                if error.kind != ErrorKind::Incomplete || began.elapsed() > LAST_PATIENCE {
                    tracing::warn!("the last checkpoint of {attempt} is not saved: {error}");
                    break;
                }
            }
        }
        crate::lock(&self.checkpoints.senders).remove(attempt);
    }
}

fn task(run: &Run) -> u32 {
    run.tasks.as_ref().map_or(0, |tasks| tasks.start)
}
