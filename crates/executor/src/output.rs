//! Copies a job's output from its pipe to its log.

use std::{
    fs::File,
    io::{ErrorKind, Read, Write},
    path::PathBuf,
};

/// The most that is kept of each of a job's two streams.
pub const MAX_LOG_BYTES: u64 = 1 << 30;

pub struct Output {
    /// Non-blocking. `None` once every writer has closed it.
    pub pipe: Option<File>,
    path: PathBuf,
    log: Option<File>,
    written: u64,
}

impl Output {
    pub fn new(pipe: File, path: PathBuf) -> Self {
        Self { pipe: Some(pipe), path, log: None, written: 0 }
    }

    /// Copies one buffer's worth, so that a loud job cannot starve the others. Says whether there was any.
    pub fn pump(&mut self) -> bool {
        let mut buffer = [0; 1 << 16];
        match self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(length @ 1..)) => {
                self.append(&buffer[..length]);
                return true;
            }
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => self.pipe = None,
        }
        false
    }

    /// A full disk costs the job its output, not its run.
    pub fn append(&mut self, bytes: &[u8]) {
        if self.log.is_none() {
            self.log = File::create(&self.path).ok();
        }
        let Some(log) = self.log.as_mut().filter(|_| self.written < MAX_LOG_BYTES) else { return };
        let _ = log.write_all(bytes);
        self.written += bytes.len() as u64;
        if self.written >= MAX_LOG_BYTES {
            let _ =
                writeln!(log, "\ngridlore: output past {} GiB is not kept", MAX_LOG_BYTES >> 30);
        }
    }
}
