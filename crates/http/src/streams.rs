//! Replies that go on: logs, and events about jobs.

use crate::jobs::ENDED_LISTED;
use crate::reply::{Asker, Outcome};
use axum::{
    body::Body,
    extract::{Path, Query},
    http::header,
    response::IntoResponse,
};
use futures::stream;
use gridlore_service::{
    Error,
    api::{Cursor, GetJob, ListJobs, ReadOutput},
    json,
};
use serde::Deserialize;
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

const KEEP_ALIVE: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    follow: bool,
    stream: Option<String>,
}

/// If a part cannot be read or the token ends, the reply breaks off.
pub async fn logs(
    asker: Asker,
    Path(id): Path<String>,
    Query(Options { follow, stream }): Query<Options>,
) -> Outcome {
    let wanted = match stream.as_deref() {
        None => 0..2,
        Some("stdout") => 0..1,
        Some("stderr") => 1..2,
        Some(_) => Err(Error::bad_input("`stream` is `stdout` or `stderr`"))?,
    };
    asker.look_up(GetJob { id: id.clone(), wait: false }).await?;
    let parts = stream::try_unfold(
        (asker, id, wanted, Some(Cursor::default())),
        move |(asker, id, wanted, cursor)| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let output = asker.call(ReadOutput { id: id.clone(), cursor, follow }).await?;
            if !asker.is_still_welcome() {
                return Err(Error::failed("the token has ended"));
            }
            let bytes: Vec<u8> = output.streams[wanted.clone()]
                .iter()
                .flat_map(|bytes| bytes.iter().copied())
                .collect();
            output.gaps.first().map_or(
                Ok(Some((bytes, (asker, id, wanted, (!output.is_done).then_some(output.cursor))))),
                |gap| Err(Error::failed(gap)),
            )
        },
    );
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], Body::from_stream(parts))
        .into_response())
}

/// A `job` event with each job's status at first, and whenever its state or site changes.
pub async fn events(asker: Asker) -> Outcome {
    let start = (asker.peer.changes(), asker, HashMap::new(), None);
    let events = stream::unfold(
        start,
        async |(mut changes, asker, known, took): (
            _,
            Asker,
            HashMap<String, _>,
            Option<Duration>,
        )| {
            if let Some(took) = took {
                // However many jobs there are, this takes at most a tenth of the time.
                tokio::time::sleep((took * 10).max(Duration::from_millis(100))).await;
                let _ = tokio::time::timeout(
                    KEEP_ALIVE,
                    tokio::sync::watch::Receiver::<u64>::changed(&mut changes),
                )
                .await;
            }
            let (began, mut text, mut now) = (Instant::now(), Vec::from(":\n\n"), HashMap::new());
            for job in asker
                .call(ListJobs { most_ended: ENDED_LISTED })
                .await
                .ok()
                .filter(|_| asker.is_still_welcome())?
                .jobs
            {
                let mark = (
                    job.state(),
                    job.sites.clone(),
                    job.tasks.map(|tasks| (tasks.queued, tasks.running)),
                );
                if known.get(&job.id) != Some(&mark) {
                    text.extend(
                        [&b"event: job\ndata: "[..], &json::encode(&json::job(&job)), b"\n\n"]
                            .concat(),
                    );
                }
                now.insert(job.id, mark);
            }
            Some((Ok::<_, Error>(text), (changes, asker, now, Some(began.elapsed()))))
        },
    );
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response())
}
