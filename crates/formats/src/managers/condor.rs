//! `condor_status` with `-long`, `-json` or `-xml`. The slots of a machine add up to it.

use super::{
    node::{Devices, Hardware, Node, x86_name},
    plain, whole,
    xml::{Piece, walk},
};
use crate::{Description, Problem};
use serde_json::Value;
use std::collections::{BTreeMap, HashMap};

/// A ClassAd, whose names ignore letter case.
#[derive(Default)]
struct Ad {
    line: u32,
    values: BTreeMap<String, String>,
}

impl Ad {
    fn set(&mut self, name: &str, value: &str) {
        self.values.insert(name.trim().to_ascii_lowercase(), value.trim().trim_matches('"').into());
    }

    /// The first of these that it has.
    fn get(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.values.get(*name)).map(String::as_str)
    }

    fn is(&self, name: &str, value: &str) -> bool {
        self.get(&[name]).is_some_and(|own| own.eq_ignore_ascii_case(value))
    }
}

fn machine(name: &str, mut slots: Vec<&Ad>, out: &mut Description) -> Result<Node, Problem> {
    // A dynamic slot is a part of its parent, whose `TotalSlot…` has it already.
    let is_part = |slot: &&Ad| {
        slot.is("slottype", "dynamic")
            || slot.is("dynamicslot", "true")
            || slot.is("backfillslot", "true")
    };
    if !slots.iter().all(is_part) {
        slots.retain(|slot| !is_part(slot));
    }
    let first = slots[0];
    let mut sum = |names: &[&str]| -> Result<Option<u64>, Problem> {
        let mut total = None;
        for (slot, text) in slots.iter().filter_map(|slot| Some((slot, slot.get(names)?))) {
            out.line = slot.line;
            total = Some(whole(names[0], text, out)?.saturating_add(total.unwrap_or(0)));
        }
        Ok(total)
    };
    let cores = sum(&["totalslotcpus", "cpus"])?;
    let (memory, gpus) = (sum(&["totalslotmemory", "memory"])?, sum(&["totalslotgpus", "gpus"])?);
    let any = |names: &[&str]| slots.iter().find_map(|slot| slot.get(names));
    let amount = |names: &[&str], unit: f64| Some((any(names)?.parse::<f64>().ok()? * unit) as u64);
    let gpus = gpus.filter(|count| *count > 0).map(|count| Devices {
        memory: amount(&["gpus_globalmemorymb", "cudaglobalmemorymb"], (1 << 20).into()),
        ..Devices::of(count, any(&["gpus_devicename", "cudadevicename"]))
    });
    let numbered = any(&["cpufamily"])
        .zip(any(&["cpumodelnumber"]))
        .and_then(|(family, model)| x86_name(family, model));
    // HTCondor's name for 32-bit x86 is also a vendor's.
    let hints = [numbered, any(&["microarch"]), any(&["arch"]).filter(|arch| *arch != "INTEL")];
    let flags = first
        .values
        .keys()
        .filter(|name| first.is(name, "true"))
        .filter_map(|name| name.strip_prefix("has_"));
    let hardware = Hardware {
        cores,
        memory: memory.map(|mib| mib.saturating_mul(1 << 20)),
        disk: amount(&["totaldisk"], 1024.0),
        cpu: Devices {
            hints: hints.into_iter().flatten().map(Into::into).collect(),
            ..Devices::default()
        },
        features: flags.map(Into::into).collect(),
        gpus: Vec::from_iter(gpus),
        ..Hardware::default()
    };
    Ok(Node::new(name, first.line, hardware))
}

fn machines(ads: &[Ad], out: &mut Description) -> Result<Vec<Node>, Problem> {
    let (mut machines, mut seen) = (BTreeMap::<&str, Vec<&Ad>>::new(), HashMap::new());
    let is_slot = |ad: &&Ad| {
        !ad.values.is_empty()
            && (ad.get(&["mytype"]).is_none()
                || ad.is("mytype", "machine")
                || ad.is("mytype", "slot"))
    };
    for (ad, index) in ads.iter().filter(is_slot).zip(0..) {
        out.line = ad.line;
        let name =
            ad.get(&["machine"]).or(ad.get(&["name"]).and_then(|name| name.rsplit('@').next()));
        let name = name.ok_or_else(|| out.problem("this ad has no `Machine`"))?;
        let is_first = ad
            .get(&["name"])
            .is_none_or(|slot| *seen.entry((name, slot)).or_insert(index) == index);
        machines.entry(name).or_default().extend(is_first.then_some(ad));
    }
    if machines.is_empty() {
        return Err(Problem::new(
            &out.file,
            0,
            "none of these ClassAds is of a machine's slot; load the output of `condor_status -long`",
        ));
    }
    machines.into_iter().map(|(name, slots)| machine(name, slots, out)).collect()
}

pub fn read_long(text: &str, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let (mut ads, mut is_apart) = (Vec::<Ad>::new(), true);
    for (line, number) in text.lines().zip(1..) {
        if let Some((name, value)) = line.split_once('=') {
            ads.extend(std::mem::take(&mut is_apart).then(|| Ad { line: number, ..Ad::default() }));
            ads.last_mut().into_iter().for_each(|ad| ad.set(name, value));
        } else {
            is_apart = true;
        }
    }
    machines(&ads, out)
}

pub fn read_json(json: &Value, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let ad = |json: &Value| {
        let mut ad = Ad::default();
        json.as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| ad.set(name, &plain(value)));
        ad
    };
    machines(&json.as_array().into_iter().flatten().map(ad).collect::<Vec<_>>(), out)
}

pub fn read_xml(text: &str, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let (mut ads, mut name, mut depth) = (Vec::<Ad>::new(), None, 0);
    walk(text, out, |piece| {
        let value = match piece {
            Piece::Open(element, mut attributes) => {
                depth += 1;
                ads.extend((depth == 2 && element == "c").then(Ad::default));
                if depth == 3 {
                    name = attributes.remove("n");
                }
                attributes.get("v").map(|truth| (truth == "t").to_string())
            }
            Piece::Text(text) => Some(text),
            Piece::Close => return depth -= 1,
        };
        if let (4, Some(ad), Some(name), Some(value)) = (depth, ads.last_mut(), &name, value) {
            ad.set(name, &value);
        }
    })?;
    machines(&ads, out)
}
