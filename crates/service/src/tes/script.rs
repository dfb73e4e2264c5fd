//! The shell script that runs a TES task's executors in turn.
//!
//! The task's absolute paths are below `fs` in the job's working folder, and each executor's log is in `logs`.

use super::model::{Executor, FileType, Task};
use std::collections::BTreeSet;

const NOWHERE: &str = "/dev/null";
pub const LOGS: &str = "logs";
/// Of each stream of an executor, a task's log has the last so many bytes.
const TAIL: usize = 64 << 10;

fn quoted(text: &str) -> String {
    shlex::try_quote(text).unwrap_or_default().into()
}

/// Where an absolute path of the task is in the working folder.
pub fn inside(path: &str) -> Result<String, String> {
    let below = path
        .strip_prefix('/')
        .and_then(|below| gridlore_files::relative(below.trim_start_matches('/').as_ref()));
    let below = below.filter(|below| below != "." && !below.contains([':', ',', '\0']));
    below
        .map(|below| format!("fs/{below}"))
        .ok_or(format!("{path:?} must be an absolute path below `/`, with no `..`, `:` or `,`"))
}

/// An output's path, up to its first name with a wildcard.
pub fn fixed_part(path: &str) -> &str {
    path.find(['*', '?', '['])
        .map_or(path, |at| path[..at].rsplit_once('/').map_or("", |(above, _)| above))
}

fn above(path: &str) -> &str {
    path.rsplit_once('/').map_or("fs", |(above, _)| above)
}

pub struct Script {
    pub text: String,
    pub outputs: Vec<String>,
    pub volumes: Vec<String>,
    pub has_containers: bool,
}

/// `downloads` are URLs, with where each goes.
pub fn script(
    task: &Task,
    downloads: &[(String, String)],
    pulls_images: bool,
) -> Result<Script, String> {
    let is_container = |executor: &Executor| pulls_images || executor.image.starts_with('/');
    let (mut folders, mut files, mut outputs) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for output in task.outputs.iter().flatten() {
        let path = inside(fixed_part(&output.path))?;
        let is_folder =
            output.kind == Some(FileType::Directory) || fixed_part(&output.path) != output.path;
        match above(&path) {
            "fs" if !is_folder => files.insert(path.clone()),
            "fs" => folders.insert(path.clone()),
            above => folders.insert(if is_folder { path.clone() } else { above.into() }),
        };
        outputs.push(path);
    }
    for volume in task.volumes.iter().flatten() {
        folders.insert(inside(volume)?);
    }
    let inputs: Vec<String> =
        task.inputs.iter().flatten().map(|input| inside(&input.path)).collect::<Result<_, _>>()?;
    for executor in &task.executors {
        let streams: Vec<String> = [&executor.stdout, &executor.stderr]
            .into_iter()
            .flatten()
            .filter(|path| *path != NOWHERE)
            .map(|path| inside(path))
            .collect::<Result<_, _>>()?;
        folders.extend(
            streams.iter().map(|path| above(path).to_owned()).filter(|above| above != "fs"),
        );
        let workdir = executor.workdir.as_ref().and_then(|path| inside(path).ok());
        folders.extend(workdir.filter(|workdir| {
            !is_container(executor)
                || inputs
                    .iter()
                    .chain(&outputs)
                    .any(|path| path != workdir && gridlore_files::is_within(path, workdir))
        }));
    }
    let all: BTreeSet<&String> = folders.iter().chain(&files).chain(&inputs).collect();
    let is_uppermost = |path: &&&String| {
        !path.match_indices('/').any(|(at, _)| all.contains(&path[..at].to_owned()))
    };
    let shown: Vec<&str> =
        all.iter().filter(is_uppermost).map(|path| &path["fs".len()..]).collect();
    let volumes: BTreeSet<String> =
        shown.iter().filter_map(|path| path.split('/').nth(1)).map(Into::into).collect();

    let mut lines = vec![format!("job=$PWD; mkdir -p fs {LOGS}")];
    lines.extend(folders.iter().map(|path| format!("mkdir -p {} || exit 125", quoted(path))));

    lines.extend(downloads.iter().map(|(url, path)| format!("curl --silent --show-error --fail --globoff --max-redirs 0 --location --create-dirs --output {} --url {} || exit 125", quoted(path), quoted(url))));

    for (number, executor) in task.executors.iter().enumerate() {
        let (log, mut words) = (format!("\"$job\"/{LOGS}/{number}"), Vec::new());
        let variables = executor.env.iter().flatten();
        if executor.command.is_empty()
            || executor.image.is_empty()
            || variables.clone().any(|(name, _)| name.is_empty() || name.contains('='))
        {
            return Err(format!(
                "executor {number} needs an image and a command, and its variables need names"
            ));
        }
        let (mut before, mut after) = (String::new(), String::new());
        if is_container(executor) {
            // A file needs to exist to be mounted, and is no output unless it is then written.
            for path in files.iter().map(|path| quoted(path)) {
                before += &format!("[ -e {path} ] || touch -d @1 {path}\n");
                after += &format!("[ $(stat -c %Y {path}) != 1 ] || rm {path}\n");
            }
            let image = if executor.image.starts_with('/') || executor.image.contains("://") {
                executor.image.clone()
            } else {
                format!("docker://{}", executor.image)
            };
            words.extend(
                variables.map(|(name, value)| quoted(&format!("APPTAINERENV_{name}={value}"))),
            );
            words.push("\"$GRIDLORE_APPTAINER\" --silent exec --userns --no-mount bind-paths,home,cwd,tmp --no-eval --bind /job".into());
            words.extend((!shown.contains(&"/tmp")).then(|| "--bind /tmp".into()));
            words.extend(
                shown
                    .iter()
                    .map(|path| format!("--bind \"$job\"/{}", quoted(&format!("fs{path}:{path}")))),
            );
            words.push(format!(
                "--pwd {} -- {}",
                quoted(executor.workdir.as_deref().unwrap_or("/job")),
                quoted(&image)
            ));
        } else {
            words.extend(variables.map(|(name, value)| quoted(&format!("{name}={value}"))));
            // What the sandbox has already, such as /tmp, is not a link, so the files are copied in and out.
            for path in &shown {
                let (top, own, path) = (
                    quoted(&path[..path[1..].find('/').map_or(path.len(), |at| at + 1)]),
                    format!("\"$job\"/{}", quoted(&format!("fs{path}"))),
                    quoted(path),
                );
                before += &format!(
                    "[ -L {top} ] || [ ! -e {own} ] || {{ mkdir -p \"$(dirname {path})\" && cp -RT {own} {path}; }} || exit 125\n"
                );
            }
            for path in &outputs {
                let (own, path) =
                    (format!("\"$job\"/{}", quoted(path)), quoted(&path["fs".len()..]));
                after +=
                    &format!("[ ! -e {path} ] || [ {path} -ef {own} ] || cp -aT {path} {own}\n");
            }
            before = if number == 0 || is_container(&task.executors[number - 1]) {
                before
            } else {
                String::new()
            };
        }
        let stream = |path: &Option<String>, usual: String| {
            Ok::<_, String>(
                path.as_deref().filter(|path| *path != NOWHERE).map(inside).transpose()?.map_or(
                    usual,
                    |path| {
                        if is_container(executor) || above(&path) == "fs" {
                            format!("\"$job\"/{}", quoted(&path))
                        } else {
                            quoted(&path["fs".len()..])
                        }
                    },
                ),
            )
        };
        let (stdin, stdout, stderr) = (
            stream(&executor.stdin, NOWHERE.into())?,
            stream(&executor.stdout, format!("\"$job\"/{number}.1"))?,
            stream(&executor.stderr, format!("\"$job\"/{number}.2"))?,
        );
        let enter = executor
            .workdir
            .as_deref()
            .filter(|_| !is_container(executor))
            .map(|path| format!("cd {} && ", quoted(path)));
        let errors = if stderr == stdout { "&1".into() } else { stderr.clone() };
        words.extend(executor.command.iter().map(|word| quoted(word)));
        lines.push(format!(
            "{before}began=$(date +%s)\n({}exec env -- {}) <{stdin} >{stdout} 2>{errors}\ncode=$?",
            enter.unwrap_or_default(),
            words.join(" ")
        ));
        lines.push(format!("{after}tail -c {TAIL} {stdout} | tee {log}.out; tail -c {TAIL} {stderr} | tee {log}.err >&2\necho $code $began $(date +%s) > {log}.end"));
        lines.extend(
            (executor.ignore_error != Some(true)).then(|| "[ $code = 0 ] || exit $code".into()),
        );
    }
    outputs.push(LOGS.into());
    Ok(Script {
        text: lines.join("\n") + "\n",
        outputs,
        volumes: volumes.into_iter().collect(),
        has_containers: task.executors.iter().any(is_container),
    })
}
