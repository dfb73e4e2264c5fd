//! Which sites could run a workflow's tasks, how many at a time, how soon and at what price.

use crate::{
    Caller, Error, Peer, Result,
    api::{Machines, Submit, Survey, Surveyed},
    live::{Question, Reply},
};
use gridlore_formats::Source;
use gridlore_model::{SiteName, job::Launch};
use gridlore_scheduler::{Candidates, Preference, Spec, Wishes};
use gridlore_workflow::{Needs, SiteOffer, Terrain};
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

/// A plan uses the largest so many sites of each kind of task.
const MAX_SITES: usize = 32;
const DEADLINE: Duration = Duration::from_secs(1);

/// A job of one kind, with no command yet, and where it could run.
pub type Pattern = (Spec, Candidates);

pub fn group_name(position: usize) -> String {
    format!("t{position}")
}

fn submit(Needs { groups, may_span, resources, limit, image, data }: &Needs) -> Submit {
    let group = |(position, (condition, machines)): (usize, &(Option<String>, u32))| {
        let condition = toml::Value::from(condition.as_deref().unwrap_or("Machine"));
        format!("[groups.{}]\nmachines = {machines}\nwhere = {condition}\n", group_name(position))
    };
    let machines = match &groups[..] {
        [(condition, count)] => Machines::Alike {
            condition: condition.clone(),
            count: *count,
            may_span: *may_span,
            features: Vec::new(),
        },
        _ => Machines::Groups(Source::new(
            "together",
            groups.iter().enumerate().map(group).collect::<String>(),
        )),
    };
    let launch = Launch {
        command: vec!["sh".into()],
        image: image.clone(),
        data: data.clone(),
        ..Launch::default()
    };
    let wishes = Wishes { prefer: Some(Preference::Soon), ..Wishes::default() };
    Submit { wishes, ..Submit::plain(machines, *resources, *limit, launch) }
}

/// Sites, with their cores and their least rates in credits a second.
fn sites_of((spec, Candidates { sites, layouts }): &Pattern) -> Vec<(&SiteName, u64, f64)> {
    let fits_one = sites.iter().any(|site| site.units >= spec.units());
    let usable =
        sites.iter().filter(|site| !site.is_paused && (!fits_one || site.units >= spec.units()));
    let usable = usable.map(|site| (&site.site, site.cores, site.rate));
    let spread =
        layouts.iter().flatten().filter(|_| !fits_one).map(|(site, _)| (site, 1, spec.least_rate));
    let mut all: Vec<_> = usable
        .chain(spread)
        .map(|(site, cores, rate)| (site, cores, rate.number() / 3600.0))
        .collect();
    all.sort_by_key(|(_, cores, _)| Reverse(*cores));
    all.truncate(MAX_SITES);
    all
}

impl Peer {
    pub(super) async fn patterns(
        self: &Arc<Self>,
        caller: &Caller,
        kinds: &[(Needs, String, usize)],
    ) -> Vec<Result<Pattern>> {
        let mut all = Vec::new();
        for (needs, task, _) in kinds {
            let prepared = self
                .prepare(caller, submit(needs))
                .await
                .map(|(spec, candidates, _)| (spec, candidates));
            all.push(
                prepared.map_err(|error| Error::new(error.kind, format!("task `{task}`: {error}"))),
            );
        }
        all
    }

    /// Each site is asked about the commonest kind that it could run. One that is silent, or refuses that, is left out if others will do.
    pub(super) async fn terrain(
        &self,
        patterns: &[Result<Pattern>],
        kinds: &[(Needs, String, usize)],
    ) -> Terrain {
        let rows: Vec<_> = patterns
            .iter()
            .map(|pattern| pattern.as_ref().map(sites_of).unwrap_or_default())
            .collect();
        let mut order: Vec<usize> = (0..rows.len()).collect();
        order.sort_by_key(|kind| kinds[*kind].2);
        let mut usual = BTreeMap::new();
        for (kind, (spec, _)) in
            order.into_iter().filter_map(|kind| Some((kind, patterns[kind].as_ref().ok()?)))
        {
            usual.extend(
                rows[kind]
                    .iter()
                    .map(|(site, cores, rate)| (*site, (kind, &spec.ask, *cores, *rate))),
            );
        }
        let questions = usual.iter().flat_map(|(site, (_, ask, ..))| {
            [Question::Load, Question::Bid((***ask).clone(), None)]
                .map(|question| ((*site).clone(), question))
        });
        let replies = self.ask_owners(questions.collect(), DEADLINE).await;
        let (mut sites, mut about) = (Vec::new(), Vec::new());
        for ((name, (kind, ask, cores, least)), replies) in usual.into_iter().zip(replies.chunks(2))
        {
            let (each, machines) = (ask.demands[0].resources, u64::from(ask.machines()));
            let (gpus, bid) = match (&replies[0].1, &replies[1].1) {
                (Some(Reply::Load(load)), Some(Reply::Bid(bid))) => {
                    (load.gpus[1], Some(bid.as_ref().ok()))
                }
                _ => (0, None),
            };
            let slots = (cores / u64::from(each.cores.unwrap_or(1).max(1)))
                .min(gpus.checked_div(each.gpus.into()).unwrap_or(u64::MAX))
                / machines;
            let wait =
                bid.flatten().map_or(Duration::ZERO, |bid| bid.starts_in.unwrap_or(ask.limit));
            let level = bid
                .flatten()
                .filter(|_| least > 0.0)
                .map_or(1.0, |bid| bid.rate.number() / 3600.0 / least);
            sites.push(SiteOffer {
                name: name.clone(),
                slots: slots.max(1) as usize,
                wait: wait.as_secs_f64(),
                speed: 1.0,
            });
            about.push((
                level,
                bid.is_none(),
                bid.is_some_and(|bid| bid.is_none()).then_some(kind),
            ));
        }
        if sites.is_empty() {
            sites.push(SiteOffer { name: self.name().clone(), slots: 1, wait: 0.0, speed: 1.0 });
            about.push((1.0, true, None));
        }
        let rates = rows.iter().enumerate().map(|(kind, row)| {
            let choice = |is_strict: bool| -> Vec<Option<f64>> {
                let rate = |(site, (level, is_silent, refused)): (
                    &SiteOffer,
                    &(f64, bool, Option<usize>),
                )| {
                    let (.., rate) = row.iter().find(|own| *own.0 == site.name)?;
                    (!is_strict || !(*is_silent || *refused == Some(kind))).then_some(rate * level)
                };
                sites.iter().zip(&about).map(rate).collect()
            };
            [true, false]
                .map(choice)
                .into_iter()
                .find(|rates| rates.iter().any(Option::is_some))
                .unwrap_or(vec![Some(0.0); sites.len()])
        });
        Terrain { rates: rates.collect(), sites }
    }

    pub(crate) async fn survey(
        self: &Arc<Self>,
        caller: &Caller,
        Survey(kinds): Survey,
    ) -> Result<Surveyed> {
        let patterns = self.patterns(caller, &kinds).await;
        match patterns.iter().find_map(|pattern| pattern.as_ref().err()) {
            Some(error) => Err(error.clone()),
            None => Ok(Surveyed(self.terrain(&patterns, &kinds).await)),
        }
    }
}
