//! A workflow as it is run: its fan-outs expanded, and its files traced to the tasks that make them.

use crate::{Graph, Node};
use gridlore_model::{job::Resources, money::Credits};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A task that says nothing of its run time is taken to need this share of its limit.
const USUAL_SHARE: f64 = 1.0 / 60.0;

/// What the tasks of one kind ask of a site.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Needs {
    /// For each task of a step, its condition and its number of machines.
    pub groups: Vec<(Option<String>, u32)>,
    pub may_span: bool,
    pub resources: Resources,
    pub limit: Duration,
    pub image: Option<String>,
    pub data: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
}

/// One job: a task, or several that run at the same time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub tasks: Vec<Task>,
    /// Its place among the workflow's needs.
    pub kind: usize,
    /// Steps of one table share it, and are expected to take alike.
    pub family: usize,
    /// Each path, and the step that makes it. `None` is the user's folder.
    pub inputs: Vec<(String, Option<usize>)>,
    /// The folders that it reads and other tasks write into. What the user has there goes along too.
    pub folders: Vec<String>,
    pub after: Vec<usize>,
    pub outputs: Vec<String>,
    /// The outputs that go back to the user.
    pub results: Vec<String>,
    pub retries: u32,
    pub estimate: Option<Duration>,
    /// Of its outputs together.
    pub size: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workflow {
    pub name: String,
    pub needs: Vec<Needs>,
    pub steps: Vec<Step>,
    /// Between sites, in bytes a second.
    pub bandwidth: f64,
    pub deadline: Option<Duration>,
    pub budget: Option<Credits>,
}

impl Step {
    pub fn name(&self) -> String {
        self.tasks.iter().map(|task| &*task.name).collect::<Vec<_>>().join("+")
    }

    pub fn makers(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().filter_map(|(_, maker)| *maker)
    }
}

impl Workflow {
    /// What must be in the user's folder, with a step that reads it.
    pub fn sources(&self) -> std::collections::BTreeMap<&str, &Step> {
        let all = self
            .steps
            .iter()
            .rev()
            .flat_map(|step| step.inputs.iter().map(move |input| (input, step)));
        all.filter(|((_, maker), _)| maker.is_none())
            .map(|((path, _), step)| (&**path, step))
            .collect()
    }

    /// Each of its needs, with a task that has them and how many do.
    pub fn kinds(&self) -> Vec<(Needs, String, usize)> {
        let mut kinds: Vec<_> =
            self.needs.iter().map(|needs| (needs.clone(), String::new(), 0)).collect();
        for step in &self.steps {
            let (_, name, count) = &mut kinds[step.kind];
            if *count == 0 {
                *name = step.name();
            }
            *count += 1;
        }
        kinds
    }

    pub fn estimate(&self, step: &Step) -> f64 {
        step.estimate.map_or(self.needs[step.kind].limit.as_secs_f64() * USUAL_SHARE, |time| {
            time.as_secs_f64()
        })
    }

    /// Going by its own estimates. It also checks what has come from another process.
    pub fn graph(&self) -> Result<Graph, String> {
        let is_sound = |step: &Step| {
            step.makers()
                .chain(step.after.iter().copied())
                .chain([step.family])
                .all(|other| other < self.steps.len())
                && self
                    .needs
                    .get(step.kind)
                    .is_some_and(|needs| needs.groups.len() == step.tasks.len())
                && !step.tasks.is_empty()
                && step.tasks.iter().all(|task| !task.command.is_empty())
        };
        if !self.steps.iter().all(is_sound) || !self.bandwidth.is_normal() || self.bandwidth < 0.0 {
            return Err("the workflow is not valid".into());
        }
        let share = |maker: usize| {
            self.steps[maker].size.unwrap_or(0) as f64
                / self.steps[maker].outputs.len().max(1) as f64
        };
        let node = |step: &Step| Node {
            id: step.name(),
            work: self.estimate(step),
            parents: step
                .makers()
                .map(|maker| (maker, share(maker)))
                .chain(step.after.iter().map(|other| (*other, 0.0)))
                .collect(),
            given: Vec::new(),
            kind: step.kind,
        };
        Graph::new(self.steps.iter().map(node).collect())
    }
}
