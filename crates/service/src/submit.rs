//! Submitting a job, or saying why it could never run.

use crate::{
    Caller, Error, ErrorKind, Peer, Result,
    api::{Machines, Submit, Submitted},
    candidates::Prospects,
};
use gridlore_discovery::{Trace, groups::Needs};
use gridlore_files::{RESERVE_BYTES, free_bytes};
use gridlore_model::{
    Expr, PartKind, SiteName, Test, codec,
    explain::Clause,
    job::{
        Ask, Demand, MAX_ARRAY, MAX_DATA_SETS, MAX_LAUNCH_BYTES, MAX_MACHINES, MAX_RETRIES,
        MAX_TIME_LIMIT, Resources,
    },
    policy::JobPolicy,
    request::Request,
    text::{counted, printable, some_of},
    units::format_duration,
};
use gridlore_scheduler::{Candidates, MAX_ACTIVE_JOBS, MAX_SPANNED_SITES, Span, Spec, Unit};
use std::{collections::BTreeMap, sync::Arc};

fn check(
    Submit { launch, resources, limit, array, retries, begin, wishes, .. }: &Submit,
) -> Result<(), String> {
    let variables = launch.environment.iter().flat_map(|(name, value)| [name, value]);
    let has_nul =
        launch.command.iter().chain(&launch.image).chain(variables).any(|text| text.contains('\0'));
    let longest = format_duration(MAX_TIME_LIMIT);
    Err(
        if launch.command.is_empty() || has_nul || codec::encode(0, launch).len() > MAX_LAUNCH_BYTES
        {
            format!(
                "a job needs a command, which with its environment may hold up to {} MiB",
                MAX_LAUNCH_BYTES >> 20
            )
        } else if launch
            .outputs
            .iter()
            .chain(&launch.checkpoint)
            .any(|path| gridlore_files::relative(path.as_ref()).as_ref() != Some(path))
        {
            "an output or a checkpoint is a path inside the working folder".into()
        } else if !launch.loans.is_empty() {
            "only a workflow's jobs take files from other sites".into()
        } else if launch.data.len() > MAX_DATA_SETS {
            format!("a job may read up to {MAX_DATA_SETS} data sets")
        } else if let Some(bytes) = resources.memory.filter(|bytes| *bytes < 1 << 20) {
            format!(
                "a job needs at least 1 MiB of memory, and this one asks for {}",
                counted(bytes, "byte")
            )
        } else if limit.is_zero() || *limit > MAX_TIME_LIMIT {
            format!("a time limit is more than 0 and at most {longest}")
        } else if array.is_some_and(|tasks| !(1..=MAX_ARRAY).contains(&tasks)) {
            format!("an array has 1 to {MAX_ARRAY} tasks")
        } else if *retries > MAX_RETRIES {
            format!("a job may have up to {MAX_RETRIES} retries")
        } else if wishes
            .deadline
            .is_some_and(|deadline| deadline <= *begin || deadline > MAX_TIME_LIMIT * 2)
        {
            "a deadline must lie ahead, after the job's begin and within two years".into()
        } else if *begin > MAX_TIME_LIMIT {
            format!("a job may begin at most {longest} from now")
        } else {
            return Ok(());
        },
    )
}

fn has_data(name: &str) -> Clause {
    let named = Expr::Test(Test::Name(vec![name.to_ascii_lowercase().into()]));
    Clause::plain(format!("--data {name}"), Expr::part(PartKind::Data, named).apart())
}

pub fn speaks_of_gpus(filter: &Expr) -> bool {
    filter.contains(&|node| matches!(node, Expr::Part(PartKind::Gpu, _)))
}

/// Whether a filter holds only for machines with GPUs, as far as its form shows.
pub fn needs_gpus(filter: &Expr) -> bool {
    match filter {
        Expr::All(items) => items.iter().any(needs_gpus),
        Expr::Any(items) => items.iter().all(needs_gpus),
        Expr::Part(kind, _) => *kind == PartKind::Gpu,
        Expr::Test(Test::Gpus(op, count)) => !op.accepts(0.cmp(count)),
        _ => false,
    }
}

/// Why no site, and no sites together, have enough machines for a job of like ones.
pub fn shortfall(spec: &Spec, Candidates { sites, .. }: &Candidates) -> Option<String> {
    let (needed, largest) = (spec.units(), sites.iter().max_by_key(|site| site.units)?);
    let mut units: Vec<u64> = sites.iter().map(|site| site.units.into()).collect();
    units.sort_unstable();
    let together: u64 = units.iter().rev().take(MAX_SPANNED_SITES).sum();
    let at_one = format!(
        "it needs {needed} machines, and the most that fit it at one site is {}, at {}",
        largest.units, largest.site
    );
    match (spec.span, together >= needed.into()) {
        _ if largest.units >= needed => None,
        (Some(_), true) => None,
        (None, true) => Some(format!("{at_one}; --span-sites lets it use several sites")),
        (_, false) if sites.len() > MAX_SPANNED_SITES => Some(format!(
            "it needs {needed} machines, and the most at {MAX_SPANNED_SITES} sites, which is all that a job may span, is {together}"
        )),
        (_, false) => {
            Some(format!("it needs {needed} machines, and the most on offer is {together}"))
        }
    }
}

/// Names the limit of the most generous site that has fitting machines.
fn beyond_limits(spec: &Spec, sites: &BTreeMap<SiteName, JobPolicy>) -> String {
    let able = sites.iter().filter(|(_, policy)| spec.launch.image.is_none() || policy.runs_images);
    let excesses = able.filter_map(|(site, JobPolicy { limits, .. })| {
        let (option, most) = limits.excess(&spec.ask)?;
        let amount = match option {
            "--time" => limits.time?.as_secs(),
            "--machines" => limits.machines?.into(),
            "--gpus" => limits.gpus?.into(),
            _ => limits.cores?.into(),
        };
        Some((option, amount, most, site))
    });
    match excesses.max() {
        Some((option, _, most, site)) => {
            format!(
                "{option} asks for more than its sites allow; the most on offer is {most}, at {site}"
            )
        }
        None => {
            format!("it fits only at {}, where no container can be run", some_of(sites.keys(), 5))
        }
    }
}

impl Peer {
    pub(crate) async fn submit(
        self: &Arc<Self>,
        caller: &Caller,
        submit: Submit,
    ) -> Result<Submitted> {
        self.accept(caller, submit)
            .await
            .inspect_err(|error| self.audit.refused(None, &caller.user, &error.message))
    }

    async fn accept(self: &Arc<Self>, caller: &Caller, submit: Submit) -> Result<Submitted> {
        let (spec, candidates, notes) = self.prepare(caller, submit).await?;
        let (machines, candidates) =
            (spec.ask.machines(), Arc::new(self.with_inputs(&spec, candidates, true)));
        let id = self
            .scheduling
            .with(move |scheduler, now, step| scheduler.submit(now, spec, candidates, step))
            .await;
        let id = id.ok_or(Error::failed(format!(
            "this site has {MAX_ACTIVE_JOBS} jobs that have not ended; try again when some have"
        )))?;
        Ok(Submitted { id, machines, notes })
    }

    /// The job, where it could run, and what its user should know.
    pub(crate) async fn prepare(
        self: &Arc<Self>,
        caller: &Caller,
        submit: Submit,
    ) -> Result<(Spec, Candidates, Vec<String>)> {
        check(&submit).map_err(Error::bad_input)?;
        if free_bytes(self.site.folder.path()) < RESERVE_BYTES {
            return Err(Error::failed("the site's disk is full, so it accepts no more jobs"));
        } else if let Some(tree) = submit.launch.inputs.clone() {
            self.require_stored(caller.user.clone(), tree).await?;
        }
        let mut notes = Vec::new();
        if let (Err(cause), false) = (
            self.executor.confinement(),
            caller.is_admin || self.cluster.is_some() || caller.user.site != *self.name(),
        ) {
            return Err(Error::failed(format!(
                "this host cannot confine jobs, so only the site's own account may submit here: {cause}"
            )));
        }
        let Submit {
            machines,
            resources,
            limit,
            launch,
            array,
            throttle,
            retries,
            begin,
            no_restart,
            wishes,
            ..
        } = submit;
        let trace = &mut Trace::default();
        let (mut clauses, groups, condition, request, may_span) = match machines {
            Machines::Alike { condition, count, may_span, features } => {
                let constraints;
                (constraints, notes) = self.constraints(features).await;
                let condition = gridlore_model::query::all_of(
                    condition.into_iter().chain(constraints).collect(),
                );
                let clauses = match &condition {
                    Some(condition) => self.resolve(condition, trace).await?.0,
                    None => Vec::new(),
                };
                (
                    vec![clauses],
                    vec![(String::new(), count)],
                    condition.unwrap_or_default(),
                    None,
                    may_span,
                )
            }
            Machines::Groups(source) => {
                let request = gridlore_knowledge::request::read(&source)?;
                let clauses = self.resolve_groups(&source, &request, trace).await?.0;
                let groups = request
                    .groups
                    .iter()
                    .map(|group| (group.name.clone(), group.machines))
                    .collect();
                let each = request
                    .groups
                    .iter()
                    .map(|group| format!("{}: {}", group.name, group.condition));
                (clauses, groups, each.collect::<Vec<_>>().join("; "), Some(request), false)
            }
        };
        let filters: Vec<Expr> = clauses.iter().map(|clauses| Clause::join(clauses)).collect();
        let unasked = (resources.gpus == 0 && filters.iter().any(speaks_of_gpus)).then(|| {
            "the job's condition speaks of GPUs, but it gets none unless --gpus asks for them"
                .to_owned()
        });
        let demand =
            |((clauses, filter), (group, machines)): ((&mut Vec<Clause>, &Expr), (String, u32))| {
                // In a request where some groups need GPUs, the others get none.
                let gets_gpus = needs_gpus(filter) || !filters.iter().any(needs_gpus);
                let resources =
                    Resources { gpus: if gets_gpus { resources.gpus } else { 0 }, ..resources };
                clauses.extend(
                    resources
                        .clauses()
                        .into_iter()
                        .chain(launch.data.iter().map(|name| has_data(name))),
                );
                Demand { group: group.into(), machines, filter: Clause::join(clauses), resources }
            };
        let demands = clauses.iter_mut().zip(&filters).zip(groups).map(demand).collect();
        let ask = Ask { user: caller.user.clone(), demands, limit };
        if !ask.demands.iter().all(|demand| demand.filter.within_limits()) {
            return Err(Error::bad_input("the job's conditions are too many"));
        } else if !(1..=MAX_MACHINES).contains(&ask.machines()) {
            return Err(Error::bad_input(format!("a job has 1 to {MAX_MACHINES} machines")));
        }
        let without = ask.demands.iter().filter(|demand| demand.resources.gpus < resources.gpus);
        let without = without.map(|demand| {
            format!("group `{}` gets no GPUs, because its condition asks for none", demand.group)
        });
        notes.extend(unasked.into_iter().chain(without));
        let mut spec = Spec {
            wishes,
            condition,
            array,
            throttle: throttle.map(|most| most.max(1)),
            retries,
            no_restart,
            begin,
            span: may_span.then_some(Span { unit: Unit::Machines, stretch: 1.0 }),
            bounds: request.as_ref().map(|request| Needs::new(request, filters).bounds),
            ..Spec::plain(ask, Arc::new(launch))
        };
        let prospects = self.prospects(&spec).await?;
        let Candidates { sites, layouts } = &prospects.candidates;
        if (sites.is_empty() && layouts.is_empty())
            || shortfall(&spec, &prospects.candidates).is_some()
        {
            return Err(self.refusal(&spec, &clauses, request, prospects, trace).await);
        }
        spec.least_rate = prospects.least_rate;
        if let Err(cause) = crate::prices::check_budget(&spec, &prospects.candidates) {
            return Err(refused(ErrorKind::BadInput, &cause, &prospects.coverage));
        }
        if let Some(deadline) = wishes.deadline.filter(|deadline| *deadline < begin + limit) {
            notes.push(format!(
                "its time limit of {} runs past its deadline in {}",
                format_duration(limit),
                format_duration(deadline)
            ));
        }
        if layouts.is_empty() && sites.iter().all(|site| site.is_paused) {
            notes.push(format!(
                "it fits only at {}, where no guest starts at the moment",
                some_of(sites.iter().map(|site| &site.site), 5)
            ));
        }
        self.survey_inputs(&spec, &prospects.candidates).await;
        Ok((spec, prospects.candidates, notes))
    }
    async fn refusal(
        &self,
        spec: &Spec,
        clauses: &[Vec<Clause>],
        request: Option<Request>,
        Prospects { candidates, coverage, unmet, limited, obstacle, .. }: Prospects,
        trace: &mut Trace,
    ) -> Error {
        if let Some(gap) = coverage.gaps.first() {
            let message = format!(
                "too few machines for the job were found, but the answer is incomplete: {gap}"
            );
            return Error::new(ErrorKind::Incomplete, message);
        }
        let (user, mut kind) = (&spec.ask.user, ErrorKind::BadInput);
        let cause = match (unmet, request.zip(obstacle), &spec.bounds) {
            (Some((demand, closed, described)), ..) => {
                let group = Some(&spec.ask.demands[demand].group).filter(|group| !group.is_empty());
                let group = group.map(|group| format!("for group `{group}`, ")).unwrap_or_default();
                group
                    + &if !limited.is_empty() {
                        beyond_limits(spec, &limited)
                    } else if let Some(remedy) = closed.values().next() {
                        kind = ErrorKind::Failed;
                        let sites = some_of(closed.keys(), 5);
                        format!(
                            "it fits only at {sites}, where {user} is not allowed; an admin there can {remedy}"
                        )
                    } else if !described.is_empty() {
                        let sites = some_of(&described, 5);
                        format!(
                            "the machines that fit it at {sites} are only described, and a site runs jobs only on its peer's own host or through Slurm"
                        )
                    } else {
                        let explanation = self.explain(&clauses[demand], trace).await;
                        explanation.map_or("no machine fits it".into(), |explanation| {
                            explanation.summary()
                        })
                    }
            }
            (None, Some((request, obstacle)), Some(bounds)) => {
                let needs = crate::layouts::needs(&spec.ask, bounds, |_| Expr::TRUE);
                format!(
                    "of the machines that could run it, {}",
                    crate::groups::describe(&obstacle, &request, &needs)
                )
            }
            _ => shortfall(spec, &candidates)
                .unwrap_or(format!("it needs {}", counted(spec.units(), "machine"))),
        };
        refused(kind, &cause, &coverage)
    }
}

fn refused(kind: ErrorKind, cause: &str, coverage: &gridlore_discovery::Coverage) -> Error {
    let absent = (!coverage.absent.is_empty())
        .then(|| format!(" (absent sites: {})", some_of(&coverage.absent, 5)));
    // It may fit at a site that is absent.
    Error::new(
        if absent.is_some() { ErrorKind::Failed } else { kind },
        format!("the job is refused: {}{}", printable(cause), absent.unwrap_or_default()),
    )
}

#[test]
fn a_job_spans_only_so_many_sites() {
    use gridlore_scheduler::Candidate;
    let sites = (0..65).map(|n| Candidate::new(format!("s{n}").parse().unwrap(), 1, 1)).collect();
    let candidates = Candidates { sites, layouts: Vec::new() };
    let [most, more] = [64, 65].map(|machines| {
        let (group, resources) = Default::default();
        let demands = vec![Demand { group, machines, filter: Expr::TRUE, resources }];
        let user = gridlore_model::UserName { account: "ada".into(), site: "s0".parse().unwrap() };
        let spec = Spec::plain(Ask { user, demands, limit: MAX_TIME_LIMIT }, Arc::default());
        let span = Some(Span { unit: Unit::Machines, stretch: 1.0 });
        shortfall(&Spec { span, ..spec }, &candidates)
    });
    assert!(most.is_none() && more.unwrap().contains("at 64 sites"));
}
