//! What each column of the header means.

use crate::{Description, Problem};
use gridlore_model::{
    text::{closest, fold},
    units::{Quantity, Unit},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Field {
    Name,
    Cores,
    Memory,
    Disk,
    Cpu,
    Gpus,
    Gpu,
    GpuMemory,
    Capability,
    Network,
    Bandwidth,
    Fabric,
    /// A property of the site's ontology, by its name there.
    Own(String),
    Untitled,
}

pub struct Column {
    pub title: String,
    pub field: Field,
    /// The unit of its bare numbers.
    pub unit: Option<Unit>,
}

/// Each field's names, the preferred one first. Of two columns with names of one field, the other
/// becomes a property of the site.
static FIELDS: [(Field, Option<Quantity>, &[&str]); 12] = [
    (
        Field::Name,
        None,
        &[
            "name",
            "hostname",
            "nodename",
            "machinename",
            "names",
            "host",
            "hosts",
            "node",
            "machine",
            "nodelist",
            "instance",
            "instancetype",
        ],
    ),
    (Field::Cores, None, &["cores", "cpucores", "corecount", "cpus", "vcpus"]),
    (Field::Memory, Some(Quantity::Size), &["memory", "ram", "mem", "realmemory"]),
    (Field::Disk, Some(Quantity::Size), &["disk", "disksize"]),
    (Field::Cpu, None, &["cpu", "cpumodel", "cputype", "processor"]),
    (Field::Gpus, None, &["gpus", "gpucount", "acceleratorcount"]),
    (
        Field::Gpu,
        None,
        &["gpu", "gpumodel", "gputype", "gres", "accelerator", "accelerators", "acceleratorname"],
    ),
    (Field::GpuMemory, Some(Quantity::Size), &["gpu_memory", "gpumem", "gpuram", "vram"]),
    (Field::Capability, None, &["gpu_capability", "computecapability"]),
    (Field::Network, None, &["network", "interconnect"]),
    (Field::Bandwidth, Some(Quantity::Rate), &["bandwidth", "networkbandwidth"]),
    (Field::Fabric, None, &["fabric"]),
];

/// Splits `memory (GiB)` into the name and the remark.
fn split_remark(title: &str) -> (&str, Option<&str>) {
    match title.split_once(['(', '[']) {
        Some((name, remark)) if !name.trim().is_empty() => {
            (name.trim(), Some(remark.trim_end_matches([')', ']']).trim()))
        }
        _ => (title, None),
    }
}

/// The place in `FIELDS`, the rank of the name there, and a unit that ends the name: `memory_gb`.
fn known(title: &str) -> Option<(usize, usize, Option<Unit>)> {
    let name = fold(split_remark(title).0);
    FIELDS.iter().enumerate().find_map(|(index, (_, quantity, names))| {
        names.iter().enumerate().find_map(|(rank, known)| {
            match name.strip_prefix(&fold(known))? {
                "" => Some((index, rank, None)),
                unit => Some((
                    index,
                    rank,
                    Some(quantity.as_ref()?.unit(unit.trim_start_matches("in"))?),
                )),
            }
        })
    })
}

/// How much a row looks like the header, if it can be that.
pub fn score(cells: &[String]) -> Option<usize> {
    let fields: Vec<_> = cells.iter().take(256).filter_map(|cell| known(cell)).collect();
    fields.iter().any(|(index, ..)| FIELDS[*index].0 == Field::Name).then_some(fields.len())
}

pub fn read(header: &[String], out: &mut Description) -> Result<Vec<Column>, Problem> {
    let meanings: Vec<_> = header.iter().map(|title| known(title)).collect();
    let mut columns: Vec<Column> = Vec::new();
    for (title, meaning) in header.iter().zip(&meanings) {
        let (name, remark) = split_remark(title);
        let remark = remark.map(|remark| remark.trim_start_matches("in "));
        let outranked =
            |index, rank| meanings.iter().flatten().any(|other| other.0 == index && other.1 < rank);
        let (field, unit) = match *meaning {
            Some((index, rank, unit)) if !outranked(index, rank) => {
                let (field, quantity, _) = &FIELDS[index];
                let remarked =
                    quantity.zip(remark).and_then(|(quantity, remark)| quantity.unit(remark));
                let slurms = (fold(name) == "realmemory").then(|| Unit::parse("MiB")).flatten();
                (field.clone(), remarked.or(unit).or(slurms))
            }
            _ if fold(name).is_empty() => (Field::Untitled, None),
            _ => {
                let absent = FIELDS
                    .iter()
                    .enumerate()
                    .filter(|(index, _)| meanings.iter().flatten().all(|m| m.0 != *index));
                let absent: Vec<&str> = absent.map(|(_, (.., names))| names[0]).collect();
                let slip = closest(name, absent.iter().copied())
                    .filter(|meant| name.len() > 4 && meant.len() > 4);
                let of_gpus = (fold(name).contains("gpu")
                    && absent.contains(&"gpu")
                    && absent.contains(&"gpus"))
                .then_some("gpu");
                if let Some(meant) = slip.or(of_gpus) {
                    out.warn(format!(
                        "column `{title}` becomes a property of this site; did you mean `{meant}`?"
                    ));
                }
                let words: Vec<&str> = name
                    .split(|c: char| !c.is_alphanumeric())
                    .filter(|word| !word.is_empty())
                    .collect();
                (Field::Own(words.join("_").to_lowercase()), remark.and_then(Unit::parse))
            }
        };
        if let Some(twin) =
            columns.iter().find(|column| column.field == field && field != Field::Untitled)
        {
            return Err(out.problem(format!(
                "columns `{}` and `{title}` mean the same; rename one",
                twin.title
            )));
        }
        columns.push(Column { title: title.clone(), field, unit });
    }
    Ok(columns)
}
