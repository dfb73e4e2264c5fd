//! How a site says that its fabrics are joined to each other and to the world.

use crate::{SiteName, Term};
use serde::{Deserialize, Serialize};

/// The most links and fabrics that one site may state.
pub const MAX_LINKS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Place {
    Site(SiteName),
    /// A fabric of the site that states the link.
    Fabric(Term),
    /// A network that any site may be linked to.
    Backbone(Term),
}

/// What a link or a fabric carries. `None` is not stated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quality {
    /// In bit/s.
    pub bandwidth: Option<f64>,
    /// One way, in seconds.
    pub latency: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// The stating site, or one of its fabrics.
    pub from: Place,
    pub to: Place,
    pub quality: Quality,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topology {
    pub links: Vec<Link>,
    /// The site and those of its fabrics that state a quality of their own.
    pub places: Vec<(Place, Quality)>,
}
