//! The peer's link to its supervisor, which it starts whenever there is none.

use crate::{Context, Folder, Peer, Result, api::Chunk, control::read_frame};
use gridlore_executor::{
    Attempts, FORMAT, MAX_MESSAGE_BYTES, Order, Report, SOCKET, Task, with_socket_path,
};
use gridlore_formats::host::{self, Gpu};
use gridlore_model::{
    codec,
    job::{Attempt, Stream},
};
use gridlore_scheduler::{Event, Run};
use std::{
    io,
    process::Stdio,
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{broadcast, mpsc},
    time,
};

/// The hidden command that runs the supervisor.
pub const SUPERVISOR: &str = "supervise";
const CHUNK_BYTES: usize = 1 << 20;
/// How long a reader that follows a job waits for more output.
pub const FOLLOW: Duration = Duration::from_secs(3);

pub struct Executor {
    attempts: Attempts,
    gpus: Vec<Gpu>,
    /// At most one order is waiting for each attempt that holds room here.
    orders: mpsc::UnboundedSender<Order>,
    confinement: Mutex<Result<(), String>>,
    /// The attempts that have new output, or have ended.
    news: broadcast::Sender<Attempt>,
}

pub struct Link {
    stream: BufReader<UnixStream>,
    orders: mpsc::UnboundedReceiver<Order>,
}

/// Connects to the supervisor, and returns whether it can confine jobs.
async fn connect(folder: &Folder) -> io::Result<(BufReader<UnixStream>, Result<(), String>)> {
    let try_once = async || {
        let stream =
            with_socket_path(folder.path(), SOCKET, std::os::unix::net::UnixStream::connect)?;
        stream.set_nonblocking(true)?;
        let mut stream = BufReader::new(UnixStream::from_std(stream)?);
        match read_frame(&mut stream, FORMAT, MAX_MESSAGE_BYTES).await? {
            Report::Ready { confinement } => Ok((stream, confinement)),
            _ => Err(io::Error::other("it did not say that it is ready")),
        }
    };
    let (deadline, mut pause) =
        (time::Instant::now() + Duration::from_secs(30), Duration::from_millis(2));
    let mut started: Option<tokio::process::Child> = None;
    loop {
        match try_once().await {
            Err(error)
                if time::Instant::now() < deadline
                    && error.kind() != io::ErrorKind::InvalidData => {}
            outcome => {
                // Waiting for it keeps a dead supervisor from lingering as a zombie.
                started.map(|mut child| tokio::spawn(async move { child.wait().await }));
                return outcome;
            }
        }
        // A second supervisor sees the first one's lock, and exits.
        if started
            .as_mut()
            .is_none_or(|child| child.try_wait().is_ok_and(|status| status.is_some()))
        {
            let mut command = tokio::process::Command::new(crate::own_program());
            command.arg("--dir").arg(folder.path()).arg(SUPERVISOR).env_clear().current_dir("/");
            started = Some(
                command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?,
            );
        }
        time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

impl Executor {
    pub async fn start(folder: &Folder) -> Result<(Self, Link)> {
        let (stream, confinement) =
            connect(folder).await.doing("start the process that supervises jobs")?;
        let (orders, queue) = mpsc::unbounded_channel();
        let (attempts, gpus, news) =
            (Attempts::of_site(folder.path()), host::gpus(), broadcast::Sender::new(256));
        Ok((
            Self { attempts, gpus, orders, confinement: Mutex::new(confinement), news },
            Link { stream, orders: queue },
        ))
    }

    pub fn confinement(&self) -> Result<(), String> {
        self.confinement.lock().map_or(Err("unknown".into()), |confinement| confinement.clone())
    }

    pub fn stop(&self, attempt: Attempt) {
        let _ = self.orders.send(Order::Stop(attempt));
    }

    pub async fn read(
        &self,
        attempt: &Attempt,
        offsets: [u64; 2],
        follow: bool,
    ) -> Result<Chunk, String> {
        let (mut news, deadline) = (self.news.subscribe(), time::Instant::now() + FOLLOW);
        loop {
            // Asked first, because an attempt's ending is saved after all its output.
            let has_ended = self.attempts.ending(attempt).is_some();
            let read = |stream, offset| {
                self.attempts
                    .read_log(attempt, stream, offset, CHUNK_BYTES)
                    .map_err(|error| error.to_string())
            };
            let streams = [read(Stream::Stdout, offsets[0])?, read(Stream::Stderr, offsets[1])?];
            if streams[0].is_none() && !follow {
                return Err("it has none, or keeps it no longer".into());
            }
            let streams =
                streams.map(|bytes| serde_bytes::ByteBuf::from(bytes.unwrap_or_default()));
            let chunk = Chunk {
                last: has_ended && streams.iter().all(|bytes| bytes.len() < CHUNK_BYTES),
                streams,
            };
            if chunk.last
                || !follow
                || chunk.streams.iter().any(|bytes| !bytes.is_empty())
                || time::Instant::now() >= deadline
            {
                return Ok(chunk);
            }
            let _ = time::timeout_at(deadline, async {
                while news.recv().await.is_ok_and(|about| about != *attempt) {}
            })
            .await;
        }
    }
}

impl Peer {
    pub(crate) fn start_run(&self, run: &Run) {
        let Run { attempt, ask, launch, placement, .. } = run;
        let jobs = self.settings.borrow().jobs.clone();
        let numbers: Vec<usize> =
            (0..128).filter(|device| placement.gpus >> device & 1 == 1).collect();
        let gpus: Vec<&Gpu> =
            if jobs.stand_in { Vec::new() } else { self.host_gpus(&placement.machine, &numbers) };
        let numbered = |numbers: Vec<usize>| {
            numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
        };
        let uuids: Vec<&str> = gpus.iter().filter_map(|gpu| gpu.uuid.as_deref()).collect();
        let visible = match gpus.len() {
            0 => numbered(numbers),
            // In its sandbox a job sees only its own devices, so they count from 0.
            count if uuids.len() < count => numbered((0..count).collect()),
            _ => uuids.join(","),
        };
        let own = [
            ("GRIDLORE_JOB", attempt.job.to_string()),
            ("GRIDLORE_SITE", self.name().to_string()),
            ("GRIDLORE_MACHINE", placement.machine.to_string()),
            ("GRIDLORE_RANK", "0".into()),
            ("GRIDLORE_CORES", placement.cores.to_string()),
            ("CUDA_VISIBLE_DEVICES", visible),
        ];
        // Libraries would otherwise start a thread for every core of the host.
        let defaults = [
            ("OMP_NUM_THREADS", placement.cores.to_string()),
            ("USER", ask.user.account.to_string()),
        ];
        let named = |(name, value): (&str, String)| (name.to_owned(), value);
        let is_local = ask.user.site == *self.name();
        let _ = self.executor.orders.send(Order::Start(Box::new(Task {
            attempt: attempt.clone(),
            command: launch.command.clone(),
            environment: defaults
                .into_iter()
                .map(named)
                .chain(launch.environment.iter().cloned())
                .chain(own.into_iter().map(named))
                .collect(),
            limit: ask.limit,
            memory: placement.memory,
            trusted: jobs.stand_in
                || (is_local
                    && ask.user.account
                        == crate::control::account_name(rustix::process::geteuid().as_raw())),
            network: is_local || jobs.guest_network,
            devices: gpus
                .iter()
                .flat_map(|gpu| gpu.devices.clone())
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .collect(),
            shares: jobs.shares,
        })));
    }

    /// The host's devices for some GPUs of its description. Shapes sort GPUs by kind, and the driver does not.
    fn host_gpus(&self, machine: &str, numbers: &[usize]) -> Vec<&Gpu> {
        let shapes = self.outline.borrow().inventory.shapes.clone();
        let Some(shape) = shapes
            .iter()
            .find(|shape| shape.names.iter().any(|name| name == machine))
            .filter(|_| !numbers.is_empty())
        else {
            return Vec::new();
        };
        let mut free: Vec<&Gpu> = self.executor.gpus.iter().collect();
        let described = shape.gpu_devices().map(|part| &shape.parts[part].thing);
        let devices: Vec<Option<&Gpu>> = described
            .map(|thing| {
                let is_alike = |gpu: &&Gpu| {
                    Some(&*gpu.model) == thing.model()
                        && gpu.memory.map(|bytes| bytes as f64)
                            == thing.number(&gridlore_model::term::gl::MEMORY)
                };
                (!free.is_empty()).then(|| free.remove(free.iter().position(is_alike).unwrap_or(0)))
            })
            .collect();
        numbers.iter().filter_map(|number| *devices.get(*number)?).collect()
    }

    pub(crate) async fn follow_supervisor(
        self: Arc<Self>,
        Link { mut stream, mut orders }: Link,
    ) -> Result<()> {
        let attempts = self.executor.attempts.clone();
        tokio::spawn(async move {
            loop {
                let attempts = attempts.clone();
                let _ = tokio::task::spawn_blocking(move || attempts.prune()).await;
                time::sleep(Duration::from_secs(86_400)).await;
            }
        });
        loop {
            // The supervisor starts nothing twice, so everything in the journal can simply be asked for again.
            for run in self
                .scheduling
                .with(|scheduler, _, _| scheduler.running().cloned().collect::<Vec<_>>())
                .await
            {
                if run.stopping { self.executor.stop(run.attempt) } else { self.start_run(&run) }
            }
            let (mut reader, mut writer) = tokio::io::split(stream);
            let send = async {
                while let Some(order) = orders.recv().await {
                    writer.write_all(&codec::frame(FORMAT, &order)).await?;
                }
                Ok(())
            };
            let ended: io::Result<()> = tokio::select! { ended = send => ended, ended = self.take_reports(&mut reader) => ended };
            tracing::warn!(
                "the process that supervises jobs is gone, and is started again: {}",
                ended.err().map_or(String::new(), |error| error.to_string())
            );
            let confinement;
            (stream, confinement) = connect(&self.site.folder)
                .await
                .doing("restart the process that supervises jobs")?;
            if let Ok(mut known) = self.executor.confinement.lock() {
                *known = confinement;
            }
        }
    }

    async fn take_reports(
        self: &Arc<Self>,
        reader: &mut (impl tokio::io::AsyncRead + Unpin),
    ) -> io::Result<()> {
        loop {
            let attempt = match read_frame(reader, FORMAT, MAX_MESSAGE_BYTES).await? {
                Report::Ready { .. } => continue,
                Report::Output(attempt) => attempt,
                Report::Ended(attempt, ending) => {
                    let (peer, ended) = (self.clone(), attempt.clone());
                    tokio::spawn(async move {
                        let ago = peer.executor.attempts.ended_ago(&ended).unwrap_or_default();
                        peer.scheduling.handle(Event::Ended(ended.clone(), ending, ago)).await;
                        let cleared = peer
                            .blocking(move |peer| {
                                peer.executor
                                    .attempts
                                    .clear(&ended)
                                    .doing(format_args!("remove the files of {ended}"))
                            })
                            .await;
                        cleared.unwrap_or_else(|error| tracing::warn!("{error}"));
                    });
                    attempt
                }
            };
            let _ = self.executor.news.send(attempt);
        }
    }
}
