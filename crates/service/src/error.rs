//! Errors as users see them.

use gridlore_formats::Problem;
use serde::{Deserialize, Serialize};
use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ErrorKind {
    BadInput,
    /// Too little of the federation could be reached to answer.
    Incomplete,
    /// The site's peer is not running, or stopped before it answered.
    PeerDown,
    /// A job's home, or the site that runs it, does not answer now.
    Unreachable,
    Failed,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn bad_input(message: impl Display) -> Self {
        Self::new(ErrorKind::BadInput, message)
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(ErrorKind::Failed, message)
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::bad_input(gridlore_model::text::printable(&problem.to_string()))
    }
}

pub trait Context<T> {
    /// Says what could not be done, in words that follow "cannot".
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::failed(format!("cannot {action}: {cause}")))
    }
}
