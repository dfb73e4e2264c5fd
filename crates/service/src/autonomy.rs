//! The terms on which a site runs jobs, and its admin's changes to them.

use crate::Peer;
use gridlore_discovery::Content;
use gridlore_formats::host;
use gridlore_model::policy::{JobPolicy, Runners};
use gridlore_scheduler::{Event, Inventory, LocalTerms};

impl Peer {
    /// What other sites are told.
    pub(crate) fn policy(&self) -> JobPolicy {
        let jobs = &self.settings.borrow().jobs;
        let runners = if jobs.stand_in { Runners::All } else { Runners::Host(host::name().into()) };
        let can_host = jobs.stand_in || self.executor.confinement().is_ok();
        JobPolicy {
            guests: if can_host { jobs.guests.clone() } else { Vec::new() },
            lists_own_users: false,
            banned: jobs.banned.clone(),
            runners,
            limits: jobs.limits(),
            runs_images: false,
        }
    }

    pub(crate) async fn update_inventory(&self, content: &Content) {
        let settings = self.settings.borrow().clone();
        let terms = LocalTerms {
            guest_share: settings.jobs.guest_share,
            favours_own_users: settings.jobs.own_first,
            drained: settings.jobs.drained.iter().map(Into::into).collect(),
            delegated: None,
        };
        let (shapes, policy, queueing) =
            (content.shapes.clone(), content.policy.clone(), settings.scheduler.resolved());
        let inventory = Inventory { shapes, policy, queueing, terms };
        self.outline.send_modify(|outline| outline.inventory = inventory.clone());
        self.scheduling.handle(Event::Inventory(inventory)).await;
    }
}
