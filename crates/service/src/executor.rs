//! The peer's link to its supervisor, which it starts whenever there is none.

use crate::{Context, Folder, Peer, Result, control::read_frame};
use gridlore_executor::{
    Attempts, FORMAT, MAX_MESSAGE_BYTES, Order, Report, SOCKET, Work, with_socket_path,
};
use gridlore_formats::host::{self, Gpu};
use gridlore_model::{
    codec,
    job::{Attempt, Ending, Stream},
    text::stable_hash,
};
use gridlore_scheduler::{Event, Run};
use serde::{Deserialize, Serialize};
use std::{
    io,
    ops::Range,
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

const POLL: Duration = Duration::from_millis(200);

/// Under this name the site keeps a hash of the host's boot id.
const BOOT: &str = "boot";
pub const NO_OUTPUT: &str = "it has none, or keeps it no longer";

#[derive(Serialize, Deserialize)]
pub struct LogRequest {
    pub attempt: Attempt,
    /// For the output of one task, its place in the batch.
    pub position: Option<u32>,
    pub offsets: [u64; 2],
    pub follow: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Chunk {
    pub streams: [serde_bytes::ByteBuf; 2],
    /// Whether there is no more for now, and whether there never will be.
    pub is_drained: bool,
    pub last: bool,
    pub is_cut_short: bool,
}

pub struct Executor {
    pub attempts: Attempts,
    pub apptainer: Option<std::path::PathBuf>,
    pub path: String,
    pub gpus: Vec<Gpu>,
    pub lent_programs: Vec<std::path::PathBuf>,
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
            Self {
                attempts,
                apptainer: host::program("apptainer"),
                path: std::env::join_paths(host::job_path())
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into(),
                gpus,
                lent_programs: host::lent_programs(),
                orders,
                confinement: Mutex::new(confinement),
                news,
            },
            Link { stream, orders: queue },
        ))
    }

    pub fn confinement(&self) -> Result<(), String> {
        self.confinement.lock().map_or(Err("unknown".into()), |confinement| confinement.clone())
    }

    pub fn supervisor(folder: &Folder) -> Option<i32> {
        let lock = folder.path().join(gridlore_executor::LOCK);
        gridlore_executor::pid_lock::last_holder(&lock).map(|pid| pid.as_raw_nonzero().get())
    }

    pub fn begin(&self, work: Work) {
        let _ = self.orders.send(Order::Start(Box::new(work)));
    }

    pub fn stop(&self, run: &Run, grace: Duration) {
        let tasks = run.tasks.as_ref().map_or(1, |tasks| tasks.len() as u32);
        let _ = self.orders.send(Order::Stop { attempt: run.attempt.clone(), tasks, grace });
    }

    fn read_now(
        &self,
        LogRequest { attempt, position, offsets, follow }: &LogRequest,
    ) -> Result<Chunk, String> {
        // Asked first, because an ending is saved after all the output before it.
        let has_ended = self.attempts.has_ended(attempt);
        let whole = Some([0..u64::MAX, 0..u64::MAX]);
        let Some(bounds) =
            position.map_or(whole, |task| self.attempts.bounds(attempt, task as usize))
        else {
            return Ok(Chunk { last: has_ended, is_drained: true, ..Chunk::default() });
        };
        let read = |stream: Stream| {
            let Range { start, end } = bounds[stream as usize];
            let from = start.saturating_add(offsets[stream as usize]);
            let most = end.saturating_sub(from).min(CHUNK_BYTES as u64) as usize;
            self.attempts.read_log(attempt, stream, from, most).map_err(|error| error.to_string())
        };
        let streams = [read(Stream::Stdout)?, read(Stream::Stderr)?];
        if streams[0].is_none() && !follow {
            return Err(NO_OUTPUT.into());
        }
        let streams = streams.map(|bytes| serde_bytes::ByteBuf::from(bytes.unwrap_or_default()));
        let is_drained = streams.iter().all(|bytes| bytes.len() < CHUNK_BYTES);
        Ok(Chunk {
            last: is_drained && (has_ended || bounds[0].end < u64::MAX),
            is_cut_short: is_drained && has_ended && self.attempts.is_cut_short(attempt),
            is_drained,
            streams,
        })
    }

    pub async fn read(&self, request: &LogRequest) -> Result<Chunk, String> {
        let (mut news, deadline) = (self.news.subscribe(), time::Instant::now() + FOLLOW);
        loop {
            let chunk = self.read_now(request)?;
            let is_news = chunk.last || chunk.streams.iter().any(|bytes| !bytes.is_empty());
            if is_news || !request.follow || time::Instant::now() >= deadline {
                return Ok(chunk);
            }
            // Nothing tells of new output in a pilot's folder.
            let is_polled = self.attempts.folder(&request.attempt).is_symlink()
                || !self.attempts.folder(&request.attempt).exists();
            let _ = time::timeout_at(
                if is_polled { time::Instant::now() + POLL } else { deadline },
                async { while news.recv().await.is_ok_and(|about| about != request.attempt) {} },
            )
            .await;
        }
    }
}
impl Peer {
    /// An attempt that the journal has from before a restart of the host may have begun.
    pub(crate) async fn claim_after_reboot(self: &Arc<Self>) -> Result<()> {
        let boot = gridlore_executor::boot_id().map(|id| stable_hash(id.bytes()));
        if boot.is_some() && self.site.number(BOOT)? == boot {
            return Ok(());
        }
        let attempts: Vec<Attempt> = self
            .released_runs()
            .await
            .into_iter()
            .filter(|run| run.pilot.is_none())
            .map(|run| run.attempt)
            .collect();
        self.executor
            .attempts
            .claim_all(&attempts)
            .doing("mark the jobs that ran before the host restarted")?;
        self.site.set_number(BOOT, boot.unwrap_or_default())
    }

    /// The attempts that the supervisor should be running.
    async fn released_runs(&self) -> Vec<Run> {
        let is_released = |run: &&Run| run.hosts.is_some();
        self.scheduling
            .read(move |scheduler, _| {
                scheduler.provider().running().filter(is_released).cloned().collect()
            })
            .await
    }
    pub(crate) async fn follow_supervisor(
        self: Arc<Self>,
        Link { mut stream, mut orders }: Link,
    ) -> Result<()> {
        loop {
            // The supervisor starts nothing twice, so everything in the journal can simply be asked for again.
            for run in self.released_runs().await {
                if run.is_stopping { self.stop_run(&run) } else { self.start_run(&run) }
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

    pub(crate) async fn end_run(self: Arc<Self>, attempt: Attempt, endings: Vec<Ending>) {
        // Until its home hears that it has ended, the next attempt cannot start from an older checkpoint.
        self.send_last_checkpoint(&attempt).await;
        let ago = self.executor.attempts.ended_ago(&attempt).unwrap_or_default();
        self.scheduling.handle(Event::Ended(attempt.clone(), endings, ago)).await;
        let clear = move |peer: &Self| {
            peer.executor
                .attempts
                .clear(&attempt)
                .doing(format_args!("remove the files of {attempt}"))
        };
        self.blocking(clear).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    async fn take_reports(
        self: &Arc<Self>,
        reader: &mut (impl tokio::io::AsyncRead + Unpin),
    ) -> io::Result<()> {
        loop {
            let attempt = match read_frame(reader, FORMAT, MAX_MESSAGE_BYTES).await? {
                Report::Ready { .. } => continue,
                Report::Output(attempt) => attempt,
                Report::Closed(attempt, early) => {
                    let peer = self.clone();
                    tokio::spawn(async move {
                        peer.scheduling.handle(Event::Closed(attempt, early)).await
                    });
                    continue;
                }
                Report::Ended(attempt, endings) => {
                    tokio::spawn(self.clone().end_run(attempt.clone(), endings));
                    attempt
                }
            };
            let _ = self.executor.news.send(attempt);
        }
    }
}
