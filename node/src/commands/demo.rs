//! `demo`: real commands, on the example federation.

use crate::console::{Console, Exit};
use gridlore_service::{Context, Error, Result};
use gridlore_testnet::{Options, Testnet, example};
use serde_json::{Value, json};
use std::{path::Path, process::Command};

/// What each step shows, the site that it is typed at, and its arguments.
const STEPS: [(&str, &str, &[&str]); 5] = [
    (
        "Ask by meaning. lyon calls its cards `Carte7` and oslo `nvidia-h100-80gb`; neither says Ampere.",
        "nancy",
        &["find", "gpus >= 4 and gpu is Ampere+ and network is InfiniBand"],
    ),
    (
        "Ask why. Each step says whose axiom it is.",
        "nancy",
        &["find", "--why", "--limit", "1", "gpu is Ampere+ and memory >= 512GiB"],
    ),
    (
        "A class that lyon defined selects machines at sites that have never heard of it.",
        "kyoto",
        &["find", "lyon:BigMemory"],
    ),
    (
        "When nothing matches, you learn what comes close.",
        "kyoto",
        &["find", "gpus >= 8 and gpu is Amd"],
    ),
    (
        "Run a job where it fits. In a testnet this host stands in for the machine.",
        "nancy",
        &[
            "run",
            "--where",
            "gpu is MI300X",
            "--gpus",
            "1",
            "--",
            "sh",
            "-c",
            "echo Hello from $GRIDLORE_MACHINE at $GRIDLORE_SITE",
        ],
    ),
];

pub fn run(console: &Console) -> Result<Exit> {
    let program = std::env::current_exe().doing("find this program")?;
    let root = tempfile::Builder::new()
        .prefix("gridlore-demo-")
        .tempdir()
        .doing("make a temporary folder")?;
    let plans = example::plans();
    console.say(&format!(
        "Starting {} sites on this host, each with its own peer and its own vocabulary.",
        plans.len()
    ));
    let (testnet, _) = Testnet::up(
        root.path(),
        &plans,
        &Options { program: &program, share: None, settings: "", detached: false },
    )?;
    let steps: Result<Vec<Value>> =
        STEPS.iter().map(|step| show(console, &program, root.path(), step)).collect();
    testnet.down()?;
    let steps = steps?;
    console.result(
        || json!({ "steps": steps }),
        || "\nThe sites are stopped. To make a real one, run `gridlore init NAME`.".into(),
    );
    Ok(Exit::SUCCESS)
}

fn show(
    console: &Console,
    program: &Path,
    root: &Path,
    (story, site, arguments): &(&str, &str, &[&str]),
) -> Result<Value> {
    let typed = format!(
        "gridlore {}",
        shlex::try_join(arguments.iter().copied()).doing("quote a command")?
    );
    console.say(&format!("\n# {story}\n{site}$ {typed}"));
    let mut command = Command::new(program);
    command
        .arg("--dir")
        .arg(root.join(site))
        .args(console.json.then_some("--json"))
        .args(*arguments);
    let output = command.output().doing(format_args!("run {typed}"))?;
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    if !output.status.success() {
        return Err(Error::failed(format!("`{typed}` failed: {err}")));
    }
    console.say(&(err + &*out));
    Ok(
        json!({ "site": site, "command": typed, "answer": serde_json::from_str::<Value>(&out).ok() }),
    )
}
