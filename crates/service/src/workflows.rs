//! This site's workflows: starting, keeping and reporting on them. Each has an engine while it runs.

mod engine;
mod jobs;
mod planning;
mod progress;
mod terrain;

use crate::{
    Error, Peer, Result,
    api::{
        CancelWorkflow, GetWorkflow, Outputs, StartWorkflow, Survey, WorkflowStatus, workflow_id,
    },
    control::Caller,
    database::{Batch, Table, key},
    lock,
};
use gridlore_files::Manifest;
use gridlore_model::{UserName, codec, job::Tree, money::Credits};
use gridlore_workflow::{Graph, Workflow};
use progress::{Charter, Progress, Record, State, Summary};
use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};
use tokio::sync::{Notify, watch};

const CHARTERS: Table<Charter> = Table::new("workflows");
const SUMMARIES: Table<Summary> = Table::new("workflow summaries");
const STEPS: Table<Record> = Table::new("workflow steps");
const MAX_RUNNING: usize = 1000;
/// Ended ones are forgotten past so many, the oldest first.
const MAX_KEPT: usize = 1000;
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

fn step_key(number: u64, step: usize) -> String {
    format!("{}/{step:06}", key(number))
}

fn prints(workflow: &Workflow, graph: &Graph, inputs: &Manifest) -> Result<Vec<([u8; 32], u64)>> {
    let entries: BTreeMap<&str, _> =
        inputs.entries.iter().map(|entry| (&*entry.path, entry)).collect();
    let mut sources = HashMap::new();
    for (path, step) in workflow.sources() {
        let (from, to) = (format!("{path}/"), format!("{path}0"));
        let own = entries.get(path).ok_or_else(|| {
            Error::bad_input(format!("task `{}` reads {path}, which was not sent", step.name()))
        })?;
        let all = Manifest {
            entries: [own]
                .into_iter()
                .chain(entries.range(&*from..&*to).map(|(_, entry)| entry))
                .map(|entry| (*entry).clone())
                .collect(),
        };
        sources.insert(
            path,
            (
                gridlore_files::chunk(&codec::encode(0, &all)).hash,
                all.chunks().map(|chunk| u64::from(chunk.length)).sum::<u64>(),
            ),
        );
    }
    let mut prints = vec![([0; 32], 0); workflow.steps.len()];
    for &place in &graph.order {
        let (step, needs) = (&workflow.steps[place], &workflow.needs[workflow.steps[place].kind]);
        let read: Vec<_> = step
            .inputs
            .iter()
            .map(|(path, maker)| {
                (path, maker.map_or_else(|| sources[&**path], |maker| (prints[maker].0, 0)))
            })
            .collect();
        let after: Vec<_> = step.after.iter().map(|other| prints[*other].0).collect();
        let all = (&step.tasks, &step.outputs, &needs.image, &needs.data, &read, after);
        prints[place] = (
            gridlore_files::chunk(&codec::encode(0, &all)).hash,
            read.iter().map(|(_, (_, bytes))| bytes).sum(),
        );
    }
    Ok(prints)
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
            if is_over && progress.abandoned.is_empty() {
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
                    let hint = gridlore_model::text::did_you_mean(name, names)
                        .map(|hint| format!("; {hint}"));
                    Error::bad_input(format!(
                        "the workflow has no task {name:?}{}",
                        hint.unwrap_or_default()
                    ))
                })
        };
        Ok((number, shared, task.map(place).transpose()?))
    }

    pub(crate) async fn start_workflow(
        self: &Arc<Self>,
        caller: &Caller,
        StartWorkflow { workflow, inputs, resumes }: StartWorkflow,
    ) -> Result<WorkflowStatus> {
        let (graph, user) = (workflow.graph().map_err(Error::bad_input)?, caller.user.clone());
        let terrain = self.survey(caller, Survey(workflow.kinds())).await?.0;
        for (rates, (needs, task, _)) in terrain.rates.iter().zip(workflow.kinds()) {
            let least = rates.iter().flatten().copied().fold(f64::MAX, f64::min)
                * needs.limit.as_secs_f64();
            if let Some(budget) =
                workflow.budget.filter(|budget| budget.number() < least * (1.0 - 1e-9))
            {
                return Err(Error::bad_input(format!(
                    "the budget of {budget} must cover the time limit of task `{task}`, which costs at least {}",
                    Credits::new(least).unwrap_or(Credits::UNLIMITED)
                )));
            }
        }
        let mut manifest = Manifest::default();
        if let Some(tree) = &inputs {
            self.require_stored(user.clone(), tree.clone()).await?;
            manifest = self.manifest_at(self.name(), &user, None, tree).await?;
        }
        let (prints, mut finished) = (prints(&workflow, &graph, &manifest)?, HashMap::new());
        if let Some(id) = resumes {
            let (_, earlier, _) =
                self.workflow(&Caller { is_admin: false, ..caller.clone() }, &id).await?;
            let earlier = lock(&earlier.progress);
            let done = earlier
                .charter
                .prints
                .iter()
                .zip(&earlier.records)
                .filter(|(_, record)| matches!(record.state, State::Done(_)));
            finished.extend(done.map(|(print, record)| {
                (
                    print.0,
                    Record {
                        spent: Credits::ZERO,
                        round: 0,
                        note: Some(format!("it finished in {}", earlier.summary.id)),
                        ..record.clone()
                    },
                )
            }));
        }
        let (_turn, charter) = (
            self.files.turn("workflows").await,
            Charter { user, at: SystemTime::now(), workflow, inputs, prints },
        );
        if lock(&self.workflows.0).len() >= MAX_RUNNING {
            return Err(Error::failed(format!("this site runs {MAX_RUNNING} workflows already")));
        }
        let number = self.blocking(move |peer| peer.file_workflow(&charter, &finished)).await?;
        self.run_workflow(number)?;
        self.get_workflow(
            caller,
            GetWorkflow { id: format!("w{number}"), with_tasks: false, wait: false },
        )
        .await
    }

    fn file_workflow(
        &self,
        charter: &Charter,
        finished: &HashMap<[u8; 32], Record>,
    ) -> Result<u64> {
        let (known, mut batch) = (self.site.database.all(&SUMMARIES)?, Batch::default());
        let number = known.last().and_then(|(key, _)| key.parse().ok()).unwrap_or(0) + 1;
        for (old, summary) in
            known.iter().rev().filter(|(_, summary)| summary.ended.is_some()).skip(MAX_KEPT)
        {
            batch.set(&SUMMARIES, old, None).set(&CHARTERS, old, None);
            (0..summary.counts.values().sum()).for_each(|step| {
                _ = batch.set(&STEPS, step_key(old.parse().unwrap_or(0), step), None)
            });
        }
        for (step, (print, _)) in charter.prints.iter().enumerate() {
            let is_kept = |loan: &gridlore_model::job::Loan| {
                let has_all = |manifest: Manifest| {
                    manifest.chunks().all(|chunk| self.files.store.has(&charter.user, chunk))
                };
                loan.site != *self.name()
                    || self.files.manifest(&charter.user, &loan.tree).is_ok_and(has_all)
            };
            let record = finished.get(print).filter(|record| record.made().iter().all(is_kept));
            batch.set(&STEPS, step_key(number, step), Some(record.unwrap_or(&Record::default())));
        }
        let (reason, counts, expected_end, ended, cost, plans, tasks) = Default::default();
        let (id, name, user) = (
            format!("{}-w{number}", self.name()),
            charter.workflow.name.clone(),
            charter.user.clone(),
        );
        let summary = Summary {
            id,
            name,
            user,
            state: "running".into(),
            reason,
            counts,
            submitted: charter.at,
            expected_end,
            ended,
            cost,
            plans,
            tasks,
        };
        batch.set(&CHARTERS, key(number), Some(charter)).set(
            &SUMMARIES,
            key(number),
            Some(&summary),
        );
        self.site.database.commit(&batch).map(|()| number)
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
