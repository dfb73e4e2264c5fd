//! Requests about workflows.

use gridlore_model::{
    SiteName, UserName,
    job::{JobId, Tree},
    money::Credits,
};
use gridlore_workflow::{Needs, Terrain, Workflow};
use serde::{Deserialize, Serialize};
use std::time::SystemTime;

/// Asks which sites could run some kinds of task. Each comes with a task's name, and how many there are.
#[derive(Serialize, Deserialize)]
pub struct Survey(pub Vec<(Needs, String, usize)>);

#[derive(Debug, Serialize, Deserialize)]
pub struct Surveyed(pub Terrain);

#[derive(Serialize, Deserialize)]
pub struct StartWorkflow {
    pub workflow: Workflow,
    /// All that it reads of the user's folder.
    pub inputs: Option<Tree>,
    /// An earlier run, whose finished tasks count if they are unchanged.
    pub resumes: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GetWorkflow {
    pub id: String,
    pub with_tasks: bool,
    /// Waits a moment for it to end.
    pub wait: bool,
}

/// The whole, or with `ID/TASK` one task.
#[derive(Serialize, Deserialize)]
pub struct CancelWorkflow(pub String);

#[derive(Serialize, Deserialize)]
pub struct ListWorkflows;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkflowStatus {
    pub id: String,
    pub name: String,
    pub user: UserName,
    pub state: String,
    pub reason: Option<String>,
    /// How many tasks are in each state.
    pub counts: std::collections::BTreeMap<String, usize>,
    pub submitted: SystemTime,
    pub expected_end: Option<SystemTime>,
    pub ended: Option<SystemTime>,
    pub cost: Credits,
    /// How often it has been planned.
    pub plans: u32,
    pub tasks: Vec<TaskStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskStatus {
    pub name: String,
    pub state: String,
    pub reason: Option<String>,
    /// Its last.
    pub job: Option<JobId>,
    /// Where it ran, or is planned to.
    pub site: Option<SiteName>,
    pub times: [Option<SystemTime>; 2],
    /// How many jobs it has had.
    pub jobs: u32,
}

/// Splits `lyon-w3` or `lyon-w3/align.a` into the site, the number and the task. `w3` will do.
pub fn workflow_id(text: &str) -> Option<(Option<&str>, u64, Option<&str>)> {
    let (id, task) =
        text.trim().split_once('/').map_or((text.trim(), None), |(id, task)| (id, Some(task)));
    let (site, number) =
        id.rsplit_once('-').map_or((None, id), |(site, number)| (Some(site), number));
    Some((site, number.strip_prefix('w')?.parse().ok()?, task))
}
