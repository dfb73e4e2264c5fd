//! Which sites owe this one an answer, and for how long. Such a site is pinged until it speaks.

use crate::{HEARTBEAT, Message, Time};
use gridlore_model::SiteName;
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

/// A site that has owed an answer for this long is not counted on.
pub const SILENT: Duration = Duration::from_secs(3);
/// The lengths of silence at which tickets are passed over, and reservations moved.
const STAGES: [Duration; 2] = [SILENT, Duration::from_secs(30)];
const FIRST_PING: Duration = Duration::from_secs(1);

struct Debt {
    since: Time,
    ping_at: Time,
    /// Whether it has already let something lapse.
    is_overdue: bool,
    /// How many of [`STAGES`] its silence has reached.
    stage: usize,
}

pub struct Links {
    heartbeat: Option<Duration>,
    beat_at: Option<Time>,
    debts: BTreeMap<SiteName, Debt>,
}

impl Links {
    pub fn new(heartbeat: Option<Duration>) -> Self {
        Self { heartbeat, beat_at: None, debts: BTreeMap::new() }
    }

    fn expect(&mut self, now: Time, site: &SiteName) -> &mut Debt {
        self.debts.entry(site.clone()).or_insert(Debt {
            since: now,
            ping_at: now,
            is_overdue: false,
            stage: 0,
        })
    }

    /// The site has failed to answer in time.
    pub fn suspect(&mut self, now: Time, site: &SiteName) {
        self.expect(now, site).is_overdue = true;
    }

    /// Says whether the site had been silent.
    pub fn hear(&mut self, now: Time, site: &SiteName) -> bool {
        let was_silent = self.silence(now, site) >= SILENT;
        self.debts.remove(site);
        was_silent
    }

    pub fn silence(&self, now: Time, site: &SiteName) -> Duration {
        self.debts.get(site).map_or(Duration::ZERO, |debt| {
            now.saturating_sub(debt.since).max(if debt.is_overdue {
                SILENT
            } else {
                Duration::ZERO
            })
        })
    }

    pub fn is_heartbeat_due(&self, now: Time) -> bool {
        self.beat_at.is_some_and(|due| due <= now)
    }

    /// Asks each partner for a sign of life, and stops asking other sites.
    pub fn beat(&mut self, now: Time, partners: BTreeSet<&SiteName>) {
        self.debts.retain(|site, _| partners.contains(site));
        partners.into_iter().for_each(|site| _ = self.expect(now, site));
        self.beat_at = None;
    }

    /// Sends the pings that are due, and returns those of their sites that are silent, each with
    /// whether its silence has reached a new stage.
    pub fn ping(
        &mut self,
        now: Time,
        messages: &mut Vec<(SiteName, Message)>,
    ) -> Vec<(SiteName, bool)> {
        let mut silent = Vec::new();
        for (site, debt) in self.debts.iter_mut().filter(|(_, debt)| debt.ping_at <= now) {
            let silence = now.saturating_sub(debt.since);
            // Time in which this site slept or was frozen says nothing of the other.
            if now - debt.ping_at > HEARTBEAT {
                (debt.since, debt.stage) = (now, 0);
            } else if silence >= SILENT {
                let stage = STAGES.partition_point(|stage| *stage <= silence);
                silent.push((site.clone(), std::mem::replace(&mut debt.stage, stage) < stage));
            }
            debt.ping_at = now + (silence / 2).clamp(FIRST_PING, HEARTBEAT / 2);
            messages.push((site.clone(), Message::Ping));
        }
        silent
    }

    pub fn next(&mut self, now: Time, is_busy: bool) -> Option<Time> {
        if self.beat_at.is_none() && (is_busy || !self.debts.is_empty()) {
            self.beat_at = self.heartbeat.map(|heartbeat| now + heartbeat);
        }
        self.debts.values().map(|debt| debt.ping_at).chain(self.beat_at).min()
    }
}
