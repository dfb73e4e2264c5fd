//! A further command in the sandbox of a running rank.
//!
//! The peer puts it in a folder that the job cannot see, and the rank's init runs it. Files are all
//! that they share, so this works under a batch system too, and outlasts a restart of the peer.

use crate::{FORMAT, put};
use gridlore_model::{codec, job::Ending};
use rustix::process::{Pid, Signal, kill_process_group};
use std::{
    collections::HashMap,
    ffi::OsString,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

const VISITS: &str = "visits";
const COMMAND: &str = "command";
const ENDING: &str = "ending";
const STREAMS: [&str; 2] = ["stdout", "stderr"];
const CHUNK_BYTES: u64 = 1 << 20;

/// A command whose output nobody has asked for in this long is killed.
const LEASE: Duration = Duration::from_secs(15);

/// The peer's side.
pub struct Visit(PathBuf);

impl Visit {
    pub fn at(rank_folder: &Path, number: u64) -> Self {
        Self(rank_folder.join(VISITS).join(number.to_string()))
    }

    /// Says whether it is new.
    pub fn begin(&self, command: &[String]) -> io::Result<bool> {
        let _ = self.0.parent().map(fs::create_dir);
        match fs::create_dir(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            made => made.and_then(|()| put(&self.0.join(COMMAND), command)).map(|()| true),
        }
    }

    /// Its output from `offsets` on, and with the last of that its ending.
    pub fn read(&self, offsets: [u64; 2]) -> io::Result<([Vec<u8>; 2], Option<Ending>)> {
        File::open(self.0.join(COMMAND))?.set_modified(SystemTime::now())?;
        let ending =
            fs::read(self.0.join(ENDING)).ok().and_then(|bytes| codec::decode(FORMAT, &bytes).ok());
        let mut streams = [Vec::new(), Vec::new()];
        for (stream, bytes) in streams.iter_mut().enumerate() {
            if let Ok(mut file) = File::open(self.0.join(STREAMS[stream])) {
                file.seek(SeekFrom::Start(offsets[stream]))?;
                file.take(CHUNK_BYTES).read_to_end(bytes)?;
            }
        }
        let is_drained = streams.iter().all(|bytes| (bytes.len() as u64) < CHUNK_BYTES);
        Ok((streams, ending.filter(|_| is_drained)))
    }
}

struct Visitor {
    /// `None` once it has ended.
    pid: Option<Pid>,
    /// The mark that the peer last left, and when that was noticed.
    asked: (SystemTime, Instant),
}

/// The init's side.
pub(crate) struct Visitors {
    folder: PathBuf,
    known: HashMap<OsString, Visitor>,
}

impl Visitors {
    pub fn of(rank_folder: &Path) -> Self {
        Self { folder: rank_folder.join(VISITS), known: HashMap::new() }
    }

    /// `start` runs a command in a process group of its own, with these streams.
    pub fn admit(&mut self, start: &dyn Fn(Vec<String>, [File; 2]) -> Result<Pid, Ending>) {
        for visit in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let (folder, now) = (visit.path(), Instant::now());
            let Ok(mark) = fs::metadata(folder.join(COMMAND)).and_then(|about| about.modified())
            else {
                continue;
            };
            let begin = || {
                let command = codec::decode(FORMAT, &fs::read(folder.join(COMMAND)).ok()?).ok()?;
                let [out, err] = STREAMS.map(|name| File::create(folder.join(name)).ok());
                start(command, [out?, err?])
                    .map_err(|ending| put(&folder.join(ENDING), &ending))
                    .ok()
            };
            let visitor = self
                .known
                .entry(visit.file_name())
                .or_insert_with(|| Visitor { pid: begin(), asked: (mark, now) });
            if visitor.asked.0 != mark {
                visitor.asked = (mark, now);
            } else if now - visitor.asked.1 > LEASE {
                visitor.pid.inspect(|pid| _ = kill_process_group(*pid, Signal::KILL));
                // Its folder stays, so that a late request does not start it again.
                STREAMS
                    .into_iter()
                    .chain([COMMAND])
                    .for_each(|name| _ = fs::remove_file(folder.join(name)));
                self.known.remove(&visit.file_name());
            }
        }
    }

    pub fn reaped(&mut self, pid: Pid, ending: &Ending) {
        if let Some((name, visitor)) =
            self.known.iter_mut().find(|(_, visitor)| visitor.pid == Some(pid))
        {
            visitor.pid = None;
            let _ = put(&self.folder.join(name).join(ENDING), ending);
        }
    }
}
