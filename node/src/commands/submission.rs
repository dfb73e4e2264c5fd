//! Turns options, and a batch script's directives, into a job.

use crate::{
    arguments::{Job, begin},
    console::{Console, Exit},
    show::jobs as show,
};
use gridlore_formats::{
    Source,
    sbatch::{self, Batch},
};
use gridlore_model::{
    job::{DEFAULT_TIME_LIMIT, Launch, Resources},
    query::all_of,
    text::counted,
};
use gridlore_scheduler::Wishes;
use gridlore_service::{
    Client, Error, Folder, Result,
    api::{Appraisals, Appraise, Machines, Submit, Submitted},
    json::instant,
};
use serde_json::{Value, json};
use std::{
    path::Path,
    time::{Duration, SystemTime},
};

fn read_script(console: &Console, name: &str) -> Result<Batch> {
    let source = super::one_file(Path::new(name), "a script")
        .ok()
        .filter(|source| sbatch::is_script(&source.bytes));
    let what = if Path::new(name).is_file() {
        "it has neither `#!` nor `#SBATCH`"
    } else {
        "there is no such script"
    };
    let batch = sbatch::read(
        &source.ok_or(Error::bad_input(format!("{name}: {what}; a command goes after `--`")))?,
    )?;
    console.warn(&batch.warnings);
    Ok(batch)
}

fn summary(
    machines: u32,
    resources: Resources,
    limit: Duration,
    array: Option<u32>,
) -> (String, Value) {
    let (tasks, Resources { cores, memory, gpus, disk, exclusive }) =
        (array.map(|tasks| format!("{}, each with ", counted(tasks, "task"))), resources);
    let json = json!({ "machines": machines, "cores": cores, "memory": memory, "gpus": gpus, "disk": disk, "exclusive": exclusive, "time_limit": limit.as_secs_f64(), "array": array });
    (tasks.unwrap_or_default() + &show::limits(machines, resources, limit), json)
}

fn array_of(batch: &Batch) -> Option<u32> {
    Some(batch.script.count()).filter(|count| *count > 0)
}

pub fn inspect(console: &Console, script: &Source) -> Result<Exit> {
    let batch = sbatch::read(script)?;
    console.warn(&batch.warnings);
    let (text, mut json) = summary(
        batch.machines.unwrap_or(1),
        batch.resources,
        batch.limit.unwrap_or(DEFAULT_TIME_LIMIT),
        array_of(&batch),
    );
    let condition = all_of(batch.conditions);
    (json["where"], json["constraint"], json["throttle"]) =
        (json!(condition), json!(batch.features), json!(batch.throttle));
    json["warnings"] = batch.warnings.iter().map(ToString::to_string).collect();
    console.result(
        || json,
        || text + &condition.map(|condition| format!(", where {condition}")).unwrap_or_default(),
    );
    Ok(Exit::SUCCESS)
}

/// An option goes before the script's directive.
fn request(console: &Console, client: &mut Client, mut job: Job, attached: bool) -> Result<Submit> {
    let batch = job.script.first().map(|name| read_script(console, name)).transpose()?;
    let (is_script, mut batch) = (batch.is_some(), batch.unwrap_or_default());
    if let Some(tasks) = job.array {
        batch.script.indexes = vec![[0, tasks - 1, 1]];
    }
    let (array, count) = (array_of(&batch), job.machines.or(batch.machines).unwrap_or(1));
    if batch.script.calls_srun() && count > 1 {
        console.warn(&["the script runs on each of its machines, and `srun` starts that machine's tasks; under Slurm only the first would run its other lines"]);
    }
    batch.script.tasks = batch.script.tasks.max(count);
    let machines = match &job.request {
        Some(path) => Machines::Groups(super::one_file(path, "a request")?),
        None => Machines::Alike {
            condition: all_of(job.condition.into_iter().chain(batch.conditions).collect()),
            count,
            may_span: job.span_sites,
            features: batch.features,
        },
    };
    let (needs, asked) = (job.needs, batch.resources);
    let resources = Resources {
        cores: needs.cores.or(asked.cores),
        memory: needs.memory.or(asked.memory),
        gpus: if needs.gpus > 0 { needs.gpus } else { asked.gpus },
        disk: needs.disk.unwrap_or(asked.disk),
        ..asked
    };
    let limit = needs.time.or(batch.limit).unwrap_or(DEFAULT_TIME_LIMIT);
    let directed = batch.begin.map(|text| {
        begin(&text, &jiff::ZonedDateTime::now())
            .map_err(|cause| Error::bad_input(format!("--begin={text}: {cause}")))
    });
    let begin = job.begin.or(directed.transpose()?).unwrap_or_default();
    // An image in this folder goes along.
    let here = std::env::current_dir().unwrap_or_default();
    let below =
        job.image.as_ref().and_then(|image| Path::new(image).strip_prefix(&here).ok()?.to_str());
    job.image = below
        .filter(|_| {
            here.parent().is_some() && !["/opt", "/cvmfs"].iter().any(|top| here.starts_with(top))
        })
        .map(Into::into)
        .or(job.image.clone());
    if let Some(path) =
        job.image.as_ref().filter(|image| !image.contains("://") && !image.starts_with('/'))
    {
        let path = gridlore_files::relative(path.as_ref())
            .ok_or(Error::bad_input("--image must be inside this folder, a full path or a URL"))?;
        std::fs::metadata(&path)
            .map_err(|error| Error::bad_input(format!("--image {path}: {error}")))?;
        job.image = Some(format!("./{path}"));
        job.input.push(path);
    }
    let launch = Launch {
        command: [job.script, job.command].concat(),
        environment: [batch.environment, job.env].concat(),
        script: is_script.then_some(batch.script),
        inputs: (!job.input.is_empty())
            .then(|| super::files::send(console, client, &job.home, &job.input))
            .transpose()?,
        outputs: job.output,
        image: job.image,
        checkpoint: job.checkpoint,
        data: job.data,
        ..Launch::default()
    };
    let (throttle, retries) = (batch.throttle, job.retries);
    let wishes = Wishes {
        prefer: job.prefer,
        deadline: job.deadline,
        budget: job.budget,
        is_interactive: attached && array.is_none(),
    };
    Ok(Submit {
        home: job.home,
        no_restart: job.no_restart || batch.no_requeue,
        wishes,
        machines,
        resources,
        limit,
        launch,
        array,
        throttle,
        retries,
        begin,
        attached,
    })
}

pub fn dry_run(console: &Console, folder: &Folder, job: Job, attached: bool) -> Result<Exit> {
    let mut client = Client::new(folder);
    let request @ Submit { resources, limit, array, .. } =
        request(console, &mut client, job, attached)?;
    let Appraisals { offers, machines, notes } = client.call(Appraise(request))?;
    console.warn(&notes);
    let (text, mut json) = summary(machines, resources, limit, array);
    json["site"] = json!(offers.first().filter(|first| first.is_chosen()).map(|first| &first.site));
    json["offers"] =
        offers.iter().map(|offer| gridlore_service::json::offer(offer, limit)).collect();
    console.result(
        || json,
        || format!("The job: {text}\n{}", crate::show::ledger::offers(&offers, limit)),
    );
    Ok(Exit::SUCCESS)
}

/// Returns the job's id, and what it is given as JSON.
pub fn send(
    console: &Console,
    client: &mut Client,
    job: Job,
    attached: bool,
) -> Result<(String, Value)> {
    let request @ Submit { resources, limit, array, begin, .. } =
        request(console, client, job, attached)?;
    let Submitted { id, machines, notes } = client.call(request)?;
    console.warn(&notes);
    let (text, mut json) = summary(machines, resources, limit, array);
    let from = (!begin.is_zero()).then(|| format!(", from {}", instant(SystemTime::now() + begin)));
    console.note(&format!("job {id}: {text}{}", from.unwrap_or_default()));
    json["id"] = id.to_string().into();
    Ok((id.to_string(), json))
}

pub fn submit(console: &Console, folder: &Folder, job: Job) -> Result<Exit> {
    let (id, json) = send(console, &mut Client::new(folder), job, false)?;
    console.result(|| json, || id);
    Ok(Exit::SUCCESS)
}
