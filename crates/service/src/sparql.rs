//! SPARQL, in a child process under limits of time and memory, so that no query can harm the peer.

use crate::{
    Context, Error, Peer, Result,
    api::{Sparql, SparqlAnswer},
};
use gridlore_discovery::{Coverage, Trace};
use gridlore_knowledge::sparql::{self, Dataset, Failure, Fingerprints, Form, Published};
use gridlore_model::{
    SiteName, codec,
    units::{format_duration, format_size},
};
use rustix::process::{Resource, Rlimit, setrlimit};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::{
    io::{self, Read, Write},
    process::Stdio,
    sync::Arc,
    time::Duration,
};
use tokio::{io::AsyncWriteExt, process::Command, time::Instant};

/// The hidden command that runs [`work`].
pub const WORKER: &str = "sparql-worker";
pub const CONCURRENT_QUERIES: usize = 2;
const FORMAT: u8 = 1;
const USUAL_MEMORY: u64 = 2 << 30;
const MAX_RESULT_BYTES: usize = 256 << 20;
const STACK_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
enum Task {
    Plan(Vec<(SiteName, Fingerprints)>, Vec<Published>),
    Evaluate(Vec<SiteName>, Dataset),
}

#[derive(Serialize, Deserialize)]
struct Order {
    query: String,
    task: Task,
    memory: u64,
    seconds: u64,
}

#[derive(Serialize, Deserialize)]
enum Outcome {
    Relevant(Vec<SiteName>),
    Answer(Form, ByteBuf),
    Refused(String),
}

struct Capped(Vec<u8>);

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_RESULT_BYTES {
            return Err(io::Error::other(format!(
                "its answer passes the limit of {} MiB; add a LIMIT",
                MAX_RESULT_BYTES >> 20
            )));
        }
        Write::write(&mut self.0, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The child process: reads one order from standard input, and writes its outcome.
pub fn work() -> io::Result<()> {
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    let Order { query, task, memory, seconds } = codec::decode(FORMAT, &input)?;
    drop(input);
    // The limit on processor time ends it even if the peer dies first.
    for (resource, most) in [
        (Resource::Data, memory.saturating_add(STACK_BYTES as u64)),
        (Resource::Cpu, seconds + 2),
        (Resource::Core, 0),
    ] {
        let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
    }
    let run = move || -> Result<Outcome, Failure> {
        match task {
            Task::Plan(sites, ontologies) => {
                sparql::relevant_sites(&query, &sites, &ontologies).map(Outcome::Relevant)
            }
            Task::Evaluate(sites, dataset) => {
                let (store, mut body) = (dataset.store(&sites, &query)?, Capped(Vec::new()));
                let form = sparql::evaluate(&store, &sites, &query, &mut body)?;
                // Freeing a large store takes longer than exiting does.
                std::mem::forget(store);
                Ok(Outcome::Answer(form, crate::json::harmless(&body.0).into()))
            }
        }
    };
    let outcome = std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(run)?
        .join()
        .map_err(|_| io::Error::other("the query failed"))?;
    io::stdout().write_all(&codec::encode(
        FORMAT,
        &outcome.unwrap_or_else(|error| Outcome::Refused(error.to_string())),
    ))
}

impl Peer {
    pub(crate) async fn sparql(
        self: &Arc<Self>,
        Sparql { query, local, within }: Sparql,
    ) -> Result<SparqlAnswer> {
        sparql::check_size(&query).map_err(Error::bad_input)?;
        crate::find::check_timeout(within)?;
        let turn = tokio::time::timeout(within, self.sparql_turns.acquire()).await;
        let _turn = turn.map_err(|_| {
            Error::failed(format!(
                "this peer is busy with {CONCURRENT_QUERIES} SPARQL queries; try again"
            ))
        })?;
        let (deadline, trace) = (Instant::now() + within, &mut Trace::default());
        let published = |(site, ontology): (SiteName, Arc<gridlore_knowledge::Ontology>)| {
            Published { site, ontology: ontology.text.clone(), description: Vec::new() }
        };
        let (mut coverage, mut read) = (Coverage::default(), Vec::new());
        let dataset = if local {
            let (sources, imports) = self
                .blocking(|peer| Ok((peer.site.knowledge_sources()?, peer.site.imports()?)))
                .await?;
            Dataset::Local {
                site: self.name().clone(),
                sources,
                imports: imports.into_iter().map(published).collect(),
            }
        } else {
            let view = self.discovery.view(trace).await;
            let ring = self.discovery.ring();
            let vocabulary = |site: &SiteName| {
                (
                    site.clone(),
                    Fingerprints(
                        view.site(site).map(|record| record.vocabulary.clone()).unwrap_or_default(),
                    ),
                )
            };
            let ontologies;
            (ontologies, coverage) =
                self.ontologies(ring.names().iter().cloned().collect(), trace).await;
            let plan = Task::Plan(
                ring.names().iter().map(vocabulary).collect(),
                ontologies.clone().into_iter().map(published).collect(),
            );
            if let Outcome::Relevant(sites) = self.in_child(&query, plan, deadline, within).await? {
                read = sites.into_iter().filter(|site| view.site(site).is_some()).collect();
            }
            let chunks: Vec<_> = read
                .iter()
                .filter_map(|site| Some((site, &view.site(site)?.description[..])))
                .collect();
            let texts = self.discovery.texts(&chunks, trace).await;
            coverage.miss(
                "the description",
                read.iter().zip(&texts).filter(|(_, text)| text.is_none()).map(|(site, _)| site),
            );
            let descriptions = read.iter().zip(texts).filter_map(|(site, text)| {
                Some(Published { site: site.clone(), ontology: Vec::new(), description: text? })
            });
            coverage = self.qualified(coverage);
            Dataset::Global(ontologies.into_iter().map(published).chain(descriptions).collect())
        };
        match self
            .in_child(
                &query,
                Task::Evaluate(self.discovery.ring().names().to_vec(), dataset),
                deadline,
                within,
            )
            .await?
        {
            Outcome::Answer(form, body) => {
                Ok(SparqlAnswer { coverage, read, form, body: body.into_vec() })
            }
            _ => Err(Error::failed("the query's process gave no answer")),
        }
    }

    async fn in_child(
        &self,
        query: &str,
        task: Task,
        deadline: Instant,
        within: Duration,
    ) -> Result<Outcome> {
        let memory = self.settings.borrow().sparql.memory.unwrap_or(USUAL_MEMORY);
        let order = codec::encode(
            FORMAT,
            &Order { query: query.into(), task, memory, seconds: within.as_secs() },
        );
        let mut command = Command::new(crate::own_program());
        command
            .arg(WORKER)
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let mut child = command.spawn().doing("start a process for the query")?;
        let finished = async {
            if let Some(mut input) = child.stdin.take() {
                let _ = input.write_all(&order).await;
            }
            child.wait_with_output().await
        };
        let stopped = |cause: String| Error::bad_input(format!("the query was refused: {cause}"));
        let output = tokio::time::timeout_at(deadline, finished).await;
        let output = output.map_err(|_| {
            stopped(format!(
                "it ran past its time limit of {}; a longer `timeout` allows more",
                format_duration(within)
            ))
        })?;
        let output = output.doing("run the query")?;
        let said = String::from_utf8_lossy(&output.stderr);
        match codec::decode(FORMAT, &output.stdout) {
            Ok(Outcome::Refused(cause)) => {
                Err(stopped(gridlore_formats::Problem::new("", 0, cause).cause))
            }
            Ok(outcome) => Ok(outcome),
            Err(_) if said.contains("overflowed its stack") => {
                Err(stopped("it is nested or chained too deeply".into()))
            }
            Err(_) if said.contains("memory allocation") => {
                Err(stopped(format!("it ran past its memory limit of {}", format_size(memory))))
            }
            Err(_) => {
                Err(Error::failed(format!("the query's process ended with {}", output.status)))
            }
        }
    }
}
