//! Task graphs: reading them, and planning where and when each task runs. No I/O.

mod annealing;
mod balancing;
pub mod file;
mod graph;
mod lists;
mod plan;
pub mod recorded;
mod workflow;

pub use graph::{Graph, MAX_EDGES, MAX_TASKS, Node};
pub use plan::{
    Algorithm, Instance, MAX_PROCESSORS, Plan, Processor, SiteOffer, Slot, Terrain, USUAL_BANDWIDTH,
};
pub use workflow::{Needs, Step, Task, Workflow};
