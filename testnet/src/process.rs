//! Starting and signalling a testnet's processes. Each is known by the lock that it holds.

use crate::{PATIENCE, Testnet};
use gridlore_executor::pid_lock::{self, is_stopped};
use gridlore_model::SiteName;
use gridlore_service::{Context, Error, ErrorKind, Result, api::GetInfo};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

fn wait_until(what: &str, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !is_done()? {
        if began.elapsed() > PATIENCE {
            return Err(Error::failed(format!("gave up waiting for {what}")));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

pub fn pause(pid: Pid, paused: bool) -> Result<()> {
    kill_process(pid, if paused { Signal::STOP } else { Signal::CONT }).doing("signal a peer")?;
    wait_until("a peer to pause or resume", || Ok(is_stopped(pid) == paused))
}

/// Kills the holders of these locks, and waits until they are gone.
pub fn kill(locks: &[PathBuf]) -> Result<()> {
    wait_until("the testnet's processes to end", || {
        let holders: Vec<Pid> = locks.iter().filter_map(|lock| pid_lock::holder(lock)).collect();
        holders.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
        Ok(holders.is_empty())
    })
}

impl Testnet {
    pub fn pid(&self, site: &SiteName) -> Option<Pid> {
        pid_lock::holder(&self.folder(site).lock_file())
    }

    /// Starts a site's peer unless it is running, and returns when it answers.
    pub(crate) fn launch(&self, site: &SiteName) -> Result<()> {
        if let Some(pid) = self.pid(site) {
            if is_stopped(pid) {
                return Err(Error::failed(format!(
                    "{site} is paused; `gridlore testnet resume` wakes it"
                )));
            }
            // One that was killed a moment ago still has its lock, but gives no answer.
            if self.client(site).call(GetInfo).is_ok() {
                return Ok(());
            }
        }
        let (folder, action) = (self.folder(site), format!("start {site}"));
        let log_file = folder.path().join("peer.log");
        let log = File::options().create(true).append(true).open(&log_file).doing(&action)?;
        let mut command = Command::new(&self.program);
        command
            .arg("--dir")
            .arg(folder.path())
            .arg("node")
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log);
        if self.detached {
            command.process_group(0);
        }
        let mut child = command.spawn().doing(&action)?;
        let ready = wait_until(site.as_str(), || match self.client(site).call(GetInfo) {
            Err(_) if child.try_wait().is_ok_and(|status| status.is_some()) => {
                let log = fs::read_to_string(&log_file).unwrap_or_default();
                Err(Error::failed(format!(
                    "cannot {action}: {}",
                    log.lines().last().unwrap_or("its peer exited")
                )))
            }
            Err(error) if error.kind == ErrorKind::PeerDown => Ok(false),
            answer => answer.map(|_| true),
        });
        // A launcher that lives on, as tests do, must not collect zombies.
        std::thread::Builder::new()
            .stack_size(64 << 10)
            .spawn(move || child.wait())
            .doing(action)?;
        ready
    }
}
