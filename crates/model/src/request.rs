//! A request for disjoint groups of machines, by how they are connected.

use serde::{Deserialize, Serialize};

pub const MAX_GROUPS: usize = 16;
pub const MAX_REQUEST_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub groups: Vec<Group>,
    pub connections: Vec<Connection>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub machines: u32,
    /// The expression that each machine meets.
    pub condition: String,
    /// Holds between any two machines of the group.
    pub bounds: Bounds,
    /// Where `condition` stands in its file.
    pub line: u32,
}

/// Holds between any machine of one group and any of the other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Connection {
    pub between: [usize; 2],
    pub bounds: Bounds,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    /// At least this many bit/s.
    pub bandwidth: Option<f64>,
    /// At most this many seconds, one way.
    pub latency: Option<f64>,
}

impl Bounds {
    /// The bounds that meet both.
    pub fn and(self, other: Self) -> Self {
        let both = |a: Option<f64>, b: Option<f64>, tighter: fn(f64, f64) -> f64| {
            a.into_iter().chain(b).reduce(tighter)
        };
        Self {
            bandwidth: both(self.bandwidth, other.bandwidth, f64::max),
            latency: both(self.latency, other.latency, f64::min),
        }
    }
}
