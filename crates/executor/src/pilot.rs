//! A job of a batch system that waits on its nodes for an attempt, and then runs one rank on each.
//!
//! It speaks with the peer only through files in a folder that both can reach, so the nodes need
//! neither the site's key nor a route to the peer.

use crate::{
    FORMAT, Rank, Work,
    attempts::{rank_folder, remove_tmp},
    output::Log,
    processes::Processes,
    running::{Place, Running},
    sandbox,
};
use gridlore_model::{
    codec,
    job::{Ending, GRACE},
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::PathBuf,
    time::{Duration, Instant},
};

const LOOK: Duration = Duration::from_millis(250);
const ORDERS: &str = "orders";
/// The orders are on their way, however long their inputs take.
const PROMISE: &str = "promise";
const STOP: &str = "stop";
/// The first ending that is not a success.
const CAUSE: &str = "cause";
/// Each node makes one file of each, with its name after the dot.
const READY: &str = "ready.";
const ENDED: &str = "ended.";
/// The batch script makes it last.
pub const DONE: &str = "done";

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub work: Work,
    /// The node of each of its ranks.
    pub nodes: Vec<String>,
    pub hidden: Vec<PathBuf>,
}

/// What a pilot's folder shows.
#[derive(Default)]
pub struct State {
    pub ready: Vec<String>,
    ended: usize,
    pub has_orders: bool,
    pub is_promised: bool,
    is_stopped: bool,
    pub is_done: bool,
}

#[derive(Clone)]
pub struct Spool(pub PathBuf);

impl Spool {
    /// It lists the folder, because NFS remembers for a while that a name was not there.
    pub fn state(&self) -> io::Result<State> {
        let mut state = State::default();
        for entry in fs::read_dir(&self.0)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            state.ready.extend(name.strip_prefix(READY).map(Into::into));
            state.ended += usize::from(name.starts_with(ENDED));
            state.has_orders |= name == ORDERS;
            state.is_stopped |= name == STOP || name == CAUSE;
            state.is_promised |= name == PROMISE;
            state.is_done |= name == DONE;
        }
        Ok(state)
    }

    /// The file appears whole, and only the first of its name is kept.
    fn put(&self, name: &str, writer: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.0.join(format!(".{name}.{writer}"));
        fs::write(&draft, codec::encode(FORMAT, value))?;
        match fs::hard_link(&draft, self.0.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => fs::remove_file(draft),
        }
    }

    fn get<T: DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        Ok(codec::decode(FORMAT, &fs::read(self.0.join(name))?)?)
    }

    pub fn order(&self, orders: &Orders) -> io::Result<()> {
        self.put(ORDERS, "peer", orders)
    }

    pub fn promise(&self) -> io::Result<()> {
        fs::write(self.0.join(PROMISE), "")
    }

    pub fn stop(&self, grace: Duration) -> io::Result<()> {
        self.put(STOP, "peer", &grace)
    }

    /// Of a pilot that is gone, how its attempt ended. There is no ending if it never began.
    pub fn ending(&self, state: &State) -> Option<Ending> {
        let lost = "its Slurm job was ended while it ran: it was cancelled or preempted there, or a node failed";
        match self.get(CAUSE) {
            _ if !state.has_orders => None,
            Ok(cause) => cause,
            Err(_) if state.ended > 0 && state.ended == state.ready.len() => Some(Ending::SUCCESS),
            Err(_) => Some(Ending::Lost(lost.into())),
        }
    }

    /// Does the part of `node`. `equip` gives its rank the devices that the batch system has assigned.
    pub fn serve(
        &self,
        node: &str,
        patience: Duration,
        equip: &dyn Fn(&mut Rank),
    ) -> io::Result<()> {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        let (deadline, confinement) = (
            Instant::now() + patience,
            sandbox::trial(&self.0.join(format!(".trial.{node}")), &[]),
        );
        confinement
            .map_err(|cause| io::Error::other(format!("{node} cannot confine jobs: {cause}")))?;
        fs::write(self.0.join(format!("{READY}{node}")), "")?;
        let ending = loop {
            match self.state()? {
                State { is_stopped: true, .. } => break Some(Ending::Cancelled),
                State { has_orders: true, .. } => {
                    break self.run(self.get(ORDERS)?, node, equip)?;
                }
                State { is_promised: false, .. } if deadline < Instant::now() => break None,
                _ => std::thread::sleep(LOOK / 5),
            }
        };
        self.blame(node, ending)?;
        fs::write(self.0.join(format!("{ENDED}{node}")), "")
    }

    fn blame(&self, node: &str, ending: Option<Ending>) -> io::Result<()> {
        match ending {
            Some(Ending::SUCCESS) => Ok(()),
            // Another node may have begun, and then it must not count as never begun.
            None if self.state()?.ready.len() > 1 => {
                self.put(CAUSE, node, &Some(Ending::Lost(format!("{node} did not start its rank"))))
            }
            ending => self.put(CAUSE, node, &ending),
        }
    }

    fn run(
        &self,
        Orders { mut work, nodes, hidden }: Orders,
        node: &str,

        equip: &dyn Fn(&mut Rank),
    ) -> io::Result<Option<Ending>> {
        let first = nodes.iter().position(|name| name == node).ok_or(io::ErrorKind::NotFound)?;
        if let Some(mut endings) = work.verdict(&Ok(())) {
            return Ok(endings.pop());
        }
        work.ranks = vec![work.ranks.swap_remove(first)];
        equip(&mut work.ranks[0]);
        let streams = [
            io::stdout().as_fd().try_clone_to_owned()?,
            io::stderr().as_fd().try_clone_to_owned()?,
        ];
        let place = Place {
            folder: self.0.clone(),
            first,
            logs: streams.map(|stream| Log::to(File::from(stream))),
            progress: None,
        };
        let mut running = Running::start(&work, place, &hidden, true);
        let (mut buffer, mut look_at) = (vec![0; 1 << 16], Instant::now());
        loop {
            running.attend(&mut buffer);
            let Some((child, _)) = running.ranks.first() else {
                // Scratch space is the node's own, where the peer cannot clear it.
                let _ = remove_tmp(&rank_folder(&self.0, first));
                return Ok(running.done.pop().map(|(ending, _)| ending));
            };
            let pipes = child.pipes.iter().flatten().map(AsFd::as_fd);
            let sources =
                pipes.chain(child.line.iter().map(AsFd::as_fd)).chain([child.exited.as_fd()]);
            let mut watched: Vec<_> =
                sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
            let _ = poll(&mut watched, Timespec::try_from(LOOK).ok().as_ref());
            let now = Instant::now();
            if look_at <= now {
                if self.state().is_ok_and(|state| state.is_stopped) {
                    running.stop_within(Ending::Cancelled, self.get(STOP).unwrap_or(GRACE));
                }
                running.enforce_limits(now, Some(&Processes::read()));
                look_at = now + LOOK.max(now.elapsed() * 20);
            }
        }
    }
}
