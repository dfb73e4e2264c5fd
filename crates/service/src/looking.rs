//! Looking into a running job, through its home: its use, its files, and further commands.

use crate::{
    Caller, Context, Error, ErrorKind, Peer, Result,
    api::{Exec, ExecOutput, JobStatus, ListFiles, ListOutputs, Outputs},
    outputs::{self, Left},
    routing::{self, PeerRequest},
    status::{Subject, tries_of},
    transfer::{self, unexpected},
};
use gridlore_executor::{rank_folder, visit::Visit, working_folder};
use gridlore_files::{Origin, pack};
use gridlore_model::{
    SiteName, codec,
    job::{Attempt, Ending, JobId, MAX_LAUNCH_BYTES, Usage},
};
use gridlore_scheduler::{Run, Scheduler};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// How long a site waits for a command's output before it answers, and how often it looks.
const WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);
const USAGE_DEADLINE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub attempt: Attempt,
    question: Question,
}

#[derive(Serialize, Deserialize)]
enum Question {
    Usage,
    /// Without a command it only reads.
    Visit {
        position: usize,
        number: u64,
        command: Option<Vec<String>>,
        offsets: [u64; 2],
    },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// By rank, and why the checkpoint is not being saved.
    Usage(Vec<(u32, Usage)>, Option<String>),
    Visit([ByteBuf; 2], Option<Ending>),
}

/// An attempt that is running, and the site of each of its ranks.
struct Running(Attempt, Vec<SiteName>);

impl Running {
    /// A rank's site, and its place among the ranks there.
    fn place(&self, rank: u32) -> Result<(&SiteName, usize)> {
        let site = self.1.get(rank as usize).ok_or(Error::bad_input(format!(
            "job {} has the ranks 0 to {}",
            self.0.job,
            self.1.len().max(1) - 1
        )))?;
        Ok((site, self.1[..rank as usize].iter().filter(|other| *other == site).count()))
    }
}

fn has_ended() -> Error {
    Error::failed("the job has stopped running")
}

impl Peer {
    async fn running_here(&self, attempt: &Attempt) -> Result<Run> {
        let attempt = attempt.clone();
        self.scheduling
            .read(move |scheduler, _| scheduler.provider().run(&attempt).cloned())
            .await
            .ok_or_else(has_ended)
    }

    async fn usage_of(self: &Arc<Self>, run: &Run) -> Vec<(u32, Usage)> {
        let folder = self.executor.attempts.folder(&run.attempt);
        let mut all: Vec<_> = run
            .ranks(self.name())
            .into_iter()
            .enumerate()
            .filter_map(|(position, rank)| {
                Some((rank, gridlore_executor::usage(&rank_folder(&folder, position))?))
            })
            .collect();
        let host = self.outline.borrow().inventory.policy.runners.only().cloned();
        if let ([(_, usage)], [placement]) = (&mut all[..], &run.placements[..])
            && let Some(shape) =
                host.filter(|_| placement.gpus != 0).and_then(|host| self.shape_of(&host))
            && let Ok(Some(states)) =
                tokio::time::timeout(USAGE_DEADLINE * 3 / 4, self.gpu_states()).await
        {
            let own = self
                .host_gpus(&shape)
                .into_iter()
                .zip(0..)
                .filter(|(_, bit)| placement.gpus >> bit & 1 == 1);
            usage.gpus = own.map(|(place, _)| states[place].usage).collect();
        }
        all
    }

    /// Answers a job's home.
    pub(crate) async fn show(
        self: &Arc<Self>,
        Request { attempt, question }: Request,
    ) -> Result<Reply> {
        let (run, until) = (self.running_here(&attempt).await?, Instant::now() + WAIT);
        let Question::Visit { position, number, command, offsets } = question else {
            return Ok(Reply::Usage(self.usage_of(&run).await, self.checkpoints.trouble(&attempt)));
        };
        let folder = rank_folder(&self.executor.attempts.folder(&attempt), position);
        let visit = Visit::at(&folder, number);
        if let Some(command) = command.filter(|command| !command.is_empty()) {
            if self.settings.borrow().jobs.exec == Some(false) {
                return Err(Error::failed(format!("{} does not allow `exec`", self.name())));
            }
            // A job counts as running while its inputs are still being put in place.
            while !folder.exists() && Instant::now() < until {
                tokio::time::sleep(POLL).await;
            }
            if visit.begin(&command).map_err(|_| Error::failed("the job is still being started"))? {
                self.audit.visited(&run, &command);
            }
        }
        loop {
            let (streams, ending) = visit.read(offsets).map_err(|_| Error::failed("the command was stopped, with its job or because nobody was reading its output"))?;
            if ending.is_some()
                || streams.iter().any(|bytes| !bytes.is_empty())
                || until <= Instant::now()
            {
                return Ok(Reply::Visit(streams.map(ByteBuf::from), ending));
            }
            tokio::time::sleep(POLL).await;
        }
    }

    pub(crate) async fn pack_running(
        self: &Arc<Self>,
        attempt: Attempt,
        position: usize,
        path: String,
        number: u64,
    ) -> Result<Left> {
        let (_turn, run) =
            (self.files.turn((&attempt, number)).await, self.running_here(&attempt).await?);
        let work = move |peer: &Self| {
            let folder = peer.executor.attempts.folder(&attempt);
            let list = rank_folder(&folder, position).join(format!("copy.{number}"));
            if let Some(left) = outputs::saved(&list) {
                return Ok(left);
            }
            let left = vec![
                pack(
                    &working_folder(&folder, position),
                    &[path],
                    Origin::Job,
                    &mut peer.files.adopter(&run.ask.user),
                )
                .doing("read the job's files")?,
            ];
            let _ = std::fs::write(list, codec::encode(outputs::FORMAT, &left));
            Ok(left)
        };
        self.blocking(work).await
    }

    async fn look(
        self: &Arc<Self>,
        site: &SiteName,
        request: Request,
        within: Duration,
    ) -> Result<Reply> {
        if site == self.name() {
            return self.show(request).await;
        }
        let reply = routing::call(&self.network, site, &PeerRequest::Look(request), within).await;
        reply.map_err(|cause| {
            Error::new(ErrorKind::Unreachable, format!("cannot reach {site}: {cause}"))
        })?
    }

    async fn running(&self, (number, task): Subject) -> Result<Option<Running>> {
        let look = move |scheduler: &Scheduler, _| {
            let Some(job) = scheduler.home().job(number) else { return Ok(None) };
            let id = JobId { home: scheduler.home().site().clone(), number };
            if job.spec().array.is_some() && task.is_none() {
                return Err(Error::bad_input(format!(
                    "job {id} is an array; name a task, as in {id}_{}",
                    job.spec().launch.index_of(0)
                )));
            }
            let tried = tries_of(job, task.unwrap_or(0))
                .next_back()
                .filter(|tried| tried.started_at().is_some() && tried.ended_at().is_none());
            Ok(tried.map(|tried| {
                Running(
                    Attempt { job: id, number: tried.number },
                    tried.ranks(job.spec()).into_iter().map(|(site, _)| site).collect(),
                )
            }))
        };
        self.scheduling.read(look).await
    }

    pub(crate) async fn add_usage(self: &Arc<Self>, subject: Subject, status: &mut JobStatus) {
        let Ok(Some(Running(attempt, _))) = self.running(subject).await else { return };
        let ask = |site| {
            self.look(
                site,
                Request { attempt: attempt.clone(), question: Question::Usage },
                USAGE_DEADLINE,
            )
        };
        for reply in futures::future::join_all(status.sites.clone().iter().map(ask)).await {
            if let Ok(Reply::Usage(usage, trouble)) = reply {
                status.usage.extend(usage);
                status
                    .checkpoint
                    .iter_mut()
                    .for_each(|known| known.trouble = known.trouble.take().or(trouble.clone()));
            }
        }
        status.usage.sort_by_key(|(rank, _)| *rank);
    }

    pub(crate) async fn exec(
        self: &Arc<Self>,
        caller: &Caller,
        Exec { id, rank, number, command, attempt, offsets }: Exec,
    ) -> Result<ExecOutput> {
        if command.is_empty() || codec::encode(0, &command).len() > MAX_LAUNCH_BYTES {
            return Err(Error::bad_input(format!(
                "a command has up to {} MiB",
                MAX_LAUNCH_BYTES >> 20
            )));
        }
        let running = self.running(self.job_number(caller, &id).await?).await?;
        let running =
            running.filter(|running| attempt.is_none_or(|attempt| attempt == running.0.number));
        let running = running.ok_or_else(|| {
            if attempt.is_some() {
                has_ended()
            } else {
                Error::failed(format!("job {id} is not running"))
            }
        })?;
        let (site, position) = running.place(rank)?;
        let question = Question::Visit {
            position,
            number,
            command: attempt.is_none().then_some(command),
            offsets,
        };
        match self.look(site, Request { attempt: running.0.clone(), question }, WAIT * 4).await? {
            Reply::Visit(streams, ending) => {
                Ok(ExecOutput { attempt: running.0.number, streams, ending })
            }
            Reply::Usage(..) => Err(unexpected()),
        }
    }

    /// The trees are in the order in which to look for the path.
    pub(crate) async fn list_files(
        self: &Arc<Self>,
        caller: &Caller,
        ListFiles { id, rank, path, number }: ListFiles,
    ) -> Result<Outputs> {
        let subject = self.job_number(caller, &id).await?;
        let (mut running, mut silence) = (self.running(subject).await?, None);
        if let Some(known) = &running
            && let Err(error) = self
                .look(
                    known.place(rank)?.0,
                    Request { attempt: known.0.clone(), question: Question::Usage },
                    WAIT * 2,
                )
                .await
        {
            (running, silence) =
                (None, Some(format!("only its checkpoint could be looked at: {error}")));
        }
        if let Some(running) = running {
            let (site, position) = running.place(rank)?;
            let request =
                transfer::Request::Snapshot { attempt: running.0.clone(), position, path, number };
            let transfer::Reply::Outputs(left) = self.ask_files(site, request).await? else {
                return Err(unexpected());
            };
            let (trees, notes): (Vec<_>, Vec<_>) = left
                .into_iter()
                .map(|(tree, notes)| ((String::new(), site.clone(), tree), notes))
                .unzip();
            return Ok(Outputs { trees, notes: notes.concat(), ..Outputs::default() });
        }
        let mut found = self.list_outputs(caller, ListOutputs(id)).await.unwrap_or_default();
        found.trees = Vec::from_iter(found.trees.into_iter().nth(rank as usize));
        let checkpoint = self
            .checkpoints
            .trees(subject.0, subject.1.unwrap_or(0))
            .into_iter()
            .find(|(own, _)| *own == rank);
        found.notes.extend(silence);
        found
            .gaps
            .push("when it is not running, only its outputs and its checkpoint are kept".into());
        found.trees.extend(checkpoint.map(|(_, tree)| (String::new(), self.name().clone(), tree)));
        Ok(found)
    }
}
