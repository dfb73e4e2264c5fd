//! HyperQueue, from its makers' Python package.

use crate::measure::output;
use std::{
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};
use tempfile::TempDir;

pub struct HyperQueue {
    driver: Child,
    _folder: TempDir,
}

/// Returns the Python that has it.
pub fn install() -> PathBuf {
    let environment = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hyperqueue");
    if !environment.join("installed").exists() {
        output(Command::new("python3").args(["-m", "venv"]).arg(&environment));
        output(Command::new(environment.join("bin/pip")).args(["install", "hyperqueue==0.27.0"]));
        std::fs::write(environment.join("installed"), "").unwrap();
    }
    environment.join("bin/python")
}

impl HyperQueue {
    pub fn start(cores: u32) -> Self {
        let (folder, mut command) = (tempfile::tempdir().unwrap(), Command::new(install()));
        command
            .args(["-c", include_str!("hyperqueue_array.py")])
            .arg(folder.path())
            .arg(cores.to_string());
        let driver = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self { driver, _folder: folder }
    }

    /// The milliseconds that so many tasks of `/bin/true` take.
    pub fn array(&mut self, tasks: u32) -> f64 {
        writeln!(self.driver.stdin.as_mut().unwrap(), "{tasks}").unwrap();
        let mut lines = BufReader::new(self.driver.stdout.as_mut().unwrap()).lines();
        lines.find_map(|line| line.unwrap().parse::<f64>().ok()).expect("HyperQueue has stopped")
            * 1e3
    }
}

impl Drop for HyperQueue {
    fn drop(&mut self) {
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
