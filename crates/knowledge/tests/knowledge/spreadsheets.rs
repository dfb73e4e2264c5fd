//! Inventories as people save them.

use crate::{Federation, build, turtle};
use gridlore_formats::Source;

const CLEAN: &str = "name,cores,memory,cpu,gpus,gpu,gpu_memory,network,bandwidth,rack\n\
    gpu[01-02],64,1.5TiB,zen3,4,NVIDIA A100-SXM4-40GB,40536MiB,InfiniBand,2.5Gbps,3\n\
    \"x,y[001,003]\",1024,1024GiB,,,,,,,4.5\n";

fn shapes(bytes: impl Into<Vec<u8>>) -> Vec<gridlore_model::Shape> {
    build(&[Source::new("a.csv", bytes)]).unwrap_or_else(|problem| panic!("{problem}")).shapes
}

#[test]
fn a_sheet_loads_the_same_however_it_was_saved() {
    let semicolons = "Name;Cores;Memory;CPU;GPUs;GPU;GPU Memory;Network;Bandwidth;Rack\r\n\
        gpu[01-02];64;1,5 TiB;zen3;4;NVIDIA A100-SXM4-40GB;40 536 MiB;InfiniBand;2,5 Gbps;3\r\n\
        x,y[001,003];1.024;1.024 GiB;;;;;;;4,5\r\n";
    let units_in_header = "hostname\tcores\tmemory (GiB)\tcpu\tgpus\tgpu\tgpu_memory [MiB]\tnetwork\tbandwidth_gbps\track\n\
        gpu[01-02]\t64.0\t1536\tzen3\t4\tNVIDIA A100-SXM4-40GB\t40536\tInfiniBand\t2.5\t3\n\
        x,y[001,003]\t1024\t1TiB\t-\t0\tnone\tN/A\t\t\t4.5\n";
    let utf16: Vec<u8> =
        [0xfeff].into_iter().chain(CLEAN.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    let variants: Vec<Vec<u8>> = vec![
        semicolons.into(),
        units_in_header.into(),
        utf16,
        format!("\u{feff}Our machines, by name;;\r\n;;\r\n{semicolons};;;\r\nTotal;1152\r\n")
            .into(),
        format!(
            "sep=,\n# exported\n\n{}\n,,,\nChecked by the admin\n",
            CLEAN.replace('\n', ",,\n\n")
        )
        .into(),
        CLEAN.replace('\n', "\r").into(),
    ];
    let clean = shapes(CLEAN);
    assert_eq!(
        (clean[0].memory, clean[1].cores, clean[1].names.len()),
        (Some(3 << 39), Some(1024), 3)
    );
    for (index, variant) in variants.into_iter().enumerate() {
        assert_eq!(shapes(variant), clean, "variant {index}");
    }
}

#[test]
fn gpus_are_counted_however_admins_list_them() {
    let clean = |header: &str, cell: &str| {
        let gpus = shapes(format!("name;{header}\nn;{cell}\n")).remove(0).parts;
        gpus.iter()
            .map(|gpu| format!("{} {}", gpu.count, gpu.thing.exact[0]))
            .collect::<Vec<_>>()
            .join(", ")
    };
    for cell in [
        "4x A100",
        "4 × A100",
        "4 A100",
        "A100 x4",
        "A100*4",
        "A100 (4)",
        "gpu:a100:4",
        "gpu:a100:4(S:0,1),mps:400",
        "a100:4",
        "4x A100, 80GB",
    ] {
        assert_eq!(
            [clean("gpu", cell), clean("GPUs", cell), clean("Gres", cell)],
            ["4 A100"; 3],
            "{cell}"
        );
    }
    for cell in ["2x A100, 1x T4", "gpu:a100:2,gpu:t4:1", "2 A100 and T4", "A100 x 2 + T4"] {
        assert_eq!(clean("gpu", cell), "2 A100, 1 T4", "{cell}");
    }
    let others = ["gpu:2", "(null)", "no", "2080 Ti", "Tesla X2070", "RTX 4090"]
        .map(|cell| clean("gpu", cell));
    assert_eq!(others, ["2 Gpu", "", "", "1 RTX2080Ti", "1 X2070", "1 RTX4090"]);
    let slurms = shapes("NodeName,CPUs,RealMemory,Disk\nn,8,2048,2x 1TB + 500GB").remove(0);
    assert_eq!(
        (slurms.cores, slurms.memory, slurms.disk),
        (Some(8), Some(2 << 30), Some(2_500_000_000_000))
    );
}

#[test]
fn a_bad_sheet_names_its_line_and_cause() {
    for (text, said) in [
        ("name,memory\r\n\r\n\r\nn1,256\r\n", "a.csv:4: column `memory`: `256` has no unit"),
        ("name,cores\nn1,4\nn[1-,4\n", "a.csv:3: name `n[1-`"),
        ("name,cores\nn1,-4\n", "a.csv:2: column `cores`: `-4` is not a whole number"),
        ("name,cores\nn1,4.5\n", "a.csv:2: column `cores`: `4.5` is not a whole number"),
        ("name,cores\nn[1-3],4\nn2,8\n", "a.csv:3: the machine `n2` is also described at a.csv:2"),
        ("name,cores\n,4\n", "a.csv:2: the row has no name"),
        ("name,memory\nn1,1,5TiB\n", "a.csv:2: `5TiB` is in column 3, which has no header"),
        ("name;memory\nn1;1.024GiB\n", "a.csv:2: column `memory`: `1.024` can be read two ways"),
        ("name,note\nn1,\"open\nn2,x\n", "a.csv:2: a quote in this row is never closed"),
        ("name,cores,Cores\nn1,1,2\n", "a.csv:1: columns `cores` and `Cores` mean the same"),
        ("name,gpus\nn1,4000\n", "a.csv:2: a machine may have at most 128 GPUs"),
        ("cores,memory\n4,8GiB\n", "a.csv:1: no header with a `name` column"),
    ] {
        let problem = build(&[Source::new("a.csv", text)]).unwrap_err().to_string();
        assert!(problem.starts_with(said), "{problem}");
    }
}

#[test]
fn other_columns_become_properties_of_the_site() {
    let sheet = Federation::of_csv(
        "name,Rack,scratch (TB),Power draw,code\nn1,B12,2,350,007\nn2,c3,500GB,90,12\nn3,,,,\n",
    );
    sheet.finds(&[
        ("a:rack = b12", "n1"),
        ("a:rack != B12", "n2"),
        ("a:scratch >= 1TB", "n1"),
        ("not a:Power_Draw > 100", "n2"),
        ("a:code = '007'", "n1"),
    ]);
    assert!(sheet.resolve("a:scratch >= 1").unwrap_err().contains("has no unit"));
}

#[test]
fn devices_of_one_kind_must_meet_all_joined_conditions() {
    let fleet = Federation::of_csv(
        "name,memory,gpu,gpu_memory,network,bandwidth\n\
         mixed,64GiB,2x A100 + 2x T4,80GB + 16GB,InfiniBand + Ethernet,56Gbps + 100Gbps\n\
         four,64GiB,4x A100,40GB,2x InfiniBand,200Gbps\n\
         both,64GiB,2x A100 + 2x H100,,,\n\
         plain,1TiB,,,Ethernet,\n",
    );
    fleet.finds(&[
        ("gpus >= 4 and gpu is Ampere+", "both four"),
        ("gpus >= 4 and (gpu is A100 or gpu is H100)", "both four"),
        ("(gpus >= 4 and gpu is T4) or (gpus >= 4 and gpu is H100)", ""),
        ("gpus = 2 and gpu is T4", "mixed"),
        ("gpu is T4 and gpu.memory >= 40GB", ""),
        ("gpu is T4 or memory >= 1TiB", "mixed plain"),
        ("not gpu is T4", "both four plain"),
        ("gpu is A100 and not gpu is T4", "both four"),
        ("gpus = 0", "plain"),
        ("gpu.memory >= 80GB", "mixed"),
        ("not gpu.memory >= 80GB", "four plain"),
        ("network is InfiniBand and network.bandwidth >= 100Gbps", "four"),
        ("network is InfiniBand and network is Ethernet and network.bandwidth >= 100Gbps", "mixed"),
        ("network is InfiniBand and network is InfiniBand", "four"),
        ("not network.bandwidth >= 150Gbps", "mixed"),
        ("not network is InfiniBand", "both plain"),
        ("cores >= 1 or not cores >= 1", ""),
        ("name = 'MIXED' or name = fou[1-2]", "mixed"),
        ("NOT site = A", ""),
    ]);
}

#[test]
fn rdf_can_say_more_about_one_machine_of_a_range() {
    let sources =
        vec![Source::new("a.csv", "name,cores\nn[1-3],8\n"), turtle("a", ":n2 a :Quiet .")];
    Federation::new(&[("a", sources)])
        .finds(&[("a:Quiet and cores = 8", "n2"), ("cores = 8", "n1 n2 n3")]);
}
