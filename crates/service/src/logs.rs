//! A job's output, which stays at the sites that ran it and is read through its home.

use crate::{
    Caller, Error, Peer, Result,
    api::{Cursor, Output, ReadOutput},
    executor::{Chunk, FOLLOW, LogRequest},
    routing::{self, PeerRequest},
    status::has_ended,
};
use gridlore_model::{
    SiteName,
    job::{Attempt, JobId},
};
use gridlore_scheduler::{Scheduler, Try};
use std::time::Duration;

/// How long a reader that follows a job waits for it to start, or for a site to answer again.
const START_WAIT: Duration = Duration::from_secs(1);
/// How often it asks the sites of an attempt that has several.
const POLL: Duration = Duration::from_millis(100);

enum Next {
    /// An attempt's place among the job's, and the attempt.
    Read(usize, Box<Try>),
    Done,
    Forgotten,
}

impl Peer {
    async fn read_log(&self, site: &SiteName, request: LogRequest) -> Result<Chunk, String> {
        if site == self.name() {
            return self.executor.read(&request).await;
        }
        let reply =
            routing::call(&self.network, site, &PeerRequest::Output(request), FOLLOW * 3).await;
        reply.unwrap_or_else(|failure| Err(failure.to_string()))
    }

    pub(crate) async fn read_output(
        &self,
        caller: &Caller,
        ReadOutput { id, cursor, follow }: ReadOutput,
    ) -> Result<Output> {
        let ((number, task), first) = (self.job_number(caller, &id).await?, cursor.attempts);
        let look = move |scheduler: &Scheduler, _, _| {
            let Some(job) = scheduler.home().job(number) else { return Some(Next::Forgotten) };
            let may_have_output = |(_, tried): &(usize, &Try)| {
                let may_start = follow && tried.ended_at().is_none();
                task.is_none_or(|task| tried.tasks.contains(&task))
                    && (tried.started_at().is_some() || may_start)
            };
            match job.tries.iter().enumerate().skip(first).find(may_have_output) {
                Some((index, tried)) => {
                    tried.started_at().map(|_| Next::Read(index, Box::new(tried.clone())))
                }
                None => (!follow || has_ended(job, task)).then_some(Next::Done),
            }
        };
        let (index, tried) = match self.scheduling.watch(START_WAIT, look).await {
            Some(Next::Read(index, tried)) => (index, tried),
            Some(Next::Forgotten) => {
                return Err(Error::bad_input("the job is no longer remembered"));
            }
            next => return Ok(Output { cursor, is_done: next.is_some(), ..Output::default() }),
        };
        let mut offsets = if index == first { cursor.offsets } else { Vec::new() };
        offsets.resize(tried.legs.len(), [0; 2]);
        let attempt =
            Attempt { job: JobId { home: self.name().clone(), number }, number: tried.number };
        let (position, is_alone) =
            (task.map(|task| task - tried.tasks.start), tried.legs.len() == 1);
        let reads = tried.legs.iter().zip(&offsets).map(async |(leg, offsets)| {
            let follow = follow && is_alone && leg.ended_at().is_none();
            match (leg.started, leg.ended_at()) {
                (None, Some(_)) => Ok(Chunk { last: true, is_drained: true, ..Chunk::default() }),
                _ => {
                    self.read_log(
                        &leg.site,
                        LogRequest {
                            attempt: attempt.clone(),
                            position,
                            offsets: *offsets,
                            follow,
                        },
                    )
                    .await
                }
            }
        });
        let (chunks, mut output) = (futures::future::join_all(reads).await, Output::default());
        let (mut is_finished, mut has_failed) = (true, false);
        for ((leg, offsets), chunk) in tried.legs.iter().zip(&mut offsets).zip(chunks) {
            match chunk {
                Ok(chunk) => {
                    output.gaps.extend(chunk.is_cut_short.then(|| {
                        format!(
                            "the end of the output of {} is lost, because the disk at {} was full",
                            attempt.job, leg.site
                        )
                    }));
                    // A leg that the home has given up is not waited for.
                    is_finished &=
                        chunk.last || (chunk.is_drained && (!follow || leg.ended_at().is_some()));
                    for (stream, bytes) in chunk.streams.iter().enumerate() {
                        offsets[stream] += bytes.len() as u64;
                        output.streams[stream].extend_from_slice(bytes);
                    }
                }
                Err(_) if follow && leg.ended_at().is_none() => {
                    (is_finished, has_failed) = (false, true)
                }
                // One that has only just started may have no folder yet.
                Err(cause) if leg.ended_at().is_none() && cause == crate::executor::NO_OUTPUT => {}
                Err(cause) => output
                    .gaps
                    .push(format!("output of {} is at {}, but {cause}", attempt.job, leg.site)),
            }
        }
        if !is_finished
            && (has_failed || !is_alone)
            && output.streams.iter().all(|bytes| bytes.is_empty())
        {
            tokio::time::sleep(if is_alone { START_WAIT } else { POLL }).await;
        }
        output.cursor = match is_finished {
            true => Cursor { attempts: index + 1, offsets: Vec::new() },
            false => Cursor { attempts: index, offsets },
        };
        Ok(output)
    }
}
