//! Reads a workflow file: expands its fan-outs, joins tasks that run together, and traces each input to its maker.

mod syntax;

pub use syntax::parse_bandwidth;

use crate::{MAX_EDGES, MAX_TASKS, Needs, Step, Task, USUAL_BANDWIDTH, Workflow};
use gridlore_formats::{Problem, Source};
use gridlore_model::{
    job::{DEFAULT_TIME_LIMIT, MAX_RETRIES, Resources},
    query::all_of,
    request::MAX_GROUPS,
    text::suggestion,
};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use syntax::{Document, List, Table};

/// Of the file, and of its commands and paths once they are expanded.
pub const MAX_BYTES: usize = 64 << 20;

/// For each name that may stand in braces, its values.
type Values<'a> = BTreeMap<&'a str, &'a [String]>;

/// The text before the first `{name}` that `is_known` accepts, the name, and the rest. `${name}` is the shell's.
fn split(text: &str, is_known: impl Fn(&str) -> bool) -> Option<(&str, &str, &str)> {
    text.match_indices('{').find_map(|(at, _)| {
        let end =
            at + 1 + text[at + 1..].find(|c: char| !c.is_alphanumeric() && !"_-".contains(c))?;
        let is_name = text[end..].starts_with('}')
            && !text[..at].ends_with('$')
            && is_known(&text[at + 1..end]);
        is_name.then(|| (&text[..at], &text[at + 1..end], &text[end + 1..]))
    })
}

struct Expander {
    room: usize,
}

impl Expander {
    fn spend(&mut self, text: String) -> Result<String, String> {
        self.room = self
            .room
            .checked_sub(text.len() + 16)
            .ok_or(format!("expanded, the workflow is larger than {} MiB", MAX_BYTES >> 20))?;
        Ok(text)
    }

    /// Puts in all the values of each name, with spaces between them.
    fn fill(&mut self, mut text: &str, values: &Values, is_shell: bool) -> Result<String, String> {
        let mut filled = String::new();
        while let Some((before, name, rest)) = split(text, |name| values.contains_key(name)) {
            let words = values[name].iter().map(String::as_str);
            let joined = if is_shell {
                shlex::try_join(words).unwrap_or_default()
            } else {
                values[name].join(" ")
            };
            filled += &self.spend(format!("{before}{joined}"))?;
            text = rest;
        }
        Ok(filled + &self.spend(text.into())?)
    }

    /// One text for each combination of the values of the names in it.
    fn spread(
        &mut self,
        text: &str,
        values: &Values,
        into: &mut Vec<String>,
    ) -> Result<(), String> {
        let Some((before, name, rest)) = split(text, |name| !name.is_empty()) else {
            into.push(self.spend(text.into())?);
            return Ok(());
        };
        let own = values.get(name).ok_or_else(|| {
            format!("`{text}` names no list{}", suggestion(name, values.keys().copied()))
        })?;
        if rest.matches('{').count() > 32 {
            return Err(format!("`{text}` has too many braces"));
        }
        let mut fixed = values.clone();
        for (index, value) in own.iter().enumerate() {
            let from = into.len();
            fixed.insert(name, &own[index..=index]);
            self.spread(rest, &fixed, into)?;
            for tail in &mut into[from..] {
                tail.insert_str(0, &self.spend(format!("{before}{value}"))?);
            }
        }
        Ok(())
    }

    fn paths(&mut self, patterns: &[String], values: &Values) -> Result<Vec<String>, String> {
        let mut all = Vec::new();
        patterns.iter().try_for_each(|pattern| self.spread(pattern, values, &mut all))?;
        let inside = |path: &String| {
            gridlore_files::relative(path.as_ref()).filter(|path| path != ".").ok_or_else(|| {
                format!(
                    "`{path}` must be below the workflow's folder, with no `..` or `/` in front"
                )
            })
        };
        all.iter().map(inside).collect()
    }

    fn draft(
        &mut self,
        name: String,
        [table, usual]: [&Table; 2],
        values: &Values,
    ) -> Result<Draft, String> {
        let (inputs, outputs) =
            (self.paths(&table.inputs.all, values)?, self.paths(&table.outputs.all, values)?);
        let mut after = Vec::new();
        table.after.all.iter().try_for_each(|pattern| self.spread(pattern, values, &mut after))?;
        let mut words = values.clone();
        words.extend([("inputs", &inputs[..]), ("outputs", &outputs[..])]);
        let mut command = Vec::new();
        match table
            .command
            .as_ref()
            .or(usual.command.as_ref())
            .filter(|command| !command.all.concat().trim().is_empty())
            .ok_or("it has no `command`")?
        {
            line if !line.is_list => {
                command = vec!["sh".into(), "-ec".into(), self.fill(&line.all[0], &words, true)?]
            }
            list => {
                for word in &list.all {
                    match split(word, |name| words.contains_key(name)) {
                        Some(("", _, "")) => self.spread(word, &words, &mut command)?,
                        _ => command.push(self.fill(word, &words, false)?),
                    }
                }
            }
        }
        let variables: BTreeMap<_, _> = usual.env.iter().chain(&table.env).collect();
        if let Some(bad) =
            variables.keys().find(|name| name.is_empty() || name.contains(['=', '\0']))
        {
            return Err(format!("{bad:?} cannot name a variable"));
        }
        let environment = variables
            .into_iter()
            .map(|(name, value)| Ok((name.clone(), self.fill(&value.0, &words, false)?)))
            .collect::<Result<_, String>>()?;
        macro_rules! get {
            ($key:ident) => {
                table.$key.as_ref().or(usual.$key.as_ref()).cloned()
            };
        }
        let (cores, gpus) = (get!(cores).map(Into::into), get!(gpus).unwrap_or(0));
        let mut filled =
            |text: Option<String>| text.map(|text| self.fill(&text, values, false)).transpose();
        let (condition, together, image) =
            (filled(get!(condition))?, filled(get!(together))?, filled(get!(image))?);
        let mut inputs = [self.paths(&usual.inputs.all, values)?, inputs].concat();
        let image = match image.filter(|image| !image.is_empty()) {
            Some(path) if !path.contains("://") && !path.starts_with('/') => {
                inputs.extend(self.paths(&[path], values)?);
                inputs.last().map(|path| format!("./{path}"))
            }
            other => other,
        };
        let needs = Needs {
            groups: vec![(condition, get!(machines).unwrap_or(1))],
            may_span: get!(span_sites).unwrap_or(false),
            resources: Resources {
                cores,
                memory: get!(memory),
                gpus,
                disk: get!(disk).unwrap_or(0),
                exclusive: false,
            },
            limit: get!(time).unwrap_or(DEFAULT_TIME_LIMIT),
            image,
            data: [&usual.data.all[..], &table.data.all].concat(),
        };
        let step = Step {
            tasks: vec![Task { name, command, environment }],
            kind: 0,
            family: 0,
            inputs: inputs.into_iter().map(|path| (path, None)).collect(),
            folders: Vec::new(),
            after: Vec::new(),
            results: if get!(keep) == Some(true) { outputs.clone() } else { Vec::new() },
            outputs,
            retries: Some(get!(retries).unwrap_or(0))
                .filter(|retries| *retries <= MAX_RETRIES)
                .ok_or(format!("it may have up to {MAX_RETRIES} retries"))?,
            estimate: get!(estimate),
            size: get!(size),
        };
        Ok(Draft { step, needs, after, together, line: 0 })
    }
}

struct Draft {
    step: Step,
    needs: Needs,
    after: Vec<String>,
    together: Option<String>,
    line: u32,
}

impl Draft {
    /// All get the most that any asks for, except that only those which ask for GPUs get them.
    fn join(&mut self, mut other: Self) -> Result<(), String> {
        if self.needs.image != other.needs.image || self.step.tasks.len() == MAX_GROUPS {
            return Err(format!(
                "tasks that run together share one image, and are at most {MAX_GROUPS}"
            ));
        }
        let is_first = self.step.tasks.len() == 1;
        for needs in [&mut other.needs]
            .into_iter()
            .chain(is_first.then_some(&mut self.needs))
            .filter(|needs| needs.resources.gpus > 0)
        {
            let condition = &mut needs.groups[0].0;
            *condition = all_of(condition.take().into_iter().chain(["gpus >= 1".into()]).collect());
        }
        let (Self { step, needs, after, .. }, own, more) =
            (other, self.needs.resources, &mut self.step);
        let Resources { cores, memory, gpus, disk, .. } = needs.resources;
        self.needs.resources = Resources {
            cores: own.cores.max(cores),
            memory: own.memory.max(memory),
            gpus: own.gpus.max(gpus),
            disk: own.disk.max(disk),
            ..own
        };
        self.needs.limit = self.needs.limit.max(needs.limit);
        self.needs.groups.extend(needs.groups);
        self.needs.data.extend(needs.data);
        self.after.extend(after);
        (more.retries, more.estimate, more.size) = (
            more.retries.max(step.retries),
            more.estimate.max(step.estimate),
            more.size.max(step.size),
        );
        more.tasks.extend(step.tasks);
        more.inputs.extend(step.inputs);
        more.outputs.extend(step.outputs);
        more.results.extend(step.results);
        Ok(())
    }
}

type Fault = (u32, String);

/// For each table's name and each task's, its drafts.
type Names = BTreeMap<String, Vec<usize>>;

fn expand(
    document: &Document,
    line_of: impl Fn(usize) -> u32,
) -> Result<(Vec<Draft>, Names), Fault> {
    let lists: Values =
        document.lists.iter().map(|(name, List(values))| (&**name, &values[..])).collect();
    let (mut expander, mut drafts, mut names) =
        (Expander { room: MAX_BYTES }, Vec::<Draft>::new(), Names::new());
    let (mut joined, mut count, usual) = (HashMap::new(), 0_usize, &document.defaults);
    if [&usual.each, &usual.outputs, &usual.after].iter().any(|words| !words.all.is_empty()) {
        return Err((0, "`each`, `outputs` and `after` cannot have defaults".into()));
    } else if lists.contains_key("inputs") || lists.contains_key("outputs") {
        return Err((0, "a list cannot be called `inputs` or `outputs`".into()));
    }
    let mut tables: Vec<_> = document.tasks.iter().collect();
    tables.sort_by_key(|(name, _)| name.span().start);
    for (name, table) in tables {
        let (line, name, family) = (line_of(name.span().start), name.get_ref(), drafts.len());
        let fault = |cause: String| (line, format!("task `{name}`: {cause}"));
        let list = |each: &String| {
            lists.get_key_value(&**each).ok_or_else(|| {
                fault(format!(
                    "there is no list `{each}` under [lists]{}",
                    suggestion(each, lists.keys().copied())
                ))
            })
        };
        let each: Vec<_> = table.each.all.iter().map(list).collect::<Result<_, _>>()?;
        let copies =
            each.iter().fold(1, |copies: usize, (_, values)| copies.saturating_mul(values.len()));
        count = Some(count.saturating_add(copies))
            .filter(|count| *count <= MAX_TASKS)
            .ok_or_else(|| fault(format!("a workflow has at most {MAX_TASKS} tasks")))?;
        for copy in 0..copies {
            let (mut values, mut own, mut stride) = (lists.clone(), name.clone(), copies);
            for (list, all) in &each {
                stride /= all.len();
                let index = copy / stride % all.len();
                values.insert(list, &all[index..=index]);
                own = format!("{own}.{}", all[index]);
            }
            let mut draft = expander.draft(own.clone(), [table, usual], &values).map_err(fault)?;
            let place = draft
                .together
                .take()
                .map_or(drafts.len(), |group| *joined.entry(group).or_insert(drafts.len()));
            (draft.line, draft.step.family) = (line, family.min(place));
            match drafts.get_mut(place) {
                Some(first) => first.join(draft).map_err(fault)?,
                None => drafts.push(draft),
            }
            if names.insert(own.clone(), vec![place]).is_some() {
                return Err(fault(format!("two tasks are called `{own}`")));
            } else if own != *name {
                names.entry(name.clone()).or_default().push(place);
            }
        }
    }
    Ok((drafts, names))
}

/// A path, and the folders above it.
fn upwards(path: &str) -> impl Iterator<Item = &str> {
    [path].into_iter().chain(path.rmatch_indices('/').map(|(at, _)| &path[..at]))
}

fn connect(drafts: Vec<Draft>, names: &Names) -> Result<(Vec<Needs>, Vec<Step>), Fault> {
    let mut makers = BTreeMap::new();
    for (place, draft) in drafts.iter().enumerate() {
        for path in &draft.step.outputs {
            if let Some(other) = makers.insert(path.clone(), place).filter(|other| *other != place)
            {
                return Err((
                    draft.line,
                    format!(
                        "`{}` and `{}` both make {path}",
                        drafts[other].step.name(),
                        draft.step.name()
                    ),
                ));
            }
        }
    }
    for (path, place) in &makers {
        if let Some(other) =
            upwards(path).filter_map(|above| makers.get(above)).find(|other| *other != place)
        {
            return Err((
                drafts[*place].line,
                format!(
                    "`{}` makes {path}, inside a folder that `{}` makes",
                    drafts[*place].step.name(),
                    drafts[*other].step.name()
                ),
            ));
        }
    }
    let (mut kinds, mut all_needs, mut steps, mut used, mut edges) =
        (HashMap::new(), Vec::new(), Vec::new(), BTreeSet::new(), 0);
    for Draft { mut step, needs, after, line, .. } in drafts {
        let (fault, mut inputs) =
            (|cause: String| (line, format!("task `{}`: {cause}", step.name())), BTreeSet::new());
        let mut folders = Vec::new();
        for (path, _) in &step.inputs {
            let above = upwards(path)
                .find_map(|above| makers.get_key_value(above))
                .map(|made| (path, made));
            let below =
                makers.range(format!("{path}/")..format!("{path}0")).map(|made| (made.0, made));
            let found: Vec<_> = above.map_or_else(|| below.collect(), |above| vec![above]);
            folders.extend((above.is_none() && !found.is_empty()).then(|| path.clone()));
            inputs.extend(found.is_empty().then(|| (path.clone(), None)));
            for (path, (output, maker)) in found {
                inputs.insert((path.clone(), Some(*maker)));
                used.insert(output);
            }
        }
        let named = after.iter().map(|name| {
            names.get(name).ok_or_else(|| {
                fault(format!(
                    "there is no task `{name}`{}",
                    suggestion(name, names.keys().map(String::as_str))
                ))
            })
        });
        let after: Vec<usize> =
            named.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().copied().collect();
        edges += inputs.len() + after.len();
        if edges > MAX_EDGES {
            return Err(fault(format!("a workflow has at most {MAX_EDGES} dependencies")));
        }
        (step.inputs, step.after, step.folders) = (inputs.into_iter().collect(), after, folders);
        step.kind = *kinds.entry(needs).or_insert_with_key(|needs| {
            all_needs.push(needs.clone());
            all_needs.len() - 1
        });
        steps.push(step);
    }
    for Step { outputs, results, .. } in &mut steps {
        let kept: BTreeSet<_> = results
            .drain(..)
            .chain(outputs.iter().filter(|path| !used.contains(path)).cloned())
            .collect();
        results.extend(kept);
    }
    Ok((all_needs, steps))
}

pub fn read(source: &Source) -> Result<Workflow, Problem> {
    let problem = |(line, cause): Fault| Problem::new(&source.name, line, cause);
    if source.bytes.len() > MAX_BYTES {
        return Err(problem((0, format!("a workflow file has at most {} MiB", MAX_BYTES >> 20))));
    }
    let text = source.text()?;
    let breaks: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
    let line_of = |offset: usize| breaks.partition_point(|at| *at < offset) as u32 + 1;
    let document: Document = toml::from_str(&text).map_err(|error| {
        problem((error.span().map_or(0, |span| line_of(span.start)), error.message().into()))
    })?;
    if let Some(version) = document.version.as_ref().filter(|version| *version.get_ref() != 1) {
        return Err(problem((
            line_of(version.span().start),
            "this gridlore reads version 1".into(),
        )));
    } else if document.tasks.is_empty() {
        return Err(problem((0, "it has no task, such as [tasks.hello] with a `command`".into())));
    }
    let (needs, steps) = expand(&document, line_of)
        .and_then(|(drafts, names)| connect(drafts, &names))
        .map_err(problem)?;
    let name = document.name.unwrap_or_else(|| source.name.trim_end_matches(".toml").into());
    let workflow = Workflow {
        name,
        needs,
        steps,
        bandwidth: document.bandwidth.unwrap_or(USUAL_BANDWIDTH),
        deadline: None,
        budget: None,
    };
    workflow.graph().map_err(|cause| problem((0, cause))).map(|_| workflow)
}
