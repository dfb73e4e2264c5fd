//! A file that one process holds locked for as long as it lives, with its id inside.

use rustix::process::Pid;
use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::Path,
};

/// `None` if another process has the lock.
pub fn acquire(path: &Path) -> io::Result<Option<File>> {
    let mut file = File::options().create(true).append(true).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked?,
    }
    file.set_len(0)?;
    file.write_all(std::process::id().to_string().as_bytes())?;
    Ok(Some(file))
}

/// The process that has the lock now, so never one that has merely inherited a dead one's id.
pub fn holder(path: &Path) -> Option<Pid> {
    let is_held = matches!(File::open(path).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
    last_holder(path).filter(|_| is_held)
}

pub fn last_holder(path: &Path) -> Option<Pid> {
    Pid::from_raw(fs::read_to_string(path).ok()?.parse().ok().filter(|pid| *pid > 0)?)
}

/// Whether a signal has stopped the process.
pub fn is_stopped(pid: Pid) -> bool {
    let stat =
        fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with(['T', 't']))
}
