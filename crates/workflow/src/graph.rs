//! What a planner knows of tasks.

use gridlore_model::text::some_of;

pub const MAX_TASKS: usize = 100_000;
pub const MAX_EDGES: usize = 2_000_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub id: String,
    /// Seconds at a speed of 1.
    pub work: f64,
    /// With the bytes that it reads from each.
    pub parents: Vec<(usize, f64)>,
    /// What it reads that is not made in this graph: the site that has it, its bytes, and from when.
    pub given: Vec<(usize, f64, f64)>,
    /// Its row of [`crate::Instance::rates`].
    pub kind: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub children: Vec<Vec<(usize, f64)>>,
    /// Parents come before their children.
    pub order: Vec<usize>,
}

impl Graph {
    /// Refuses a cycle, naming its tasks.
    pub fn new(mut nodes: Vec<Node>) -> Result<Self, String> {
        if !(1..=MAX_TASKS).contains(&nodes.len()) {
            return Err(format!("a workflow has 1 to {MAX_TASKS} tasks"));
        } else if nodes.iter().map(|node| node.parents.len()).sum::<usize>() > MAX_EDGES {
            return Err(format!("a workflow has at most {MAX_EDGES} dependencies"));
        }
        let mut children = vec![Vec::new(); nodes.len()];
        for (task, node) in nodes.iter_mut().enumerate() {
            node.parents.sort_by_key(|(parent, _)| *parent);
            let alike = node.parents.chunk_by(|a, b| a.0 == b.0);
            node.parents =
                alike.map(|all| (all[0].0, all.iter().map(|edge| edge.1).sum())).collect();
            node.parents.iter().for_each(|(parent, bytes)| children[*parent].push((task, *bytes)));
        }
        let mut lacking: Vec<usize> = nodes.iter().map(|node| node.parents.len()).collect();
        let (mut order, mut done): (Vec<usize>, _) =
            ((0..nodes.len()).filter(|task| lacking[*task] == 0).collect(), 0);
        while let Some(&task) = order.get(done) {
            done += 1;
            for (child, _) in &children[task] {
                lacking[*child] -= 1;
                order.extend((lacking[*child] == 0).then_some(*child));
            }
        }
        let Some(stuck) = lacking.iter().position(|count| *count > 0) else {
            return Ok(Self { nodes, children, order });
        };
        let back = |task: &usize| {
            nodes[*task].parents.iter().map(|edge| edge.0).find(|parent| lacking[*parent] > 0)
        };
        let first = std::iter::successors(Some(stuck), back).nth(nodes.len()).unwrap_or(stuck);
        let rest = std::iter::successors(back(&first), back).take_while(|task| *task != first);
        let names = [first].into_iter().chain(rest).map(|task| format!("`{}`", nodes[task].id));
        Err(format!("these tasks wait for each other in a cycle: {}", some_of(names, 8)))
    }

    pub fn size(&self) -> usize {
        self.nodes.len() + self.children.iter().map(Vec::len).sum::<usize>()
    }
}
