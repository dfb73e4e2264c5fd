//! The search for groups, against trying every assignment of machines.

use fastrand::Rng;
use gridlore_discovery::groups::{Needs, Problem, Solution};
use gridlore_model::{
    Expr, Op, Part, PartKind, Shape, SiteName, Term, Test, Thing, Value,
    request::Bounds,
    term::gl,
    topology::{Link, Place, Quality, Topology},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

const SITES: usize = 4;

struct Machine {
    site: usize,
    /// How many A100s, and how many T4s.
    gpus: [u32; 2],
    ethernet: Option<f64>,
    /// The fabric and the rate.
    infiniband: Option<(u8, f64)>,
}

/// `links[a][b]` is what site `a` states of its link to `b`: bandwidth and latency.
type Links = [[Option<(f64, f64)>; SITES]; SITES];

fn site(index: usize) -> SiteName {
    format!("s{index}").parse().unwrap()
}

fn model(index: usize) -> Term {
    Term::common(["A100", "T4"][index])
}

fn shape(index: usize, machine: &Machine) -> Shape {
    let part = |kind, count, class: Term, values| Part {
        kind,
        count,
        thing: Arc::new(Thing {
            classes: vec![class.clone()],
            exact: vec![class],
            values,
            ..Thing::default()
        }),
    };
    let rate = |rate| (gl::BANDWIDTH, Value::Number(rate));
    let gpus = (0..2)
        .filter(|kind| machine.gpus[*kind] > 0)
        .map(|kind| part(PartKind::Gpu, machine.gpus[kind], model(kind), vec![]));
    let ethernet =
        machine.ethernet.map(|speed| part(PartKind::Network, 1, gl::ETHERNET, vec![rate(speed)]));
    let fabric = |fabric: u8| {
        (gl::FABRIC, Value::Term(Term::of_site(&site(machine.site), &format!("ib{fabric}"))))
    };
    let infiniband = machine.infiniband.map(|(on, speed)| {
        part(PartKind::Network, 1, Term::common("InfiniBand"), vec![rate(speed), fabric(on)])
    });
    Shape {
        parts: gpus.chain(ethernet).chain(infiniband).collect(),
        names: vec![index.to_string().into()],
        ..Shape::default()
    }
}

/// The latency that peers would measure.
fn measured(a: usize, b: usize) -> f64 {
    (a + b) as f64
}

/// The bandwidth and latency of every path between two sites.
fn paths(links: &Links, visited: &[usize], to: usize) -> Vec<(f64, f64)> {
    let from = visited[visited.len() - 1];
    let mut found = Vec::new();
    for next in (0..SITES).filter(|next| !visited.contains(next)) {
        let step = match (links[from][next], links[next][from]) {
            (Some(a), Some(b)) => (a.0.min(b.0), a.1.max(b.1)),
            (Some(only), None) | (None, Some(only)) if visited.len() == 1 && next == to => only,
            _ => continue,
        };
        let rest = if next == to {
            vec![(f64::MAX, 0.0)]
        } else {
            paths(links, &[visited, &[next]].concat(), to)
        };
        found.extend(rest.into_iter().map(|rest| (step.0.min(rest.0), step.1 + rest.1)));
    }
    found
}

fn can_talk(
    a: &Machine,
    b: &Machine,
    links: &Links,
    Bounds { bandwidth, latency }: Bounds,
) -> bool {
    let is_fast =
        |rate: Option<f64>| bandwidth.is_none_or(|asked| rate.is_some_and(|rate| rate >= asked));
    let over_ethernet = is_fast(a.ethernet) && is_fast(b.ethernet);
    if a.site == b.site {
        return over_ethernet
            || a.infiniband
                .zip(b.infiniband)
                .is_some_and(|(x, y)| x.0 == y.0 && is_fast(Some(x.1.min(y.1))));
    }
    let mut paths = paths(links, &[a.site], b.site);
    if paths.is_empty() && bandwidth.is_none() {
        paths.push((0.0, measured(a.site, b.site)));
    }
    over_ethernet
        && paths
            .iter()
            .any(|path| is_fast(Some(path.0)) && latency.is_none_or(|most| path.1 <= most))
}

#[test]
fn the_search_agrees_with_brute_force() {
    let mut outcomes = [0; 2];
    for seed in 0..1500 {
        let random = &mut Rng::with_seed(seed);
        let rate = |random: &mut Rng| f64::from(random.u8(1..4));
        let machine = |_| Machine {
            site: random.usize(..SITES).min(random.usize(..SITES + 1)),
            gpus: [random.u32(..3), random.u32(..3)],
            ethernet: (random.u8(..6) > 0).then(|| rate(random)),
            infiniband: random.bool().then(|| (random.u8(..2), rate(random))),
        };
        let machines: Vec<Machine> = (0..9).map(machine).collect();
        let links: Links = std::array::from_fn(|a| {
            std::array::from_fn(|b| (a != b && random.bool()).then(|| (rate(random), rate(random))))
        });
        // Each group wants so many machines with so many GPUs of one kind.
        let groups: Vec<(u32, u32, usize)> = (0..random.usize(1..4))
            .map(|_| (random.u32(1..4), random.u32(1..3), random.usize(..2)))
            .collect();
        let mut bounds = vec![vec![Bounds::default(); groups.len()]; groups.len()];
        for (a, b) in (0..groups.len()).flat_map(|a| (0..=a).map(move |b| (a, b))) {
            bounds[a][b] = Bounds {
                bandwidth: (random.u8(..3) == 0).then(|| rate(random)),
                latency: (random.u8(..3) == 0).then(|| f64::from(random.u8(..5))),
            };
            bounds[b][a] = bounds[a][b];
        }

        let may_join = |chosen: &[(usize, usize)], machine: usize, group: usize| {
            machines[machine].gpus[groups[group].2] >= groups[group].1
                && chosen.iter().all(|(other, its)| {
                    *other != machine
                        && can_talk(
                            &machines[machine],
                            &machines[*other],
                            &links,
                            bounds[group][*its],
                        )
                })
        };
        let seats: Vec<usize> = groups
            .iter()
            .enumerate()
            .flat_map(|(group, (size, ..))| vec![group; *size as usize])
            .collect();
        let mut partial = vec![Vec::new()];
        let exists = std::iter::from_fn(|| {
            let chosen: Vec<(usize, usize)> = partial.pop()?;
            let Some(&group) = seats.get(chosen.len()) else { return Some(true) };
            let first =
                chosen.last().filter(|(_, its)| *its == group).map_or(0, |(last, _)| last + 1);
            partial.extend(
                (first..machines.len())
                    .filter(|machine| may_join(&chosen, *machine, group))
                    .map(|machine| [&chosen[..], &[(machine, group)]].concat()),
            );
            Some(false)
        })
        .any(|is_whole| is_whole);

        let filter = |(size, count, kind): &(u32, u32, usize)| {
            (
                Expr::all([
                    Expr::Test(Test::Gpus(Op::Ge, *count)),
                    Expr::part(PartKind::Gpu, Expr::is(model(*kind))),
                ]),
                *size,
            )
        };
        let needs = Needs { groups: groups.iter().map(filter).collect(), bounds: bounds.clone() };
        let supply = |at: usize| {
            let shapes: Vec<Shape> = machines
                .iter()
                .enumerate()
                .filter(|(_, machine)| machine.site == at)
                .map(|(index, machine)| shape(index, machine))
                .collect();
            (site(at), needs.supply(&site(at), &shapes).unwrap())
        };
        let topology = |from: usize| {
            let link = |to: usize| {
                links[from][to].map(|(bandwidth, latency)| Link {
                    from: Place::Site(site(from)),
                    to: Place::Site(site(to)),
                    quality: Quality { bandwidth: Some(bandwidth), latency: Some(latency) },
                })
            };
            (site(from), Topology { links: (0..SITES).filter_map(link).collect(), places: vec![] })
        };
        let mut problem = Problem::new(
            needs.clone(),
            (0..SITES).map(supply).collect(),
            (0..SITES).map(topology).collect::<BTreeMap<_, _>>(),
        );
        let (number, mut probed) =
            (|site: &SiteName| site.as_str()[1..].parse().unwrap(), BTreeSet::new());
        let solution = loop {
            match problem.solve(Instant::now() + Duration::from_secs(3600)) {
                Solution::IfMeasured(pairs) => pairs.into_iter().for_each(|(a, b)| {
                    problem.measured(&a, &b, measured(number(&a), number(&b)));
                    assert!(probed.insert((a, b)), "seed {seed}: a pair is measured twice");
                }),
                solution => break solution,
            }
        };

        assert_eq!(matches!(solution, Solution::Found(_)), exists, "seed {seed}: {solution:?}");
        outcomes[usize::from(exists)] += 1;
        if let Solution::Found(found) = solution {
            let mut chosen = Vec::new();
            for (group, name) in found.iter().enumerate().flat_map(|(group, shapes)| {
                shapes
                    .iter()
                    .flat_map(move |(_, shape)| shape.names.iter().map(move |name| (group, name)))
            }) {
                assert!(
                    may_join(&chosen, name.parse().unwrap(), group),
                    "seed {seed}: machine {name} does not fit"
                );
                chosen.push((name.parse().unwrap(), group));
            }
            assert_eq!(
                chosen.iter().map(|(_, group)| *group).collect::<Vec<_>>(),
                seats,
                "seed {seed}"
            );
        }
    }
    assert!(outcomes.iter().all(|count| *count > 400), "{outcomes:?}");
}
