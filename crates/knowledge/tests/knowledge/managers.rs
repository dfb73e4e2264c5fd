//! What cluster managers print, and the scripts that their users write.

use crate::{Federation, build, real_data};
use gridlore_formats::{Source, collect, sbatch};

/// Machines, cores, GPUs and MiB in all.
fn totals(path: &str) -> Option<Result<[u64; 4], String>> {
    let base = collect(&[real_data(path)?]).and_then(|sources| build(&sources));
    Some(base.map_err(|problem| problem.to_string()).map(|base| {
        assert!(
            base.warnings.iter().all(|warning| !warning.cause.contains("contradiction")),
            "{path}"
        );
        let sum = |of: fn(&gridlore_model::Shape) -> u64| {
            base.shapes.iter().map(|shape| of(shape) * shape.names.len() as u64).sum::<u64>()
        };
        [
            sum(|_| 1),
            sum(|shape| shape.cores.unwrap_or(0).into()),
            sum(|shape| shape.gpus().into()),
            sum(|shape| shape.memory.unwrap_or(0)) >> 20,
        ]
    }))
}

#[test]
fn real_inventories_give_their_machines() {
    for (path, expected) in [
        ("slurm-conf/diku", [26, 1184, 79, 3_585_000]),
        ("slurm-conf/epcc-cirrus", [407, 14_880, 152, 112_455_608]),
        ("slurm-conf/griz", [1, 8, 0, 128_000]),
        ("slurm-conf/include-abs", [4, 32, 0, 0]),
        ("slurm-conf/nstda-tara", [10, 48, 0, 7168]),
        ("slurm-conf/pal", [4, 212, 13, 643_848]),
        ("slurm-conf/shine", [5, 260, 38, 0]),
        ("slurm-conf/ub-ccr", [974, 18_736, 68, 113_432_000]),
        ("manager-dumps/glue2/stampede.json", [6424, 103_040, 0, 0]),
        ("manager-dumps/htcondor/glideins.xml", [3, 6, 0, 15_000]),
        ("manager-dumps/htcondor/partitionable.ads", [1, 8, 0, 15_940]),
        ("manager-dumps/htcondor/pool-23.9.json", [1, 32, 0, 64_000]),
        ("manager-dumps/htcondor/static-4slot.ads", [1, 4, 0, 15_940]),
        ("manager-dumps/kubernetes/eks-gpu.json.gz", [16, 1520, 128, 11_777_687]),
        ("manager-dumps/kubernetes/eks-nfd-mixed.json.gz", [25, 111, 3, 379_387]),
        ("manager-dumps/kubernetes/gke-gpu.json.gz", [4, 60, 32, 446_585]),
        ("manager-dumps/pbs/pbsnodes-ral.txt.gz", [829, 7872, 0, 21_119_736]),
        ("manager-dumps/slurm/rest-nodes-25.11.json", [8, 384, 16, 2_621_440]),
        ("manager-dumps/slurm/scontrol-mila.txt", [5, 400, 40, 1_933_095]),
        ("manager-dumps/slurm/scontrol-oneline-2015.txt", [21, 416, 0, 929]),
        ("manager-dumps/slurm/scontrol-oneline-25.11.txt", [7, 224, 0, 111_069]),
        ("manager-dumps/slurm/sinfo-22.05.json", [4, 32, 16, 256_000]),
        ("manager-dumps/slurm/sinfo-old.json", [4, 256, 0, 2_000_000]),
        ("node-probes/hwloc/dgx-gb10.xml", [1, 20, 0, 122_566]),
        ("node-probes/hwloc/dgx2.xml", [1, 4, 16, 1_546_833]),
        ("node-probes/hwloc/epyc-7763.xml", [1, 128, 0, 0]),
        ("node-probes/hwloc/llnl-corona-amdgpu.xml", [1, 48, 8, 257_466]),
        ("node-probes/hwloc/llnl-lassen.xml", [1, 40, 4, 261_561]),
        ("node-probes/hwloc/xeon-6230.xml", [1, 40, 0, 0]),
    ] {
        let Some(found) = totals(path) else { return };
        assert_eq!(found, Ok(expected), "{path}");
    }
}

#[test]
fn a_file_that_describes_no_machines_says_what_is_wrong() {
    for (path, said) in [
        ("slurm-conf/hotep", "slurm.conf:141: 100 nodes have only 2 of NodeAddr"),
        ("manager-dumps/glue2/example-compute.ldif", "TotalInstances"),
        ("manager-dumps/glue2/infn-bologna.ldif", "no GLUE2ExecutionEnvironment"),
        ("manager-dumps/slurm/rest-partitions-25.11.json", "scontrol show node"),
        ("manager-dumps/slurm/sinfo-gres-osc.txt.gz", "scontrol show node"),
    ] {
        let Some(found) = totals(path) else { return };
        assert!(found.as_ref().is_err_and(|message| message.contains(said)), "{path}: {found:?}");
    }
}

#[test]
fn feature_tags_are_terms_of_the_site_under_the_common_ones() {
    let text = "NodeName=DEFAULT Sockets=2 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=1024\r\n\
        nodename=n[1-2] Feature=skylake,quiet \\\r\n Gres=gpu:a100:2\r\nNodeName=m CPUs=8\r\n";
    let site = Federation::new(&[("a", vec![Source::new("anything", text)])]);
    for query in ["a:quiet", "cpu is Intel", "gpus = 2 and gpu is Ampere", "cores = 16"] {
        assert_eq!(site.find(query), "n1 n2", "{query}");
    }
}

#[test]
fn real_scripts_ask_for_what_slurm_would_give_them() {
    // Machines, and of each cores, MiB and GPUs; then minutes and tasks. 0 is left open.
    for (name, expected) in [
        ("array-step", [1, 1, 0, 0, 15, 34]),
        ("array-throttle", [1, 1, 8192, 1, 0, 10]),
        ("begin", [1, 19, 38_000, 0, 0, 0]),
        ("constraint-bracket", [4, 28, 0, 0, 60, 0]),
        ("constraint-or", [1, 1, 2048, 0, 2880, 3]),
        ("exclude-hostlist", [2, 1, 0, 0, 10, 0]),
        ("gpus-per-task", [1, 8, 49_152, 1, 1440, 0]),
        ("gres-multi", [1, 6, 10_240, 1, 2880, 0]),
        ("mem-lower-gb", [1, 18, 122_880, 1, 240, 4]),
        ("mem-per-gpu", [1, 1, 32_768, 1, 0, 0]),
        ("mpi-exclusive", [64, 1, 0, 0, 9, 0]),
        ("multi-partition", [1, 1, 4096, 0, 600, 0]),
        ("short-glued", [1, 1, 0, 0, 15, 0]),
        ("switches", [1, 80, 0, 8, 10, 0]),
        ("time-d-h-m", [1, 1, 8000, 0, 5760, 0]),
        ("time-days-hours", [1, 2, 0, 0, 2880, 0]),
        ("time-min-sec", [1, 1, 10_000, 0, 300, 0]),
    ] {
        let Some(path) = real_data(&format!("sbatch/{name}.sbatch")) else { return };
        let batch = sbatch::read(&collect(&[path]).unwrap()[0]).unwrap();
        let (each, minutes) =
            (batch.resources, batch.limit.unwrap_or_default().as_secs() as u32 / 60);
        let mib = (each.memory.unwrap_or(0) >> 20) as u32;
        assert_eq!(
            [
                batch.machines.unwrap_or(1),
                each.cores.unwrap(),
                mib,
                each.gpus,
                minutes,
                batch.script.count()
            ],
            expected,
            "{name}"
        );
        batch
            .conditions
            .iter()
            .for_each(|condition| _ = Federation::of_csv("name\nn").find(condition));
    }
}
