//! Which of the machines that match could run a user's job.

use crate::{Error, Result, find::heavy};
use gridlore_discovery::Found;
use gridlore_formats::host;
use gridlore_model::{
    Expr, Matcher, Shape, SiteName, Truth, UserName,
    fit::{Fit, Ranker},
    job::{Ask, Demand, Launch},
    policy::{JobPolicy, Limits},
    term::gl,
};
use gridlore_scheduler::{Candidate, Spec};
use smol_str::SmolStr;
use std::collections::{BTreeMap, BTreeSet};

/// Shapes, and those of each one's machines that run jobs.
type Runners<'a> = Vec<(&'a Shape, Vec<&'a SmolStr>)>;

/// The machines that meet a filter, by whether they could run a user's job.
#[derive(Default)]
pub struct Usable<'a> {
    pub willing: BTreeMap<&'a SiteName, Runners<'a>>,
    /// The sites that do not take this user's jobs, and what an admin there could do about it.
    pub closed: BTreeMap<SiteName, String>,
    /// Those whose matching machines are only described, and run no jobs.
    pub described: BTreeSet<SiteName>,
    /// Those that would take the job but for a limit of theirs, or because they run no containers.
    pub limited: BTreeMap<SiteName, JobPolicy>,
    /// On how many machines each site lets one job have these resources.
    most: BTreeMap<&'a SiteName, u32>,
    paused: BTreeSet<&'a SiteName>,
    pub total: u64,
}

fn remedy(policy: &JobPolicy, user: &UserName) -> String {
    match policy.ban_on(user) {
        Some(ban) => format!("run `gridlore unban '{ban}'`"),
        None if policy.lists_own_users => "map the user in `[[slurm.users]]`".into(),
        None => format!("run `gridlore allow {}`", user.site),
    }
}

impl<'a> Usable<'a> {
    pub fn of(found: &'a Found, filter: &Expr, user: &UserName) -> Result<Self> {
        let (matcher, mut this) =
            (Matcher::new(filter).map_err(Error::bad_input)?, Self::default());
        heavy(found, || {
            let usable =
                Vec::from_iter(found.candidates().filter(|(_, shape)| shape.cores != Some(0)));
            for shapes in usable.chunk_by(|a, b| std::ptr::eq(a.0, b.0)) {
                let site = shapes[0].0;
                let Some(policy) = found.view.site(site).map(|record| &record.policy) else {
                    continue;
                };
                let mut own = Runners::new();
                for (_, shape) in shapes {
                    let runs = matcher.runs(site, shape);
                    for (names, _) in
                        runs.filter(|(_, machine)| matcher.truth(*machine) == Truth::True)
                    {
                        this.total += names.len() as u64;
                        let runners: Vec<_> =
                            names.iter().filter(|name| policy.runners.include(name)).collect();
                        match runners.is_empty() {
                            true => _ = this.described.insert(site.clone()),
                            false => own.push((shape, runners)),
                        }
                    }
                }
                if own.is_empty() {
                    continue;
                } else if policy.admits(site, user) {
                    this.paused.extend(policy.pause_for(site, user).map(|_| site));
                    this.willing.entry(site).or_default().append(&mut own);
                } else {
                    this.closed.entry(site.clone()).or_insert_with(|| remedy(policy, user));
                }
            }
        });
        Ok(this)
    }

    /// Leaves out the sites whose limits a job passes. A job that may be divided needs one machine's worth of each.
    pub fn within_limits(mut self, found: &Found, spec: &Spec, demand: &Demand) -> Self {
        let is_divisible = spec.span.is_some() || spec.bounds.is_some();
        let machines = if is_divisible { 1 } else { demand.machines };
        let least =
            Ask { demands: vec![Demand { machines, ..demand.clone() }], ..(*spec.ask).clone() };
        self.willing.retain(|site, shapes| {
            let Some(policy) = found.view.site(site).map(|record| &record.policy) else {
                return false;
            };
            let lent = |shape: &Shape| {
                shape.gpus().saturating_sub(if spec.ask.user.site == **site {
                    0
                } else {
                    policy.kept_gpus
                })
            };
            let most = shapes
                .iter()
                .map(|(shape, _)| lent(shape))
                .max()
                .filter(|most| *most < demand.resources.gpus);
            shapes.retain(|(shape, _)| lent(shape) >= demand.resources.gpus);
            let policy = JobPolicy {
                limits: Limits { gpus: most.or(policy.limits.gpus), ..policy.limits },
                runs_images: policy.runs_images,
                ..JobPolicy::default()
            };
            let is_within = most.is_none()
                && policy.limits.excess(&least).is_none()
                && (spec.launch.image.is_none() || policy.runs_images);
            self.most.insert(site, policy.limits.machines_with(demand.resources));
            self.limited.extend((!is_within).then(|| ((*site).clone(), policy.clone())));
            is_within
        });
        self
    }

    /// Leaves out the hosts whose probe has not found the job's program, if another site may have it.
    pub fn with_program(mut self, found: &Found, launch: &Launch) -> Self {
        let is_probed = |program: &&String| {
            launch.image.is_none() && host::PROGRAMS.split(' ').any(|known| known == *program)
        };
        let Some(program) = launch.command.first().filter(is_probed) else { return self };
        let may_have = |site: &SiteName, shapes: &Runners| {
            let is_host =
                found.view.site(site).is_some_and(|record| record.policy.runners.only().is_some());
            !is_host
                || shapes.iter().any(|(shape, _)| {
                    let mut listed = shape.thing.values_of(&gl::SOFTWARE).peekable();
                    listed.peek().is_none() || listed.any(|name| name.text() == Some(program))
                })
        };
        if self.willing.iter().any(|(site, shapes)| may_have(site, shapes)) {
            self.willing.retain(|site, shapes| may_have(site, shapes));
        }
        self
    }

    pub fn candidates(&self, found: &Found, demand: &Demand) -> Vec<Candidate> {
        let ranker = Ranker::new(&demand.filter);
        let best = |shapes: &[(&Shape, _)]| shapes.iter().map(|(shape, _)| ranker.fit(shape)).min();
        let fits: Vec<Option<Fit>> = self.willing.values().map(|shapes| best(shapes)).collect();
        let tiers: BTreeSet<_> = fits.iter().flatten().map(Fit::tier).collect();
        let tiers: BTreeMap<_, u32> = tiers.into_iter().zip(0..).collect();
        let candidate = |((site, shapes), fit): ((&&SiteName, &Runners), &Option<Fit>)| Candidate {
            site: (*site).clone(),
            tier: fit.map_or(0, |fit| tiers[&fit.tier()]),
            units: shapes
                .iter()
                .map(|(_, names)| names.len() as u32)
                .sum::<u32>()
                .min(*self.most.get(site).unwrap_or(&u32::MAX)),
            cores: shapes
                .iter()
                .map(|(shape, names)| u64::from(shape.cores.unwrap_or(1)) * names.len() as u64)
                .sum(),
            ask: None,
            lacks: 0,
            rate: self.least_rate(found, demand, Some(site)),
            is_paused: self.paused.contains(*site),
        };
        self.willing.iter().zip(&fits).map(candidate).collect()
    }
}
