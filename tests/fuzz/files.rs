//! Files: descriptions, requests, batch scripts, settings, job logs and workflows.

use crate::{
    fuzz, fuzz_text,
    words::{EXAMPLE, QUERIES, answer, resolve},
};
use gridlore_formats::{Source, sbatch, swf};
use gridlore_knowledge::{KnowledgeBase, Ontologies, Ontology, Vocabulary, request};
use gridlore_service::settings::{self, Settings};
use gridlore_sim::trace::{Policy, Site, Workload};
use gridlore_workflow::{Algorithm, Instance, file, recorded};

#[test]
fn descriptions() {
    let (site, queries) = ("lyon".parse().unwrap(), QUERIES.map(|text| resolve(text).unwrap()));
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fuzz/samples");
    for sample in std::fs::read_dir(samples).unwrap().flatten() {
        fuzz(400, &[std::fs::read(sample.path()).unwrap()], |bytes| {
            let source = Source::new(&sample.file_name().to_string_lossy(), bytes);
            let Ok(base) = KnowledgeBase::build(&site, &[source], &Ontologies::new()) else {
                return false;
            };
            queries.iter().for_each(|clauses| answer(clauses, &base.shapes));
            let terms =
                Ontologies::from([(site.clone(), Ontology::read(&site, base.ontology).into())]);
            let (vocabulary, text) = (Vocabulary::new(&EXAMPLE.sites, &terms), "lyon:Big");
            vocabulary.search(text);
            vocabulary
                .resolve(text, &gridlore_model::query::parse(text).unwrap())
                .iter()
                .for_each(|clauses| answer(clauses, &base.shapes));
            !base.shapes.is_empty()
        });
    }
}

pub const REQUEST: &str = "[groups.a]\nmachines = 2\nwhere = 'gpus >= 1'\nbandwidth = '1Gbps'\n\
    [groups.b]\nwhere = 'Machine'\n[[links]]\nbetween = ['a', 'b']\nlatency = '20ms'\n";

#[test]
fn requests() {
    let rdf = "@prefix gl: <urn:gridlore:core#> . <x:a> gl:machines 4 ; gl:where 'Machine' ; gl:bandwidth 9 .\n\
        <x:b> gl:machines 1 ; gl:where 'Machine' . [] gl:between <x:a>, <x:b> ; gl:latency '20ms' .";
    for (name, good) in [("r.toml", REQUEST), ("r.ttl", rdf)] {
        fuzz(3000, &[good], |bytes| request::read(&Source::new(name, bytes)).is_ok());
    }
}

#[test]
fn batch_scripts() {
    let scripts = [
        "-N2 --ntasks-per-node=4 -c 2 --mem-per-cpu=2G --gres=gpu:a100:2 -t 1-02:03 --tmp 5",
        "--array=1-9:2,20%3 -n 8 --gpus-per-task=1 --mem-per-gpu 3000 --cpus-per-gpu=2 --time=4:00",
        "-C '(a|b)&c' -w n[1-2] -x m1 --export=ALL,A=1 -J \"a b\" --nodes=2 --gpus=v100:4 --mem=1",
    ];
    fuzz(20_000, &scripts.map(|line| format!("#!/bin/sh\n#SBATCH {line}\nsrun x\n")), |bytes| {
        let batch = sbatch::read(&Source::new("job", bytes));
        batch
            .map(|batch| {
                (batch.script.count(), batch.script.indexes().nth(99), batch.script.calls_srun())
            })
            .is_ok()
    });
}

#[test]
fn site_settings() {
    let good = "version = 1\n[network]\nadvertise = ['a.example:7468']\n[jobs]\nguests = ['ada@lyon']\n\
        drained = ['n[1-3]']\nmax_time = '48h'\nguest_share = 0.5\n[prices]\ncore = 1.5\npace = '30s'\n\
        [[prices.classes]]\nwhere = 'gpu is T4'\ngpu = 2\n[discovery]\nlease = '30s'\ncache = '1GiB'\n";
    fuzz_text(5000, &[good], |text| {
        Settings::parse("site.toml", text).is_ok()
            && settings::merged(text, "jobs.guests = []").is_ok()
    });
}

#[test]
fn job_logs() {
    let good = "; MaxProcs: 8\n1 0 0 100 4 -1 -1 4 200 -1 1 1 1 1 1 1 -1 -1\n\
        2 10 5 50.5 8 -1 -1 -1 -1 -1 1 2 1 1 1 2 -1 -1\n3 20 0 9 2 -1 -1 2 5 -1 0 1 1 1 1 1 -1 -1\n";
    fuzz(3000, &[good], |bytes| {
        let Ok(log) = swf::read(&Source::new("x.swf", bytes)) else { return false };
        let site = Site { name: "x".into(), cores: log.cores.unwrap_or(8) };
        let workload = Workload::new(vec![(site, log.jobs)], None, 1.0);
        for policy in [Policy::Siblings, Policy::Own(Default::default())] {
            workload.replay(policy, None, &mut |_| ());
        }
        true
    });
}

#[test]
fn workflows() {
    let good = [
        "bandwidth = '1Gbps'\n[lists]\ns = ['a', 'b']\np = 2\n[defaults]\ntime = '5m'\n\
         [tasks.x]\neach = ['s', 'p']\ninputs = 'in/{s}'\noutputs = 'o/{s}.{p}'\ncommand = 'cp {inputs} {outputs}'\nsize = '2GB'\n\
         [tasks.y]\neach = 's'\ninputs = ['o/{s}.{p}']\ncommand = ['cat', '{inputs}']\nmachines = 2\ntogether = 't'\n\
         [tasks.z]\ninputs = 'o'\nafter = 'y'\ncommand = 'true'\nestimate = '10s'\ncores = 4\nretries = 1\n",
        r#"{"workflow": {"specification": {"tasks": [{"id": "a", "outputFiles": ["f"], "children": ["b"]}, {"id": "b", "inputFiles": ["f"]}], "files": [{"id": "f", "sizeInBytes": 9}]}, "execution": {"tasks": [{"id": "a", "runtimeInSeconds": 0}]}}}"#,
        r#"<adag><job id="a" runtime="1"><uses file="f" link="output" size="8"/></job><job id="b"/><child ref="b"><parent ref="a"/></child></adag>"#,
        "2 2 0\n1\n0\n3\n4\n",
    ];
    fuzz(8000, &good, |bytes| {
        let source = Source::new("x", bytes);
        let graph = file::read(&source).ok().and_then(|workflow| workflow.graph().ok());
        let graph = graph.or_else(|| Some(recorded::graph(&source).ok()?.0));
        let instance = graph.map(|graph| Instance::stated(graph, &[1.0, 2.0], 1.0));
        let Some(instance) = instance.or_else(|| recorded::matrix(&source).ok()) else {
            return false;
        };
        assert!(
            instance.plan(Algorithm::Grasp, 0, 0.001).makespan
                >= instance.lower_bound() * 0.999_999
        );
        true
    });
}
