//! The end of a TES task: its state, its outputs and its logs.

use super::model::{ExecutorLog, Log, State};
use super::{Record, script};
use crate::{
    Caller, Peer, Result,
    api::{GetJob, JobStatus, ListOutputs},
    json::instant,
};
use gridlore_files::{Kind, Manifest};
use gridlore_model::{UserName, job::Ending};
use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub(super) fn log_of(status: &JobStatus) -> Log {
    let place = status.ranks.first().map(|(site, placement)| {
        [("site".into(), site.to_string()), ("machine".into(), placement.machine.to_string())]
    });
    Log {
        metadata: place.into_iter().flatten().collect(),
        start_time: status.started.map(instant),
        end_time: status.ended.as_ref().map(|(at, _)| instant(*at)),
        system_logs: Some(Vec::from_iter(status.reason.clone())),
        ..Log::default()
    }
}

impl Peer {
    pub(super) async fn job_of_task(
        self: &Arc<Self>,
        number: u64,
        user: &UserName,
    ) -> Result<JobStatus> {
        self.get_job(
            &Caller { user: user.clone(), is_admin: false },
            GetJob { id: number.to_string(), wait: false },
        )
        .await
    }

    pub(super) async fn finish_task(self: Arc<Self>, number: u64, mut record: Record) {
        let has_ended = move |scheduler: &gridlore_scheduler::Scheduler, _, _| {
            scheduler.home().job(number).is_none_or(|job| job.has_ended()).then_some(())
        };
        while self.scheduling.watch(Duration::from_secs(60), has_ended).await.is_none() {}
        let mut log = Log::default();
        let state = self.conclude(number, &record, &mut log).await.unwrap_or_else(|error| {
            log.system_logs.get_or_insert_default().push(error.message);
            State::SystemError
        });
        record.outcome = Some((SystemTime::now(), state, log));
        while let Err(error) = self.save_task(number, &record).await {
            tracing::warn!("{error}");
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
    }

    /// Writes the outputs of a job that has ended, and reads its executors' logs.
    async fn conclude(
        self: &Arc<Self>,
        number: u64,
        Record { user, task, .. }: &Record,
        log: &mut Log,
    ) -> Result<State> {
        let (status, caller) =
            (self.job_of_task(number, user).await?, Caller { user: user.clone(), is_admin: false });
        *log = log_of(&status);
        let (mut left, mut gaps) = (Manifest::default(), Vec::new());
        if status.started.is_some() {
            let outputs = self.list_outputs(&caller, ListOutputs(number.to_string())).await?;
            for (_, site, tree) in &outputs.trees {
                self.pull(site, user, None, tree).await?;
                left = self.manifest_at(site, user, None, tree).await?;
            }
            gaps = [outputs.gaps, outputs.notes].concat();
        }
        tokio::task::block_in_place(|| {
            let text = |number: usize, ending: &str| {
                let entry = left
                    .entries
                    .iter()
                    .find(|entry| entry.path == format!("{}/{number}.{ending}", script::LOGS))?;
                let Kind::File(chunks) = &entry.kind else { return None };
                Some(
                    String::from_utf8_lossy(&chunks.first().map_or(Some(Vec::new()), |chunk| {
                        self.files.store.get(user, chunk).ok()
                    })?)
                    .into_owned(),
                )
            };
            let executor = |number| {
                let figures: Vec<u32> = text(number, "end")?
                    .split_whitespace()
                    .filter_map(|word| word.parse().ok())
                    .collect();
                let [start_time, end_time] = [1, 2].map(|at| {
                    Some(instant(UNIX_EPOCH + Duration::from_secs((*figures.get(at)?).into())))
                });
                Some(ExecutorLog {
                    start_time,
                    end_time,
                    stdout: text(number, "out"),
                    stderr: text(number, "err"),
                    exit_code: *figures.first()? as i32,
                })
            };
            log.logs = (0..task.executors.len()).map_while(executor).collect();
            let is_executors =
                |code: &i32| log.logs.last().is_some_and(|last| last.exit_code == *code);
            let state = match status.ending() {
                Some(Ending::Exited(0)) => State::Complete,
                Some(Ending::Cancelled) => return Ok(State::Canceled),
                Some(Ending::Exited(code)) if is_executors(code) => State::ExecutorError,
                Some(Ending::TimeLimit(_) | Ending::OutOfMemory(_)) => State::ExecutorError,
                _ => State::SystemError,
            };
            // Engines read a failed task's outputs too, for its logs.
            for output in task.outputs.iter().flatten() {
                self.deliver(user, output, &left)
                    .map_or_else(|cause| gaps.push(cause), |files| log.outputs.extend(files));
            }
            log.system_logs.get_or_insert_default().extend(gaps.iter().cloned());
            Ok(if state == State::Complete && !gaps.is_empty() {
                State::SystemError
            } else {
                state
            })
        })
    }
}
