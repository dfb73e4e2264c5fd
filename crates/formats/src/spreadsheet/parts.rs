//! Cells that list parts: `2x A100 + 2x T4`, `A100 x4`, or Slurm's `gpu:a100:4(S:0-1)`.

use gridlore_model::units::parse_size;
use regex::Regex;
use std::sync::LazyLock;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

/// Splits a part into its count, if it has one, and its model.
pub fn counted(text: &str) -> (Option<u32>, &str) {
    // A bare number counts only up to 16, and not before a unit, because `2080 Ti` and `10 GbE` are no counts.
    static FORMS: LazyLock<[Regex; 3]> = LazyLock::new(|| {
        [
            r"^(?<count>[0-9]{1,3}) *[xX×*] *(?<model>.+)$",
            r"^(?<count>[1-9]|1[0-6]) +(?<model>[A-Za-z].*[0-9].*)$",
            r"^(?<model>.+?)(?: +[xX] ?| *[×*:] *| *\([xX]?)(?<count>[0-9]{1,2})[xX]?\)?$",
        ]
        .map(regex)
    });
    let found = FORMS.iter().find_map(|form| form.captures(text));
    found
        .and_then(|found| Some((found["count"].parse().ok(), found.name("model")?.as_str().trim())))
        .unwrap_or((None, text))
}

/// Each part's count and model. A cell that lists none gives one with neither.
pub fn split(cell: &str) -> Vec<(Option<u32>, Option<&str>)> {
    static GRES: LazyLock<Regex> = LazyLock::new(|| {
        regex(r"(?i)(?:^|,) *gpu(?::(?<model>[^:,(]*[a-z][^:,(]*))?(?::(?<count>[0-9]+))?")
    });
    static JOINT: LazyLock<Regex> = LazyLock::new(|| regex(r" *(?:[+,;&]| and ) *"));
    let mut parts = Vec::new();
    if cell.split(',').any(|entry| entry.trim().to_ascii_lowercase().starts_with("gpu:")) {
        let entries = GRES.captures_iter(cell);
        parts.extend(entries.map(|entry| {
            (
                entry.name("count").and_then(|count| count.as_str().parse().ok()).or(Some(1)),
                entry.name("model").map(|model| model.as_str()),
            )
        }));
    } else if !["no", "false"].contains(&cell.to_ascii_lowercase().as_str()) {
        let mut start = 0;
        for (end, next) in JOINT
            .find_iter(cell)
            .map(|joint| (joint.start(), joint.end()))
            .chain([(cell.len(), cell.len())])
        {
            // What follows a joint may only go on with the model: `A100, 80GB`, or the `+` of `SFP+`.
            let following = JOINT.split(&cell[next..]).next().unwrap_or_default();
            let is_open =
                cell[start..end].matches('(').count() > cell[start..end].matches(')').count();
            if end == cell.len()
                || !(following.is_empty() || is_open || parse_size(following).is_ok())
            {
                let (count, model) = counted(cell[start..end].trim());
                parts.extend((!model.is_empty()).then_some((count, Some(model))));
                start = next;
            }
        }
    }
    if parts.is_empty() { vec![(None, None)] } else { parts }
}

/// The host range that a name such as `x01-x04` may have been meant as.
pub fn unbracketed_range(name: &str) -> Option<String> {
    let (first, last) = name.split_once('-')?;
    let prefix = first.trim_end_matches(|c: char| c.is_ascii_digit());
    let (from, to) =
        (&first[prefix.len()..], last.strip_prefix(prefix).filter(|_| !prefix.is_empty())?);
    (from.parse::<u32>().ok()? < to.parse().ok()?).then(|| format!("{prefix}[{from}-{to}]"))
}
