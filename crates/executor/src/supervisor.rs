//! The supervisor's loop. It has one thread, and exits when it has neither a peer nor a job.

use crate::{
    Attempts, FORMAT, MAX_MESSAGE_BYTES, Order, Report, SOCKET, Task,
    memory::Processes,
    output::Output,
    sandbox::{self, STATUS_FORMAT, Setting},
    with_socket_path,
};
use gridlore_model::{
    codec,
    job::{Attempt, Ending, GRACE, JobId, Stream},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec},
    process::{self, Pid, Resource, WaitOptions},
};
use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// How long a new supervisor waits for the peer that started it.
const FIRST_CONTACT: Duration = Duration::from_secs(30);
const MEMORY_CHECK: Duration = Duration::from_millis(250);

struct Running {
    init: Pid,
    exited: OwnedFd,
    status: File,
    outputs: [Output; 2],
    limit: Duration,
    memory: Option<u64>,
    /// When it is next sent a signal: SIGTERM at its limit, or SIGKILL once it is `stopped`.
    deadline: Instant,
    stopped: Option<Ending>,
}

/// The connection to the peer. It never blocks, so a frozen peer stalls no job.
struct Peer {
    stream: UnixStream,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

struct Supervisor {
    site_folder: PathBuf,
    attempts: Attempts,
    confinement: Result<(), String>,
    running: BTreeMap<Attempt, Running>,
    peer: Option<Peer>,
    next_memory_check: Instant,
}

/// Runs the supervisor of the site in `site_folder`, unless another does.
pub fn supervise(site_folder: &Path) -> io::Result<()> {
    // It leaves the peer's session, so that Ctrl-C at the peer's terminal does not reach it.
    let _ = process::setsid();
    process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let files = process::getrlimit(Resource::Nofile);
    let _ =
        process::setrlimit(Resource::Nofile, process::Rlimit { current: files.maximum, ..files });
    let site_folder = site_folder.canonicalize()?;
    let Some(_lock) = crate::pid_lock::acquire(&site_folder.join(crate::LOCK))? else {
        return Ok(());
    };
    let attempts = Attempts::of_site(&site_folder);
    let mut this = Supervisor {
        site_folder,
        attempts,
        confinement: Ok(()),
        running: BTreeMap::new(),
        peer: None,
        next_memory_check: Instant::now(),
    };
    this.confinement = this.try_confinement().map_err(|error| error.to_string());
    let _ = fs::remove_file(this.site_folder.join(SOCKET));
    let listener = with_socket_path(&this.site_folder, SOCKET, UnixListener::bind)?;
    listener.set_nonblocking(true)?;
    let mut waiting_until = Some(Instant::now() + FIRST_CONTACT);
    while this.peer.is_some()
        || !this.running.is_empty()
        || waiting_until.is_some_and(|until| Instant::now() < until)
    {
        let ready = this.wait(&listener, waiting_until)?;
        if let Ok((stream, _)) = listener.accept() {
            stream.set_nonblocking(true)?;
            (this.peer, waiting_until) =
                (Some(Peer { stream, inbox: Vec::new(), outbox: Vec::new() }), None);
            this.report(&Report::Ready { confinement: this.confinement.clone() });
        }
        ready.iter().for_each(|attempt| this.attend(attempt));
        this.take_orders();
        this.enforce_limits();
        this.flush();
    }
    fs::remove_file(this.site_folder.join(SOCKET))
}

impl Supervisor {
    /// Makes a sandbox with nothing to run in it, to learn whether this host can.
    fn try_confinement(&self) -> io::Result<()> {
        let attempt = Attempt {
            job: JobId { home: "trial".parse().map_err(io::Error::other)?, number: 0 },
            number: 0,
        };
        let (command, environment, devices, shares) = Default::default();
        let task = Task {
            attempt,
            command,
            environment,
            limit: Duration::ZERO,
            memory: None,
            trusted: false,
            network: false,
            devices,
            shares,
        };
        let attempt_folder = self.attempts.root().join(".trial");
        let spawned = sandbox::spawn(&Setting {
            task: &task,
            site_folder: &self.site_folder,
            attempt_folder: &attempt_folder,
            confined: true,
        });
        let ending = spawned.map(|mut child| collect(child.pid, &mut child.status));
        let _ = fs::remove_dir_all(attempt_folder);
        match ending
            .map_err(|error| io::Error::other(format!("namespaces cannot be made: {error}")))?
        {
            Some(Ending::Exited(0)) => Ok(()),
            other => Err(io::Error::other(
                other
                    .and_then(|ending| ending.reason())
                    .unwrap_or("a trial sandbox was killed".into()),
            )),
        }
    }

    /// Sleeps until something is to be done, and returns the attempts that have output or have ended.
    fn wait(
        &self,
        listener: &UnixListener,
        waiting_until: Option<Instant>,
    ) -> io::Result<Vec<Attempt>> {
        let (mut watched, mut owners) = (vec![PollFd::new(listener, PollFlags::IN)], vec![None]);
        if let Some(peer) = &self.peer {
            watched.push(PollFd::new(
                &peer.stream,
                if peer.outbox.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT },
            ));
            owners.push(None);
        }
        for (attempt, running) in &self.running {
            for descriptor in running
                .outputs
                .iter()
                .filter_map(|output| Some(output.pipe.as_ref()?.as_fd()))
                .chain([running.exited.as_fd()])
            {
                watched.push(PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
                owners.push(Some(attempt));
            }
        }
        let memory_check = self
            .running
            .values()
            .any(|running| running.memory.is_some())
            .then_some(self.next_memory_check);
        let next = self
            .running
            .values()
            .map(|running| running.deadline)
            .chain(memory_check)
            .chain(waiting_until)
            .min();
        let timeout = next.and_then(|next| {
            Timespec::try_from(next.saturating_duration_since(Instant::now())).ok()
        });
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, timeout.as_ref()))?;
        let mut ready: Vec<Attempt> = watched
            .iter()
            .zip(owners)
            .filter(|(watched, _)| !watched.revents().is_empty())
            .filter_map(|(_, owner)| owner.cloned())
            .collect();
        ready.dedup();
        Ok(ready)
    }

    fn report(&mut self, report: &Report) {
        // News of output only hurries readers along, so it may be dropped while the peer lags.
        if let Some(peer) = self
            .peer
            .as_mut()
            .filter(|peer| peer.outbox.len() < 1 << 16 || !matches!(report, Report::Output(_)))
        {
            peer.outbox.extend(codec::frame(FORMAT, report));
        }
    }

    fn flush(&mut self) {
        let Some(peer) = self.peer.as_mut().filter(|peer| !peer.outbox.is_empty()) else { return };
        match peer.stream.write(&peer.outbox) {
            Ok(sent) => drop(peer.outbox.drain(..sent)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.peer = None,
        }
    }

    fn take_orders(&mut self) {
        let Some(peer) = &mut self.peer else { return };
        let mut is_open = peer
            .stream
            .read_to_end(&mut peer.inbox)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let (mut orders, mut rest) = (Vec::new(), &peer.inbox[..]);
        while let Some((header, after)) = rest.split_first_chunk() {
            let Ok(length) =
                codec::frame_length(*header, MAX_MESSAGE_BYTES).inspect_err(|_| is_open = false)
            else {
                break;
            };
            let Some((body, after)) = after.split_at_checked(length) else { break };
            orders.extend(codec::decode(FORMAT, body).inspect_err(|_| is_open = false));
            rest = after;
        }
        peer.inbox = rest.to_vec();
        self.peer.take_if(|_| !is_open);
        for order in orders {
            match order {
                Order::Start(task) => self.start(&task),
                Order::Stop(attempt) => self.stop(&attempt),
            }
        }
    }

    /// Claims an attempt that is not running. If it was claimed before, reports how it ended.
    fn claim(&mut self, attempt: &Attempt) -> bool {
        let ending = match self.attempts.claim(attempt) {
            Ok(true) => return true,
            Ok(false) => self.attempts.ending(attempt).unwrap_or(Ending::Lost(
                "its host or its supervisor went down while it ran".into(),
            )),
            Err(error) => Ending::NotStarted {
                code: 125,
                cause: format!("its folder could not be made: {error}"),
            },
        };
        self.end(attempt, ending);
        false
    }

    fn start(&mut self, task: &Task) {
        let attempt = &task.attempt;
        if self.running.contains_key(attempt) || !self.claim(attempt) {
            return;
        }
        let setting = Setting {
            task,
            site_folder: &self.site_folder,
            attempt_folder: &self.attempts.folder(attempt),
            confined: self.confinement.is_ok(),
        };
        let spawned = match &self.confinement {
            Err(cause) if !task.trusted => Err(io::Error::other(cause.clone())),
            _ => sandbox::spawn(&setting),
        };
        match spawned {
            Ok(child) => {
                let outputs = [(child.stdout, Stream::Stdout), (child.stderr, Stream::Stderr)]
                    .map(|(pipe, stream)| Output::new(pipe, self.attempts.log(attempt, stream)));
                let (limit, memory, deadline) =
                    (task.limit, task.memory, Instant::now() + task.limit);
                if self.running.is_empty() {
                    self.next_memory_check = Instant::now() + MEMORY_CHECK;
                }
                self.running.insert(
                    attempt.clone(),
                    Running {
                        init: child.pid,
                        exited: child.exited,
                        status: child.status,
                        outputs,
                        limit,
                        memory,
                        deadline,
                        stopped: None,
                    },
                );
            }
            Err(error) => self.end(
                attempt,
                Ending::NotStarted {
                    code: 125,
                    cause: format!("its sandbox could not be made: {error}"),
                },
            ),
        }
    }

    fn stop(&mut self, attempt: &Attempt) {
        if let Some(running) = self.running.get_mut(attempt) {
            running.stop(Ending::Cancelled);
        } else if self.claim(attempt) {
            self.end(attempt, Ending::Cancelled);
        }
    }

    fn attend(&mut self, attempt: &Attempt) {
        let Some(running) = self.running.get_mut(attempt) else { return };
        let has_exited = rustix::event::poll(
            &mut [PollFd::new(&running.exited, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(1);
        if !has_exited {
            if running.outputs.each_mut().map(Output::pump).contains(&true) {
                self.report(&Report::Output(attempt.clone()));
            }
            return;
        }
        let reported = collect(running.init, &mut running.status);
        running.outputs.iter_mut().for_each(|output| while output.pump() {});
        let ending =
            running.stopped.take().or(reported).unwrap_or(Ending::Signalled(libc::SIGKILL));
        if let Ending::NotStarted { cause, .. } = &ending {
            running.outputs[1].append(format!("{cause}\n").as_bytes());
        }
        self.running.remove(attempt);
        self.end(attempt, ending);
    }

    fn end(&mut self, attempt: &Attempt, ending: Ending) {
        // If this fails and the peer is down too, the attempt is later reported as lost, not run again.
        let _ = self.attempts.save_ending(attempt, &ending);
        self.report(&Report::Ended(attempt.clone(), ending));
    }

    fn enforce_limits(&mut self) {
        let (now, confined) = (Instant::now(), self.confinement.is_ok());
        let is_watched = self.next_memory_check <= now
            && self.running.values().any(|running| running.memory.is_some());
        let processes = is_watched.then(Processes::read);
        for running in self.running.values_mut() {
            let init = running.init.as_raw_nonzero().get();
            if let Some(limit) = running.memory.filter(|limit| {
                processes.as_ref().is_some_and(|all| all.use_more_than(init, *limit))
            }) {
                running.stopped.get_or_insert(Ending::OutOfMemory(limit));
                running.deadline = now;
            }
            if running.deadline <= now && running.stopped.is_some() {
                sandbox::kill(running.init, confined);
                running.deadline = now + MEMORY_CHECK;
            } else if running.deadline <= now {
                running.stop(Ending::TimeLimit(running.limit));
            }
        }
        if is_watched {
            // On a host with very many processes, watching takes at most a twentieth of one core.
            self.next_memory_check = now + MEMORY_CHECK.max(now.elapsed() * 20);
        }
    }
}

impl Running {
    fn stop(&mut self, why: Ending) {
        if self.stopped.is_none() {
            (self.stopped, self.deadline) = (Some(why), Instant::now() + GRACE);
            sandbox::terminate(self.init);
        }
    }
}

/// Reaps an init, and reads the ending that it reported.
fn collect(init: Pid, status: &mut File) -> Option<Ending> {
    let _ = rustix::io::retry_on_intr(|| process::waitpid(Some(init), WaitOptions::empty()));
    let mut bytes = Vec::new();
    let _ = status.read_to_end(&mut bytes);
    codec::decode(STATUS_FORMAT, &bytes).ok()
}
