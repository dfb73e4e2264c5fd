//! Host ranges in Slurm's notation, such as `gpu[01-16],login`.

use std::{cmp::Ordering, collections::BTreeMap, fmt::Write};

pub const MAX_HOSTS: usize = 1_000_000;
pub const MAX_NAME_BYTES: usize = 253;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HostListError {
    #[error("a `[` and a `]` do not pair up")]
    Unbalanced,
    #[error("`{0}` is neither a number nor a rising range such as 01-16")]
    BadRange(String),
    #[error("it names more than {MAX_HOSTS} hosts")]
    TooMany,
    #[error("a name has more than {MAX_NAME_BYTES} bytes")]
    TooLong,
    #[error("it names no host")]
    Empty,
}

/// Every name in `list`, in order. Numbers keep their padding.
pub fn expand(list: &str) -> Result<Vec<String>, HostListError> {
    let mut inside = false;
    let patterns = list.split(|c| {
        inside = (inside || c == '[') && c != ']';
        c == ',' && !inside
    });
    let mut hosts = Vec::new();
    for pattern in patterns.map(str::trim).filter(|pattern| !pattern.is_empty()) {
        hosts.extend(expand_pattern(pattern, MAX_HOSTS - hosts.len())?);
    }
    if hosts.is_empty() { Err(HostListError::Empty) } else { Ok(hosts) }
}

fn expand_pattern(mut pattern: &str, room: usize) -> Result<Vec<String>, HostListError> {
    let mut hosts = vec![String::new()];
    while !pattern.is_empty() {
        let (literal, ranges, rest) = match pattern.split_once('[') {
            Some((literal, after)) => {
                let (ranges, rest) = after.split_once(']').ok_or(HostListError::Unbalanced)?;
                (literal, Some(ranges), rest)
            }
            None => (pattern, None, ""),
        };
        if literal.contains(']') {
            return Err(HostListError::Unbalanced);
        }
        let numbers = match ranges {
            Some(ranges) => expand_ranges(ranges, room / hosts.len())?,
            None if room == 0 => return Err(HostListError::TooMany),
            None => vec![String::new()],
        };
        let longest = |names: &[String]| names.iter().map(String::len).max().unwrap_or(0);
        if longest(&hosts) + literal.len() + longest(&numbers) > MAX_NAME_BYTES {
            return Err(HostListError::TooLong);
        }
        hosts = hosts
            .iter()
            .flat_map(|start| numbers.iter().map(move |number| [start, literal, number].concat()))
            .collect();
        pattern = rest;
    }
    Ok(hosts)
}

fn expand_ranges(ranges: &str, room: usize) -> Result<Vec<String>, HostListError> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        // Spreadsheets and word processors turn a hyphen into a dash.
        let (first, last) = range.split_once(['-', '–']).unwrap_or((range, range));
        let (first, last) = (first.trim(), last.trim());
        let (Some(from), Some(to)) = (number(first), number(last)) else {
            return Err(HostListError::BadRange(range.into()));
        };
        if from > to {
            return Err(HostListError::BadRange(range.into()));
        }
        if to - from >= (room - numbers.len()) as u64 {
            return Err(HostListError::TooMany);
        }
        numbers.extend((from..=to).map(|n| format!("{n:0width$}", width = first.len())));
    }
    Ok(numbers)
}

fn number(digits: &str) -> Option<u64> {
    let plain = digits.len() <= 18 && digits.bytes().all(|b| b.is_ascii_digit());
    digits.parse().ok().filter(|_| plain)
}

/// Splits a name around the number that counts its hosts: the last one before any domain.
fn split(name: &str) -> (&str, &str, &str) {
    let label = name.split('.').next().filter(|label| label.contains(|c: char| c.is_alphabetic()));
    let Some(last) = label.unwrap_or(name).rfind(|c: char| c.is_ascii_digit()) else {
        return (name, "", "");
    };
    let prefix = name[..=last].trim_end_matches(|c: char| c.is_ascii_digit());
    (prefix, &name[prefix.len()..=last], &name[last + 1..])
}

/// The order in which people count hosts: `n2` before `n10`.
pub fn natural_order(a: &str, b: &str) -> Ordering {
    let key = |name| {
        let (prefix, digits, suffix) = split(name);
        (prefix, suffix, digits.len(), digits)
    };
    key(a).cmp(&key(b))
}

/// The shortest ranges that [`expand`] to these names.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut groups: BTreeMap<(&str, Option<&str>), Vec<&str>> = BTreeMap::new();
    for name in names {
        match split(name) {
            (prefix, digits, suffix) if number(digits).is_some() => {
                groups.entry((prefix, Some(suffix))).or_default().push(digits);
            }
            _ => drop(groups.entry((name, None)).or_default()),
        }
    }
    let pattern = |((prefix, suffix), mut digits): ((&str, Option<&str>), Vec<&str>)| {
        digits.sort_unstable_by_key(|digits| (digits.len(), *digits));
        let suffix = suffix.unwrap_or_default();
        match digits[..] {
            [] => prefix.to_owned(),
            [only] => format!("{prefix}{only}{suffix}"),
            _ => format!("{prefix}[{}]{suffix}", fold_numbers(&digits)),
        }
    };
    groups.into_iter().map(pattern).collect()
}

fn fold_numbers(mut digits: &[&str]) -> String {
    let mut ranges = String::new();
    while let Some(first) = digits.first() {
        let start = number(first).unwrap_or_default();
        let follows =
            |(n, digits): &(u64, &&str)| **digits == format!("{n:0width$}", width = first.len());
        let length = (start..).zip(digits).take_while(follows).count();
        ranges.push_str(if ranges.is_empty() { "" } else { "," });
        ranges.push_str(first);
        if length > 1 {
            let _ = write!(ranges, "-{}", digits[length - 1]);
        }
        digits = &digits[length..];
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    #[test]
    fn padding_is_kept() {
        assert_eq!(expand("b04-[09-10]").unwrap(), ["b04-09", "b04-10"]);
        assert_eq!(expand("n[098-101]").unwrap(), ["n098", "n099", "n100", "n101"]);
        assert_eq!(expand("a1,a01").unwrap(), ["a1", "a01"]);
        assert_eq!(expand("x,y[001,003]").unwrap(), ["x", "y001", "y003"]);
        assert_eq!(expand("r[1-2]n[1-2].lab").unwrap().last().unwrap(), "r2n2.lab");
    }

    #[test]
    fn a_broken_or_huge_range_is_refused() {
        assert_eq!(expand("n[1-"), Err(HostListError::Unbalanced));
        assert_eq!(expand("n1]"), Err(HostListError::Unbalanced));
        assert_eq!(expand("n[3-1]"), Err(HostListError::BadRange("3-1".into())));
        assert_eq!(expand("n[]"), Err(HostListError::BadRange(String::new())));
        assert_eq!(expand("n[1-99999999999]"), Err(HostListError::TooMany));
        assert_eq!(expand("n[1-2000]x[1-2000]"), Err(HostListError::TooMany));
        assert_eq!(expand(&"n".repeat(254)), Err(HostListError::TooLong));
    }

    #[test]
    fn neighbours_fold_into_ranges() {
        assert_eq!(fold(["n10", "n9", "n8", "n12", "login"]), ["login", "n[8-10,12]"]);
        assert_eq!(fold(["g1.lab2.org", "g2.lab2.org"]), ["g[1-2].lab2.org"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn folding_loses_no_name(names in prop::collection::btree_set("[ab]-?[019]{0,3}(\\.x)?", 1..40)) {
            let mut back = expand(&fold(names.iter().map(String::as_str)).join(",")).unwrap();
            back.sort();
            prop_assert_eq!(back, Vec::from_iter(names));
        }
    }
}
