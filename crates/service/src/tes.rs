//! GA4GH TES 1.1. A task is one job, and has that job's id.

pub mod model;
mod places;
mod script;

use crate::{
    Error, Peer, Result,
    api::{Cancel, GetJob, JobStatus, ListOutputs, Machines, Submit},
    control::Caller,
    database::{Batch, Table, key},
    json::instant,
};
use gridlore_files::{Kind, Manifest};
use gridlore_model::{
    UserName,
    job::{DEFAULT_TIME_LIMIT, Ending, JobId, Launch, Resources},
    money::Credits,
    query::all_of,
    units::parse_duration,
};
use model::{ExecutorLog, Listing, Log, State, Task, View};
use places::Place;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

const TASKS: Table<Record> = Table::new("tes tasks");
const PARAMETERS: [&str; 4] = ["where", "gpus", "time", "budget"];
const USUAL_PAGE: usize = 256;
const MAX_PAGE: usize = 2047;
/// A listing reads no more tasks than this for one page, which may so be short.
const MAX_SCANNED: usize = 20_000;
const SCRIPT: &str = "task.sh";

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    user: UserName,
    at: SystemTime,
    task: Task,
    warnings: Vec<String>,
    outcome: Option<(State, Log)>,
    ended: Option<SystemTime>,
}

/// Takes the parameters that are not known out of the task, as the specification asks.
fn job(task: &mut Task, warnings: &mut Vec<String>) -> Result<Submit, String> {
    let mut none = model::Resources::default();
    let asked = task.resources.as_mut().unwrap_or(&mut none);
    let is_unknown = |name: &String, _: &mut String| !PARAMETERS.contains(&&*name.to_lowercase());
    let unknown = asked
        .backend_parameters
        .iter_mut()
        .flat_map(|all| all.extract_if(.., is_unknown).collect::<Vec<_>>());
    warnings.extend(unknown.map(|(name, _)| {
        format!("the backend parameter {name:?} is not known; there are {}", PARAMETERS.join(", "))
    }));
    if let Some(warning) =
        warnings.first().filter(|_| asked.backend_parameters_strict == Some(true))
    {
        return Err(warning.clone());
    }
    let given: BTreeMap<_, _> = asked
        .backend_parameters
        .iter()
        .flatten()
        .map(|(name, value)| (name.to_lowercase(), value.trim()))
        .collect();
    let bytes = |gigabytes: Option<f64>| {
        gigabytes.filter(|amount| *amount > 0.0).map(|amount| (amount * 1e9) as u64)
    };
    let gpus = given
        .get("gpus")
        .map_or(Ok(0), |text| text.parse())
        .map_err(|_| "the backend parameter `gpus` is a number")?;
    let resources = Resources {
        cores: asked.cpu_cores.filter(|cores| *cores > 0),
        memory: bytes(asked.ram_gb),
        gpus,
        disk: 0,
        exclusive: false,
    };
    let limit = given
        .get("time")
        .map_or(Ok(DEFAULT_TIME_LIMIT * 24), |text| parse_duration(text))
        .map_err(|error| format!("the backend parameter `time`: {error}"))?;
    let site = |zone: &String| {
        zone.parse::<gridlore_model::SiteName>()
            .map(|site| format!("site = \"{site}\""))
            .map_err(|_| format!("a zone is a site's name, which {zone:?} is not"))
    };
    let zones: Vec<String> = asked.zones.iter().flatten().map(site).collect::<Result<_, _>>()?;
    let conditions = given
        .get("where")
        .map(ToString::to_string)
        .into_iter()
        .chain((!zones.is_empty()).then(|| zones.join(" or ")));
    let machines = Machines::Alike {
        condition: all_of(conditions.collect()),
        count: 1,
        may_span: false,
        features: Vec::new(),
    };
    let mut submit = Submit::plain(machines, resources, limit, Launch::default());
    submit.resources.disk = bytes(asked.disk_gb).unwrap_or(0);
    submit.wishes.budget = given
        .get("budget")
        .map(|text| Credits::new(text.parse().unwrap_or(f64::NAN)))
        .transpose()?;
    Ok(submit)
}

impl Peer {
    pub fn tes_info(&self) -> Value {
        let settings = self.settings.borrow();
        let storage: Vec<_> = places::folders(&settings)
            .map(|folder| format!("file://{}", folder.display()))
            .chain(settings.tes.urls.clone())
            .collect();
        json!({
            "id": format!("gridlore.{}", self.name()),
            "name": format!("gridlore at {}", self.name()),
            "type": { "group": "org.ga4gh", "artifact": "tes", "version": "1.1.0" },
            "organization": { "name": self.name(), "url": self.http },
            "version": env!("CARGO_PKG_VERSION"),
            "storage": storage,
            "tesResources_backend_parameters": PARAMETERS,
        })
    }

    pub async fn tes_create(self: &Arc<Self>, caller: &Caller, mut task: Task) -> Result<JobId> {
        let (settings, user, mut warnings) =
            (self.settings.borrow().clone(), caller.user.clone(), Vec::new());
        let mut submit = job(&mut task, &mut warnings).map_err(Error::bad_input)?;
        let prepare = |peer: &Self, task: &Task| -> Result<Launch, String> {
            if task.executors.is_empty()
                || serde_json::to_string(task).is_ok_and(|text| text.contains("\\u0000"))
            {
                return Err("a task needs an executor, and its text cannot hold a NUL".into());
            }
            task.outputs
                .iter()
                .flatten()
                .try_for_each(|output| places::output_place(&settings, output).map(drop))?;
            let mut downloads = Vec::new();
            for input in task
                .inputs
                .iter()
                .flatten()
                .filter(|input| input.content.as_ref().is_none_or(String::is_empty))
            {
                if let Some(Place::Web(url)) = input
                    .url
                    .as_ref()
                    .filter(|url| !url.is_empty())
                    .map(|url| places::place(&settings, url))
                    .transpose()?
                {
                    downloads.push((url.into(), script::inside(&input.path)?));
                }
            }
            let script = script::script(
                task,
                &downloads,
                settings.tes.containers.unwrap_or(!settings.jobs.stand_in),
            )?;
            let inputs = Some(peer.gather(&user, task, (SCRIPT, &script.text))?);
            let (command, image) =
                (vec!["sh".into(), SCRIPT.into()], script.has_containers.then(String::new));
            Ok(Launch {
                command,
                inputs,
                outputs: script.outputs,
                volumes: script.volumes,
                image,
                ..Launch::default()
            })
        };
        submit.launch =
            tokio::task::block_in_place(|| prepare(self, &task)).map_err(Error::bad_input)?;
        // Engines ask for disk by habit, and many sites do not describe theirs.
        if submit.resources.disk > 0
            && let Err(error) = self.prepare(caller, submit.clone()).await
        {
            warnings.push(format!("`disk_gb` is passed over, because with it {error}"));
            submit.resources.disk = 0;
        }
        let (id, record) = (
            self.submit(caller, submit).await?.id,
            Record { user, at: SystemTime::now(), task, warnings, outcome: None, ended: None },
        );
        if let Err(error) = self.save_task(id.number, &record).await {
            return self.cancel(caller, Cancel(id.to_string())).await.and(Err(error));
        }
        tokio::spawn(self.clone().finish_task(id.number, record));
        Ok(id)
    }

    async fn save_task(self: &Arc<Self>, number: u64, record: &Record) -> Result<()> {
        let batch = Batch::default().set(&TASKS, key(number), Some(record)).clone();
        self.blocking(move |peer| peer.site.database.commit(&batch)).await
    }

    /// Goes on with the tasks that have not ended, and forgets those that are older than `files.keep`.
    pub(crate) fn resume_tasks(self: &Arc<Self>, is_start: bool) -> Result<()> {
        let (mut after, mut batch, keep) =
            (String::new(), Batch::default(), self.settings.borrow().files.keep());
        loop {
            let page = self.site.database.page(&TASKS, &after, USUAL_PAGE)?;
            let Some((last, _)) = page.last() else { return self.site.database.commit(&batch) };
            after = last.clone();
            for (key, record) in page {
                if record.ended.is_some_and(|at| at.elapsed().is_ok_and(|age| age > keep)) {
                    batch.set(&TASKS, key, None);
                } else if let (None, true, Ok(number)) = (&record.outcome, is_start, key.parse()) {
                    tokio::spawn(self.clone().finish_task(number, record));
                }
            }
        }
    }

    async fn job_of_task(self: &Arc<Self>, number: u64, user: &UserName) -> Result<JobStatus> {
        self.get_job(
            &Caller { user: user.clone(), is_admin: false },
            GetJob { id: number.to_string(), wait: false },
        )
        .await
    }

    async fn finish_task(self: Arc<Self>, number: u64, mut record: Record) {
        let has_ended = move |scheduler: &gridlore_scheduler::Scheduler, _, _| {
            scheduler.home().job(number).is_none_or(|job| job.has_ended()).then_some(())
        };
        while self.scheduling.watch(Duration::from_secs(60), has_ended).await.is_none() {}
        let mut log = Log::default();
        let state = self.conclude(number, &record, &mut log).await.unwrap_or_else(|error| {
            log.system_logs.get_or_insert_default().push(error.message);
            State::SystemError
        });
        record.outcome = Some((state, log));
        record.ended = Some(SystemTime::now());
        while let Err(error) = self.save_task(number, &record).await {
            tracing::warn!("{error}");
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
    }

    /// Writes the outputs of a job that has ended, and reads its executors' logs.
    async fn conclude(
        self: &Arc<Self>,
        number: u64,
        Record { user, task, .. }: &Record,
        log: &mut Log,
    ) -> Result<State> {
        let (status, caller) =
            (self.job_of_task(number, user).await?, Caller { user: user.clone(), is_admin: false });
        *log = log_of(&status);
        let (mut left, mut gaps) = (Manifest::default(), Vec::new());
        if status.started.is_some() {
            let outputs = self.list_outputs(&caller, ListOutputs(number.to_string())).await?;
            for (_, site, tree) in &outputs.trees {
                self.pull(site, user, None, tree).await?;
                left = self.manifest_at(site, user, None, tree).await?;
            }
            gaps = [outputs.gaps, outputs.notes].concat();
        }
        tokio::task::block_in_place(|| {
            let text = |number: usize, ending: &str| {
                let entry = left
                    .entries
                    .iter()
                    .find(|entry| entry.path == format!("{}/{number}.{ending}", script::LOGS))?;
                let Kind::File(chunks) = &entry.kind else { return None };
                Some(
                    String::from_utf8_lossy(&chunks.first().map_or(Some(Vec::new()), |chunk| {
                        self.files.store.get(user, chunk).ok()
                    })?)
                    .into_owned(),
                )
            };
            let executor = |number| {
                let figures: Vec<u32> = text(number, "end")?
                    .split_whitespace()
                    .filter_map(|word| word.parse().ok())
                    .collect();
                let [start_time, end_time] = [1, 2].map(|at| {
                    Some(instant(UNIX_EPOCH + Duration::from_secs((*figures.get(at)?).into())))
                });
                Some(ExecutorLog {
                    start_time,
                    end_time,
                    stdout: text(number, "out"),
                    stderr: text(number, "err"),
                    exit_code: *figures.first()? as i32,
                })
            };
            log.logs = (0..task.executors.len()).map_while(executor).collect();
            let is_executors =
                |code: &i32| log.logs.last().is_some_and(|last| last.exit_code == *code);
            let state = match status.ending() {
                Some(Ending::Exited(0)) => State::Complete,
                Some(Ending::Cancelled) => return Ok(State::Canceled),
                Some(Ending::Exited(code)) if is_executors(code) => State::ExecutorError,
                Some(Ending::TimeLimit(_) | Ending::OutOfMemory(_)) => State::ExecutorError,
                _ => State::SystemError,
            };
            // Engines read a failed task's outputs too, for its logs.
            for output in task.outputs.iter().flatten() {
                self.deliver(user, output, &left)
                    .map_or_else(|cause| gaps.push(cause), |files| log.outputs.extend(files));
            }
            log.system_logs.get_or_insert_default().extend(gaps.iter().cloned());
            Ok(if state == State::Complete && !gaps.is_empty() {
                State::SystemError
            } else {
                state
            })
        })
    }

    async fn present(
        self: &Arc<Self>,
        number: u64,
        Record { user, at, mut task, warnings, outcome, .. }: Record,
        view: View,
    ) -> (State, Value) {
        let (state, mut log) = match outcome {
            Some(outcome) => outcome,
            None if view == View::Minimal => {
                let has_begun = move |scheduler: &gridlore_scheduler::Scheduler, _| {
                    scheduler.home().job(number).is_some_and(|job| job.tasks.waiting == 0)
                };
                (
                    if self.scheduling.read(has_begun).await {
                        State::Running
                    } else {
                        State::Queued
                    },
                    Log::default(),
                )
            }
            None => self.job_of_task(number, &user).await.map_or(
                (State::Unknown, Log::default()),
                |status| {
                    (
                        if status.started.is_some() { State::Running } else { State::Queued },
                        log_of(&status),
                    )
                },
            ),
        };
        log.system_logs.get_or_insert_default().splice(..0, warnings);
        if view == View::Basic {
            log.system_logs = None;
            log.logs
                .iter_mut()
                .for_each(|executor| (executor.stdout, executor.stderr) = (None, None));
            task.inputs.iter_mut().flatten().for_each(|input| input.content = None);
        }
        let mut shown = json!({ "id": format!("{}-{number}", self.name()), "state": state });
        if let (Some(fields), Value::Object(more), true) =
            (shown.as_object_mut(), json!(task), view != View::Minimal)
        {
            fields.extend(more.into_iter().chain([
                ("logs".into(), json!([log])),
                ("creation_time".into(), instant(at).into()),
            ]));
        }
        model::without_nulls(&mut shown);
        (state, shown)
    }

    /// `None` if the caller has no such task.
    pub async fn tes_get(
        self: &Arc<Self>,
        caller: &Caller,
        id: &str,
        view: View,
    ) -> Result<Option<Value>> {
        let Some(JobId { number, .. }) =
            JobId::parse(id, self.name()).filter(|id| id.home == *self.name())
        else {
            return Ok(None);
        };
        let Some(record) = self
            .site
            .database
            .get(&TASKS, &key(number))?
            .filter(|record| caller.may_see(&record.user))
        else {
            return Ok(None);
        };
        Ok(Some(self.present(number, record, view).await.1))
    }

    pub async fn tes_list(
        self: &Arc<Self>,
        caller: &Caller,
        Listing { name_prefix, state, tags, page_size, page_token: mut after, view }: Listing,
    ) -> Result<Value> {
        let (size, mut tasks) =
            (page_size.filter(|size| *size > 0).unwrap_or(USUAL_PAGE).min(MAX_PAGE), Vec::new());
        if !after.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(Error::bad_input("that `page_token` is not one of this site's"));
        }
        for _ in 0..MAX_SCANNED / USUAL_PAGE {
            let page = tokio::task::block_in_place(|| {
                self.site.database.page(&TASKS, &after, USUAL_PAGE)
            })?;
            if page.is_empty() {
                return Ok(json!({ "tasks": tasks }));
            }
            for (key, record) in page {
                let has_tag = |(name, value): &(String, String)| {
                    record
                        .task
                        .tags
                        .as_ref()
                        .and_then(|own| own.get(name))
                        .is_some_and(|own| value.is_empty() || own == value)
                };
                if caller.may_see(&record.user)
                    && record.task.name.as_deref().unwrap_or_default().starts_with(&name_prefix)
                    && tags.iter().all(has_tag)
                {
                    let (own, shown) = self.present(key.parse().unwrap_or(0), record, view).await;
                    match state.is_none_or(|state| state == own) {
                        true if tasks.len() == size => {
                            return Ok(json!({ "tasks": tasks, "next_page_token": after }));
                        }
                        true => tasks.push(shown),
                        false => {}
                    }
                }
                after = key;
            }
        }
        Ok(json!({ "tasks": tasks, "next_page_token": after }))
    }

    /// Says whether there is such a task.
    pub async fn tes_cancel(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<bool> {
        let is_known = self.tes_get(caller, id, View::Minimal).await?.is_some();
        if is_known {
            let _ = self.cancel(caller, Cancel(id.into())).await;
        }
        Ok(is_known)
    }
}

fn log_of(status: &JobStatus) -> Log {
    let place = status.ranks.first().map(|(site, placement)| {
        [("site".into(), site.to_string()), ("machine".into(), placement.machine.to_string())]
    });
    Log {
        metadata: place.into_iter().flatten().collect(),
        start_time: status.started.map(instant),
        end_time: status.ended.as_ref().map(|(at, _)| instant(*at)),
        system_logs: Some(Vec::from_iter(status.reason.clone())),
        ..Log::default()
    }
}
