//! This site's workflows: starting, keeping and reporting on them. Each has an engine while it runs.

mod engine;
mod jobs;
mod planning;
mod progress;
mod starting;
mod terrain;

use crate::{
    Caller, Error, Peer, Result,
    api::{CancelWorkflow, GetWorkflow, Outputs, WorkflowStatus, workflow_id},
    database::{Batch, Table, key},
    lock,
};
use gridlore_model::{UserName, job::Tree};
use progress::{Charter, Progress, Record, State, Summary};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};
use tokio::sync::{Notify, watch};

const CHARTERS: Table<Charter> = Table::new("workflows");
const SUMMARIES: Table<Summary> = Table::new("workflow summaries");
const STEPS: Table<Record> = Table::new("workflow steps");
const CROWD: usize = 8;
const WAIT: Duration = Duration::from_millis(500);

pub struct Shared {
    progress: Mutex<Progress>,
    wake: Notify,
    has_ended: watch::Sender<bool>,
    saving: tokio::sync::Mutex<()>,
}

/// Those that are running.
#[derive(Default)]
pub struct Workflows(Mutex<BTreeMap<u64, Arc<Shared>>>);

impl Workflows {
    /// Every engine looks at each change to the site's jobs, so where there are many they look less often.
    async fn take_turns(&self) {
        let crowd = lock(&self.0).len().saturating_sub(CROWD) as u32;
        if crowd > 0 {
            tokio::time::sleep(Duration::from_millis(1) * crowd).await;
        }
    }
}

fn step_key(number: u64, step: usize) -> String {
    format!("{}/{step:06}", key(number))
}

impl Peer {
    fn load_workflow(&self, number: u64) -> Result<Option<Arc<Shared>>> {
        let database = &self.site.database;
        if let Some(running) = lock(&self.workflows.0).get(&number) {
            return Ok(Some(running.clone()));
        }
        let Some((charter, summary)) =
            database.get(&CHARTERS, &key(number))?.zip(database.get(&SUMMARIES, &key(number))?)
        else {
            return Ok(None);
        };
        let (graph, has_ended) =
            (charter.workflow.graph().map_err(Error::failed)?, summary.ended.is_some());
        let records = database
            .page(&STEPS, &key(number), graph.nodes.len())?
            .into_iter()
            .map(|(_, record)| record)
            .collect();
        let (progress, (wake, saving)) =
            (Mutex::new(Progress::new(charter, graph, records, summary)), Default::default());
        Ok(Some(Arc::new(Shared {
            progress,
            wake,
            has_ended: watch::Sender::new(has_ended),
            saving,
        })))
    }

    fn run_workflow(self: &Arc<Self>, number: u64) -> Result<()> {
        if let Some(shared) = self.load_workflow(number)? {
            lock(&self.workflows.0).insert(number, shared.clone());
            tokio::spawn(engine::Engine::run(self.clone(), number, shared));
        }
        Ok(())
    }

    pub(crate) fn resume_workflows(self: &Arc<Self>) -> Result<()> {
        let all = self
            .site
            .database
            .all(&SUMMARIES)?
            .into_iter()
            .filter(|(_, summary)| summary.ended.is_none());
        all.filter_map(|(key, _)| key.parse().ok()).try_for_each(|number| self.run_workflow(number))
    }

    /// Saves what has changed, and then cancels the jobs that were given up. Says whether the workflow has ended.
    async fn save_workflow(self: &Arc<Self>, number: u64, shared: &Shared) -> bool {
        let (_turn, mut batch) = (shared.saving.lock().await, Batch::default());
        let (unsaved, abandoned, is_over) = {
            let progress = &mut *lock(&shared.progress);
            let is_over = progress.waiting == 0 && progress.open.is_empty();
            if !is_over && progress.unsaved.is_empty() && progress.abandoned.is_empty() {
                return false;
            } else if is_over && progress.abandoned.is_empty() {
                let summary = &mut progress.summary;
                (summary.ended, summary.expected_end, summary.reason) =
                    (summary.ended.or(Some(SystemTime::now())), None, None);
            }
            if is_over {
                batch.set(&SUMMARIES, key(number), Some(&progress.status(self.name(), false)));
            }
            progress.unsaved.iter().for_each(|step| {
                _ = batch.set(&STEPS, step_key(number, *step), Some(&progress.records[*step]))
            });
            (
                std::mem::take(&mut progress.unsaved),
                std::mem::take(&mut progress.abandoned),
                progress.summary.ended.is_some(),
            )
        };
        if let Err(error) = self.blocking(move |peer| peer.site.database.commit(&batch)).await {
            tracing::warn!("{error}");
            let mut progress = lock(&shared.progress);
            progress.unsaved.extend(unsaved);
            progress.abandoned.extend(abandoned);
            return false;
        }
        if !abandoned.is_empty() {
            self.cancel_jobs(abandoned).await;
            shared.wake.notify_one();
        } else if is_over {
            lock(&self.workflows.0).remove(&number);
            shared.has_ended.send_replace(true);
        }
        is_over
    }

    /// With its number, and the step that the id names if it names one.
    async fn workflow(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> Result<(u64, Arc<Shared>, Option<usize>)> {
        let unknown = || {
            Error::bad_input(format!(
                "there is no workflow {id:?} of yours; `gridlore workflow list` lists them"
            ))
        };
        let (_, number, task) = workflow_id(id)
            .filter(|(site, ..)| site.is_none_or(|site| site == self.name().as_str()))
            .ok_or_else(unknown)?;
        let shared =
            self.blocking(move |peer| peer.load_workflow(number)).await?.ok_or_else(unknown)?;
        let charter = Some(lock(&shared.progress).charter.clone())
            .filter(|charter| caller.may_see(&charter.user))
            .ok_or_else(unknown)?;
        let steps = &charter.workflow.steps;
        let place = |name: &str| {
            let names = steps.iter().flat_map(|step| &step.tasks).map(|task| &*task.name);
            steps
                .iter()
                .position(|step| step.tasks.iter().any(|task| task.name == name))
                .ok_or_else(|| {
                    let hint = gridlore_model::text::suggestion(name, names);
                    Error::bad_input(format!("the workflow has no task {name:?}{hint}"))
                })
        };
        Ok((number, shared, task.map(place).transpose()?))
    }

    /// An id that names a task gives only that task.
    pub(crate) async fn get_workflow(
        self: &Arc<Self>,
        caller: &Caller,
        GetWorkflow { id, with_tasks, wait }: GetWorkflow,
    ) -> Result<WorkflowStatus> {
        let (_, shared, step) = self.workflow(caller, &id).await?;
        if wait {
            let _ = tokio::time::timeout(
                WAIT,
                shared.has_ended.subscribe().wait_for(|has_ended| *has_ended),
            )
            .await;
        }
        let mut status = lock(&shared.progress).status(self.name(), with_tasks || step.is_some());
        if let Some((.., Some(name))) = workflow_id(&id) {
            status.tasks.retain(|task| task.name == name);
        }
        Ok(status)
    }

    pub(crate) async fn cancel_workflow(
        self: &Arc<Self>,
        caller: &Caller,
        CancelWorkflow(id): CancelWorkflow,
    ) -> Result<WorkflowStatus> {
        let (number, shared, step) = self.workflow(caller, &id).await?;
        lock(&shared.progress).cancel(step);
        self.save_workflow(number, &shared).await;
        shared.wake.notify_one();
        self.get_workflow(caller, GetWorkflow { id, with_tasks: false, wait: step.is_none() }).await
    }

    pub(crate) async fn list_workflows(
        self: &Arc<Self>,
        caller: &Caller,
    ) -> Result<Vec<WorkflowStatus>> {
        let (all, running) = (
            self.blocking(|peer| peer.site.database.all(&SUMMARIES)).await?,
            lock(&self.workflows.0).clone(),
        );
        let current = |(key, saved): (String, Summary)| {
            key.parse()
                .ok()
                .and_then(|number| running.get(&number))
                .map_or(saved, |shared| lock(&shared.progress).status(self.name(), false))
        };
        Ok(all
            .into_iter()
            .filter(|(_, summary)| caller.may_see(&summary.user))
            .map(current)
            .collect())
    }

    pub(crate) async fn workflow_owner(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> Result<UserName> {
        let (_, number, _) = workflow_id(id).unwrap_or_default();
        match self
            .site
            .database
            .get(&SUMMARIES, &key(number))?
            .filter(|summary| caller.may_see(&summary.user))
        {
            Some(summary) => Ok(summary.user),
            None => Ok(lock(&self.workflow(caller, id).await?.1.progress).charter.user.clone()),
        }
    }

    /// The results that there are so far, or all the outputs of one task.
    pub(crate) async fn workflow_outputs(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
    ) -> Result<Outputs> {
        let ((_, shared, only), mut outputs) =
            (self.workflow(caller, id).await?, Outputs::default());
        let progress = lock(&shared.progress);
        for (place, (step, record)) in
            progress.charter.workflow.steps.iter().zip(&progress.records).enumerate()
        {
            let wanted = only
                .map_or(&step.results[..], |only| if only == place { &step.outputs } else { &[] });
            if matches!(record.state, State::Done(_)) {
                let needed = record.made().iter().filter(|loan| {
                    loan.paths
                        .iter()
                        .any(|path| only.is_some() || wanted.binary_search(path).is_ok())
                });
                outputs
                    .trees
                    .extend(needed.map(|loan| (step.name(), loan.site.clone(), loan.tree.clone())));
                outputs.paths.extend_from_slice(wanted);
            } else {
                outputs.gaps.extend(wanted.first().map(|path| format!("{path} has not been made")));
            }
        }
        Ok(outputs)
    }

    /// What running workflows have in this site's store.
    pub(crate) fn workflow_files(&self) -> Vec<(UserName, Tree)> {
        let own = |shared: &Arc<Shared>| {
            let progress = lock(&shared.progress);
            let here = progress
                .records
                .iter()
                .flat_map(Record::made)
                .filter(|loan| loan.site == *self.name());
            here.map(|loan| &loan.tree)
                .chain(&progress.charter.inputs)
                .map(|tree| (progress.charter.user.clone(), tree.clone()))
                .collect::<Vec<_>>()
        };
        lock(&self.workflows.0).clone().values().flat_map(own).collect()
    }
}
