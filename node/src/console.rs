//! Writing to the terminal. Text from files and other sites never gets to steer it.

use gridlore_discovery::Coverage;
use gridlore_model::text::{counted, printable, some_of};
use gridlore_service::{Error, ErrorKind};
use std::{
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

#[derive(Clone, Copy, PartialEq)]
pub struct Exit(pub u8);

impl Exit {
    pub const SUCCESS: Self = Self(0);
    pub const FAILURE: Self = Self(1);
    pub const BAD_INPUT: Self = Self(2);
    pub const INCOMPLETE: Self = Self(3);
}

pub struct Console {
    pub json: bool,
}

fn safe(text: &str) -> String {
    text.trim_end_matches('\n').split('\n').map(|line| printable(line) + "\n").collect()
}

/// Ends the program if standard output is closed, as `head` does to it, or cannot be written.
pub fn write_out(bytes: &[u8]) {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(141),
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: cannot write the output: {error}");
            std::process::exit(1)
        }
    }
}

const BAR: usize = 20;

/// How far a long run has come. A terminal gets one line that changes, and a log a line now and then.
pub struct Progress {
    what: String,
    next: Instant,
}

impl Progress {
    pub fn new(what: String) -> Self {
        Self { what, next: Self::next_time() }
    }

    fn next_time() -> Instant {
        Instant::now() + Duration::from_millis(if io::stderr().is_terminal() { 200 } else { 5000 })
    }

    pub fn show(&mut self, share: f64) {
        if self.next <= Instant::now() {
            let end = if io::stderr().is_terminal() { '\r' } else { '\n' };
            let bar = "#".repeat((share.clamp(0.0, 1.0) * BAR as f64) as usize);
            let _ = write!(io::stderr(), "{}: [{bar:BAR$}] {:.0}%{end}", self.what, share * 100.0);
            self.next = Self::next_time();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "{:1$}\r", "", self.what.len() + BAR + 9);
        }
    }
}

impl Console {
    /// Prints a command's result in the form that was asked for.
    pub fn result<J: serde::Serialize>(
        &self,
        json: impl FnOnce() -> J,
        text: impl FnOnce() -> String,
    ) {
        if self.json {
            let mut bytes = gridlore_service::json::encode(&json());
            bytes.push(b'\n');
            write_out(&bytes);
        } else {
            self.say(&text());
        }
    }

    /// Prints text for people, unless JSON was asked for.
    pub fn say(&self, text: &str) {
        if !self.json && !text.is_empty() {
            write_out(safe(text).as_bytes());
        }
    }

    /// Prints a remark on standard error.
    pub fn note(&self, text: &str) {
        let _ = io::stderr().write_all(safe(text).as_bytes());
    }

    pub fn warn(&self, warnings: &[impl std::fmt::Display]) {
        const SHOWN: usize = 20;
        warnings.iter().take(SHOWN).for_each(|warning| {
            self.note(&format!("warning: {}", printable(&warning.to_string())))
        });
        if warnings.len() > SHOWN {
            self.note(&format!("warning: and {} more, which --json lists", warnings.len() - SHOWN));
        }
    }

    pub fn gaps(&self, gaps: &[String]) -> Exit {
        self.coverage(&Coverage { absent: Vec::new(), gaps: gaps.into() })
    }

    /// Says what an answer lacks, and returns its exit status.
    pub fn coverage(&self, coverage: &Coverage) -> Exit {
        if !self.json && !coverage.absent.is_empty() {
            self.note(&format!(
                "{} absent, and not counted: {}",
                counted(coverage.absent.len(), "site"),
                some_of(&coverage.absent, 8)
            ));
        }
        coverage.gaps.iter().for_each(|gap| self.note(&format!("incomplete: {gap}")));
        if coverage.is_complete() { Exit::SUCCESS } else { Exit::INCOMPLETE }
    }

    pub fn fail(&self, error: &Error) -> Exit {
        self.note(&format!("error: {error}"));
        self.result(|| serde_json::json!({ "error": error.message }), String::new);
        match error.kind {
            ErrorKind::BadInput => Exit::BAD_INPUT,
            ErrorKind::Incomplete => Exit::INCOMPLETE,
            ErrorKind::PeerDown | ErrorKind::Unreachable | ErrorKind::Failed => Exit::FAILURE,
        }
    }
}
