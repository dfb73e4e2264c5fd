//! A job's output, which stays at the site that ran it and is read through its home.

use crate::{
    Peer, Result,
    api::{Chunk, JobStatus, Output, ReadOutput},
    control::Caller,
    executor::FOLLOW,
    routing::{self, PeerRequest},
};
use std::time::Duration;

/// How long a reader waits for a job to start before it is told why it has not.
const START_WAIT: Duration = Duration::from_secs(1);

impl Peer {
    pub(crate) async fn read_output(
        &self,
        caller: &Caller,
        ReadOutput { id, offsets, follow }: ReadOutput,
    ) -> Result<Output> {
        let number = self.job_number(caller, &id).await?;
        let has_ended = |status: &JobStatus| status.ended.is_some();
        let (status, attempt) = self
            .watch_job(number, START_WAIT, |status| {
                !follow || status.started.is_some() || has_ended(status)
            })
            .await?;
        let Some(site) = status.site.as_ref().filter(|_| status.started.is_some()) else {
            return Ok(Output {
                chunk: Ok(Chunk { last: has_ended(&status), ..Chunk::default() }),
                status,
            });
        };
        // A job that has only just started may have no folder yet.
        let is_running = !has_ended(&status);
        let chunk = if site == self.name() {
            Ok(self.executor.read(&attempt, offsets, follow && is_running).await)
        } else {
            routing::call(
                &self.network,
                site,
                &PeerRequest::Output { attempt, offsets, follow: follow && is_running },
                FOLLOW * 3,
            )
            .await
        };
        let chunk = match chunk {
            Ok(Err(_)) if is_running && !follow => Ok(Chunk::default()),
            Ok(chunk) => chunk,
            Err(failure) => Err(failure.to_string()),
        };
        let chunk =
            chunk.map_err(|cause| format!("the output of {} is at {site}, but {cause}", status.id));
        if follow && is_running && chunk.as_ref().ok().is_none_or(|chunk| chunk.last) {
            return Ok(Output {
                status: self.watch_job(number, START_WAIT, has_ended).await?.0,
                chunk,
            });
        }
        Ok(Output { status, chunk })
    }
}
