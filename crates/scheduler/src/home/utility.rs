//! What an offer is worth to a job's user, and how the job's strategy follows its deadline and its budget.

use super::{Candidate, Search};
use crate::Time;
use gridlore_model::{SiteName, money::Rate};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What inputs are taken to travel at, in bytes a second.
const TRANSFER_RATE: f64 = 12.5e6;

/// Offers whose utilities differ by less than about this share count as equal.
const INDIFFERENCE: f64 = 0.02;

/// A job with a longer limit, and time to spare, leaves room for others.
const LONG: Duration = Duration::from_secs(3600);

const HEAD_START: Duration = Duration::from_millis(500);

/// A job that prefers cheap and has no deadline holds out for this long.
const THRIFT: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Preference {
    Soon,
    Cheap,
}

impl std::str::FromStr for Preference {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.trim().to_ascii_lowercase() {
            "soon" => Ok(Self::Soon),
            "cheap" => Ok(Self::Cheap),
            _ => Err("a preference is `soon` or `cheap`"),
        }
    }
}

/// What a user wants besides the machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Wishes {
    pub prefer: Option<Preference>,
    /// From its submission.
    pub deadline: Option<Duration>,
    pub budget: Option<gridlore_model::money::Credits>,
    /// Whether someone is waiting at a terminal.
    pub is_interactive: bool,
}

/// How a job is placed at one moment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Strategy {
    /// If it holds out for a low price, how many times the lowest quote it would pay, and until when.
    pub thrift: Option<(f64, Time)>,
    /// What its tickets' weight is multiplied by.
    pub weight: f64,
    /// Whether its deadline is in danger.
    pub is_urgent: bool,
    pub is_patient: bool,
    pub until: Option<Time>,
}

/// Lower is better.
pub type Rank = (bool, bool, i64, Option<(bool, u32, u64)>, u32, bool);

/// What a site says that it would do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bid {
    pub rate: Rate,
    /// `None` if there is no telling.
    pub starts_in: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Appraisal {
    pub site: SiteName,
    pub bid: Option<Bid>,
    pub transfer: Duration,
    pub reliability: f64,
    /// As a share of the best.
    pub utility: Option<f64>,
    /// Why it wins, or why not.
    pub verdict: String,
}

const CHOSEN: &str = "chosen";

impl Appraisal {
    pub fn is_chosen(&self) -> bool {
        self.verdict == CHOSEN
    }
}

fn transfer(candidate: Option<&Candidate>) -> f64 {
    candidate.map_or(0.0, |candidate| candidate.lacks as f64 / TRANSFER_RATE)
}

impl Search {
    fn deadline(&self) -> Option<Time> {
        Some(self.submitted + self.spec.wishes.deadline?)
    }

    /// A job holds out for a low price only in the first part of its slack, and an array only while it keeps that pace.
    pub fn strategy(&self, now: Time) -> Strategy {
        let (spec, start) = (&self.spec, self.submitted + self.spec.begin);
        let slack = self.deadline().map(|deadline| deadline.saturating_sub(start + spec.ask.limit));
        let pace = f64::from(self.granted + 1) / f64::from(spec.array.unwrap_or(1));
        let after = |share: f64| slack.map(|slack| start + slack.mul_f64(share * pace));
        let thrift = match spec.wishes.prefer {
            Some(Preference::Cheap) => Some((1.02, after(0.5).unwrap_or(self.since + THRIFT))),
            None if !spec.wishes.is_interactive => after(0.1).map(|until| (1.25, until)),
            _ => None,
        };
        // An array takes offers as they come, so the cheapest site gets to make its own first.
        let has_choice =
            spec.array.is_some() && spec.wishes.prefer.is_none() && self.dearest > self.least_rate;
        let thrift = thrift.or(has_choice.then_some((1.02, start + HEAD_START)));
        let thrift = thrift.filter(|(_, until)| now < *until && self.dearest > Rate::ZERO);
        let hopeless_at = self.deadline().map(|deadline| {
            deadline.saturating_sub(Duration::from_secs_f64(self.run_time).min(spec.ask.limit))
        });
        let [is_urgent, is_hopeless] =
            [after(0.5), hopeless_at].map(|at| at.is_some_and(|at| at <= now));
        let is_patient = after(0.5).is_some_and(|until| now < until)
            && spec.ask.limit > LONG
            && !spec.wishes.is_interactive
            && spec.wishes.prefer != Some(Preference::Soon);
        Strategy {
            is_patient,
            thrift,
            weight: match () {
                // It yields to those that can still be on time.
                () if is_hopeless => 4.0,
                () if is_urgent || spec.wishes.is_interactive => 0.25,
                () => 1.0,
            },
            is_urgent: is_urgent && !is_hopeless,
            until: [thrift.map(|(_, until)| until), after(0.5), hopeless_at]
                .into_iter()
                .flatten()
                .filter(|at| now < *at)
                .min(),
        }
    }

    /// The highest rate that what is left of its budget pays for.
    pub fn most(&self) -> Rate {
        self.funds.spread_over(self.spec.ask.limit)
    }

    /// The highest rate that leaves each of an array's other tasks as much of the budget.
    pub fn fair_share(&self) -> Rate {
        let waiting = self.spec.array.unwrap_or(1).saturating_sub(self.granted);
        let each = self.task_time.unwrap_or(self.spec.ask.limit);
        if waiting > 1 {
            self.funds.spread_over(each.saturating_mul(waiting)).min(self.most())
        } else {
            self.most()
        }
    }

    /// The highest rate at which starting now is worth as much as what a site has promised for `start`.
    pub fn rival_rate(&self, site: &SiteName, rate: Rate, start: Time, now: Time) -> Option<Rate> {
        let is_timely =
            self.deadline().is_none_or(|deadline| start + self.spec.ask.limit <= deadline);
        (is_timely
            && now < start
            && self.spec.array.is_none()
            && self.spec.wishes.prefer != Some(Preference::Soon))
        .then(|| {
            let candidate = self.candidates.sites.iter().find(|candidate| candidate.site == *site);
            // Counted from when it began to wait, so that promises which slip hold it less and less.
            let worth =
                self.disutility(candidate, rate, start.saturating_sub(self.since).as_secs_f64());
            let cost = ((worth + INDIFFERENCE) / (1.0 - self.care_for_time())).exp();
            gridlore_model::money::Credits(((cost - 1.0) * self.pittance()) as u64).max(rate)
        })
    }

    /// A site that keeps failing is passed over, unless all that could run the job do.
    pub fn avoids(&self, site: &SiteName, now: Time) -> bool {
        let is_avoided = |site| self.records.avoided_until(site, now).is_some();
        is_avoided(site)
            && !self
                .whole_sites()
                .all(|other| is_avoided(&other.site) || other.is_paused || other.rate > self.most())
    }

    fn care_for_time(&self) -> f64 {
        match self.spec.wishes.prefer {
            Some(Preference::Soon) => 0.9,
            Some(Preference::Cheap) => 0.1,
            None if self.spec.wishes.is_interactive => 0.7,
            None => 0.5,
        }
    }

    /// It is added to every rate, so that what is free is much better than the rest, but not infinitely.
    fn pittance(&self) -> f64 {
        (self.dearest.0 / 100 + 1) as f64
    }

    /// The logarithm of the time to the end and the cost, each to the power that the user's preference gives it.
    fn disutility(&self, candidate: Option<&Candidate>, rate: Rate, wait: f64) -> f64 {
        let reliability =
            candidate.map_or(1.0, |candidate| self.records.reliability(&candidate.site));
        let (time, cost) = (
            1.0 + (wait + transfer(candidate)) / self.run_time,
            1.0 + rate.0 as f64 / self.pittance(),
        );
        self.care_for_time() * time.ln() + (1.0 - self.care_for_time()) * cost.ln()
            - reliability.ln()
    }
    /// What can be hoped of a site before it has answered. Lower is better.
    pub fn promise(&self, candidate: &Candidate) -> i64 {
        self.in_steps(Some(candidate), candidate.rate)
    }

    fn in_steps(&self, candidate: Option<&Candidate>, rate: Rate) -> i64 {
        (self.disutility(candidate, rate, 0.0) / INDIFFERENCE).round() as i64
    }

    pub fn rank(&self, site: &SiteName, rate: Option<Rate>, spare: u32, now: Time) -> Rank {
        let candidate = self.candidates.sites.iter().find(|candidate| candidate.site == *site);
        let rate = rate.or(candidate.map(|candidate| candidate.rate)).unwrap_or_default();
        let is_late = self.deadline().is_some_and(|deadline| {
            deadline.saturating_sub(now).as_secs_f64() < transfer(candidate) + self.run_time
        });

        (
            self.avoid.as_ref() == Some(site),
            is_late,
            self.in_steps(candidate, rate),
            candidate.map(Candidate::rank),
            spare,
            *site != self.id.home,
        )
    }

    /// What would become of the job if the sites bid so, best first.
    pub fn appraise(
        &self,
        bids: Vec<(SiteName, Result<Bid, String>)>,
        now: Time,
    ) -> Vec<Appraisal> {
        let open = bids
            .iter()
            .filter(|(site, _)| !self.avoids(site, now))
            .filter_map(|(_, bid)| bid.as_ref().ok());
        let (thrift, lowest) =
            (self.strategy(now).thrift, open.map(|bid| bid.rate).min().unwrap_or_default());
        // How long it would hold out before it took a rate.
        let reluctance = |rate: Rate| {
            thrift
                .filter(|(tolerance, _)| rate > lowest.scaled(*tolerance))
                .map_or(Duration::ZERO, |(_, until)| until - now)
        };
        let judge = |(site, bid): (SiteName, Result<Bid, String>)| {
            let candidate = self.candidates.sites.iter().find(|candidate| candidate.site == site);
            let objection = match &bid {
                Err(cause) => Some(cause.clone()),
                Ok(bid) if bid.rate > self.most() => Some("over budget".into()),
                _ if self.avoids(&site, now) => {
                    Some("avoided for now: your last jobs there failed".into())
                }

                _ => None,
            };
            let bid = bid.ok();
            let rate = bid.as_ref().map(|bid| bid.rate);
            let wait = bid.as_ref().and_then(|bid| {
                Some(bid.starts_in?.max(reluctance(bid.rate)).max(self.spec.begin))
            });
            let disutility = rate
                .zip(wait)
                .map(|(rate, wait)| self.disutility(candidate, rate, wait.as_secs_f64()));
            let is_late = self
                .deadline()
                .zip(wait)
                .is_some_and(|(deadline, wait)| deadline < now + wait + self.spec.ask.limit);
            // Where all is free, the first to have room wins.
            let steps = disutility
                .filter(|_| self.dearest > Rate::ZERO)
                .map(|value| (value / INDIFFERENCE).round() as i64);
            let key = (
                (objection.is_some(), wait.is_none(), is_late, steps),
                wait.unwrap_or(Duration::MAX),
                self.rank(&site, rate, 0, now),
            );
            let utility = disutility.map(|value| (-value).exp());
            let (transfer, reliability) =
                (Duration::from_secs_f64(transfer(candidate)), self.records.reliability(&site));
            (
                key,
                Appraisal {
                    site,
                    bid,
                    transfer,
                    reliability,
                    utility,
                    verdict: objection.unwrap_or_default(),
                },
            )
        };
        let mut all: Vec<_> = bids.into_iter().map(judge).collect();
        all.sort_by_key(|(key, _)| *key);
        let Some((best, first)) = all.first().cloned() else { return Vec::new() };
        let highest =
            all.iter().filter_map(|(_, each)| each.utility).fold(f64::MIN_POSITIVE, f64::max);
        let explain = |(place, (((is_out, _, is_late, _), wait, rank), each)): (
            usize,
            ((_, Duration, Rank), Appraisal),
        )| {
            let verdict =
                match () {
                    () if is_out => &each.verdict,
                    () if place == 0 => CHOSEN,
                    () if is_late && !best.0.2 => "may miss the deadline",
                    () if each.bid.as_ref().is_some_and(|bid| {
                        bid.starts_in > Some(best.1) || bid.starts_in.is_none()
                    }) && wait > best.1 =>
                    {
                        "starts later"
                    }
                    () if each.bid.as_ref().map(|bid| bid.rate)
                        > first.bid.as_ref().map(|bid| bid.rate) =>
                    {
                        "costs more"
                    }
                    () if each.reliability < first.reliability => "has failed your jobs lately",
                    () if each.transfer > first.transfer => "lacks more of the inputs",
                    () if rank.3 > best.2.3 => "its machines fit less well",
                    () => "as good",
                };
            Appraisal {
                verdict: verdict.into(),
                utility: each.utility.map(|utility| utility / highest),
                ..each
            }
        };
        all.into_iter().enumerate().map(explain).collect()
    }
}
