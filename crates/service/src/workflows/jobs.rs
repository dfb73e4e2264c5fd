//! From a step to its job, and from the job's end to the step's outputs.

use super::{
    progress::{Charter, Progress},
    terrain::{Pattern, group_name},
};
use crate::{Error, Peer, Result};
use gridlore_model::{
    SiteName,
    job::{Attempt, Launch, Loan},
    money::Credits,
};
use gridlore_scheduler::{Candidates, Part, Spec};
use gridlore_workflow::{Step, Task};
use std::{collections::BTreeSet, sync::Arc, time::Duration};

/// A job waits this long for its planned site, and as long as its inputs would take to move, before it queues everywhere.
const LOYALTY: Duration = Duration::from_secs(2);
/// Dynamic prices may be this many times their least.
const PRICE_DOUBT: u64 = 4;

fn variables(task: &Task) -> impl Iterator<Item = (String, String)> {
    task.environment.iter().cloned().chain([("GRIDLORE_TASK".into(), task.name.clone())])
}

/// The kernel takes no argument of over 128 KiB, which a shell line that gathers many files may be.
fn in_pieces(command: Vec<String>) -> Vec<String> {
    const PIECE: usize = 30_000;
    match &command[..] {
        [shell, flags, line] if shell == "sh" && flags == "-ec" && line.len() > PIECE => {
            let (start, letters) = (
                ["sh", "-ec", r#"eval "set --; $(printf %s "$@")""#, "sh"],
                Vec::from_iter(line.chars()),
            );
            start
                .map(String::from)
                .into_iter()
                .chain(letters.chunks(PIECE).map(String::from_iter))
                .collect()
        }
        _ => command,
    }
}

/// Of tasks that run together, each rank runs that of its group.
fn command(step: &Step) -> (Vec<String>, Vec<(String, String)>) {
    if let [only] = &step.tasks[..] {
        return (in_pieces(only.command.clone()), variables(only).collect());
    }
    let case = |(position, task): (usize, &Task)| {
        let words: Vec<String> = variables(task)
            .map(|(name, value)| format!("{name}={value}"))
            .chain(task.command.clone())
            .collect();
        format!(
            "{}) exec env -- {};;\n",
            group_name(position),
            shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
        )
    };
    let cases: String = step.tasks.iter().enumerate().map(case).collect();
    (
        in_pieces(vec!["sh".into(), "-ec".into(), format!("case $GRIDLORE_GROUP in\n{cases}esac")]),
        Vec::new(),
    )
}

/// What one job may spend of `funds`, if that covers its limit anywhere: what its planned site asks in
/// credits a second, and as far as its share goes, enough for prices to rise.
pub fn allowance(
    funds: Credits,
    waiting: usize,
    (spec, _): &Pattern,
    rate: f64,
) -> Option<Credits> {
    let least =
        spec.least_rate.over(spec.ask.limit) + Credits((spec.least_rate > Credits::ZERO).into());
    let asked =
        Credits::new(rate * spec.ask.limit.as_secs_f64() * 1.02).unwrap_or(funds).max(least);
    (least <= funds).then(|| {
        Credits(funds.0 / waiting.max(1) as u64).clamp(asked, asked.times(PRICE_DOUBT)).min(funds)
    })
}
pub fn job(
    progress: &Progress,
    part: Part,
    (pattern, candidates): &Pattern,
    [home, site]: [&SiteName; 2],
    budget: Option<Credits>,
) -> Result<(Spec, Arc<Candidates>), String> {
    let (workflow, place) = (&progress.charter.workflow, part.step as usize);
    let (step, loans) = (&workflow.steps[place], progress.loans(place, home));
    let (command, mut environment) = command(step);
    environment.push(("GRIDLORE_WORKFLOW".into(), progress.summary.id.clone()));
    let folders: BTreeSet<_> =
        step.outputs.iter().filter_map(|path| Some(path.rsplit_once('/')?.0.to_owned())).collect();
    let moving =
        loans.iter().filter(|loan| loan.site == *site).map(|loan| loan.bytes as f64).sum::<f64>()
            / workflow.bandwidth;
    let is_thrifty = (workflow.budget.is_some() || workflow.deadline.is_some())
        && pattern.least_rate > Credits::ZERO;
    let loyalty = LOYALTY
        + Duration::from_secs_f64(
            (moving + if is_thrifty { workflow.estimate(step) } else { 0.0 }).min(1e6),
        );
    let launch = Launch {
        command,
        environment,
        loans,
        folders: folders.into_iter().collect(),
        outputs: step.outputs.clone(),
        ..Launch::clone(&pattern.launch)
    };
    // The grant has to fit one message.
    if gridlore_model::codec::encode(0, &launch).len() > 6 << 20 {
        return Err("its command and the list of its files are larger than 6 MiB".into());
    }
    let mut spec = Spec {
        launch: Arc::new(launch),
        part: Some(part),
        favourite: Some((site.clone(), loyalty)),
        ..pattern.clone()
    };
    spec.wishes.budget = budget;
    let mut candidates = candidates.clone();
    crate::inputs::note_loans(&spec.launch, &mut candidates);
    Ok((spec, Arc::new(candidates)))
}

pub enum Harvest {
    Made(Vec<Loan>),
    /// The task is at fault.
    Lacks(String),
}

impl Peer {
    /// Finds each output at the first rank that has it, and brings the results home.
    pub(super) async fn harvest(
        self: Arc<Self>,
        charter: Arc<Charter>,
        step: usize,
        (attempt, spec, sites): (Attempt, Arc<Spec>, Vec<SiteName>),
    ) -> Result<Harvest> {
        let (Step { outputs, results, .. }, user) = (&charter.workflow.steps[step], &charter.user);
        let (mut lacking, mut made) = (outputs.clone(), Vec::new());
        for site in sites.into_iter().filter(|_| !outputs.is_empty()) {
            for (tree, notes) in
                self.clone().left_at(site.clone(), attempt.clone(), spec.clone()).await?
            {
                if let Some(note) = notes.first() {
                    return Ok(Harvest::Lacks(format!("an output cannot be sent: {note}")));
                }
                let manifest = self.manifest_at(&site, user, None, &tree).await?;
                if let Some(link) = manifest.entries.iter().find(|entry| {
                    matches!(entry.kind, gridlore_files::Kind::Link(_))
                        && outputs.contains(&entry.path)
                }) {
                    return Ok(Harvest::Lacks(format!(
                        "its output {} is a link; copy the file instead",
                        link.path
                    )));
                }
                let there: BTreeSet<&str> =
                    manifest.entries.iter().map(|entry| &*entry.path).collect();
                let paths: Vec<String> =
                    lacking.extract_if(.., |path| there.contains(&**path)).collect();
                made.extend((!paths.is_empty()).then(|| Loan {
                    site: site.clone(),
                    bytes: tree.bytes,
                    tree,
                    paths,
                }));
            }
        }
        if let Some(path) = lacking.first() {
            return Ok(Harvest::Lacks(format!("it did not make {path}")));
        }
        for loan in made
            .iter_mut()
            .filter(|loan| loan.paths.iter().any(|path| results.binary_search(path).is_ok()))
        {
            self.pull(&loan.site, user, None, &loan.tree).await.map_err(Error::failed)?;
            loan.site = self.name().clone();
        }
        Ok(Harvest::Made(made))
    }
}
