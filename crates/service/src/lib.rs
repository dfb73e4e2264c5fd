//! A site and its running peer, behind one typed API. Every interface is a thin layer over [`api`].

pub mod accounts;
pub mod api;
mod audit;
mod autonomy;
mod caller;
mod candidates;
mod checkpoints;
mod cleanup;
mod client;
mod control;
mod database;
mod dispatch;
pub mod doctor;
mod door;
mod environment;
mod error;
mod executor;
mod find;
mod folder;
mod groups;
mod homes;
mod inputs;
mod interfaces;
pub mod json;
mod knowledge;
mod layouts;
mod ledger;
mod listen;
mod live;
mod loans;
mod logs;
mod looking;
mod membership;
mod ontologies;
mod outputs;
mod outside;
mod owner;
mod peer;
mod prices;
mod ranks;
mod routing;
mod runs;
mod scheduling;
mod script;
pub mod settings;
pub mod setup;
mod site;
pub mod slurm;
pub mod sparql;
mod status;
mod submit;
pub mod tes;
mod tokens;
mod transfer;
mod usable;
mod workflows;

pub use caller::Caller;
pub use client::Client;
pub use door::{Door, IDLE, Stream};
pub use error::{Context, Error, ErrorKind, Result};
pub use executor::SUPERVISOR;
pub use folder::Folder;
pub use gridlore_discovery::Found;
pub use peer::{Peer, Running};

/// This program, to start more of it.
fn own_program() -> std::path::PathBuf {
    // After an upgrade the old path names a deleted file.
    std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into())
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
