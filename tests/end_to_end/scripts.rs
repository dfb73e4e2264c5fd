//! Batch scripts.

use crate::support::Testnet;

#[test]
fn a_script_gets_what_its_directives_ask_for_and_slurms_variables() {
    let net = Testnet::up(
        &[("a/m.csv", "name,cores,memory,gpus,gpu\nc1,8,32GiB,0,\ng[1-2],8,32GiB,2,A100\n")],
        &[],
    );
    let site = net.site("a");
    let run = |text: &str, more: &[&str]| {
        site.run(&[&["run", &net.file("job.sbatch", text)], more].concat())
    };
    let ran = run(
        "#!/bin/sh\r\n#SBATCH -J demo -c 3 --mem=2G -p big\r\n#SBATCH --gres=gpu:a100:1\r\necho $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURMD_NODENAME $1\r\n",
        &["word"],
    );
    assert!(ran.err.contains("--partition"), "{ran:?}");
    assert_eq!(ran.ok(), "demo 3 2048 g1 word");

    let sorted = |text: String| {
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort_unstable();
        lines.join(" ")
    };
    assert_eq!(sorted(run("#!/bin/sh\n#SBATCH --array=1-7:3,9%2\necho $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_MAX\n", &[]).ok()), "1/9 4/9 7/9 9/9");
    let wide = "#!/bin/sh\n#SBATCH -N 2 -n 3 -C ampere\nsrun sh -c 'echo $SLURM_PROCID:$SLURMD_NODENAME'\n";
    assert_eq!(sorted(run(wide, &[]).ok()), "0:g1 1:g1 2:g2");
    assert_eq!(run("#!/bin/sh\n#SBATCH -x g[1-2]\necho $SLURM_JOB_NODELIST\n", &[]).ok(), "c1");
    run("#!/bin/sh\n#SBATCH --dependency=afterok:1\n", &[])
        .fails(2, "job.sbatch:2: --dependency cannot be honoured");
    assert_eq!(run("#!/bin/bash -l\nsrun echo $SLURM_NNODES\n", &[]).ok(), "1");
    assert_eq!(run("#!/bin/sh\n#SBATCH -N 3\necho $SLURM_NNODES\n", &[]).ok(), "3");
    let failed = run(
        "#!/bin/sh\n#SBATCH -a 1-5:2\necho $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 3 ]\n",
        &["--json"],
    )
    .json();
    assert_eq!(failed["failed_tasks"], serde_json::json!([[3, 3]]));
    assert_eq!(site.run(&["logs", &format!("{}_5", failed["id"].as_str().unwrap())]).ok(), "5");
    site.run(&["submit", "hostname"]).fails(2, "a command goes after `--`");
}
