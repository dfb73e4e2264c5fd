//! Batch scripts with `#SBATCH` lines, read as Slurm reads them.

mod options;
mod values;

use crate::{Problem, Source};
use gridlore_model::job::{Resources, Script};
use options::{Meaning, OPTIONS};
use std::{collections::BTreeMap, time::Duration};

/// What a script asks for. What is `None` it leaves open.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    pub script: Script,
    pub machines: Option<u32>,
    pub resources: Resources,
    pub limit: Option<Duration>,
    /// In the language of `find`. All must hold.
    pub conditions: Vec<String>,
    /// Its `--constraint`: all of these, each of which is any of some features.
    pub features: Vec<Vec<String>>,
    /// The most tasks of its array that may run at once.
    pub throttle: Option<u32>,
    pub begin: Option<String>,
    pub no_requeue: bool,
    pub environment: Vec<(String, String)>,
    pub warnings: Vec<Problem>,
}

pub fn is_script(bytes: &[u8]) -> bool {
    let text =
        Source::new("", bytes).text().map(|text| text.trim_start().to_owned()).unwrap_or_default();
    text.starts_with("#!") || text.lines().any(|line| line.starts_with("#SBATCH"))
}

/// The last value of each option that counts, and its line.
struct Directives<'a> {
    file: &'a str,
    values: BTreeMap<&'static str, (u32, String)>,
}

impl Directives<'_> {
    fn get<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Problem> {
        let parsed = self.values.get(name).map(|(line, text)| {
            parse(text).map_err(|cause| {
                Problem::new(self.file, *line, format!("--{name}={text}: {cause}"))
            })
        });
        parsed.transpose()
    }

    fn count(&self, name: &str) -> Result<Option<u32>, Problem> {
        self.get(name, values::count)
    }

    fn problem(&self, name: &str, cause: String) -> Problem {
        Problem::new(self.file, self.values.get(name).map_or(0, |(line, _)| *line), cause)
    }

    /// Takes the options of one line, and returns those that are ignored.
    fn take(&mut self, line: u32, text: &str) -> Result<Vec<&'static str>, String> {
        let mut words = shlex::split(text).ok_or("a quote is not closed")?.into_iter().peekable();
        let mut ignored = Vec::new();
        while let Some(word) = words.next() {
            let (option, attached) = options::find(&word)?;
            let value = match (attached, option.takes_value) {
                (None, true) => words.next().ok_or(format!("{word} needs a value"))?,
                (attached, _) => attached.unwrap_or_default().into(),
            };
            match option.meaning {
                Meaning::Honoured => _ = self.values.insert(option.name, (line, value)),
                Meaning::Harmless => {}
                Meaning::Local => ignored.push(option.name),
                Meaning::Refused(instead) => {
                    return Err(format!(
                        "--{} cannot be honoured, and would change the result{instead}",
                        option.name
                    ));
                }
            }
        }
        Ok(ignored)
    }
}

/// Works out each machine's tasks, cores, GPUs and memory.
fn size(directives: &Directives, batch: &mut Batch) -> Result<(), Problem> {
    let (tasks, per_machine) = (directives.count("ntasks")?, directives.count("ntasks-per-node")?);
    let least = directives
        .get("nodes", |text| values::count(text.split('-').next().unwrap_or_default()))?;
    batch.machines = least.or(tasks.zip(per_machine).map(|(tasks, each)| tasks.div_ceil(each)));
    // Slurm gives no more nodes than there are tasks.
    batch.machines = batch.machines.map(|machines| machines.min(tasks.unwrap_or(machines)));
    let machines = batch.machines.unwrap_or(1);
    let each = tasks.map(|tasks| tasks.div_ceil(machines)).or(per_machine).unwrap_or(1);
    batch.script.tasks = tasks.unwrap_or(each.saturating_mul(machines));

    let gres = directives.get("gres", values::gres)?.unwrap_or_default();
    let foreign = gres.others.iter().map(|name| {
        directives.problem(
            "gres",
            format!("the resource `{name}` belongs to one cluster, and is ignored"),
        )
    });
    batch.warnings.extend(foreign);
    let counted = |name, scale: &dyn Fn(u32) -> u32| {
        Ok::<_, Problem>(
            directives.get(name, values::gpus)?.map(|(model, count)| (model, scale(count))),
        )
    };
    let gpus = [
        gres.gpus,
        counted("gpus-per-node", &|count| count)?,
        counted("gpus", &|count| count.div_ceil(machines))?,
        counted("gpus-per-task", &|count| count.saturating_mul(each))?,
    ];
    let models = gpus.iter().flatten().filter_map(|(model, _)| model.as_ref());
    batch.conditions.extend(models.map(|model| format!("gpu is {}", values::quoted(model))));
    let gpus = gpus.iter().flatten().map(|(_, count)| *count).max().unwrap_or(0);

    batch.script.cores_per_task = directives.count("cpus-per-task")?;
    let by_gpus = directives
        .count("cpus-per-gpu")?
        .map(|cores| cores.saturating_mul(gpus))
        .filter(|cores| *cores > 0);
    let cores = by_gpus
        .unwrap_or(each.saturating_mul(batch.script.cores_per_task.unwrap_or(1)))
        .max(directives.count("mincpus")?.unwrap_or(1));
    let sizes = [("mem", 1), ("mem-per-cpu", cores), ("mem-per-gpu", gpus)].map(|(name, times)| {
        Ok(directives.get(name, values::size)?.map(|bytes| bytes.saturating_mul(times.into())))
    });
    let sizes: Vec<u64> =
        sizes.into_iter().collect::<Result<Vec<_>, Problem>>()?.into_iter().flatten().collect();
    if sizes.len() > 1 {
        return Err(directives.problem(
            "mem-per-cpu",
            "--mem, --mem-per-cpu and --mem-per-gpu exclude each other".into(),
        ));
    }
    // `--mem=0` is all of the machine's.
    let exclusive = directives.values.contains_key("exclusive")
        || (directives.values.contains_key("mem") && sizes == [0]);
    batch.resources = Resources {
        cores: Some(cores),
        memory: sizes.first().copied().filter(|bytes| *bytes > 0),
        gpus,
        exclusive,
        disk: directives.get("tmp", values::size)?.unwrap_or(0),
    };
    Ok(())
}

pub fn read(source: &Source) -> Result<Batch, Problem> {
    let (file, text) = (&*source.name, source.text()?.replace("\r\n", "\n"));
    let (mut directives, mut batch, mut ignored) =
        (Directives { file, values: BTreeMap::new() }, Batch::default(), Vec::new());
    let mut is_past = false;
    for (line, number) in text.lines().zip(1..) {
        is_past |= !line.trim().is_empty() && !line.trim_start().starts_with('#');
        match line
            .strip_prefix("#SBATCH")
            .filter(|rest| rest.is_empty() || rest.starts_with(char::is_whitespace))
        {
            Some(_) if is_past => batch.warnings.push(Problem::new(
                file,
                number,
                "this #SBATCH line comes after a command, so Slurm ignores it too",
            )),
            Some(rest) => ignored.extend(
                directives.take(number, rest).map_err(|cause| Problem::new(file, number, cause))?,
            ),
            None => {}
        }
    }
    let (logs, local): (Vec<&str>, Vec<&str>) = OPTIONS
        .iter()
        .map(|option| option.name)
        .filter(|name| ignored.contains(name))
        .partition(|name| ["output", "error"].contains(name));
    let said = [
        (local, "ignored, as of use only at one cluster"),
        (logs, "ignored, because `gridlore logs` has the job's output"),
    ];
    for (names, why) in said.into_iter().filter(|(names, _)| !names.is_empty()) {
        batch.warnings.push(Problem::new(file, 0, format!("{why}: --{}", names.join(", --"))));
    }
    size(&directives, &mut batch)?;
    let text_of = |name| directives.get(name, |text| Ok(text.to_owned()));
    batch
        .conditions
        .extend(directives.get("nodelist", values::hosts)?.map(|hosts| format!("name = {hosts}")));
    batch.conditions.extend(
        directives.get("exclude", values::hosts)?.map(|hosts| format!("not name = {hosts}")),
    );
    batch.no_requeue = directives.values.contains_key("no-requeue");
    batch.conditions.dedup();
    batch.features = directives.get("constraint", values::constraint)?.unwrap_or_default();
    (batch.script.indexes, batch.throttle) =
        directives.get("array", values::array)?.unwrap_or_default();
    (batch.limit, batch.begin) = (directives.get("time", values::time)?, text_of("begin")?);
    let exported = text_of("export")?.unwrap_or_default();
    batch.environment = exported
        .split(',')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    batch.script.name = text_of("job-name")?.unwrap_or(file.into());
    batch.script.text = if text.trim_start().starts_with("#!") {
        text.trim_start().into()
    } else {
        format!("#!/bin/sh\n{text}")
    };
    Ok(batch)
}
