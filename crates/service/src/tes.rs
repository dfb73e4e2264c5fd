//! GA4GH TES 1.1. A task is one job, and has that job's id.

mod job;
pub mod model;
mod outcome;
mod places;
mod script;

use crate::{
    Caller, Error, Peer, Result,
    api::Cancel,
    database::{Batch, Table, key},
    json::instant,
};
use gridlore_model::{
    UserName,
    job::{JobId, Launch},
};
use job::{PARAMETERS, job};
use model::{Listing, Log, State, Task, View};
use outcome::log_of;
use places::Place;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{sync::Arc, time::SystemTime};

const TASKS: Table<Record> = Table::new("tes tasks");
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
    outcome: Option<(SystemTime, State, Log)>,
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
            if task.executors.is_empty() || model::has_nul(&json!(task)) {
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
            Record { user, at: SystemTime::now(), task, warnings, outcome: None },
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

    fn each_task(&self, mut visit: impl FnMut(String, Record)) -> Result<()> {
        let mut after = String::new();
        loop {
            let page = self.site.database.page(&TASKS, &after, USUAL_PAGE)?;
            let Some((last, _)) = page.last() else { return Ok(()) };
            after = last.clone();
            page.into_iter().for_each(|(key, record)| visit(key, record));
        }
    }

    /// Goes on with the tasks that have not ended.
    pub(crate) fn resume_tasks(self: &Arc<Self>) -> Result<()> {
        self.each_task(|key, record| {
            if let (None, Ok(number)) = (&record.outcome, key.parse()) {
                tokio::spawn(self.clone().finish_task(number, record));
            }
        })
    }

    /// Forgets the tasks that ended longer ago than `files.keep`.
    pub(crate) fn prune_tasks(&self) -> Result<()> {
        let (mut batch, keep) = (Batch::default(), self.settings.borrow().files.keep());
        self.each_task(|key, record| {
            if record.outcome.is_some_and(|(at, ..)| at.elapsed().is_ok_and(|age| age > keep)) {
                batch.set(&TASKS, key, None);
            }
        })?;
        self.site.database.commit(&batch)
    }

    async fn present(
        self: &Arc<Self>,
        number: u64,
        Record { user, at, mut task, warnings, outcome }: Record,
        view: View,
    ) -> (State, Value) {
        let (state, mut log) = match outcome {
            Some((_, state, log)) => (state, log),
            None => {
                let has_begun = move |scheduler: &gridlore_scheduler::Scheduler, _| {
                    scheduler.home().job(number).is_some_and(|job| job.tasks.waiting == 0)
                };
                let state = if self.scheduling.read(has_begun).await {
                    State::Running
                } else {
                    State::Queued
                };
                // That asks other sites, which a client that only polls the state should not wait for.
                let status = match view {
                    View::Minimal => None,
                    _ => self.job_of_task(number, &user).await.ok(),
                };
                (state, status.as_ref().map(log_of).unwrap_or_default())
            }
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
            (page_size.filter(|size| *size > 0).unwrap_or(USUAL_PAGE), Vec::new());
        if size > MAX_PAGE {
            return Err(Error::bad_input(format!("`page_size` is at most {MAX_PAGE}")));
        } else if !after.bytes().all(|byte| byte.is_ascii_digit()) {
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
