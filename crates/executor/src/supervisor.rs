//! The supervisor's loop. It has one thread, and exits when it has neither a peer nor a job.

use crate::{
    Attempts, FORMAT, MAX_MESSAGE_BYTES, Order, Report, SOCKET, Work,
    attempts::{Done, disk_use},
    cores::{Cgroups, Quota},
    output::Log,
    processes::Processes,
    running::{Place, Running},
    sandbox::{self, Child},
    with_socket_path,
};
use gridlore_files::{free_bytes, is_full};
use gridlore_model::{
    codec,
    job::{Attempt, Ending, Stream},
};
use rustix::{
    event::{
        Timespec,
        epoll::{self, EventData, EventFlags},
    },
    process::{self, Resource, WaitOptions},
};
use std::{
    collections::{BTreeMap, HashMap},
    fs,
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
/// With less free, the job that has most of the disk is stopped, if it has more than this.
const LOW_DISK: u64 = 32 << 20;
/// What an event is about. Attempts have the numbers after these.
const LISTENER: u64 = 0;
const PEER: u64 = 1;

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
    events: OwnedFd,
    running: BTreeMap<u64, Running>,
    numbers: HashMap<Attempt, u64>,
    last_number: u64,
    /// The inits of attempts that have ended, until they have exited.
    leaving: Vec<Child>,
    cgroups: Option<Cgroups>,
    spent: Vec<Quota>,
    /// The endings that a full disk has not let it save.
    unsaved: HashMap<Attempt, Vec<Done>>,
    peer: Option<Peer>,
    next_memory_check: Instant,
    buffer: Vec<u8>,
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
    let mut this = Supervisor {
        attempts: Attempts::of_site(&site_folder),
        site_folder,
        confinement: Ok(()),
        events: epoll::create(epoll::CreateFlags::CLOEXEC)?,
        running: BTreeMap::new(),
        numbers: HashMap::new(),
        last_number: PEER,
        leaving: Vec::new(),
        cgroups: Cgroups::of_this_process(),
        spent: Vec::new(),
        unsaved: HashMap::new(),
        peer: None,
        next_memory_check: Instant::now(),
        buffer: vec![0; 1 << 16],
    };
    this.confinement = sandbox::trial(
        &this.attempts.root().join(".trial"),
        std::slice::from_ref(&this.site_folder),
    );
    let _ = fs::remove_file(this.site_folder.join(SOCKET));
    let listener = with_socket_path(&this.site_folder, SOCKET, UnixListener::bind)?;
    listener.set_nonblocking(true)?;
    this.watch(&listener, LISTENER, EventFlags::IN)?;
    let (mut waiting_until, mut ready) =
        (Some(Instant::now() + FIRST_CONTACT), Vec::with_capacity(256));
    while this.peer.is_some()
        || !this.running.is_empty()
        || !this.unsaved.is_empty()
        || waiting_until.is_some_and(|until| Instant::now() < until)
    {
        this.wait(&mut ready, waiting_until)?;
        for about in ready.iter().map(|event| event.data.u64()) {
            if about == LISTENER
                && let Ok((stream, _)) = listener.accept()
            {
                stream.set_nonblocking(true)?;
                this.watch(&stream, PEER, EventFlags::IN | EventFlags::OUT | EventFlags::ET)?;
                (this.peer, waiting_until) =
                    (Some(Peer { stream, inbox: Vec::new(), outbox: Vec::new() }), None);
                this.report(&Report::Ready { confinement: this.confinement.clone() });
            } else if about == PEER {
                this.take_orders();
            } else if !this.attend(about) {
                this.leaving.retain(|child| !child.reap(WaitOptions::NOHANG));
            }
        }
        this.enforce_limits();
        this.spent.retain(|quota| !quota.remove());
        this.unsaved.retain(|attempt, done| {
            this.attempts.save_ending(attempt, done).is_err_and(|error| is_full(&error))
        });
        this.flush();
    }
    fs::remove_file(this.site_folder.join(SOCKET))
}

impl Supervisor {
    /// It is watched until it is closed.
    fn watch(&self, source: impl AsFd, about: u64, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.events, source, EventData::new_u64(about), flags)?)
    }

    /// Sleeps until something is to be done.
    fn wait(
        &self,
        ready: &mut Vec<epoll::Event>,
        waiting_until: Option<Instant>,
    ) -> io::Result<()> {
        let memory_check = (!self.running.is_empty()).then_some(self.next_memory_check);
        let next = self
            .running
            .values()
            .map(Running::next_deadline)
            .chain(memory_check)
            .chain(waiting_until)
            .chain((!self.unsaved.is_empty()).then(|| Instant::now() + FIRST_CONTACT))
            .min();
        let timeout = next.and_then(|next| {
            Timespec::try_from(next.saturating_duration_since(Instant::now()).min(FIRST_CONTACT))
                .ok()
        });
        ready.clear();
        match epoll::wait(&self.events, rustix::buffer::spare_capacity(ready), timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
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
        let is_open = peer
            .stream
            .read_to_end(&mut peer.inbox)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let mut used = 0;
        let bodies = codec::frames(&peer.inbox).inspect(|body| used += 4 + body.len());
        let orders: Result<Vec<Order>, _> =
            bodies.map(|body| codec::decode(FORMAT, body)).collect();
        peer.inbox.drain(..used);
        self.peer
            .take_if(|peer| !is_open || orders.is_err() || peer.inbox.len() > MAX_MESSAGE_BYTES);
        for order in orders.unwrap_or_default() {
            match order {
                Order::Start(work) => self.start(&work),
                Order::Stop { attempt, tasks, grace } => self.stop(&attempt, tasks as usize, grace),
            }
        }
    }

    /// Claims an attempt that is not running. If it was claimed before, reports how it ended.
    fn claim(&mut self, attempt: &Attempt, tasks: usize) -> bool {
        let done = match self.attempts.claim(attempt) {
            Ok(true) => return true,
            Ok(false) => self
                .unsaved
                .remove(attempt)
                .unwrap_or_else(|| self.attempts.recover(attempt, tasks)),
            // It is given back, and uses no retry.
            Err(error) if error.kind() == ErrorKind::StorageFull => Vec::new(),
            Err(error) => {
                let cause = format!("its folder could not be made: {error}");
                vec![(Ending::NotStarted { code: 125, cause }, [0; 2])]
            }
        };
        self.end(attempt, done);
        false
    }

    fn start(&mut self, work: &Work) {
        let attempt = &work.attempt;
        if let Some(running) = self.numbers.get(attempt).map(|number| &self.running[number]) {
            let closed = running.closed().map(|early| Report::Closed(attempt.clone(), early));
            return closed.iter().for_each(|closed| self.report(closed));
        } else if !self.claim(attempt, work.task_count()) {
            return;
        }
        let unfurnished =
            self.attempts.furnish(work).err().map(|error| vec![sandbox::not_made(&error)]);
        if let Some(endings) = work.verdict(&self.confinement).or(unfurnished) {
            return self.end(attempt, endings.into_iter().map(|ending| (ending, [0; 2])).collect());
        }
        if self.running.is_empty() {
            self.next_memory_check = Instant::now() + MEMORY_CHECK;
        }
        let place = Place {
            folder: self.attempts.folder(attempt),
            first: 0,
            logs: [Stream::Stdout, Stream::Stderr]
                .map(|stream| Log::new(self.attempts.log(attempt, stream))),
            progress: work.is_batch().then(|| self.attempts.begin_batch(attempt).ok()).flatten(),
        };
        let mut running = Running::start(
            work,
            place,
            std::slice::from_ref(&self.site_folder),
            self.confinement.is_ok(),
        );
        self.last_number += 1;
        let watched = running.ranks.iter().try_for_each(|(child, _)| {
            let pipes = child.pipes.iter().flatten().map(AsFd::as_fd);
            let mut all =
                pipes.chain(child.line.iter().map(AsFd::as_fd)).chain([child.exited.as_fd()]);
            all.try_for_each(|source| self.watch(source, self.last_number, EventFlags::IN))
        });
        watched.unwrap_or_else(|error| running.stop(sandbox::not_made(&error)));
        let has_ended = running.has_ended();
        self.numbers.insert(attempt.clone(), self.last_number);
        self.running.insert(self.last_number, running);
        if has_ended {
            self.attend(self.last_number);
        }
    }

    fn stop(&mut self, attempt: &Attempt, tasks: usize, grace: Duration) {
        if let Some(running) =
            self.numbers.get(attempt).and_then(|number| self.running.get_mut(number))
        {
            running.stop_within(Ending::Cancelled, grace);
        } else if self.claim(attempt, tasks) {
            self.end(attempt, Vec::new());
        }
    }

    /// Says whether that attempt was running, and has no init that is leaving.
    fn attend(&mut self, number: u64) -> bool {
        let Some(running) = self.running.get_mut(&number) else { return false };
        let (has_output, attempt) = (running.attend(&mut self.buffer), running.attempt.clone());
        self.leaving.append(&mut running.leaving);
        if running.has_ended() {
            let done = std::mem::take(&mut running.done);
            self.spent.append(&mut running.quotas);
            self.running.remove(&number);
            self.numbers.remove(&attempt);
            self.end(&attempt, done);
        } else if has_output {
            self.report(&Report::Output(attempt));
        }
        self.leaving.is_empty()
    }

    fn end(&mut self, attempt: &Attempt, done: Vec<Done>) {
        // The peer does this otherwise, but cannot run until there is room.
        if self.is_disk_low() {
            let _ = self.attempts.clear(attempt);
        }
        if self.attempts.save_ending(attempt, &done).is_err_and(|error| is_full(&error)) {
            self.unsaved.insert(attempt.clone(), done.clone());
        }
        self.report(&Report::Ended(
            attempt.clone(),
            done.into_iter().map(|(ending, _)| ending).collect(),
        ));
    }

    fn is_disk_low(&self) -> bool {
        free_bytes(&self.site_folder) < LOW_DISK
    }
    fn relieve_disk(&mut self) {
        let sizes = self
            .running
            .values_mut()
            .map(|running| (disk_use(&self.attempts.folder(&running.attempt)), running));
        if let Some((bytes, running)) =
            sizes.max_by_key(|(bytes, _)| *bytes).filter(|(bytes, _)| *bytes > LOW_DISK)
        {
            running.stop(Ending::Evicted(format!(
                "it was stopped because its site's disk is full, of which it had {}",
                gridlore_model::units::format_size(bytes)
            )));
        }
    }

    fn enforce_limits(&mut self) {
        let now = Instant::now();
        let is_watched = self.next_memory_check <= now && !self.running.is_empty();
        let (processes, mut closed) = (is_watched.then(Processes::read), Vec::new());
        for running in self.running.values_mut() {
            if let (Some(cgroups), Some(processes)) = (&self.cgroups, &processes) {
                running.enforce_cores(cgroups, processes);
            }
            if running.enforce_limits(now, processes.as_ref()) {
                closed.extend(
                    running.closed().map(|early| Report::Closed(running.attempt.clone(), early)),
                );
            }
        }
        closed.iter().for_each(|closed| self.report(closed));
        if is_watched {
            if self.is_disk_low() {
                self.relieve_disk();
            }
            // On a host with very many processes, watching takes at most a twentieth of one core.
            self.next_memory_check = now + MEMORY_CHECK.max(now.elapsed() * 20);
        }
    }
}
