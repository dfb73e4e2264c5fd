//! The terms on which a site runs jobs, and its admin's changes to them.

use crate::{
    Caller, Error, Peer, Result,
    api::{SetBanned, SetDrained, SetGuests},
    settings::{self, GuestNetwork, Settings},
};
use gridlore_discovery::Content;
use gridlore_formats::host;
use gridlore_model::{
    hostlist,
    policy::{Guests, JobPolicy, Runners},
    text::suggestion,
};
use gridlore_scheduler::{Event, Inventory, LocalTerms};
use std::{collections::BTreeSet, sync::Arc};

/// The machines of some host lists.
pub fn expand(lists: &[String]) -> Result<Vec<String>, String> {
    let all: Result<Vec<_>, _> = lists.iter().map(|list| hostlist::expand(list)).collect();
    all.map(|all| all.concat()).map_err(|error| error.to_string())
}

impl Peer {
    /// What other sites are told.
    pub(crate) fn policy(&self) -> JobPolicy {
        let Settings { jobs, slurm, network, owner, .. } = &*self.settings.borrow();
        let guests = match slurm {
            Some(slurm) => slurm.users.iter().map(|user| user.who.clone()).collect(),
            None if jobs.stand_in || self.executor.confinement().is_ok() => jobs.guests.clone(),
            None => Vec::new(),
        };
        JobPolicy {
            guests,
            lists_own_users: slurm.is_some(),
            banned: jobs.banned.clone(),
            pause: self.owner.pause(),
            prices: crate::lock(&self.prices).clone(),
            kept_gpus: owner
                .keep_gpus
                .iter()
                .filter(|number| {
                    self.executor.gpus.is_empty() || **number < self.executor.gpus.len()
                })
                .collect::<BTreeSet<_>>()
                .len() as u32,
            runners: if network.client {
                Runners::None
            } else if jobs.stand_in || slurm.is_some() {
                Runners::All
            } else {
                Runners::Host(host::name().into())
            },
            limits: jobs.limits(),
            runs_images: self.executor.apptainer.is_some(),
        }
    }

    pub(crate) async fn update_inventory(&self, content: &Content) {
        let settings = self.settings.borrow().clone();
        let out_of_use =
            self.cluster.iter().flat_map(|cluster| cluster.out_of_use(&content.shapes));
        let terms = LocalTerms {
            withheld: self.owner.withheld(),
            price_pace: settings.prices.pace(),
            credit: settings.credit.resolved(),
            kept_gpus: self.kept_gpus(&content.shapes),
            evicts_guests: self.owner.grace().is_some(),
            is_open_to_guests: settings.jobs.guest_network == GuestNetwork::Host,
            guest_share: settings.jobs.guest_share,
            favours_own_users: settings.jobs.own_first,
            drained: settings.jobs.drained.iter().map(Into::into).chain(out_of_use).collect(),
            delegated: settings
                .slurm
                .as_ref()
                .map(|slurm| slurm.max_queued.map_or(100, Into::into)),
        };
        let (shapes, policy, queueing) =
            (content.shapes.clone(), content.policy.clone(), settings.scheduler.resolved());
        let inventory = Inventory { shapes, policy, queueing, terms };
        self.outline.send_modify(|outline| outline.inventory = inventory.clone());
        self.scheduling.handle(Event::Inventory(inventory)).await;
    }

    /// Changes the lists in `site.toml`, and puts them into force.
    async fn amend(
        self: &Arc<Self>,
        change: impl FnOnce(&Self) -> Result<Settings> + Send + 'static,
    ) -> Result<settings::Jobs> {
        let jobs = {
            let _one_at_a_time = self.knowledge.lock().await;
            let jobs = self.blocking(change).await?.jobs;
            self.settings.send_modify(|Settings { jobs: own, .. }| {
                (own.guests, own.banned, own.drained) =
                    (jobs.guests.clone(), jobs.banned.clone(), jobs.drained.clone());
            });
            jobs
        };
        self.publish_policy().await.map(|()| jobs)
    }

    pub(crate) async fn set_guests(
        self: &Arc<Self>,
        caller: &Caller,
        change: SetGuests,
    ) -> Result<Vec<Guests>> {
        if let (Err(cause), false) = (
            self.executor.confinement(),
            change.allow.is_empty() || self.settings.borrow().jobs.stand_in,
        ) {
            return Err(Error::failed(format!(
                "this host cannot confine jobs, so it takes no guests: {cause}"
            )));
        }
        let acts = [("allow", change.allow.clone()), ("deny", change.deny.clone())];
        let jobs = self.amend(move |peer| peer.site.set_guests(change)).await?;
        acts.iter()
            .filter(|(_, who)| !who.is_empty())
            .for_each(|(act, who)| self.audit.act(caller, act, who));
        Ok(jobs.guests)
    }

    pub(crate) async fn set_banned(
        self: &Arc<Self>,
        caller: &Caller,
        SetBanned(who, is_banned): SetBanned,
    ) -> Result<Vec<Guests>> {
        let named = who.clone();
        let change = move |peer: &Self| {
            let mut banned = Settings::read(&peer.site.folder)?.jobs.banned;
            if let Some(free) = named.iter().find(|one| !is_banned && !banned.contains(one)) {
                return Err(Error::bad_input(format!("`{free}` is not among the bans")));
            }
            banned.retain(|one| !named.contains(one));
            banned.extend(named.into_iter().filter(|_| is_banned));
            let list: Vec<_> = banned.iter().map(Guests::to_string).collect();
            settings::change(&peer.site.folder, &settings::one("jobs", "banned", list))
        };
        let jobs = self.amend(change).await?;
        self.audit.act(caller, if is_banned { "ban" } else { "unban" }, &who);
        Ok(jobs.banned)
    }

    pub(crate) async fn set_drained(
        self: &Arc<Self>,
        caller: &Caller,
        SetDrained(lists, is_drained): SetDrained,
    ) -> Result<Vec<String>> {
        let (named, shapes) = (
            expand(&lists).map_err(Error::bad_input)?,
            self.outline.borrow().inventory.shapes.clone(),
        );
        let known: BTreeSet<&str> =
            shapes.iter().flat_map(|shape| &shape.names).map(|name| name.as_str()).collect();
        if let Some(unknown) = named.iter().find(|name| {
            !known.contains(name.as_str()) && !self.settings.borrow().jobs.drained.contains(name)
        }) {
            let hint = suggestion(unknown, known);
            return Err(Error::bad_input(format!("this site has no machine {unknown:?}{hint}")));
        }
        let change = move |peer: &Self| {
            let mut drained = BTreeSet::from_iter(Settings::read(&peer.site.folder)?.jobs.drained);
            named.into_iter().for_each(|name| {
                _ = if is_drained { drained.insert(name) } else { drained.remove(&name) }
            });
            let list = hostlist::fold(drained.iter().map(String::as_str));
            settings::change(&peer.site.folder, &settings::one("jobs", "drained", list))
        };
        let jobs = self.amend(change).await?;
        self.audit.act(caller, if is_drained { "drain" } else { "undrain" }, &lists);
        Ok(hostlist::fold(jobs.drained.iter().map(String::as_str)))
    }
}
