//! What a batch script expects of Slurm: its variables, and its features as conditions.

use crate::Peer;
use gridlore_discovery::Trace;
use gridlore_model::job::Script;
use gridlore_scheduler::{Host, Placement, Run};

/// Those of the rank `rank`, all but the index of an array's task.
pub fn variables(
    script: &Script,
    run: &Run,
    hosts: &[Host],
    node_list: &str,
    rank: usize,
    own: &Placement,
) -> Vec<(String, String)> {
    let (id, nodes) = (run.attempt.job.number.to_string(), hosts.len() as u32);

    let (each, spare) = (script.tasks / nodes.max(1), script.tasks % nodes.max(1));
    let blocks =
        [(each + 1, spare), (each, nodes - spare)].into_iter().filter(|(_, nodes)| *nodes > 0);
    let blocks =
        blocks.map(
            |(tasks, nodes)| {
                if nodes > 1 { format!("{tasks}(x{nodes})") } else { tasks.to_string() }
            },
        );
    let (gpus, is_array) = (own.gpus.count_ones(), !script.indexes.is_empty());
    let text = |number: u32| Some(number.to_string());
    let all = [
        ("JOB_ID JOBID", Some(id.clone())),
        ("JOB_NAME", Some(script.name.clone())),
        ("JOB_USER", Some(run.ask.user.account.to_string())),
        ("CLUSTER_NAME", hosts.get(rank).map(|host| host.site.to_string())),
        ("SUBMIT_DIR", Some("/job".into())),
        ("JOB_NODELIST NODELIST", Some(node_list.into())),
        ("JOB_NUM_NODES NNODES", text(nodes)),
        ("NODEID", text(rank as u32)),
        ("PROCID LOCALID", text(0)),
        ("NTASKS NPROCS", text(script.tasks)),
        ("TASKS_PER_NODE", Some(blocks.collect::<Vec<_>>().join(","))),
        ("NTASKS_PER_NODE", text(each).filter(|_| spare == 0)),
        ("CPUS_PER_TASK", script.cores_per_task.and_then(text)),
        ("CPUS_ON_NODE JOB_CPUS_PER_NODE", text(own.cores)),
        ("MEM_PER_NODE", own.memory.map(|bytes| (bytes >> 20).to_string())),
        ("GPUS_ON_NODE GPUS_PER_NODE", text(gpus).filter(|_| gpus > 0)),
        ("ARRAY_JOB_ID", is_array.then_some(id)),
        ("ARRAY_TASK_COUNT", text(script.count()).filter(|_| is_array)),
        ("ARRAY_TASK_MIN", script.indexes.iter().map(|[first, ..]| *first).min().and_then(text)),
        (
            "ARRAY_TASK_MAX",
            script
                .indexes
                .iter()
                .map(|[first, last, step]| last - last.saturating_sub(*first) % step.max(&1))
                .max()
                .and_then(text),
        ),
    ];
    let named = all.into_iter().flat_map(|(names, value)| {
        names.split(' ').filter_map(move |name| Some((format!("SLURM_{name}"), value.clone()?)))
    });
    named.chain([("SLURMD_NODENAME".into(), own.machine.to_string())]).collect()
}

impl Peer {
    /// A condition for each part of a constraint whose features are terms, and a note on each other.
    pub(crate) async fn constraints(
        &self,
        features: Vec<Vec<String>>,
    ) -> (Vec<String>, Vec<String>) {
        let (mut conditions, mut notes) = (Vec::new(), Vec::new());
        for any in features {
            let mut known = Vec::new();
            for feature in &any {
                if feature.eq_ignore_ascii_case("gpu") {
                    known.push("gpus >= 1".into());
                    continue;
                }
                let word = serde_json::Value::from(feature.as_str());
                let forms = [
                    format!("gpu is {word}"),
                    format!("cpu is {word}"),
                    format!("network is {word}"),
                    format!("cpu has {word}"),
                    word.to_string(),
                ];
                let tries = forms.map(async |form| {
                    self.resolve(&form, &mut Trace::default()).await.ok().map(|_| form)
                });
                known.extend(futures::future::join_all(tries).await.into_iter().flatten().next());
            }
            match known.is_empty() {
                true => notes.push(format!(
                    "the constraint `{}` is no term in this federation, and is ignored",
                    any.join("|")
                )),
                false => conditions.push(known.join(" or ")),
            }
        }
        (conditions, notes)
    }
}
