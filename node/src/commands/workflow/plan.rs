//! `workflow plan`.

use crate::{
    arguments::WorkflowPlan,
    commands::{create, one_file},
    console::{Console, Exit},
    show::{gantt, table::Table},
};
use gridlore_model::{job::DEFAULT_TIME_LIMIT, money::Credits, text::counted};
use gridlore_service::{Client, Context, Error, Folder, Result, api::Survey};
use gridlore_workflow::{Instance, MAX_PROCESSORS, Needs, Slot, USUAL_BANDWIDTH, file, recorded};
use serde_json::{Value, json};
use std::io::Write;

/// With the names of its sites, if they are the federation's.
fn instance(
    console: &Console,
    folder: &dyn Fn() -> Result<Folder>,
    options: &WorkflowPlan,
) -> Result<(Instance, Vec<String>)> {
    let Some(path) = &options.file else {
        return Ok((
            recorded::matrix(&one_file(&options.etc.clone().unwrap_or_default(), "a matrix")?)?,
            Vec::new(),
        ));
    };
    let source = one_file(path, "a workflow")?;
    let (graph, kinds, bandwidth) = if recorded::is_recorded(&source.text()?) {
        let (graph, warnings) = recorded::graph(&source)?;
        console.warn(&warnings);
        let (may_span, resources, image, data) = Default::default();
        let needs = Needs {
            groups: vec![(None, 1)],
            may_span,
            resources,
            limit: DEFAULT_TIME_LIMIT,
            image,
            data,
        };
        let kinds = vec![(needs, graph.nodes[0].id.clone(), 1)];
        (graph, kinds, USUAL_BANDWIDTH)
    } else {
        let workflow = file::read(&source)?;
        console.warn(&Vec::from_iter(super::check_inputs(&workflow, path).err()));
        (workflow.graph().map_err(Error::bad_input)?, workflow.kinds(), workflow.bandwidth)
    };
    let bandwidth = options.bandwidth.unwrap_or(bandwidth);
    if options.speeds.len() > MAX_PROCESSORS {
        return Err(Error::bad_input(format!(
            "--speeds names at most {MAX_PROCESSORS} processors"
        )));
    } else if !options.speeds.is_empty() {
        return Ok((Instance::stated(graph, &options.speeds, bandwidth), Vec::new()));
    }
    let surveyed =
        Client::new(&folder()?).call(Survey(kinds)).map_err(|error| match error.kind {
            gridlore_service::ErrorKind::BadInput => error,
            kind => Error::new(kind, format!("{error}; --speeds plans without a federation")),
        })?;
    Ok((
        Instance::on_sites(graph, &surveyed.0, bandwidth),
        surveyed.0.sites.iter().map(|site| site.name.to_string()).collect(),
    ))
}

pub fn run(
    console: &Console,
    folder: &dyn Fn() -> Result<Folder>,
    options: &WorkflowPlan,
) -> Result<Exit> {
    let (mut instance, sites) = instance(console, folder, options)?;
    let chart = create(options.gantt.as_deref())?;
    (instance.deadline, instance.budget) = (
        options.goals.deadline.map(|time| time.as_secs_f64()),
        options.goals.budget.map(Credits::number),
    );
    let (plan, bound) =
        (instance.plan(options.algorithm, options.seed, options.effort), instance.lower_bound());
    let site = |processor: usize| sites.get(instance.processors[processor].site);
    let label =
        |processor: usize| site(processor).cloned().unwrap_or(format!("processor {processor}"));
    let tasks = || instance.graph.nodes.iter().map(|node| &*node.id).zip(&plan.slots);
    if let Some(mut chart) = chart {
        chart
            .write_all(gantt::svg(&tasks().collect::<Vec<_>>(), label).as_bytes())
            .doing("write the chart")?;
    }
    let misses = [
        (instance.deadline.is_some_and(|deadline| deadline < plan.makespan), "misses the deadline"),
        (instance.budget.is_some_and(|budget| budget < plan.cost), "is over the budget"),
    ];
    console.warn(
        &misses
            .iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, what)| format!("the plan {what}"))
            .collect::<Vec<_>>(),
    );
    let task = |(id, Slot { processor, start, end }): (&str, &Slot)| {
        let id = id
            .parse::<u64>()
            .ok()
            .filter(|_| options.etc.is_some())
            .map_or(Value::from(id), Value::from);
        json!({ "id": id, "processor": processor, "site": site(*processor), "start": start, "end": end })
    };
    let text = || {
        let (mut table, mut rows) = (
            Table::new(&["WHERE", ">TASKS", ">BUSY", ">ENDS"]),
            std::collections::BTreeMap::<_, (usize, usize, f64, f64)>::new(),
        );
        for Slot { processor, start, end } in &plan.slots {
            let row = rows.entry(instance.processors[*processor].site).or_default();
            *row = (*processor, row.1 + 1, row.2 + end - start, row.3.max(*end));
        }
        rows.into_values().for_each(|(processor, tasks, busy, end)| {
            table.row(vec![
                label(processor),
                tasks.to_string(),
                format!("{busy:.1} s"),
                format!("{end:.1} s"),
            ])
        });
        let cost = (plan.cost > 0.0).then(|| {
            format!(", and cost {} credits", Credits::new(plan.cost).unwrap_or(Credits::UNLIMITED))
        });
        format!(
            "{}{} would take {:.3} s{}. No plan takes less than {bound:.3} s.",
            table.render(),
            counted(plan.slots.len(), "task"),
            plan.makespan,
            cost.unwrap_or_default()
        )
    };
    console.result(|| json!({ "makespan": plan.makespan, "lower_bound": bound, "cost": plan.cost, "tasks": tasks().map(task).collect::<Value>() }), text);
    Ok(Exit::SUCCESS)
}
