//! Slurm's ways to write counts, sizes, times, resources, features and indexes.

use gridlore_model::{hostlist, job::MAX_ARRAY};
use std::time::Duration;

const MAX_CLAUSES: usize = 256;

pub fn count(text: &str) -> Result<u32, String> {
    text.parse().ok().filter(|count| *count > 0).ok_or("it must be a whole number above 0".into())
}

/// Without a unit it is MiB, and every unit is a power of 1,024.
pub fn size(text: &str) -> Result<u64, String> {
    let upper = text.to_ascii_uppercase();
    let (number, unit) = upper.split_at(upper.trim_end_matches(char::is_alphabetic).len());
    let unit = unit.trim_end_matches("IB").trim_end_matches('B');
    let power = ["K", "M", "G", "T"]
        .iter()
        .position(|known| *known == unit)
        .or(unit.is_empty().then_some(1));
    let bytes = number
        .parse::<u64>()
        .ok()
        .zip(power)
        .and_then(|(number, power)| number.checked_mul(1 << (10 * (power + 1))));
    bytes.ok_or("it must be a whole number of MiB, or one with K, M, G or T".into())
}

/// `minutes`, `minutes:seconds`, `hours:minutes:seconds`, or `days-hours[:minutes[:seconds]]`.
pub fn time(text: &str) -> Result<Duration, String> {
    if ["infinite", "unlimited", "-1", "0"].contains(&&*text.to_ascii_lowercase()) {
        return Err("a job needs a time limit".into());
    }
    let numbers: Option<Vec<u64>> =
        text.split(['-', ':']).map(|part| part.parse::<u32>().ok().map(Into::into)).collect();
    let has_days = text.split(':').next().is_some_and(|first| first.matches('-').count() == 1);
    let units: &[u64] = match numbers.as_ref().map_or(0, Vec::len) {
        count @ 2..=4 if has_days && text.matches('-').count() == 1 => {
            &[86_400, 3600, 60, 1][..count]
        }
        count @ (1 | 2) if !text.contains('-') => &[60, 1][..count],
        3 if !text.contains('-') => &[3600, 60, 1],
        _ => return Err("it must be MINUTES, MM:SS, HH:MM:SS or D-HH[:MM[:SS]]".into()),
    };
    Ok(Duration::from_secs(
        numbers.into_iter().flatten().zip(units).map(|(number, unit)| number * unit).sum(),
    ))
}

/// `[TYPE:]COUNT`, or a type alone.
pub fn gpus(text: &str) -> Result<(Option<String>, u32), String> {
    let number = |text: &str| text.parse::<u32>().map_err(|_| "it must be [TYPE:]COUNT".to_owned());
    match text.split_once(':') {
        _ if text.contains(',') => Err("a job can ask for one kind of GPU".into()),
        Some((model, count)) => Ok((Some(model.into()), number(count)?)),
        None => Ok(number(text).map_or((Some(text.into()), 1), |count| (None, count))),
    }
}

#[derive(Default)]
pub struct Gres {
    pub gpus: Option<(Option<String>, u32)>,
    pub others: Vec<String>,
}

pub fn gres(text: &str) -> Result<Gres, String> {
    let mut gres = Gres::default();
    for entry in text.split(',').filter(|entry| !entry.eq_ignore_ascii_case("none")) {
        match entry.split_once(':').unwrap_or((entry, "1")) {
            ("gpu", _) if gres.gpus.is_some() => {
                return Err("a job can ask for one kind of GPU".into());
            }
            ("gpu", rest) => gres.gpus = Some(gpus(rest)?),
            ("mps" | "shard", _) => return Err("a job gets whole GPUs".into()),
            (name, _) => gres.others.push(name.into()),
        }
    }
    Ok(gres)
}

/// As one word of a query.
pub fn quoted(text: &str) -> String {
    let is_plain = text.starts_with(char::is_alphabetic)
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_plain { text.into() } else { format!("\"{}\"", text.replace(['"', '\\'], "")) }
}

pub fn hosts(text: &str) -> Result<String, String> {
    hostlist::expand(text)
        .map(|_| format!("\"{}\"", text.replace(['"', '\\'], "")))
        .map_err(|cause| cause.to_string())
}

/// Features joined by `&` and `|`, which Slurm reads from left to right, as all of some alternatives.
pub fn constraint(text: &str) -> Result<Vec<Vec<String>>, String> {
    fn group(rest: &mut &str, depth: usize) -> Result<Vec<Vec<String>>, String> {
        let (mut all, mut joint): (Vec<Vec<String>>, _) = (Vec::new(), '&');
        loop {
            let next = if let Some(inner) = rest.strip_prefix(['(', '[']).filter(|_| depth < 8) {
                *rest = inner;
                let inner = group(rest, depth + 1)?;
                *rest = rest.strip_prefix([')', ']']).ok_or("a bracket is not closed")?;
                inner
            } else {
                let name;
                (name, *rest) = rest
                    .split_at(rest.find(['&', ',', '|', '(', ')', '[', ']']).unwrap_or(rest.len()));
                vec![vec![
                    Some(name.trim())
                        .filter(|name| !name.is_empty())
                        .ok_or("a feature is missing")?
                        .into(),
                ]]
            };
            all = match joint {
                '|' => all
                    .iter()
                    .flat_map(|left| next.iter().map(|right| [&left[..], right].concat()))
                    .take(MAX_CLAUSES + 1)
                    .collect(),
                _ => [all, next].concat(),
            };
            if all.len() > MAX_CLAUSES {
                return Err(format!("it makes more than {MAX_CLAUSES} clauses"));
            }
            let Some(found) = rest.chars().next().filter(|next| "&,|".contains(*next)) else {
                return Ok(all);
            };
            (joint, *rest) = (found, &rest[1..]);
        }
    }
    if text.contains('*') {
        return Err(
            "counts of nodes cannot be honoured; --request asks for groups of machines".into()
        );
    }
    let mut rest = text;
    group(&mut rest, 0).and_then(|all| {
        rest.is_empty().then_some(all).ok_or("it is not features joined by & and |".into())
    })
}

/// Ranges as their first index, last index and step, and the most tasks at once.
pub type Array = (Vec<[u32; 3]>, Option<u32>);

pub fn array(text: &str) -> Result<Array, String> {
    let (list, most) = text.split_once('%').map_or((text, None), |(list, most)| (list, Some(most)));
    let range = |text: &str| {
        let (bounds, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
        let [first, last, step] =
            [first.parse::<u32>().ok()?, last.parse().ok()?, step.parse().ok()?];
        (first <= last && step > 0).then(|| [first, last - (last - first) % step, step])
    };
    let ranges: Option<Vec<[u32; 3]>> =
        list.trim_matches(['[', ']']).split(',').map(range).collect();
    let ranges = ranges.ok_or("it must be indexes such as 1-10, 0-30:5 or 1,4,9%2")?;
    let tasks: u64 =
        ranges.iter().map(|[first, last, step]| u64::from((last - first) / step) + 1).sum();
    (tasks <= MAX_ARRAY.into())
        .then_some(())
        .ok_or(format!("an array has up to {MAX_ARRAY} tasks"))?;
    Ok((ranges, most.map(count).transpose()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_slurm_reads_them() {
        let seconds = ["10", "4:00", "2-12", "3-0:00", "1:02:03", "2-x", "1:2-3", "1:2:3:4", ""]
            .map(|text| time(text).ok().map(|time| time.as_secs()));
        assert_eq!(
            seconds,
            [
                Some(600),
                Some(240),
                Some(60 * 3600),
                Some(72 * 3600),
                Some(3723),
                None,
                None,
                None,
                None
            ]
        );
    }

    #[test]
    fn constraints_are_read_from_left_to_right() {
        let read = |text| {
            constraint(text)
                .map(|all| all.iter().map(|any| any.join("|")).collect::<Vec<_>>().join(" "))
        };
        assert_eq!(
            ["a&b|c", "a&(b|c)", "[a|b],c"].map(|text| read(text).unwrap()),
            ["a|c b|c", "a b|c", "a|b c"]
        );
        assert!(["a&", "(a", "a)", "[a*2&b*1]"].into_iter().all(|text| read(text).is_err()));
    }
}
