//! What every part of gridlore agrees on: units, names, shapes, the query language and the one
//! matcher. Nothing here does I/O.

pub mod codec;
pub mod explain;
pub mod expr;
pub mod fit;
pub mod hostlist;
pub mod job;
pub mod matcher;
pub mod money;
pub mod names;
pub mod policy;
pub mod query;
pub mod request;
pub mod shape;
pub mod summary;
pub mod term;
pub mod text;
pub mod topology;
pub mod units;
pub mod why;

pub use expr::{Expr, Op, Test};
pub use matcher::{Matcher, Truth};
pub use names::{SiteName, UserName};
pub use shape::{Part, PartKind, Shape, Thing, Value};
pub use term::Term;

/// The wall clock, as the time since 1970.
pub fn wall_clock() -> std::time::Duration {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
