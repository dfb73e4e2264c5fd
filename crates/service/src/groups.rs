//! Answering a request for groups.

use crate::{
    Error, ErrorKind, Peer, Result,
    api::{FindGroups, GroupsAnswer, Match, Matches},
};
use gridlore_discovery::{
    Trace,
    groups::{Groups, Needs, Obstacle, Solution},
};
use gridlore_model::{
    explain::Clause,
    request::{Bounds, Request},
    text::{counted, printable},
    units::Quantity,
};

impl Peer {
    /// The clauses of each group, and the doubts about their terms.
    pub(crate) async fn resolve_groups(
        &self,
        source: &gridlore_formats::Source,
        request: &Request,
        trace: &mut Trace,
    ) -> Result<(Vec<Vec<Clause>>, Vec<String>)> {
        let (mut clauses, mut gaps) = (Vec::new(), Vec::new());
        for group in &request.groups {
            let place = format!(
                "{}:{}: in `where` of group {:?}, ",
                printable(&source.name),
                group.line,
                group.name
            );
            let located = |error: Error| {
                if error.kind == ErrorKind::BadInput {
                    Error::bad_input(place + &error.message)
                } else {
                    error
                }
            };
            let (resolved, doubts) =
                self.resolve(&group.condition, trace).await.map_err(located)?;
            clauses.push(resolved);
            gaps.extend(doubts);
        }
        Ok((clauses, gaps))
    }

    pub(crate) async fn find_groups(
        &self,
        FindGroups { request: source, within, trace }: FindGroups,
    ) -> Result<GroupsAnswer> {
        crate::find::check_timeout(within)?;
        let (request, mut trace) = (gridlore_knowledge::request::read(&source)?, Trace::new(trace));
        let (clauses, gaps) = self.resolve_groups(&source, &request, &mut trace).await?;
        let needs =
            Needs::new(&request, clauses.iter().map(|clauses| Clause::join(clauses)).collect());
        let Groups { solution, mut coverage } =
            self.discovery.find_groups(&needs, within, &mut trace).await;
        coverage.gaps.extend(gaps);
        coverage.gaps.sort();
        coverage.gaps.dedup();
        let (mut groups, mut reason, mut explanation) = (Vec::new(), None, None);
        match solution {
            Solution::Found(found) => {
                for (group, machines) in request.groups.iter().zip(found) {
                    let mut matches = Matches::default();
                    machines
                        .into_iter()
                        .for_each(|(site, shape)| matches.push(Match::at(site), shape));
                    groups.push((group.name.clone(), matches));
                }
            }
            Solution::NotFound(obstacle) => {
                if let Obstacle::TooFew { group, have: 0 } = obstacle {
                    explanation = self.explain(&clauses[group], &mut trace).await;
                }
                reason = Some(describe(&obstacle, &request, &needs));
            }
            _ => reason = Some(
                "the search ran out of time, so there may be an answer; a longer `timeout` allows more"
                    .into(),
            ),
        }
        let peers_asked = trace.asked.iter().filter(|peer| *peer != self.name()).count();
        Ok(GroupsAnswer {
            coverage: self.qualified(coverage),
            peers_asked,
            groups,
            reason,
            explanation,
            trace: trace.steps,
        })
    }
}

pub fn describe(obstacle: &Obstacle, request: &Request, needs: &Needs) -> String {
    let names = |groups: &[usize]| {
        groups
            .iter()
            .map(|group| format!("`{}`", request.groups[*group].name))
            .collect::<Vec<_>>()
            .join(" and ")
    };
    let bounds = |Bounds { bandwidth, latency }: Bounds| {
        let bandwidth = bandwidth.map(|rate| format!("at {}", Quantity::Rate.format(rate)));
        bandwidth
            .into_iter()
            .chain(latency.map(|delay| format!("within {}", Quantity::Time.format(delay))))
            .collect::<Vec<_>>()
            .join(" and ")
    };
    match obstacle {
        Obstacle::TooFew { group, have } => {
            let asked = &request.groups[*group];
            format!(
                "group {} needs {}, and {have} meet `{}`",
                names(&[*group]),
                counted(asked.machines, "machine"),
                asked.condition
            )
        }
        Obstacle::Competing(groups) => format!(
            "groups {} compete for the same machines, and there are too few for all of them",
            names(groups)
        ),
        Obstacle::Network(groups) => match groups[..] {
            [only] => format!(
                "group {} has machines enough, but no {} of them reach each other {}",
                names(groups),
                request.groups[only].machines,
                bounds(needs.bounds[only][only])
            ),
            [a, b] if needs.bounds[a][b] != Bounds::default() => format!(
                "groups {} can each be found, but not so that they reach each other {}",
                names(groups),
                bounds(needs.bounds[a][b])
            ),
            _ => format!(
                "groups {} can each be found, but not all at once with those connections",
                names(groups)
            ),
        },
    }
}
