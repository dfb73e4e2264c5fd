//! Keeps the site's machines, and their state, as Slurm has them.

use super::{
    Cluster,
    commands::{self, Failure},
};
use crate::{Error, Peer, Result, knowledge::Change};
use gridlore_formats::{Source, scontrol};
use gridlore_model::Shape;
use gridlore_scheduler::{Event, Placement};
use smol_str::SmolStr;
use std::{
    collections::BTreeMap,
    sync::{Arc, PoisonError},
    time::Duration,
};

const SOURCE: &str = "slurm";
const EVERY: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The fields that describe a node and do not change with its use.
const LASTING: [&str; 8] =
    ["NodeName", "Arch", "CPUTot", "RealMemory", "TmpDisk", "Gres", "CfgTRES", "AvailableFeatures"];
const OUT_OF_USE: [&str; 6] = ["DOWN", "DRAIN", "FAIL", "FUTURE", "INVAL", "NOT_RESPONDING"];

#[derive(PartialEq)]
pub struct Node {
    pub partitions: Vec<String>,
    pub gpus: u32,
    is_usable: bool,
}

pub type Nodes = BTreeMap<SmolStr, Node>;

impl Cluster {
    /// All of Slurm's, published or not. `None` until Slurm has answered.
    pub(super) fn nodes(&self) -> Option<Arc<Nodes>> {
        self.nodes.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The described machines that Slurm does not have, or starts nothing on.
    pub(crate) fn out_of_use(&self, shapes: &[Shape]) -> Vec<SmolStr> {
        let Some(nodes) = self.nodes() else { return Vec::new() };
        let names = shapes.iter().flat_map(|shape| &shape.names);
        names.filter(|name| !nodes.get(*name).is_some_and(|node| node.is_usable)).cloned().collect()
    }
}

impl Peer {
    /// `described` is what was last loaded.
    async fn read_nodes(self: &Arc<Self>, cluster: &Cluster, described: &mut String) -> Result<()> {
        let listing = commands::run("scontrol", ["--oneliner", "--all", "show", "node"]).await;
        let listing =
            listing.map_err(|(Failure::Refused(cause) | Failure::Unreachable(cause))| {
                Error::failed(cause)
            })?;
        let (mut text, mut nodes, mut used) = (String::new(), Nodes::new(), Vec::new());
        for record in scontrol::records(&listing, "NodeName") {
            let published: Vec<&str> = record
                .list("Partitions")
                .filter(|name| cluster.settings.partitions.iter().any(|own| own == name))
                .collect();
            let (name, state) = (SmolStr::from(record.get("NodeName")), record.get("State"));
            if !published.is_empty() {
                text.extend(LASTING.map(|field| format!("{field}={} ", record.get(field))));
                text += &format!("Partitions={}\n", published.join(","));
                used.push(Placement {
                    disk: 0,
                    is_open: false,
                    machine: name.clone(),
                    group: SmolStr::default(),
                    cores: record.get("CPUAlloc").parse().unwrap_or(0),
                    memory: record.get("AllocMem").parse().ok().map(|mib: u64| mib << 20),
                    gpus: u128::MAX
                        .checked_shr(
                            128 - record.tracked_gpus("AllocTRES").unwrap_or(0_u32).min(128),
                        )
                        .unwrap_or(0),
                });
            }
            let is_out =
                state.split('+').any(|flag| OUT_OF_USE.iter().any(|out| flag.starts_with(out)));
            let partitions = record.list("Partitions").map(Into::into).collect();
            nodes.insert(
                name,
                Node {
                    partitions,
                    gpus: record.gpus(),
                    is_usable: !is_out && !published.is_empty(),
                },
            );
        }
        if text.is_empty() {
            return Err(Error::failed(format!(
                "no node is in the partitions {:?}",
                cluster.settings.partitions
            )));
        }
        let has_changed = cluster.nodes().is_none_or(|known| *known != nodes);
        *cluster.nodes.write().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(nodes));
        if text != *described {
            self.change_knowledge(Change::Load(vec![Source::new(SOURCE, text.clone())])).await?;
            *described = text;
        } else if has_changed {
            self.update_inventory(&self.knowledge.lock().await.content).await;
        }
        self.scheduling.handle(Event::Occupancy(used)).await;
        Ok(())
    }

    pub(super) async fn follow_nodes(self: &Arc<Self>, cluster: &Cluster) -> Result<()> {
        let mut described = String::new();
        loop {
            let outcome = self.read_nodes(cluster, &mut described).await;
            let trouble = outcome
                .as_ref()
                .err()
                .map(|error| format!("Slurm's nodes cannot be read: {error}"));
            trouble.iter().for_each(|trouble| tracing::warn!("{trouble}"));
            cluster.troubles()[0] = trouble;
            tokio::time::sleep(if outcome.is_ok() { EVERY } else { AFTER_FAILURE }).await;
        }
    }
}
