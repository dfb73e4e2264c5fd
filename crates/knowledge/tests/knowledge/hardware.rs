//! Recognising GPUs and CPUs, and what the common ontology knows of them.

use crate::{Federation, build, real_data, site, turtle};
use gridlore_formats::{Source, host};
use gridlore_model::{PartKind, Term, term::gl};
use std::collections::{BTreeMap, BTreeSet};

/// The most specific common classes that each spelling is given.
fn recognised(kind: PartKind, spellings: &[&str]) -> Vec<String> {
    let rows: String = spellings
        .iter()
        .enumerate()
        .map(|(index, spelling)| format!("n{index},\"{spelling}\"\n"))
        .collect();
    let base = build(&[Source::new("a.csv", format!("name,{}\n{rows}", kind.word()))]).unwrap();
    let classes = |index: usize| {
        let shape = base
            .shapes
            .iter()
            .find(|shape| shape.names.iter().any(|name| *name == format!("n{index}")))
            .unwrap();
        shape.parts[0]
            .thing
            .exact
            .iter()
            .filter(|class| class.is_common())
            .map(Term::as_str)
            .collect::<Vec<_>>()
            .join(" ")
    };
    (0..spellings.len()).map(classes).collect()
}

#[track_caller]
fn assert_recognised(kind: PartKind, cases: &[(&str, &[&str])]) {
    let (spellings, expected): (Vec<&str>, Vec<&str>) = cases
        .iter()
        .flat_map(|(class, all)| all.iter().map(|spelling| (*spelling, *class)))
        .unzip();
    let found = recognised(kind, &spellings);
    let wrong: Vec<_> = spellings
        .iter()
        .zip(&expected)
        .zip(&found)
        .filter(|((_, expected), found)| expected != found)
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn gpus_are_recognised_however_they_are_spelled() {
    assert_recognised(
        PartKind::Gpu,
        &[
            (
                "H100",
                &[
                    "H100_NVLINK_80GB",
                    "nvidia-h100-80gb",
                    "NVIDIA H100 80GB HBM3",
                    "h100",
                    "H100 NVL",
                    "nvidia-h100-mega-80gb",
                    "GH100 [H100 SXM5 80GB]",
                    "h100sxm5",
                ],
            ),
            (
                "A100",
                &[
                    "nvidia-tesla-a100",
                    "A100-80GB",
                    "a100_3g.20gb",
                    "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
                    "GRID A100D-40C",
                    "A100 x 4",
                    "Ampere A100",
                    "nvidiaa100",
                ],
            ),
            (
                "V100",
                &["tesla_v100-pcie-32gb", "V100M32", "GV100GL [Tesla V100 SXM2 16GB]", "v100-32gb"],
            ),
            ("V100S", &["Tesla V100S-PCIE-32GB"]),
            ("K40", &["teslak40", "Tesla K40m"]),
            ("L4", &["NVIDIA L4", "nvidia-l4", "L4 Ada"]),
            ("L40", &["NVIDIA L40", "L40 48GB"]),
            ("L40S", &["l40s", "NVIDIA L40S"]),
            ("A10", &["NVIDIA A10", "A10 24GB"]),
            ("A10G", &["NVIDIA A10G"]),
            ("RTX2080Ti", &["NVIDIA GeForce RTX 2080 Ti", "rtx2080ti", "2080_ti"]),
            ("RTX4090", &["rtx_4090", "GeForce RTX 4090", "NVIDIA GeForce RTX 4090 Laptop GPU"]),
            ("RTX4070TiSuper", &["NVIDIA GeForce RTX 4070 Ti SUPER"]),
            ("RTX_A6000", &["NVIDIA RTX A6000", "a6000", "rtxa6000"]),
            ("RTX6000Ada", &["NVIDIA RTX 6000 Ada Generation", "rtx6000ada"]),
            ("RTX4000Ada", &["NVIDIA RTX 4000 SFF Ada Generation"]),
            ("QuadroRTX6000", &["Quadro RTX 6000", "rtx6000"]),
            ("RTX_Pro6000", &["RTX PRO 6000 Blackwell Server Edition", "nvidia-rtx-pro-6000"]),
            ("GTX_TitanX", &["GeForce GTX TITAN X"]),
            ("TitanX_Pascal", &["TITAN X (Pascal)"]),
            ("GH200", &["NVIDIA GH200 480GB"]),
            ("MI300X", &["AMD Instinct MI300X", "mi300x", "AMD Instinct MI300X VF"]),
            ("MI250X", &["Aldebaran/MI200 [Instinct MI250X/MI250]"]),
            ("RX7900XTX", &["AMD Radeon RX 7900 XTX"]),
            ("R9_290X", &["Radeon R9 290X"]),
            ("RadeonProV520", &["Radeon Pro V520"]),
            ("Max1550", &["Intel(R) Data Center GPU Max 1550"]),
            ("ArcProA40", &["Intel Arc Pro A40"]),
            ("Volta", &["volta", "GV100GL"]),
            ("CDNA2", &["gfx90a"]),
            ("Blackwell", &["GeForce RTX 5090 Ti"]),
            ("Gpu Nvidia", &["NVIDIA L400", "NVIDIA L40X", "NVIDIA A1000000", "titanx"]),
            ("Amd Gpu", &["AMD A10-7850K Radeon R7"]),
            ("Gpu", &["G2", "Gaudi HL-205"]),
        ],
    );
}

#[test]
fn cpus_are_recognised_by_product_code_name_or_cloud_name() {
    assert_recognised(
        PartKind::Cpu,
        &[
            (
                "zen3",
                &[
                    "zen3",
                    "Zen 3",
                    "AMD EPYC 7763 64-Core Processor",
                    "AMD Milan",
                    "znver3",
                    "EPYC 7R13",
                    "AMD Ryzen 9 5950X",
                    "EPYC-Milan",
                ],
            ),
            ("zen2", &["AMD EPYC 7H12", "Rome", "AMD Ryzen Threadripper 3970X"]),
            ("zen4", &["AMD EPYC 9654", "Genoa-X", "AMD Ryzen 9 7950X"]),
            ("zen4c", &["AMD EPYC 9754"]),
            ("zen5", &["AMD EPYC 9575F", "AMD Ryzen 9 9950X3D"]),
            ("sandybridge", &["Intel(R) Xeon(R) CPU E5-2660 0 @ 2.20GHz", "Xeon E5-2670"]),
            (
                "haswell",
                &["Intel(R) Xeon(R) CPU E5-2680 v3 @ 2.50GHz", "E5-2680v3", "Intel Core i7-4790K"],
            ),
            ("skylake", &["skylake", "Intel(R) Core(TM) i7-8700K CPU @ 3.70GHz"]),
            (
                "skylake_avx512",
                &[
                    "Skylake-SP",
                    "Intel(R) Xeon(R) Gold 6130 CPU @ 2.10GHz",
                    "Intel Skylake",
                    "Xeon Platinum 8175M",
                ],
            ),
            (
                "cascadelake",
                &[
                    "Cascade Lake-SP",
                    "Xeon Gold 6248R",
                    "Intel Xeon Platinum 8259CL",
                    "Xeon Platinum 8380H",
                ],
            ),
            (
                "icelake",
                &["Ice Lake", "Intel(R) Xeon(R) Platinum 8375C CPU @ 2.90GHz", "Xeon Silver 4314"],
            ),
            (
                "sapphirerapids",
                &["Intel(R) Xeon(R) Platinum 8480+", "Xeon w9-3495X", "Intel Xeon CPU Max 9480"],
            ),
            ("emeraldrapids", &["INTEL(R) XEON(R) PLATINUM 8568Y+"]),
            ("graniterapids", &["Intel(R) Xeon(R) 6520P"]),
            ("alderlake", &["13th Gen Intel(R) Core(TM) i9-13900K"]),
            ("neoverse_v1", &["AWS Graviton3", "Neoverse-V1"]),
            ("neoverse_n1", &["Neoverse-N1"]),
            ("power9le", &["POWER9, altivec supported"]),
            ("aarch64", &["arm64"]),
            ("x86_64_v3", &["x86-64-v3"]),
            ("Intel x86_64", &["Intel Xeon"]),
        ],
    );
}

#[test]
fn a_model_is_never_matched_by_prefix() {
    let cards = Federation::of_csv(
        "name,gpu\nl4,L4\nl40,L40\nl40s,L40S\na10,A10\na100,A100\nmi,MI210\nv,V100\nb,B200",
    );
    cards.finds(&[
        ("gpu is L4", "l4"),
        ("gpu is a10", "a10"),
        ("gpu is Nvidia", "a10 a100 b l4 l40 l40s v"),
        ("gpu is Ampere+", "a10 a100 b l4 l40 l40s"),
        ("gpu is A100+", "a100 b l4 l40 l40s"),
        ("gpu is GCN+", "mi"),
        ("gpu.capability >= 8.6", "a10 b l4 l40 l40s"),
        ("gpu is 'NVIDIA A100'", "a100"),
    ]);
}

#[test]
fn an_unlisted_card_loads_with_a_warning_and_one_axiom_places_it() {
    let sheet = Source::new("a.csv", "name,gpu\nn1,NVIDIA Z9000\n");
    let before = Federation::new(&[("a", vec![sheet.clone()])]);
    before.finds(&[("gpu is Nvidia", "n1"), ("gpu is Hopper+", "")]);
    let axiom = before.warnings().split('`').nth(3).unwrap().to_owned();
    let after = Federation::new(&[("a", vec![sheet, turtle("a", &axiom)])]);
    after.finds(&[("gpu is Ampere+ and gpu.capability >= 9", "n1")]);
    assert_eq!(after.warnings(), "");
}

#[test]
fn cpus_follow_archspec() {
    let Some(path) = real_data("facts/archspec-microarchitectures.json") else { return };
    let facts: serde_json::Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let all = facts["microarchitectures"].as_object().unwrap();
    let list = |name: &str, key: &str| {
        all[name][key]
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item.as_str().unwrap())
            .collect::<Vec<_>>()
    };
    let fleet = Federation::of_csv(
        &all.keys().fold("name,cpu\n".to_owned(), |rows, name| rows + &format!("{name},{name}\n")),
    );
    let (mut descendants, mut having) =
        (BTreeMap::<&str, BTreeSet<&str>>::new(), BTreeMap::<&str, BTreeSet<&str>>::new());
    for name in all.keys().map(String::as_str) {
        let mut pending = vec![name];
        while let Some(ancestor) = pending.pop() {
            descendants.entry(ancestor).or_default().insert(name);
            pending.extend(list(ancestor, "from"));
        }
        list(name, "features")
            .into_iter()
            .for_each(|feature| _ = having.entry(feature).or_default().insert(name));
    }
    let joined = |names: &BTreeSet<&str>| Vec::from_iter(names.iter().copied()).join(" ");
    for (name, later) in &descendants {
        assert_eq!(fleet.find(&format!("cpu is {name}+")), joined(later), "{name}+");
        let expected =
            if all[*name]["vendor"] == "generic" { joined(later) } else { name.to_string() };
        assert_eq!(fleet.find(&format!("cpu is {name}")), expected, "{name}");
    }
    // archspec leaves these two to its aliases.
    for (feature, names) in having.iter().filter(|(feature, _)| !["sse3", "fma"].contains(feature))
    {
        assert_eq!(fleet.find(&format!("cpu has {feature}")), joined(names), "{feature}");
    }
}

#[test]
fn a_probed_cpu_gets_the_class_whose_features_it_has() {
    let Some(folder) = real_data("node-probes/cpuinfo") else { return };
    for file in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let (expected, architecture) = match file.to_str().unwrap().rsplit('-').next().unwrap() {
            "power9" => ("power9le", "ppc64le"),
            "neoverse_v1" => ("neoverse_v1", "aarch64"),
            other => (other, "x86_64"),
        };
        let base = build(&[host::describe_cpu(
            &site("a"),
            &std::fs::read_to_string(&file).unwrap(),
            architecture,
        )])
        .unwrap();
        let exact = &base.shapes[0].parts[0].thing.exact;
        assert!(
            exact.iter().any(|class| class.as_str() == expected),
            "{}: {exact:?}",
            file.display()
        );
    }
}

#[test]
fn data_centre_and_workstation_gpus_have_their_published_architecture() {
    let Some(path) = real_data("facts/gpus.csv") else { return };
    let rows: Vec<BTreeMap<String, String>> =
        csv::Reader::from_path(path).unwrap().deserialize().map(Result::unwrap).collect();
    let family = regex::Regex::new(r"^(Tesla [A-Z]\d|Quadro (RTX|[KMP]\d{4}$)|RTX (A?\d{4}|PRO)|[ABHL]\d+[A-Z]? |GeForce RTX \d0[5-9]0|Radeon Instinct|Radeon PRO W\d|Data Center GPU (Max|Flex) \d)").unwrap();
    let rows: Vec<_> = rows
        .iter()
        .filter(|row| family.is_match(&row["name"]) && !row["name"].contains("4010"))
        .collect();
    let sheet = rows.iter().enumerate().fold("name;gpu\n".to_owned(), |text, (index, row)| {
        text + &format!("n{index};{} {}\n", row["manufacturer"], row["name"])
    });
    let base = build(&[Source::new("a.csv", sheet)]).unwrap();
    let mut wrong = Vec::new();
    for (shape, name) in
        base.shapes.iter().flat_map(|shape| shape.names.iter().map(move |name| (shape, name)))
    {
        let (row, gpu) = (rows[name[1..].parse::<usize>().unwrap()], &shape.parts[0].thing);
        let architecture = row["architecture"].split([' ', '-']).next().unwrap();
        let is_placed = row["manufacturer"] == "Intel"
            || gpu.classes.iter().any(|class| class.as_str() == architecture);
        let capability =
            format!("{}.{}", row["cuda_major_version"], row["cuda_minor_version"]).parse().ok();
        if !is_placed || gpu.number(&gl::CAPABILITY).is_some_and(|known| Some(known) != capability)
        {
            wrong.push((&row["name"], &gpu.exact));
        }
    }
    assert!(rows.len() > 250 && wrong.is_empty(), "{} rows: {wrong:?}", rows.len());
}
