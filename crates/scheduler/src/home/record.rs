//! Each site's record with each user. One that keeps failing is avoided, and later tried again.
//!
//! The record is the user's own, because a job's exit status may be the job's fault.

use super::{Leg, Try};
use crate::Time;
use gridlore_model::{SiteName, UserName, job::Ending};
use std::{collections::BTreeMap, time::Duration};

/// From so many strikes since its last success, a site loses ties, and then it is avoided.
const DOUBTED: u32 = 4;
const AVOIDED: u32 = 6;

/// How long it is avoided at first, which each further failure doubles, and at most.
const AVOIDANCE: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(1800)];

/// Strikes are forgotten after this long.
const MEMORY: Duration = Duration::from_secs(86_400);
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strikes {
    count: u32,
    /// How often it has failed when it was tried again.
    relapses: u32,
    last: Time,
}

impl Strikes {
    fn avoided_until(self) -> Option<Time> {
        (self.count >= AVOIDED)
            .then(|| self.last + (AVOIDANCE[0] * (1 << self.relapses.min(8))).min(AVOIDANCE[1]))
    }

    /// From then on it counts as sound, until it fails again.
    fn pardoned_at(self) -> Time {
        self.avoided_until().unwrap_or(self.last + AVOIDANCE[1])
    }

    /// The guessed chance that a job does not fail there.
    pub fn reliability(self) -> f64 {
        if self.count < DOUBTED { 1.0 } else { (1.0 - f64::from(self.count) / 20.0).max(0.5) }
    }
}

/// One user's view.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records(BTreeMap<SiteName, Strikes>);

impl Records {
    pub fn reliability(&self, site: &SiteName) -> f64 {
        self.0.get(site).map_or(1.0, |strikes| strikes.reliability())
    }

    pub fn avoided_until(&self, site: &SiteName, now: Time) -> Option<Time> {
        self.0.get(site)?.avoided_until().filter(|until| now < *until)
    }

    pub fn next_pardon(&self, now: Time) -> Option<Time> {
        self.0.keys().filter_map(|site| self.avoided_until(site, now)).min()
    }

    pub fn is_clean(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Default)]
pub struct Standings(BTreeMap<UserName, Records>);

/// `None` for a success.
fn strikes(tried: &Try, leg: &Leg) -> Option<u32> {
    let of = |ending: &Ending| match ending {
        Ending::Exited(0) => None,
        Ending::Lost(_) | Ending::Evicted(_) | Ending::NotStarted { code: 125, .. } => Some(3),
        Ending::Exited(_) | Ending::Signalled(_) | Ending::NotStarted { .. } => Some(2),
        Ending::Preempted(_) => Some(1),
        Ending::Cancelled | Ending::TimeLimit(_) | Ending::OutOfMemory(_) => Some(0),
    };
    // With no ending, it made an offer and did not keep it.
    leg.endings().iter().map(of).min().unwrap_or(Some((!tried.is_stopping).into()))
}

impl Standings {
    pub fn learn(&mut self, user: &UserName, tried: &Try) {
        for (leg, at) in tried.legs.iter().filter_map(|leg| Some((leg, leg.ended_at()?))) {
            match strikes(tried, leg) {
                None => _ = self.0.get_mut(user).and_then(|records| records.0.remove(&leg.site)),
                Some(0) => {}
                Some(more) => {
                    let records = &mut self.0.entry(user.clone()).or_default().0;
                    records.retain(|_, strikes| at < strikes.last + MEMORY);
                    let known = records.entry(leg.site.clone()).or_insert(Strikes {
                        count: 0,
                        relapses: 0,
                        last: at,
                    });
                    known.relapses +=
                        u32::from(known.avoided_until().is_some_and(|until| until <= tried.at));
                    (known.count, known.last) =
                        (known.count.saturating_add(more), known.last.max(at));
                }
            }
        }
    }

    pub fn of(&self, user: &UserName, now: Time) -> Records {
        let all = self.0.get(user).into_iter().flat_map(|records| &records.0);
        Records(
            all.filter(|(_, strikes)| strikes.count >= DOUBTED && now < strikes.pardoned_at())
                .map(|(site, strikes)| (site.clone(), *strikes))
                .collect(),
        )
    }
}
