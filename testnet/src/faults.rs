//! Killing, freezing, cutting off and delaying sites.

use crate::{Manifest, Testnet, each, process};
use gridlore_model::SiteName;
use gridlore_service::{Error, Result, api::Impair};
use std::time::Duration;

impl Testnet {
    pub fn kill(&self, sites: &[SiteName]) -> Result<()> {
        process::kill(&sites.iter().map(|site| self.folder(site).lock_file()).collect::<Vec<_>>())
    }

    pub fn pause(&self, sites: &[SiteName], paused: bool) -> Result<()> {
        for site in sites {
            process::pause(
                self.pid(site).ok_or(Error::failed(format!("{site} is not running")))?,
                paused,
            )?;
        }
        if paused { Ok(()) } else { self.impair() }
    }

    /// Cuts these sites off from the others, in place of any earlier partition. None heals it.
    pub fn partition(&mut self, sites: Vec<SiteName>) -> Result<()> {
        self.manifest.partition = sites;
        self.save().and_then(|()| self.impair())
    }

    /// Sets the one-way delay among these sites, or between one and all others, or with none everywhere.
    pub fn delay(&mut self, sites: Vec<SiteName>, delay: Duration) -> Result<()> {
        self.manifest.delays.retain(|(earlier, _)| !sites.is_empty() && *earlier != sites);
        self.manifest.delays.push((sites, delay.as_micros().min(60_000_000) as u64));
        self.save().and_then(|()| self.impair())
    }

    pub(crate) fn impair(&self) -> Result<()> {
        let Manifest { partition, delays, .. } = &self.manifest;
        let between = |a: &SiteName, b: &SiteName| {
            let applies = |sites: &[SiteName]| {
                [a, b].into_iter().filter(|end| sites.contains(end)).count() == sites.len().min(2)
            };
            let delay =
                delays.iter().rfind(|(sites, _)| applies(sites)).map_or(0, |(_, delay)| *delay);
            let is_cut = partition.contains(a) != partition.contains(b);
            (is_cut || delay > 0)
                .then(|| (b.clone(), (!is_cut).then(|| Duration::from_micros(delay))))
        };
        let impairments = |site: &SiteName| {
            Impair(
                self.sites()
                    .iter()
                    .filter(|other| *other != site)
                    .filter_map(|other| between(site, other))
                    .collect(),
            )
        };
        each(&self.awake(), |site| self.client(site).call(impairments(site))).map(drop)
    }
}
