//! Workflows.

use crate::reply::{Asker, Outcome, body, ok};
use crate::{
    files::{deposit, file},
    jobs::seconds,
};
use axum::{
    Router,
    body::Bytes,
    extract::Path,
    routing::{get, post},
};
use gridlore_formats::Source;
use gridlore_model::money::Credits;
use gridlore_service::{
    Error, Peer,
    api::{CancelWorkflow, GetWorkflow, ListWorkflows, StartWorkflow},
    json,
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};

pub fn routes() -> Router<Arc<Peer>> {
    let list = async |asker: Asker| {
        let all = asker.call(ListWorkflows).await?;
        ok(&json!({ "workflows": all.iter().map(json::workflow).collect::<Value>() }))
    };
    let one = async |asker: Asker, Path(id)| {
        ok(&json::workflow(
            &asker.look_up(GetWorkflow { id, with_tasks: true, wait: false }).await?,
        ))
    };
    let cancel = async |asker: Asker, Path(id)| {
        ok(&json::workflow(&asker.look_up(CancelWorkflow(id)).await?))
    };
    Router::new()
        .route("/workflows", get(list).post(start))
        .route("/workflows/{id}", get(one))
        .route("/workflows/{id}/cancel", post(cancel))
        .route("/workflows/{id}/file", get(file))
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
