//! Jobs and workflows, their logs and their files.

use crate::reply::{Asker, Failure, Outcome, body, ok};
use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Path, Query},
    http::header,
    response::IntoResponse,
    routing::{get, post},
};
use futures::{StreamExt, stream};
use gridlore_files::{Entry, Kind, Manifest};
use gridlore_formats::Source;
use gridlore_model::{
    SiteName,
    job::{Chunk, DEFAULT_TIME_LIMIT, Launch, Resources, Tree},
    money::Credits,
};
use gridlore_scheduler::{Preference, Wishes};
use gridlore_service::{
    Error, Peer,
    api::{
        self, Appraise, Bring, Cancel, CancelWorkflow, Cursor, Deposit, GetJob, GetWorkflow,
        ListFiles, ListJobs, ListOutputs, ListWorkflows, Machines, ReadChunks, ReadOutput,
        StartWorkflow, Submit,
    },
    json,
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

const ENDED_LISTED: usize = 200;
const KEEP_ALIVE: Duration = Duration::from_secs(5);

pub fn routes() -> Router<Arc<Peer>> {
    Router::new()
        .route("/jobs", get(list).post(submit))
        .route("/jobs/{id}", get(async |asker: Asker, Path(id)| ok(&json::job(&asker.call(GetJob { id, wait: false }).await.map_err(Failure::of_lookup)?))))
        .route("/jobs/{id}/cancel", post(async |asker: Asker, Path(id)| ok(&json::job(&asker.call(Cancel(id)).await.map_err(Failure::of_lookup)?))))
        .route("/jobs/{id}/logs", get(logs))
        .route("/jobs/{id}/file", get(file))
        .route("/events", get(events))
        .route("/workflows", get(async |asker: Asker| ok(&json!({ "workflows": asker.call(ListWorkflows).await?.iter().map(json::workflow).collect::<Value>() }))).post(start))
        .route("/workflows/{id}", get(async |asker: Asker, Path(id)| ok(&json::workflow(&asker.call(GetWorkflow { id, with_tasks: true, wait: false }).await.map_err(Failure::of_lookup)?))))
        .route("/workflows/{id}/cancel", post(async |asker: Asker, Path(id)| ok(&json::workflow(&asker.call(CancelWorkflow(id)).await.map_err(Failure::of_lookup)?))))
        .route("/workflows/{id}/file", get(file))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    follow: bool,
    stream: Option<String>,
    path: String,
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

fn seconds(seconds: u32) -> Duration {
    Duration::from_secs(seconds.into())
}

/// Puts text files into the store of a home.
async fn deposit(
    asker: &Asker,
    home: &Option<SiteName>,
    files: BTreeMap<String, String>,
) -> Result<Option<Tree>, Error> {
    let (mut bodies, mut entries) = (Vec::new(), Vec::new());
    let mut keep = |_, bytes: &[u8]| {
        bodies.push(bytes.to_vec());
        Ok(())
    };
    for (path, text) in files {
        let chunks = gridlore_files::cut(text.as_bytes(), &mut Vec::new(), &mut keep)
            .map_err(Error::failed)?;
        entries.push(Entry { path, mode: 0o755, kind: Kind::File(chunks), modified: None });
    }
    let tree = (!entries.is_empty())
        .then(|| gridlore_files::seal(entries, &mut keep))
        .transpose()
        .map_err(Error::bad_input)?;
    for bytes in bodies {
        asker.call(Deposit(home.clone(), vec![bytes.into()])).await?;
    }
    Ok(tree)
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewWorkflow {
    toml: String,
    #[serde(default)]
    files: BTreeMap<String, String>,
    deadline: Option<u32>,
    budget: Option<f64>,
    resume: Option<String>,
}

async fn start(asker: Asker, bytes: Bytes) -> Outcome {
    let NewWorkflow { toml, files, deadline, budget, resume } = body(&bytes)?;
    let mut workflow = tokio::task::block_in_place(|| {
        gridlore_workflow::file::read(&Source::new("workflow.toml", toml))
    })
    .map_err(Error::from)?;
    (workflow.deadline, workflow.budget) =
        (deadline.map(seconds), budget.map(Credits::new).transpose().map_err(Error::bad_input)?);
    let inputs = deposit(&asker, &Some(asker.peer.name().clone()), files).await?;
    ok(&json::workflow(&asker.call(StartWorkflow { workflow, inputs, resumes: resume }).await?))
}

async fn list(asker: Asker, Query(options): Query<Options>) -> Outcome {
    let api::Jobs { jobs, gaps } =
        asker.call(ListJobs { most_ended: options.ended.unwrap_or(ENDED_LISTED) }).await?;
    ok(
        &json!({ "complete": gaps.is_empty(), "jobs": jobs.iter().map(json::job).collect::<Value>() }),
    )
}

/// If a part cannot be read, the reply breaks off.
async fn logs(
    asker: Asker,
    Path(id): Path<String>,
    Query(Options { follow, stream, .. }): Query<Options>,
) -> Outcome {
    let wanted = match stream.as_deref() {
        None => 0..2,
        Some("stdout") => 0..1,
        Some("stderr") => 1..2,
        Some(_) => Err(Error::bad_input("`stream` is `stdout` or `stderr`"))?,
    };
    asker.call(GetJob { id: id.clone(), wait: false }).await.map_err(Failure::of_lookup)?;
    let parts = stream::try_unfold(
        (asker, id, wanted, Some(Cursor::default())),
        move |(asker, id, wanted, cursor)| async move {
            let Some(cursor) = cursor.filter(|_| asker.is_still_welcome()) else { return Ok(None) };
            let output = asker.call(ReadOutput { id: id.clone(), cursor, follow }).await?;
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

async fn read(asker: Asker, id: String, chunk: Chunk) -> Result<Vec<u8>, Error> {
    Ok(asker
        .call(ReadChunks { id, chunks: vec![chunk] })
        .await?
        .pop()
        .unwrap_or_default()
        .into_vec())
}

async fn file(
    asker: Asker,
    Path(id): Path<String>,
    Query(Options { path, .. }): Query<Options>,
) -> Outcome {
    let path = gridlore_files::relative(path.as_ref())
        .ok_or(Error::bad_input("`path` must be inside the working folder"))?;
    let listed = match api::workflow_id(&id) {
        Some(_) => asker.call(ListOutputs(id.clone())).await,
        None => {
            asker
                .call(ListFiles {
                    id: id.clone(),
                    rank: 0,
                    path: path.clone(),
                    number: fastrand::u64(..),
                })
                .await
        }
    };
    for (_, site, tree) in listed.map_err(Failure::of_lookup)?.trees {
        let (mut done, mut parts) = (Some(0), Vec::new());
        while let Some(from) = done {
            done = asker
                .call(Bring { id: id.clone(), site: site.clone(), tree: tree.clone(), done: from })
                .await?;
        }
        for chunk in &tree.manifest {
            parts.push(read(asker.clone(), id.clone(), *chunk).await?);
        }
        let manifest =
            Manifest::read(&tree, &mut |_| Ok(parts.remove(0))).map_err(Error::failed)?;
        if let Some(Entry { kind: Kind::File(chunks), .. }) =
            manifest.entries.into_iter().find(|entry| entry.path == path)
        {
            let bytes =
                stream::iter(chunks).then(move |chunk| read(asker.clone(), id.clone(), chunk));
            return Ok((
                [(header::CONTENT_TYPE, "application/octet-stream")],
                Body::from_stream(bytes),
            )
                .into_response());
        }
    }
    Err(Failure::missing("it has no such file"))
}

/// A `job` event with each job's status at first, and whenever its state or site changes.
async fn events(asker: Asker) -> Outcome {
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
            let (began, mut text, mut now) =
                (Instant::now(), String::from(":\n\n"), HashMap::new());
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
                    text += &format!("event: job\ndata: {}\n\n", json::job(&job));
                }
                now.insert(job.id, mark);
            }
            Some((Ok::<_, Error>(text), (changes, asker, now, Some(began.elapsed()))))
        },
    );
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], Body::from_stream(events)).into_response())
}
