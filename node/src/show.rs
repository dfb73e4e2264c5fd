//! Answers as text for people.

pub mod explanation;
pub mod gantt;
pub mod jobs;
pub mod ledger;
pub mod machines;
pub mod sites;
pub mod table;
pub mod workflows;
