//! Graphs that others have recorded: WfFormat, Pegasus DAX, and Braun's matrices.

use crate::{Graph, Instance, MAX_EDGES, MAX_PROCESSORS, MAX_TASKS, Node};
use gridlore_formats::{Problem, Source};
use gridlore_model::text::counted;
use quick_xml::events::{BytesStart, Event};
use serde::Deserialize;
use std::collections::{BTreeSet, HashMap};

/// No run time or size may be larger, so that sums stay finite.
const MAX_AMOUNT: f64 = 1e18;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Recorded {
    #[serde(default)]
    id: Option<String>,
    #[serde(default)]
    name: String,
    #[serde(default)]
    parents: Vec<String>,
    #[serde(default)]
    children: Vec<String>,
    #[serde(default)]
    input_files: Vec<String>,
    #[serde(default)]
    output_files: Vec<String>,
    runtime_in_seconds: Option<f64>,
    /// In DAX each writer states its own.
    #[serde(skip)]
    output_sizes: Vec<f64>,
}

/// Whether a file is one for [`graph`].
pub fn is_recorded(text: &str) -> bool {
    text.trim_start().starts_with(['{', '<'])
}

/// Also returns warnings.
pub fn graph(source: &Source) -> Result<(Graph, Vec<String>), Problem> {
    let text = source.text()?;
    let tasks = if text.trim_start().starts_with('<') { dax(&text) } else { wf_format(&text) };
    tasks
        .and_then(|tasks| join(&tasks).map_err(|cause| (0, cause)))
        .map_err(|(line, cause)| Problem::new(&source.name, line, cause))
}

fn wf_format(text: &str) -> Result<Vec<Recorded>, (u32, String)> {
    #[derive(Deserialize)]
    struct Document {
        workflow: Parts,
    }
    #[derive(Deserialize)]
    struct Parts {
        specification: Option<Part>,
        execution: Option<Part>,
    }
    #[derive(Deserialize)]
    struct Part {
        tasks: Vec<Recorded>,
        #[serde(default)]
        files: Vec<File>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct File {
        id: String,
        size_in_bytes: f64,
    }
    let Document { workflow } = serde_json::from_str(text)
        .map_err(|error| (error.line() as u32, format!("this is not WfFormat: {error}")))?;
    let Part { mut tasks, files } = workflow.specification.ok_or((
        0,
        "it has no `workflow.specification`, so it is older than WfFormat 1.5".into(),
    ))?;
    let sizes: HashMap<_, _> =
        files.into_iter().map(|file| (file.id, file.size_in_bytes)).collect();
    let runs = workflow.execution.into_iter().flat_map(|part| part.tasks);
    let times: HashMap<_, _> = runs.map(|task| (task.id, task.runtime_in_seconds)).collect();
    for task in &mut tasks {
        task.runtime_in_seconds = times.get(&task.id).copied().flatten();
        task.output_sizes =
            task.output_files.iter().map(|file| *sizes.get(file).unwrap_or(&0.0)).collect();
    }
    Ok(tasks)
}

fn dax(text: &str) -> Result<Vec<Recorded>, (u32, String)> {
    type Fault = Box<dyn std::error::Error>;
    let (mut reader, mut tasks, mut edges) =
        (quick_xml::Reader::from_str(text), Vec::<Recorded>::new(), Vec::new());
    let (mut child, mut is_closed) = (String::new(), false);
    let mut take = |tag: &BytesStart| -> Result<(), Fault> {
        let get = |name: &str| -> Result<Option<String>, Fault> {
            Ok(tag
                .try_get_attribute(name)?
                .map(|found| found.unescape_value())
                .transpose()?
                .map(Into::into))
        };
        let number = |name: &str| -> Result<Option<f64>, Fault> {
            Ok(get(name)?
                .map(|text| {
                    text.trim()
                        .parse()
                        .map_err(|_| format!("`{name}` is {text:?}, which is no number"))
                })
                .transpose()?)
        };
        match (tag.local_name().as_ref(), tasks.last_mut()) {
            (b"job" | b"dax" | b"dag", _) => {
                let id = Some(get("id")?.ok_or("a job has no `id`")?);
                tasks.push(Recorded {
                    id,
                    runtime_in_seconds: number("runtime")?,
                    ..Recorded::default()
                });
            }
            (b"uses", Some(task)) => {
                let (file, link) = (
                    get("file")?.or(get("name")?).unwrap_or_default(),
                    get("link")?.unwrap_or_default(),
                );
                if link == "output" || link == "inout" {
                    task.output_files.push(file.clone());
                    task.output_sizes.push(number("size")?.unwrap_or(0.0));
                }
                task.input_files.extend((link != "output").then_some(file));
            }
            (b"child", _) => child = get("ref")?.ok_or("a child has no `ref`")?,
            (b"parent", _) => {
                edges.push((get("ref")?.ok_or("a parent has no `ref`")?, child.clone()))
            }
            _ => {}
        }
        Ok(())
    };
    let mut profiled = Vec::new();
    let (mut jobs, mut is_runtime) = (0, false);
    loop {
        let outcome = match reader.read_event() {
            Ok(Event::Eof) if is_closed => break,
            Ok(Event::Eof) => {
                Err("it does not end with `</adag>`, so it is cut short or is no DAX file".into())
            }
            Ok(Event::Start(tag) | Event::Empty(tag)) => {
                jobs += usize::from(matches!(tag.local_name().as_ref(), b"job" | b"dax" | b"dag"));
                is_runtime = tag
                    .try_get_attribute("key")
                    .ok()
                    .flatten()
                    .is_some_and(|key| *key.value == *b"runtime");
                take(&tag)
            }
            Ok(Event::Text(value)) if std::mem::take(&mut is_runtime) && jobs > 0 => {
                profiled.push((jobs - 1, String::from_utf8_lossy(&value).trim().parse().ok()));
                Ok(())
            }
            Ok(Event::End(tag)) => {
                is_closed = tag.local_name().as_ref() == b"adag";
                Ok(())
            }
            Ok(_) => Ok(()),
            Err(error) => Err(error.into()),
        };
        let line = || {
            text.bytes()
                .take(reader.buffer_position() as usize)
                .filter(|byte| *byte == b'\n')
                .count() as u32
                + 1
        };
        outcome.map_err(|error| (line(), error.to_string()))?;
    }
    for (job, seconds) in profiled {
        tasks[job].runtime_in_seconds = tasks[job].runtime_in_seconds.or(seconds);
    }
    let places: HashMap<_, _> =
        tasks.iter().zip(0..).map(|(task, place)| (task.id.clone(), place)).collect();
    for (parent, child) in edges {
        let place: &usize =
            places.get(&Some(child.clone())).ok_or((0, format!("there is no job `{child}`")))?;
        tasks[*place].parents.push(parent);
    }
    Ok(tasks)
}

fn join(tasks: &[Recorded]) -> Result<(Graph, Vec<String>), String> {
    let ids: Vec<&str> =
        tasks.iter().map(|task| task.id.as_deref().unwrap_or(&task.name)).collect();
    let mut places = HashMap::new();
    if let Some((id, _)) =
        ids.iter().zip(0_usize..).find(|(id, place)| places.insert(**id, *place).is_some())
    {
        return Err(format!("two tasks have the id `{id}`"));
    }
    let mut parents = vec![BTreeSet::new(); tasks.len()];
    let mut writers: HashMap<&str, HashMap<usize, f64>> = HashMap::new();
    for (own, task) in tasks.iter().enumerate() {
        let place = |id: &String| {
            places.get(&**id).copied().ok_or_else(|| {
                format!("task `{}` names `{id}`, and there is no such task", ids[own])
            })
        };
        for parent in &task.parents {
            parents[own].insert(place(parent)?);
        }
        for child in &task.children {
            parents[place(child)?].insert(own);
        }
        for (file, size) in task.output_files.iter().zip(&task.output_sizes) {
            writers.entry(file).or_default().insert(own, *size);
        }
    }
    let amounts =
        || tasks.iter().flat_map(|task| task.runtime_in_seconds.iter().chain(&task.output_sizes));
    if !amounts().all(|amount| amount.abs() <= MAX_AMOUNT) {
        return Err(format!("a run time or a size is not a number up to {MAX_AMOUNT:e}"));
    }
    let node = |((task, id), parents): ((&Recorded, &&str), BTreeSet<usize>)| {
        let mut edges: Vec<_> = parents.iter().map(|parent| (*parent, 0.0)).collect();
        for writers in task
            .input_files
            .iter()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .filter_map(|file| writers.get(&**file))
        {
            match writers.len() < parents.len() {
                true => edges.extend(
                    writers
                        .iter()
                        .filter(|edge| parents.contains(edge.0))
                        .map(|(parent, size)| (*parent, size.max(0.0))),
                ),
                false => edges.extend(
                    parents
                        .iter()
                        .filter_map(|parent| Some((*parent, writers.get(parent)?.max(0.0)))),
                ),
            }
        }
        Node {
            id: (*id).into(),
            work: task.runtime_in_seconds.unwrap_or(1.0).max(0.0),
            parents: edges,
            ..Node::default()
        }
    };
    let counts = [
        (
            tasks.iter().filter(|task| task.runtime_in_seconds.is_none()).count(),
            "missing run time",
            "1 s",
        ),
        (amounts().filter(|amount| **amount < 0.0).count(), "negative run time or size", "0"),
    ];
    let warnings = counts.iter().filter(|(count, ..)| *count > 0).map(|(count, what, taken)| {
        format!("a {what} is taken as {taken}, {}", counted(*count, "time"))
    });
    Ok((Graph::new(tasks.iter().zip(&ids).zip(parents).map(node).collect())?, warnings.collect()))
}

/// A line with the numbers of tasks and of machines, and then each task's time on each machine.
/// Without that line it is one row for each task, or Braun's 512 by 16 in one column.
pub fn matrix(source: &Source) -> Result<Instance, Problem> {
    let (text, fault) =
        (source.text()?, |line, cause: String| Problem::new(&source.name, line, cause));
    let (mut values, mut widths) = (Vec::new(), Vec::new());
    for (line, number) in
        text.lines().zip(1..).filter(|(line, _)| !line.trim_start().starts_with('#'))
    {
        let before = values.len();
        for word in line.split([' ', '\t', ',', ';']).filter(|word| !word.is_empty()) {
            let value = word.parse().ok().filter(|value| (0.0..=MAX_AMOUNT).contains(value));
            values.push(value.ok_or_else(|| fault(number, format!("{word:?} is not a time")))?);
        }
        widths.extend(Some(values.len() - before).filter(|width| *width > 0));
    }
    let (first, is_regular) =
        (*widths.first().unwrap_or(&0), widths.windows(2).all(|pair| pair[0] == pair[1]));
    let (skipped, machines) = match values[..first] {
        [tasks, machines, ..]
            if first <= 3
                && tasks * machines == (values.len() - first) as f64
                && machines.fract() == 0.0 =>
        {
            (first, machines as usize)
        }
        [_] if is_regular && values.len() == 512 * 16 => (0, 16),
        [_, _, ..] if is_regular => (0, first),
        _ => {
            return Err(fault(
                0,
                format!(
                    "its first line must give the numbers of tasks and of machines, whose product is that of the {} times after it",
                    values.len() - first
                ),
            ));
        }
    };
    let tasks = (values.len() - skipped) / machines.max(1);
    if !(1..=MAX_PROCESSORS).contains(&machines) || tasks > MAX_TASKS || values.len() > MAX_EDGES {
        return Err(fault(
            0,
            format!(
                "a matrix has up to {MAX_TASKS} tasks, 1 to {MAX_PROCESSORS} machines and {MAX_EDGES} times"
            ),
        ));
    }
    let graph = Graph::new(
        (0..tasks).map(|task| Node { id: task.to_string(), ..Node::default() }).collect(),
    )
    .map_err(|cause| fault(0, cause))?;
    Ok(Instance {
        times: values.split_off(skipped),
        ..Instance::stated(graph, &vec![1.0; machines], 1.0)
    })
}
