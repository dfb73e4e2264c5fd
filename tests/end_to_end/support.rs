//! Running `gridlore`, and cleaning up after it.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_gridlore");

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.stdin(Stdio::null()).output().unwrap();
        let [out, err] = [output.stdout, output.stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Self { code: output.status.code().unwrap_or(-1), out, err }
    }

    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out.trim().into()
    }

    #[track_caller]
    pub fn fails(self, code: i32, saying: &str) {
        assert!(
            self.code == code && self.err.contains(saying),
            "expected {code} and {saying:?}: {self:?}"
        );
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:?}"))
    }
}

/// Says that a test cannot run here. In CI every test must.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "{why}");
    // The test harness would hide `eprintln!`.
    let _ =
        std::io::Write::write_all(&mut std::io::stderr(), format!("skipped: {why}\n").as_bytes());
}

/// Waits for a condition. The deadline is only there to end a test that has failed.
fn comes_true(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(30));
    }
    true
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(comes_true(holds), "never happened: {what}");
}
/// A temporary folder that other accounts can reach.
pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new()
        .prefix("gridlore-test-")
        .permissions(fs::Permissions::from_mode(0o755))
        .tempdir()
        .unwrap()
}

pub fn write(path: &Path, text: &str) -> String {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    path.to_str().unwrap().into()
}

/// Turtle with the usual prefixes, and `:` for the site's own terms.
pub fn turtle(site: &str, body: &str) -> String {
    format!(
        "@prefix : <urn:gridlore:site:{site}#> . @prefix gl: <urn:gridlore:core#> . @prefix owl: <http://www.w3.org/2002/07/owl#> . \
         @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> . @prefix xsd: <http://www.w3.org/2001/XMLSchema#> . {body}"
    )
}

#[derive(Clone)]
pub struct Site {
    pub folder: PathBuf,
    /// The command that runs `gridlore` for it, which may enter a namespace or change account.
    pub program: Vec<String>,
    /// The folder that commands are run in.
    pub here: PathBuf,
}

impl Site {
    pub fn at(folder: PathBuf) -> Self {
        Self { folder, program: vec![PROGRAM.into()], here: "/".into() }
    }

    pub fn within(&self, folder: &Path) -> Self {
        Self { here: folder.into(), ..self.clone() }
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program[0]);
        command
            .args(&self.program[1..])
            .arg("--dir")
            .arg(&self.folder)
            .args(arguments)
            .current_dir(&self.here);
        command
    }

    pub fn client(&self) -> gridlore_service::Client {
        gridlore_service::Client::new(&gridlore_service::Folder::new(&self.folder))
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        self.run(&[&["--json"], arguments].concat()).json()
    }

    /// `site/name` for each match, sorted. `None` if the answer is not complete.
    pub fn find(&self, query: &str) -> Option<String> {
        let answer = self.json(&["find", query]);
        let machines = answer["machines"].as_array().filter(|_| answer["complete"] == true)?.iter();
        let mut names: Vec<_> = machines
            .map(|machine| {
                format!(
                    "{}/{}",
                    machine["site"].as_str().unwrap(),
                    machine["name"].as_str().unwrap()
                )
            })
            .collect();
        names.sort();
        Some(names.join(" "))
    }

    /// How many machines match. `None` if the answer is not complete.
    pub fn count(&self, query: &str) -> Option<usize> {
        self.find(query).map(|names| names.split_whitespace().count())
    }

    #[track_caller]
    pub fn comes_to_find(&self, query: &str, names: &str) {
        let is_found = || self.find(query).as_deref() == Some(names);
        assert!(
            comes_true(is_found),
            "`{query}` never finds {names}: {:?}",
            self.run(&["find", "--trace", query])
        );
    }
    #[track_caller]
    pub fn submit(&self, options: &[&str], script: &str) -> String {
        self.run(&[&["submit"], options, &["--", "sh", "-c", script]].concat()).ok()
    }

    pub fn shell(&self, options: &[&str], script: &str) -> Ran {
        self.run(&[&["run"], options, &["--", "sh", "-c", script]].concat())
    }

    pub fn status(&self, id: &str) -> Value {
        self.json(&["status", id])
    }

    #[track_caller]
    pub fn comes_to_be(&self, id: &str, state: &str) {
        eventually(&format!("{id} is {state}"), || self.status(id)["state"] == state);
    }

    /// The other tests load this host, so its peer heeds no outside use unless its settings say what to watch.
    pub fn start(&self) -> Node {
        let file = self.folder.join("site.toml");
        if let Some(text) = fs::read_to_string(&file).ok().filter(|text| !text.contains("watch ="))
        {
            fs::write(file, gridlore_service::settings::merged(&text, "owner.watch = []").unwrap())
                .unwrap();
        }
        let node = Node {
            child: self.command(&["node"]).stdin(Stdio::null()).spawn().unwrap(),
            site: self.clone(),
        };
        eventually("the peer answers", || self.run(&["info"]).code == 0);
        node
    }

    /// Signals the process that holds one of the site's locks.
    pub fn signal(&self, lock: &str, signal: Signal) {
        if let Some(pid) = gridlore_executor::pid_lock::holder(&self.folder.join(lock)) {
            let _ = kill_process(pid, signal);
        }
    }
}

/// A peer that was started with `gridlore node`.
pub struct Node {
    child: Child,
    site: Site,
}

impl Node {
    pub fn stop(mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        self.site.signal(gridlore_executor::LOCK, Signal::KILL);
    }
}

pub struct Testnet {
    root: tempfile::TempDir,
    pub share: PathBuf,
}

impl Testnet {
    /// `files` are paths below the folder of sites, and their texts.
    #[track_caller]
    pub fn up(files: &[(impl AsRef<str>, impl AsRef<str>)], options: &[&str]) -> Self {
        let root = scratch();
        fs::create_dir(root.path().join("sites")).unwrap();
        files.iter().for_each(|(path, text)| {
            drop(write(&root.path().join("sites").join(path.as_ref()), text.as_ref()))
        });
        let sites = root.path().join("sites");
        Self::of_folder(root, &sites, options)
    }

    #[track_caller]
    pub fn of_folder(root: tempfile::TempDir, sites: &Path, options: &[&str]) -> Self {
        let this = Self { share: root.path().join("share"), root };
        this.control(
            "up",
            &[
                &["--sites", sites.to_str().unwrap(), "--share", this.share.to_str().unwrap()],
                options,
            ]
            .concat(),
        )
        .ok();
        this
    }

    pub fn control(&self, verb: &str, arguments: &[&str]) -> Ran {
        Ran::of(
            Command::new(PROGRAM)
                .args(["testnet", verb])
                .arg(self.root.path().join("net"))
                .args(arguments),
        )
    }

    pub fn site(&self, name: &str) -> Site {
        Site::at(self.root.path().join("net").join(name))
    }

    /// Writes a file for the test, and returns its path.
    pub fn file(&self, name: &str, text: &str) -> String {
        write(&self.root.path().join("files").join(name), text)
    }

    /// A shell command that waits until [`Self::open`] is called for `gate`.
    pub fn gate(&self, gate: &str) -> String {
        format!("until [ -e {}/{gate} ]; do sleep 0.05; done", self.share.display())
    }

    pub fn open(&self, gate: &str) {
        write(&self.share.join(gate), "");
    }

    /// A shell command that adds a line to the log that [`Self::log`] reads.
    pub fn mark(&self, line: &str) -> String {
        format!("echo {line} >> {}/log", self.share.display())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.share.join("log"))
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }
}

impl Drop for Testnet {
    fn drop(&mut self) {
        self.control("down", &[]);
    }
}

/// A script beside the tests, under the Python that `tests/run` has given the clients' packages.
pub fn python(script: &str) -> Option<Command> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut command = Command::new(root.join("target/clients/bin/python"));
    command.arg(root.join("tests/end_to_end").join(script));
    let is_there = Path::new(command.get_program()).exists();
    if !is_there {
        skip("the Python clients are not installed");
    }
    is_there.then_some(command)
}
