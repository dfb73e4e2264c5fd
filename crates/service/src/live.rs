//! What only a site's own calendar knows: asking the owners, and answering them.

use crate::{
    Caller, Peer, Result,
    api::{Answer, FindFree, Free, Match, SiteState, Sites},
    routing::{self, PeerRequest},
    submit::needs_gpus,
    usable::Usable,
};
use futures::{StreamExt, stream};
use gridlore_discovery::{Coverage, Trace};
use gridlore_model::{
    Expr, Op, Shape, SiteName, Term, Test,
    explain::Clause,
    fit::Ranker,
    job::{Ask, Demand, MAX_TIME_LIMIT, Resources},
    term::gl,
    text::some_of,
};
use gridlore_scheduler::{Bid, Forecast, Load, TicketId, Vacancy};
use gridlore_trust::{Mandate, Signed};
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, time::Duration};

/// How long an owner has to answer. `status` has an answer of its own to fall back on.
pub const DEADLINE: Duration = Duration::from_secs(2);
const FORECAST_DEADLINE: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 128;

#[derive(Serialize, Deserialize)]
pub enum Question {
    Forecast(TicketId),
    Vacancies(Ask),
    Load,
    Timetable,
    Bid(Ask, Option<Signed<Mandate>>),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Forecast(Forecast),
    Vacancies(Vec<Vacancy>),
    Load(Load),
    Timetable(gridlore_scheduler::Timetable),
    Bid(Result<Bid, String>),
    Nothing,
}

/// The least that a filter's own conjuncts ask of a machine.
fn implied(filter: &Expr) -> Resources {
    let items =
        if let Expr::All(items) = filter { &items[..] } else { std::slice::from_ref(filter) };
    let least = |op: &Op, amount: f64| match op {
        Op::Eq | Op::Ge => Some(amount.ceil() as u64),
        Op::Gt => Some(amount as u64 + 1),
        _ => None,
    };
    let of = |property: Option<Term>| {
        let amounts = items.iter().filter_map(|item| match (item, &property) {
            (Expr::Test(Test::Gpus(op, count)), None) => least(op, (*count).into()),
            (Expr::Test(Test::Compare(names, op, value)), Some(name)) if names.contains(name) => {
                least(op, value.number()?)
            }
            _ => None,
        });
        amounts.max().filter(|amount| *amount > 0)
    };
    Resources {
        cores: of(Some(gl::CORES)).map(|cores| cores.try_into().unwrap_or(u32::MAX)),
        memory: of(Some(gl::MEMORY)),
        gpus: of(None).map_or(needs_gpus(filter).into(), |gpus| gpus as u32),
        ..Resources::default()
    }
}

impl Peer {
    pub(crate) async fn answer_live(&self, from: &SiteName, question: Question) -> Reply {
        let is_vouched = matches!(&question, Question::Bid(ask, mandate) if self.is_vouched(from, &ask.user, mandate.as_slice()));
        let from = from.clone();
        let answer = move |scheduler: &gridlore_scheduler::Scheduler, now| match question {
            Question::Forecast(ticket) if ticket.job.home == from => {
                scheduler.provider().forecast(now, &ticket).map_or(Reply::Nothing, Reply::Forecast)
            }
            Question::Vacancies(ask) if ask.user.site == from => {
                Reply::Vacancies(scheduler.provider().vacancies(now, &ask))
            }
            Question::Timetable => Reply::Timetable(scheduler.provider().timetable(now, &from)),
            Question::Load => Reply::Load(scheduler.provider().load(now)),
            Question::Bid(ask, _) if is_vouched => Reply::Bid(scheduler.bid(now, &from, &ask)),
            _ => Reply::Nothing,
        };
        self.scheduling.read(answer).await
    }

    /// The replies are in the order of the questions. `None` is from a site that did not answer.
    pub(crate) async fn ask_owners(
        &self,
        questions: Vec<(SiteName, Question)>,
        within: Duration,
    ) -> Vec<(SiteName, Option<Reply>)> {
        let ask = async |(site, question): (SiteName, Question)| {
            let reply = match site == *self.name() {
                true => Some(self.answer_live(&site, question).await),
                false => routing::call(&self.network, &site, &PeerRequest::Live(question), within)
                    .await
                    .ok(),
            };
            (site, reply)
        };
        let asking: Vec<_> = questions.into_iter().map(ask).collect();
        stream::iter(asking).buffered(AT_ONCE).collect().await
    }

    /// When a job should start and what it waits for: where that is soonest, or for shares latest.
    pub(crate) async fn forecast(
        &self,
        tickets: Vec<(SiteName, TicketId)>,
    ) -> Option<(Option<Duration>, String)> {
        let is_share = tickets.first()?.1.is_share;
        let questions =
            tickets.into_iter().map(|(site, ticket)| (site, Question::Forecast(ticket)));
        let replies = self.ask_owners(questions.collect(), FORECAST_DEADLINE).await;
        let (silent, answered): (Vec<_>, Vec<_>) =
            replies.iter().partition(|(_, reply)| reply.is_none());
        if answered.is_empty() || (is_share && !silent.is_empty()) {
            let sites = some_of(silent.iter().map(|(site, _)| site), 3);
            return Some((None, format!("it is queued at {sites}, which cannot be reached now")));
        }
        let forecasts = answered.iter().filter_map(|(site, reply)| match reply {
            Some(Reply::Forecast(forecast)) => Some((
                forecast.starts_in.map_or(Duration::MAX, |wait| wait.min(MAX_TIME_LIMIT * 100)),
                site,
                &forecast.reason,
            )),
            _ => None,
        });
        let (wait, site, reason) = if is_share { forecasts.max() } else { forecasts.min() }?;
        let spans = is_share
            .then(|| format!("it spans {}; ", some_of(answered.iter().map(|(site, _)| site), 5)));
        Some((
            (wait < Duration::MAX).then_some(wait),
            format!("{}at {site}, {reason}", spans.unwrap_or_default()),
        ))
    }

    pub(crate) async fn find_free(
        &self,
        caller: &Caller,
        FindFree { condition, limit, resources, time }: FindFree,
    ) -> Result<Answer> {
        let trace = &mut Trace::default();
        let (mut clauses, gaps) = self.resolve(&condition, trace).await?;
        let least = implied(&Clause::join(&clauses));
        clauses.extend(resources.clauses());
        let (filter, user) = (Clause::join(&clauses), caller.user.clone());
        let resources = Resources {
            cores: resources.cores.or(least.cores),
            memory: resources.memory.or(least.memory),
            gpus: if resources.gpus > 0 { resources.gpus } else { least.gpus },
            ..resources
        };
        let found = self.discovery.find(&filter, trace).await;
        let (usable, ranker) = (Usable::of(&found, &filter, &user)?, Ranker::new(&filter));
        let demands = vec![Demand {
            group: Default::default(),
            machines: 1,
            filter: filter.clone(),
            resources,
        }];
        let ask = Ask { user, demands, limit: time.min(MAX_TIME_LIMIT) };
        let questions =
            usable.willing.keys().map(|site| ((*site).clone(), Question::Vacancies(ask.clone())));
        let (mut hits, mut silent, mut unusable) = (Vec::new(), Vec::new(), usable.total);
        for (site, reply) in self.ask_owners(questions.collect(), DEADLINE).await {
            let shapes = usable.willing[&site].iter();
            let shapes: HashMap<&str, &Shape> = shapes
                .flat_map(|(shape, names)| names.iter().map(|name| (name.as_str(), *shape)))
                .collect();
            trace.asked.insert(site.clone());
            let Some(Reply::Vacancies(vacancies)) = reply else {
                unusable -= shapes.len() as u64;
                silent.push(site);
                continue;
            };
            // It leaves out the machines that are drained, or past its limits.
            unusable -= vacancies
                .iter()
                .map(|vacancy| vacancy.machines.len())
                .sum::<usize>()
                .min(shapes.len()) as u64;
            for Vacancy { machines, starts_in, is_idle, free_cores, free_gpus } in vacancies {
                let free = Free {
                    starts_in: starts_in.min(MAX_TIME_LIMIT * 100),
                    cores: free_cores,
                    gpus: free_gpus,
                };
                let shape = |name: &smol_str::SmolStr| shapes.get(name.as_str()).copied();
                for names in machines.chunk_by(|a, b| {
                    shape(a).map(std::ptr::from_ref) == shape(b).map(std::ptr::from_ref)
                }) {
                    hits.extend(shape(&names[0]).map(|shape| {
                        (
                            (free.starts_in, !is_idle, ranker.fit(shape), site.clone()),
                            free,
                            shape.renamed(names.to_vec()),
                        )
                    }));
                }
            }
        }
        hits.sort_by(|a, b| a.0.cmp(&b.0));
        let mut answer = Answer {
            coverage: self.qualified(found.coverage.clone()),
            unusable,
            ..Answer::default()
        };
        for ((_, _, fit, site), free, mut shape) in hits {
            let room = limit.unwrap_or(u64::MAX).saturating_sub(answer.total);
            answer.total += shape.names.len() as u64;
            shape.names.truncate(room as usize);
            if room > 0 {
                answer.matches.push(
                    Match { degree: Some(fit.degree), free: Some(free), ..Match::at(site) },
                    shape,
                );
            }
        }
        answer.coverage.gaps.extend(gaps.into_iter().chain(unanswered(&silent)));
        if usable.total == 0 && answer.coverage.is_complete() {
            answer.explanation = self.explain(&clauses, trace).await;
        }
        Ok(Answer {
            peers_asked: trace.asked.iter().filter(|peer| *peer != self.name()).count(),
            ..answer
        })
    }

    pub(crate) async fn list_sites(&self, caller: &Caller) -> Sites {
        let (view, user) = (self.discovery.view(&mut Trace::default()).await, caller.user.clone());
        let roster = self.network.roster().borrow().clone();
        let is_client =
            |site| roster.get(site).is_some_and(|member| member.contact.value.is_client);
        let servers: Vec<_> = view.sites().filter(|record| !is_client(&record.site)).collect();
        let mut coverage = self.qualified(Coverage::of(&view));
        let names = servers.iter().map(|record| record.site.clone()).collect();
        let mut loads = self.loads(names, &mut coverage.gaps).await;
        let live = servers.iter().map(|record| {
            let machines = record.pages.iter().map(|page| u64::from(page.blob.machines)).sum();
            SiteState {
                offer: Some((machines, record.policy.admits(&record.site, &user))),
                name: record.site.clone(),
                load: loads.remove(&record.site),
                prices: record.policy.prices.clone(),
            }
        });
        let absent = view.absent.iter().map(|name| SiteState {
            name: name.clone(),
            offer: None,
            load: None,
            prices: Default::default(),
        });
        let mut sites: Vec<_> = live.chain(absent).collect();
        sites.sort_by(|a, b| a.name.cmp(&b.name));
        Sites { coverage, sites }
    }
}

pub fn unanswered(sites: &[SiteName]) -> Option<String> {
    (!sites.is_empty()).then(|| format!("{} did not answer", some_of(sites, 8)))
}
