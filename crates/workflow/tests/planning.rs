//! Plans against published figures, and against a check that shares nothing with the planners.

use gridlore_formats::{Source, collect};
use gridlore_workflow::{Algorithm, Graph, Instance, Node, Plan, SiteOffer, Terrain, recorded};
use serde_json::Value;
use std::{collections::HashMap, path::PathBuf};

const SPEEDS: [f64; 8] = [1.0, 1.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0];

fn data(folder: &str) -> Vec<Source> {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR"))
        .join("../../../shared/data/workflows")
        .join(folder);
    let Ok(files) = std::fs::read_dir(&path) else {
        assert!(std::env::var_os("CI").is_none(), "{} is missing", path.display());
        eprintln!("skipped: {} is missing", path.display());
        return Vec::new();
    };
    collect(&files.map(|file| file.unwrap().path()).collect::<Vec<_>>()).unwrap()
}

fn assert_apart(plan: &Plan) {
    let mut slots = plan.slots.clone();
    slots.sort_by(|a, b| {
        (a.processor, a.start, a.end).partial_cmp(&(b.processor, b.start, b.end)).unwrap()
    });
    assert!(
        slots
            .windows(2)
            .all(|pair| pair[0].processor != pair[1].processor || pair[0].end <= pair[1].start)
    );
    assert_eq!(plan.makespan, slots.iter().map(|slot| slot.end).fold(0.0, f64::max));
}

/// Reads the file again, by itself.
fn assert_valid(source: &Source, plan: &Plan, bytes_a_second: f64) {
    let file: Value = serde_json::from_slice(&source.bytes).unwrap();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let table = |part: &Value, key: &str| -> HashMap<String, f64> {
        list(part).iter().map(|row| (row["id"].to_string(), row[key].as_f64().unwrap())).collect()
    };
    let (specification, execution) =
        (&file["workflow"]["specification"], &file["workflow"]["execution"]);
    let (sizes, times) = (
        table(&specification["files"], "sizeInBytes"),
        table(&execution["tasks"], "runtimeInSeconds"),
    );
    let tasks = list(&specification["tasks"]);
    let by_id: HashMap<_, _> = tasks
        .iter()
        .zip(&plan.slots)
        .map(|(task, slot)| (task["id"].to_string(), (task, slot)))
        .collect();
    assert_eq!(by_id.len(), tasks.len());
    for (id, (task, slot)) in &by_id {
        assert!(
            slot.start >= 0.0
                && (slot.end - slot.start - times[id] / SPEEDS[slot.processor]).abs() < 1e-6
        );
        for (parent, before) in
            list(&task["parents"]).iter().map(|parent| by_id[&parent.to_string()])
        {
            let moved = list(&parent["outputFiles"]).into_iter().filter(|file| {
                before.processor != slot.processor
                    && task["inputFiles"].as_array().unwrap().contains(file)
            });
            let bytes: f64 = moved.map(|file| sizes[&file.to_string()]).sum();
            assert!(
                before.end + bytes / bytes_a_second <= slot.start + 1e-6,
                "{id} in {}",
                source.name
            );
        }
    }
    assert_apart(plan);
}

#[test]
fn on_brauns_matrices_min_min_gives_the_published_makespans_and_grasp_nears_the_bounds() {
    let published = [
        (Some(8_460_675.003), 7_346_524.2),
        (None, 152_700.4),
        (None, 238_138.1),
        (Some(5441.428), 5132.8),
        (Some(3_513_919.281), 2_909_326.6),
        (None, 73_057.9),
        (None, 101_063.4),
        (Some(2785.645), 2529.0),
    ];
    let mut excess = 0.0;
    for (source, (makespan, bound)) in data("etc").iter().zip(published) {
        let instance = recorded::matrix(source).unwrap();
        let [min_min, grasp] =
            [Algorithm::MinMin, Algorithm::Grasp].map(|algorithm| instance.plan(algorithm, 0, 0.1));
        assert!(
            makespan.is_none_or(|makespan: f64| (min_min.makespan - makespan).abs() < 0.002),
            "{}",
            min_min.makespan
        );
        assert!(
            (0.99 * bound..1.0001 * bound).contains(&instance.lower_bound())
                && grasp.makespan >= bound
        );
        assert_apart(&grasp);
        excess += (grasp.makespan / bound - 1.0) / 8.0;
    }
    assert!(excess <= 0.025, "{excess}");
}

#[test]
fn plans_of_recorded_workflows_are_valid_and_grasp_is_never_worse_and_a_tenth_better_on_small_ones()
{
    let mut gains = Vec::new();
    for source in data("wfformat") {
        for rate in [10e6 / 8.0, 100e6 / 8.0] {
            let instance = Instance::stated(recorded::graph(&source).unwrap().0, &SPEEDS, rate);
            let counts = instance.graph.nodes.len() < 70
                && rate < 2e6
                && !["hello", "sarek"].iter().any(|name| source.name.starts_with(name));
            let plans = [Algorithm::Grasp, Algorithm::Heft, Algorithm::MinMin]
                .map(|algorithm| instance.plan(algorithm, 0, if counts { 1.0 } else { 0.02 }));
            plans.iter().for_each(|plan| assert_valid(&source, plan, rate));
            let [grasp, heft, min_min] = plans.map(|plan| plan.makespan);
            assert!(
                instance.lower_bound() <= grasp + 1e-6 && grasp <= heft.min(min_min),
                "{}",
                source.name
            );
            gains.extend(counts.then(|| (grasp / heft).ln() / 6.0));
        }
    }
    assert!(
        gains.is_empty() || (gains.len() == 6 && gains.iter().sum::<f64>().exp() <= 0.9),
        "{gains:?}"
    );
}

#[test]
fn dax_files_are_read_whole_and_their_flaws_are_named() {
    let read: Vec<_> = data("dax")
        .iter()
        .map(|source| recorded::graph(source).unwrap())
        .map(|(graph, warnings)| (graph.nodes.len(), warnings.len()))
        .collect();
    assert!(
        read.is_empty()
            || read == [(100, 0), (997, 1), (10, 0), (30, 0), (1000, 0), (25, 0), (39, 1)],
        "{read:?}"
    );
    let job = |id: &str, link: &str| {
        format!(
            r#"<job id="{id}"><profile key="runtime">2</profile><uses name="f" link="{link}" size="8"/></job>"#
        )
    };
    let text = format!(
        r#"<adag>{}{}<child ref="b"><parent ref="a"/></child></adag>"#,
        job("a", "output"),
        job("b", "input")
    );
    let read = |text: &str| {
        recorded::graph(&Source::new("x", text))
            .map(|(graph, _)| graph.nodes[1].clone())
            .map_err(|problem| problem.cause)
    };
    assert_eq!(
        read(&text),
        Ok(Node { id: "b".into(), work: 2.0, parents: vec![(0, 8.0)], ..Node::default() })
    );
    assert!(read(&text[..text.len() - 7]).unwrap_err().contains("cut short"));
    assert!(read(&text.replace(r#"ref="a""#, r#"ref="b""#)).unwrap_err().contains("cycle: `b`"));
}

#[test]
fn a_plan_keeps_to_its_budget_saves_within_its_deadline_and_avoids_queues_and_unfit_sites() {
    let plan = |deadline, budget, wait| {
        let nodes =
            (0..8).map(|task| Node { work: 10.0, kind: usize::from(task == 0), ..Node::default() });
        let site = |name: &str, slots, wait| SiteOffer {
            name: name.parse().unwrap(),
            slots,
            wait,
            speed: 1.0,
        };
        let terrain = Terrain {
            sites: vec![site("cheap", 1, 0.0), site("dear", 8, wait)],
            rates: vec![vec![Some(1.0), Some(2.0)], vec![Some(1.0), None]],
        };
        let instance = Instance {
            deadline,
            budget,
            ..Instance::on_sites(Graph::new(nodes.collect()).unwrap(), &terrain, 1.0)
        };
        let plan = instance.plan(Algorithm::Grasp, 7, 1.0);
        assert_eq!((plan.slots[0].processor, &plan), (0, &instance.plan(Algorithm::Grasp, 7, 1.0)));
        (plan.makespan, plan.cost)
    };
    assert_eq!(plan(None, None, 0.0), (10.0, 150.0));
    assert_eq!(plan(None, Some(100.0), 0.0), (60.0, 100.0));
    assert_eq!(plan(Some(45.0), None, 0.0), (40.0, 120.0));
    assert_eq!(plan(None, None, 500.0), (80.0, 80.0));
}
