//! What a TES task asks of the scheduler.

use super::model::{self, Task};
use crate::{
    Result,
    api::{Machines, Submit},
};
use gridlore_model::{
    job::{DEFAULT_TIME_LIMIT, Launch, Resources},
    money::Credits,
    query::all_of,
    units::parse_duration,
};
use std::collections::BTreeMap;

pub const PARAMETERS: [&str; 4] = ["where", "gpus", "time", "budget"];

/// Takes the parameters that are not known out of the task, as the specification asks.
pub fn job(task: &mut Task, warnings: &mut Vec<String>) -> Result<Submit, String> {
    let mut none = model::Resources::default();
    let asked = task.resources.as_mut().unwrap_or(&mut none);
    let is_unknown = |name: &String, _: &mut String| !PARAMETERS.contains(&&*name.to_lowercase());
    let unknown = asked
        .backend_parameters
        .iter_mut()
        .flat_map(|all| all.extract_if(.., is_unknown).collect::<Vec<_>>());
    warnings.extend(unknown.map(|(name, _)| {
        format!("the backend parameter {name:?} is not known; there are {}", PARAMETERS.join(", "))
    }));
    if let Some(warning) =
        warnings.first().filter(|_| asked.backend_parameters_strict == Some(true))
    {
        return Err(warning.clone());
    }
    let given: BTreeMap<_, _> = asked
        .backend_parameters
        .iter()
        .flatten()
        .map(|(name, value)| (name.to_lowercase(), value.trim()))
        .collect();
    let bytes = |gigabytes: Option<f64>| {
        gigabytes.filter(|amount| *amount > 0.0).map(|amount| (amount * 1e9) as u64)
    };
    let gpus = given
        .get("gpus")
        .map_or(Ok(0), |text| text.parse())
        .map_err(|_| "the backend parameter `gpus` is a number")?;
    let resources = Resources {
        cores: asked.cpu_cores.filter(|cores| *cores > 0),
        memory: bytes(asked.ram_gb),
        gpus,
        disk: bytes(asked.disk_gb).unwrap_or(0),
        exclusive: false,
    };
    let limit = given
        .get("time")
        .map_or(Ok(DEFAULT_TIME_LIMIT * 24), |text| parse_duration(text))
        .map_err(|error| format!("the backend parameter `time`: {error}"))?;
    let site = |zone: &String| {
        zone.parse::<gridlore_model::SiteName>()
            .map(|site| format!("site = \"{site}\""))
            .map_err(|_| format!("a zone is a site's name, which {zone:?} is not"))
    };
    let zones: Vec<String> = asked.zones.iter().flatten().map(site).collect::<Result<_, _>>()?;
    let conditions = given
        .get("where")
        .map(ToString::to_string)
        .into_iter()
        .chain((!zones.is_empty()).then(|| zones.join(" or ")));
    let machines = Machines::Alike {
        condition: all_of(conditions.collect()),
        count: 1,
        may_span: false,
        features: Vec::new(),
    };
    let mut submit = Submit::plain(machines, resources, limit, Launch::default());

    submit.wishes.budget = given
        .get("budget")
        .map(|text| Credits::new(text.parse().unwrap_or(f64::NAN)))
        .transpose()?;
    Ok(submit)
}
