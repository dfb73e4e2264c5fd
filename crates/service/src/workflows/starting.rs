//! Checks a new workflow, takes over what an earlier run has finished, and files it.

use super::progress::{Charter, Record, State, Summary};
use super::{CHARTERS, STEPS, SUMMARIES, step_key};
use crate::{
    Caller, Error, Peer, Result,
    api::{GetWorkflow, StartWorkflow, Survey, WorkflowStatus},
    database::{Batch, key},
    lock,
};
use gridlore_files::Manifest;
use gridlore_model::{codec, money::Credits};
use gridlore_workflow::{Graph, Workflow};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::SystemTime,
};

const MAX_RUNNING: usize = 1000;

/// Ended ones are forgotten past so many, the oldest first.
const MAX_KEPT: usize = 1000;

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
    pub(crate) async fn start_workflow(
        self: &Arc<Self>,
        caller: &Caller,
        StartWorkflow { workflow, inputs, resumes }: StartWorkflow,
    ) -> Result<WorkflowStatus> {
        let (graph, user) = (workflow.graph().map_err(Error::bad_input)?, caller.user.clone());
        let kinds = workflow.kinds();
        let terrain = self.survey(caller, Survey(kinds.clone())).await?.0;
        for (rates, (needs, task, _)) in terrain.rates.iter().zip(kinds) {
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
}
