//! Finding machines by meaning.

use crate::{
    Error, Peer, Result,
    api::{Answer, Find, Match, Unknown},
};
use gridlore_discovery::{Found, Trace};
use gridlore_model::{
    Expr, Matcher, Truth,
    explain::{self, Clause, Explanation},
    fit::Ranker,
    hostlist::natural_order,
    matcher::Machine,
    units::format_duration,
    why::Tracer,
};
use std::{cmp::Reverse, time::Duration};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const UNKNOWN_EXAMPLES: usize = 64;

pub fn check_timeout(within: Duration) -> Result<()> {
    let refusal =
        || Error::bad_input(format!("a query may take at most {}", format_duration(MAX_TIMEOUT)));
    (within <= MAX_TIMEOUT).then_some(()).ok_or_else(refusal)
}

impl Peer {
    pub async fn find(&self, Find { condition, limit, why, trace }: Find) -> Result<Answer> {
        let mut trace = Trace::new(trace);
        let (clauses, gaps) = self.resolve(&condition, &mut trace).await?;
        let filter = Clause::join(&clauses);
        let found = self.discovery.find(&filter, &mut trace).await;
        let mut answer = heavy(&found, || rank(&found, &clauses, &filter, limit, why))?;
        if answer.total == 0 && found.coverage.is_complete() {
            answer.explanation = self.explain(&clauses, &mut trace).await;
        }
        answer.coverage = self.qualified(found.coverage);
        answer.coverage.gaps.extend(
            gaps.into_iter().filter(|gap| !answer.coverage.gaps.contains(gap)).collect::<Vec<_>>(),
        );
        Ok(Answer {
            peers_asked: trace.asked.iter().filter(|peer| *peer != self.name()).count(),
            trace: trace.steps,
            ..answer
        })
    }

    /// Why no machine meets all the clauses. That takes every machine, so `None` if some are missing.
    pub(crate) async fn explain(
        &self,
        clauses: &[Clause],
        trace: &mut Trace,
    ) -> Option<Explanation> {
        let everything = self.discovery.find(&Expr::TRUE, trace).await;
        everything
            .coverage
            .is_complete()
            .then(|| heavy(&everything, || explain::explain(clauses, everything.shapes())))
    }
}

/// Runs work over many shapes without stalling the peer's other tasks.
pub(crate) fn heavy<T>(found: &Found, work: impl FnOnce() -> T) -> T {
    let shapes: usize = found.pages.iter().map(|(_, page)| page.shapes.len()).sum();
    if shapes > 50_000 { tokio::task::block_in_place(work) } else { work() }
}

fn rank(
    found: &Found,
    clauses: &[Clause],
    filter: &Expr,
    limit: Option<u64>,
    why: bool,
) -> Result<Answer> {
    let (matcher, ranker) = (Matcher::new(filter).map_err(Error::bad_input)?, Ranker::new(filter));
    let (mut answer, mut hits, mut undecided) = (Answer::default(), Vec::new(), Vec::new());
    for (site, shape) in found.candidates() {
        for (names, machine) in matcher.runs(site, shape) {
            match matcher.truth(machine) {
                Truth::True => hits.push((ranker.fit(shape), names, machine)),
                Truth::Unknown => undecided.push((names, machine)),
                Truth::False => {}
            }
        }
    }
    answer.total = hits.iter().map(|(_, names, _)| names.len() as u64).sum();
    answer.unknown = unknown(clauses, &undecided);

    // Of equal fits the commoner kind comes first, which leaves the rare one free.
    type Hit<'a, Fit> = (Fit, &'a [smol_str::SmolStr], Machine<'a>);
    let order = |a: &Hit<_>, b: &Hit<_>| {
        let key = |(fit, _, machine): &Hit<gridlore_model::fit::Fit>| {
            (*fit, Reverse(machine.shape.names.len()))
        };
        key(a)
            .cmp(&key(b))
            .then_with(|| a.2.site.cmp(b.2.site))
            .then_with(|| natural_order(a.2.name, b.2.name))
    };
    let mut room = limit.map_or(usize::MAX, |limit| limit as usize);
    if room < hits.len() {
        hits.select_nth_unstable_by(room, order);
        hits.truncate(room);
    }
    hits.sort_unstable_by(order);
    let mut tracer = Tracer::default();
    // Two sites with the same machines share one page, and so one shape.
    for alike in hits.chunk_by(|a, b| std::ptr::eq(a.2.shape, b.2.shape) && a.2.site == b.2.site) {
        let names: Vec<_> =
            alike.iter().flat_map(|(_, names, _)| *names).take(room).cloned().collect();
        room -= names.len();
        let (fit, _, machine) = alike[0];
        if !names.is_empty() {
            let why = if why { tracer.chains(clauses, machine) } else { Vec::new() };
            answer.matches.push(
                Match { degree: Some(fit.degree), why, ..Match::at(machine.site.clone()) },
                machine.shape.renamed(names),
            );
        }
    }
    Ok(answer)
}

/// Sorts undecided machines under the first clause that each leaves open.
fn unknown(clauses: &[Clause], undecided: &[(&[smol_str::SmolStr], Machine)]) -> Vec<Unknown> {
    let mut rest: Vec<_> = undecided.iter().collect();
    let mut unknown = Vec::new();
    for (index, clause) in clauses.iter().enumerate().take_while(|_| !undecided.is_empty()) {
        let Ok(so_far) = Matcher::new(&Clause::join(&clauses[..=index])) else { continue };
        let open: Vec<_> =
            rest.extract_if(.., |(_, machine)| so_far.truth(*machine) != Truth::True).collect();
        let examples = open.iter().flat_map(|(names, machine)| {
            names.iter().map(|name| (machine.site.clone(), name.clone()))
        });
        let machines = open.iter().map(|(names, _)| names.len() as u64).sum();
        unknown.extend((machines > 0).then(|| Unknown {
            clause: clause.text.clone(),
            machines,
            examples: examples.take(UNKNOWN_EXAMPLES).collect(),
        }));
    }
    unknown
}
