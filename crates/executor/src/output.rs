//! Copies a job's output from its pipes to a log, which all its ranks and tasks here share.

use std::{
    fs::File,
    io::{ErrorKind, Read, Write},
    path::PathBuf,
};

/// The most that is kept of each of a job's two streams.
pub const MAX_LOG_BYTES: u64 = 1 << 30;

pub struct Log {
    path: PathBuf,
    log: Option<File>,
    pub written: u64,
}

impl Log {
    pub fn new(path: PathBuf) -> Self {
        Self { path, log: None, written: 0 }
    }

    pub fn to(file: File) -> Self {
        Self { path: PathBuf::new(), log: Some(file), written: 0 }
    }

    /// Copies one buffer's worth, so that a loud job cannot starve the others. Says whether there was
    /// any. The pipe does not block, and becomes `None` once every writer has closed it.
    pub fn pump(&mut self, pipe: &mut Option<File>, buffer: &mut [u8]) -> bool {
        match pipe.as_mut().map(|pipe| pipe.read(buffer)) {
            Some(Ok(length @ 1..)) => {
                self.append(&buffer[..length]);
                return true;
            }
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => *pipe = None,
        }
        false
    }
    /// A full disk costs the job its output, not its run.
    pub fn append(&mut self, bytes: &[u8]) {
        if self.written >= MAX_LOG_BYTES {
            return;
        } else if self.log.is_none() && self.written == 0 {
            self.log = File::create(&self.path).ok();
        }
        // After a gap nothing more is written, so a log that is shorter than `written` shows it.
        self.log.take_if(|log| log.write_all(bytes).is_err());
        self.written += bytes.len() as u64;
        if let Some(log) = self.log.as_mut().filter(|_| self.written >= MAX_LOG_BYTES) {
            let _ =
                writeln!(log, "\ngridlore: output past {} GiB is not kept", MAX_LOG_BYTES >> 30);
        }
    }
}

#[test]
fn output_past_the_limit_is_dropped_with_a_last_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut log = Log { written: MAX_LOG_BYTES - 4, ..Log::to(file.reopen().unwrap()) };
    ["kept", "dropped"].into_iter().for_each(|text| log.append(text.as_bytes()));
    let kept = std::fs::read_to_string(file).unwrap();
    assert_eq!(kept, "kept\ngridlore: output past 1 GiB is not kept\n");
}
