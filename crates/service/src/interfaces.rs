//! What the interfaces inside the peer's process use, besides the API's requests.

use crate::{
    Caller, Error, ErrorKind, Peer, Result,
    api::Call,
    live::{DEADLINE, Question, Reply},
};
use gridlore_discovery::{Found, Trace};
use gridlore_model::{Expr, SiteName, explain::Clause, topology::Link};
use gridlore_scheduler::{Load, Timetable};
use std::{collections::BTreeMap, sync::Arc};

impl Peer {
    /// As over the socket. It is finished even if its caller leaves.
    pub async fn call<C: Call>(self: &Arc<Self>, caller: &Caller, request: C) -> Result<C::Reply> {
        let (peer, caller, request) = (self.clone(), caller.clone(), request.into());
        let reply = tokio::spawn(async move { peer.route(&caller, request).await })
            .await
            .map_err(Error::failed)?;
        crate::site::decode_reply::<C>(&reply)
    }

    /// Counts changes to this site's jobs.
    pub fn changes(&self) -> tokio::sync::watch::Receiver<u64> {
        self.scheduling.changes.clone()
    }

    pub fn is_directory_open(&self) -> bool {
        self.settings.borrow().ldap.anonymous
    }

    pub async fn expression(&self, text: &str) -> Result<Expr> {
        Ok(Clause::join(&self.resolve(text, &mut Trace::default()).await?.0))
    }

    /// Every shape for which the filter may hold.
    pub async fn shapes(&self, filter: &Expr) -> Found {
        let mut found = self.discovery.find(filter, &mut Trace::default()).await;
        found.coverage = self.qualified(std::mem::take(&mut found.coverage));
        found.rejoin();
        found
    }

    pub async fn loads(
        &self,
        sites: Vec<SiteName>,
        gaps: &mut Vec<String>,
    ) -> BTreeMap<SiteName, Load> {
        let (mut loads, mut silent) = (BTreeMap::new(), Vec::new());
        for (site, reply) in self
            .ask_owners(sites.into_iter().map(|site| (site, Question::Load)).collect(), DEADLINE)
            .await
        {
            if let Some(Reply::Load(load)) = reply {
                _ = loads.insert(site, load)
            } else {
                silent.push(site)
            }
        }
        gaps.extend(crate::live::unanswered(&silent));
        loads
    }

    /// Those that the sites which are up have stated.
    pub async fn links(&self) -> Vec<Link> {
        self.discovery
            .view(&mut Trace::default())
            .await
            .sites()
            .flat_map(|record| record.topology.links.clone())
            .collect()
    }

    /// Only the caller's own jobs are named, or for an admin all that this site may know of.
    pub async fn timetable(&self, caller: &Caller, site: &str) -> Result<Timetable> {
        let site =
            site.parse().ok().filter(|site| self.network.roster().borrow().get(site).is_some());
        let site: SiteName = site.ok_or(Error::bad_input("no member has that name"))?;
        let Some((_, Some(Reply::Timetable(mut table)))) =
            self.ask_owners(vec![(site.clone(), Question::Timetable)], DEADLINE).await.pop()
        else {
            return Err(Error::new(ErrorKind::Unreachable, format!("{site} does not answer")));
        };
        table
            .bookings
            .iter_mut()
            .for_each(|booking| _ = booking.job.take_if(|(_, user)| !caller.may_see(user)));
        Ok(table)
    }
}
