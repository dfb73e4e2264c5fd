//! `kubectl get nodes -o json`. A node has what is allocatable, and its labels name the hardware.

use super::node::{Devices, Hardware, Node, x86_name};
use crate::{Description, Problem};
use serde_json::Value;

const FEATURES: &str = "feature.node.kubernetes.io/cpu-";

/// A quantity such as `95690m`, `21Gi` or `1e3`, rounded down.
fn quantity(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let power = |letter: &str| {
        ["k", "m", "g", "t", "p", "e"].iter().position(|known| known.eq_ignore_ascii_case(letter))
    };
    let number = number.parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    let amount = match (suffix, suffix.strip_suffix('i')) {
        ("", _) => number,
        ("m", _) => number / 1000.0,
        (_, Some(letter)) => number * 1024_f64.powi(power(letter)? as i32 + 1),
        (letter, None) => number * 1000_f64.powi(power(letter)? as i32 + 1),
    };
    Some(amount as u64)
}

fn node(json: &Value, out: &Description) -> Result<Node, Problem> {
    let name = json["metadata"]["name"]
        .as_str()
        .ok_or_else(|| out.problem("a node has no metadata.name"))?;
    let (labels, status) = (&json["metadata"]["labels"], &json["status"]);
    let label = |names: &[&str]| names.iter().find_map(|name| labels[name].as_str());
    let amount = |resource: &str| {
        let text = status
            .get("allocatable")
            .unwrap_or(&status["capacity"])
            .get(resource)
            .map(super::plain);
        let bad = |text: &str| {
            out.problem(format!("the {resource} of `{name}` is {text:?}, and not a quantity"))
        };
        text.map(|text| quantity(&text).ok_or_else(|| bad(&text))).transpose()
    };
    let mut gpus = Vec::new();
    for (vendor, models) in [
        (
            "nvidia",
            &[
                "nvidia.com/gpu.product",
                "cloud.google.com/gke-accelerator",
                "k8s.amazonaws.com/accelerator",
                "karpenter.k8s.aws/instance-gpu-name",
            ][..],
        ),
        ("amd", &["amd.com/gpu.product-name"]),
    ] {
        let Some(count) = amount(&format!("{vendor}.com/gpu"))?.filter(|count| *count > 0) else {
            continue;
        };
        let mib =
            label(&[&format!("{vendor}.com/gpu.memory")]).and_then(|mib| mib.parse::<u32>().ok());
        gpus.push(Devices {
            hints: vec![vendor.into()],
            memory: mib.map(|mib| u64::from(mib) << 20),
            ..Devices::of(count, label(models))
        });
    }
    let model = |field: &str| label(&[&format!("{FEATURES}model.{field}")]);
    let architecture =
        status["nodeInfo"]["architecture"].as_str().or(label(&["kubernetes.io/arch"]));
    let numbered = model("family").zip(model("id")).and_then(|(family, id)| x86_name(family, id));
    let hints = [numbered.filter(|_| architecture == Some("amd64")), architecture];
    let flags = labels
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(name, _)| name.strip_prefix(FEATURES)?.strip_prefix("cpuid."));
    let instance = label(&["node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"]);
    let hardware = Hardware {
        cores: amount("cpu")?,
        memory: amount("memory")?,
        disk: amount("ephemeral-storage")?,
        cpu: Devices {
            hints: hints.into_iter().flatten().map(Into::into).collect(),
            ..Devices::default()
        },
        features: flags.map(Into::into).collect(),
        gpus,
        adapters: Vec::from_iter(
            amount("vpc.amazonaws.com/efa")?
                .filter(|count| *count > 0)
                .map(|count| Devices::of(count, Some("EFA"))),
        ),
        properties: Vec::from_iter(instance.map(|instance| ("instance_type", instance.into()))),
        ..Hardware::default()
    };
    Ok(Node::new(name, 0, hardware))
}

pub fn read(json: &Value, out: &Description) -> Result<Vec<Node>, Problem> {
    json["items"]
        .as_array()
        .map_or(std::slice::from_ref(json), Vec::as_slice)
        .iter()
        .map(|json| node(json, out))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_round_down() {
        let read = ["95690m", "999m", "8", "2Ki", "1.5Gi", "1M", "1e3", "2x", "-1"].map(quantity);
        assert_eq!(
            read,
            [
                Some(95),
                Some(0),
                Some(8),
                Some(2048),
                Some(3 << 29),
                Some(1_000_000),
                Some(1000),
                None,
                None
            ]
        );
    }
}
