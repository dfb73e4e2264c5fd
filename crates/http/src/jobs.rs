//! Submitting, listing and cancelling jobs.

use crate::reply::{Asker, Outcome, body, ok};
use crate::{
    files::{deposit, file},
    streams::{events, logs},
};
use axum::{
    Router,
    body::Bytes,
    extract::{Path, Query},
    routing::{get, post},
};
use gridlore_model::{
    SiteName,
    job::{DEFAULT_TIME_LIMIT, Launch, Resources},
    money::Credits,
};
use gridlore_scheduler::{Preference, Wishes};
use gridlore_service::{
    Error, Peer,
    api::{self, Appraise, Cancel, GetJob, ListJobs, Machines, Submit},
    json,
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub const ENDED_LISTED: usize = 200;

pub fn routes() -> Router<Arc<Peer>> {
    let one = async |asker: Asker, Path(id)| {
        ok(&json::job(&asker.look_up(GetJob { id, wait: false }).await?))
    };
    let cancel = async |asker: Asker, Path(id)| ok(&json::job(&asker.look_up(Cancel(id)).await?));
    Router::new()
        .route("/jobs", get(list).post(submit))
        .route("/jobs/{id}", get(one))
        .route("/jobs/{id}/cancel", post(cancel))
        .route("/jobs/{id}/logs", get(logs))
        .route("/jobs/{id}/file", get(file))
        .route("/events", get(events))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listing {
    ended: Option<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Job {
    command: Vec<String>,
    #[serde(rename = "where")]
    condition: Option<String>,
    machines: Option<u32>,
    span_sites: bool,
    cores: Option<std::num::NonZeroU32>,
    memory: Option<std::num::NonZeroU64>,
    gpus: u32,
    disk: u64,
    time_limit: Option<u32>,
    deadline: Option<u32>,
    budget: Option<f64>,
    prefer: Option<String>,
    array: Option<u32>,
    retries: u32,
    env: BTreeMap<String, String>,
    image: Option<String>,
    data: Vec<String>,
    checkpoint: Option<String>,
    home: Option<SiteName>,
    files: BTreeMap<String, String>,
    outputs: Vec<String>,
    dry_run: bool,
}

pub fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

async fn submit(asker: Asker, bytes: Bytes) -> Outcome {
    let job: Job = body(&bytes)?;
    let prefer = job
        .prefer
        .as_deref()
        .map(str::parse::<Preference>)
        .transpose()
        .map_err(Error::bad_input)?;
    let wishes = Wishes {
        prefer,
        deadline: job.deadline.map(seconds),
        budget: job.budget.map(Credits::new).transpose().map_err(Error::bad_input)?,
        is_interactive: false,
    };
    let inputs = deposit(&asker, &job.home, job.files).await?;
    let launch = Launch {
        command: job.command,
        environment: job.env.into_iter().collect(),
        inputs,
        outputs: job.outputs,
        image: job.image.filter(|image| !image.is_empty()),
        checkpoint: job.checkpoint,
        data: job.data,
        ..Launch::default()
    };
    let machines = Machines::Alike {
        condition: job.condition,
        count: job.machines.unwrap_or(1),
        may_span: job.span_sites,
        features: Vec::new(),
    };
    let (resources, limit) = (
        Resources {
            cores: job.cores.map(Into::into),
            memory: job.memory.map(Into::into),
            gpus: job.gpus,
            disk: job.disk,
            exclusive: false,
        },
        job.time_limit.map_or(DEFAULT_TIME_LIMIT, seconds),
    );
    let request = Submit {
        home: job.home,
        wishes,
        array: job.array,
        retries: job.retries,
        ..Submit::plain(machines, resources, limit, launch)
    };
    if job.dry_run {
        let answer = asker.call(Appraise(request)).await?;
        return ok(
            &json!({ "offers": answer.offers.iter().map(|offer| json::offer(offer, limit)).collect::<Value>(), "warnings": answer.notes }),
        );
    }
    let submitted = asker.call(request).await?;
    ok(&json!({ "id": submitted.id.to_string(), "warnings": submitted.notes }))
}

async fn list(asker: Asker, Query(options): Query<Listing>) -> Outcome {
    let api::Jobs { jobs, gaps } =
        asker.call(ListJobs { most_ended: options.ended.unwrap_or(ENDED_LISTED) }).await?;
    ok(
        &json!({ "complete": gaps.is_empty(), "jobs": jobs.iter().map(json::job).collect::<Value>() }),
    )
}
