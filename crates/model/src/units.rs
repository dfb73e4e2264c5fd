//! Sizes, rates and times, as people write them.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What an amount measures. Amounts are kept in bytes, bit/s and seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Quantity {
    Size,
    Rate,
    Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unit {
    pub quantity: Quantity,
    /// How many bytes, bit/s or seconds one of it is.
    pub factor: f64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum UnitError {
    #[error("`{0}` is not a number")]
    NotANumber(String),
    #[error("`{0}` has no unit; {hint}", hint = .1.hint(.0))]
    Missing(String, Quantity),
    #[error("`{unit}` is not a unit of {}; {}", .quantity.name(), .quantity.hint(.number))]
    Unknown { number: String, unit: String, quantity: Quantity },
    #[error("`{0}:{1}` can be read two ways; write {0}m{1}s or {0}h{1}m")]
    Ambiguous(String, String),
    #[error("`{0}` is too large")]
    TooLarge(String),
}

/// Whole numbers up to here are exact in an `f64`: nine petabytes.
pub const MAX_AMOUNT: f64 = (1u64 << 53) as f64;

impl Quantity {
    pub const ALL: [Self; 3] = [Self::Size, Self::Rate, Self::Time];

    pub fn name(self) -> &'static str {
        match self {
            Self::Size => "size",
            Self::Rate => "bandwidth",
            Self::Time => "time",
        }
    }

    pub fn base_unit(self) -> &'static str {
        match self {
            Self::Size => "B",
            Self::Rate => "bps",
            Self::Time => "s",
        }
    }

    fn hint(self, number: &str) -> String {
        match self {
            Self::Size => format!("write {number}GiB, {number}GB or {number}MiB"),
            Self::Rate => format!("write {number}Gbps or {number}Mbps"),
            Self::Time => format!("write {number}ms, {number}s, {number}m or {number}h"),
        }
    }

    /// Reads the name of one of this quantity's units.
    pub fn unit(self, name: &str) -> Option<Unit> {
        let lower = name.trim().to_lowercase();
        let factor = match self {
            Self::Size => size_factor(&lower),
            Self::Rate => rate_factor(name.trim(), &lower),
            Self::Time => time_factor(&lower),
        }?;
        Some(Unit { quantity: self, factor })
    }

    /// Reads `512GiB`, `2.5 Gbps` or `20ms`. `default` is the unit of a bare number.
    pub fn parse(self, text: &str, default: Option<Unit>) -> Result<f64, UnitError> {
        let (number, digits, unit) = split_number(text)?;
        let unit = match (unit, default) {
            ("", Some(unit)) => unit,
            ("", None) if number == 0.0 => return Ok(0.0),
            ("", None) => return Err(UnitError::Missing(digits.into(), self)),
            (name, _) => self.unit(name).ok_or_else(|| UnitError::Unknown {
                number: digits.into(),
                unit: name.into(),
                quantity: self,
            })?,
        };
        let amount = unit.scale(number);
        if amount > MAX_AMOUNT { Err(UnitError::TooLarge(text.into())) } else { Ok(amount) }
    }

    pub fn format(self, amount: f64) -> String {
        match self {
            Self::Size => format_size(amount as u64),
            Self::Rate => scaled(amount, 1e3, &["bps", "kbps", "Mbps", "Gbps", "Tbps"]),
            Self::Time if amount > 0.0 && amount < 1.0 => scaled(amount * 1e6, 1e3, &["us", "ms"]),
            Self::Time => format_duration(Duration::from_secs(amount as u64)),
        }
    }
}

impl Unit {
    /// A unit of any quantity. A lone letter is taken for none: `m` could be any of the three.
    pub fn parse(name: &str) -> Option<Self> {
        if name.len() == 1 && !"Bsh".contains(name) {
            return None;
        }
        Quantity::ALL.into_iter().find_map(|quantity| quantity.unit(name))
    }

    /// `number` of this unit in the base unit. Bytes and bit/s are whole.
    pub fn scale(self, number: f64) -> f64 {
        match self.quantity {
            Quantity::Time => (number * self.factor * 1e9).round() / 1e9,
            Quantity::Size | Quantity::Rate => (number * self.factor).round(),
        }
    }
}

fn prefix_power(name: &str) -> (i32, &str) {
    match name.chars().next().and_then(|first| "kmgtp".find(first)) {
        Some(index) => (index as i32 + 1, &name[1..]),
        None => (0, name),
    }
}

fn size_factor(lower: &str) -> Option<f64> {
    // `o` is the octet of French spreadsheets. A bare `G` is binary, as in Slurm.
    match prefix_power(lower) {
        (0, "b" | "byte" | "bytes") => Some(1.0),
        (power @ 1.., "b" | "o" | "byte" | "bytes") => Some(1000f64.powi(power)),
        (power @ 1.., "" | "i" | "ib" | "io") => Some(1024f64.powi(power)),
        _ => None,
    }
}

fn rate_factor(name: &str, lower: &str) -> Option<f64> {
    let (power, rest) = prefix_power(lower);
    // Only a capital B before a slash means bytes: `GBPS` is `Gbps` in capitals.
    let bits = match rest {
        "b/s" | "b/sec" if name.contains("B/s") => 8.0,
        "bps" | "bit/s" | "bits/s" | "b/s" | "b/sec" => 1.0,
        "" | "bit" | "bits" | "be" | "bs" if power > 0 => 1.0,
        "b" if power > 0 && name.ends_with('b') => 1.0,
        _ => return None,
    };
    Some(bits * 1000f64.powi(power))
}

fn time_factor(lower: &str) -> Option<f64> {
    Some(match lower {
        "ns" => 1e-9,
        "us" | "µs" | "μs" | "microseconds" => 1e-6,
        "ms" | "milliseconds" => 1e-3,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => return None,
    })
}

/// Splits `2.5 Gbps` into the number, its digits and the unit.
pub fn split_number(text: &str) -> Result<(f64, &str, &str), UnitError> {
    let text = text.trim();
    let digits_end = |from: usize| {
        from + text[from..]
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len() - from)
    };
    let mut end = digits_end(0);
    if let Some(exponent) = text[end..].strip_prefix(['e', 'E']) {
        let exponent = exponent.trim_start_matches(['+', '-']);
        if exponent.starts_with(|c: char| c.is_ascii_digit()) {
            end = digits_end(text.len() - exponent.len());
        }
    }
    match text[..end].parse::<f64>() {
        Ok(number) if number.is_finite() => Ok((number, &text[..end], text[end..].trim())),
        _ => Err(UnitError::NotANumber(text.into())),
    }
}

pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    Quantity::Size.parse(text, None).map(|bytes| bytes as u64)
}

/// Reads `90s`, `1h30m` or `1.5h`, and Slurm's `hours:minutes:seconds` and `days-hours[:minutes[:seconds]]`.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let text = text.trim();
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let is_clock = clock.chars().all(|c| c.is_ascii_digit() || c == ':');
    let spelled = match (text.contains('-'), &clock.split(':').collect::<Vec<_>>()[..]) {
        _ if !is_clock => text.to_owned(),
        (_, [hours, minutes, seconds]) => format!("{days}d{hours}h{minutes}m{seconds}s"),
        (true, [hours, minutes]) => format!("{days}d{hours}h{minutes}m"),
        (true, [hours]) => format!("{days}d{hours}h"),
        (false, [first, second]) => {
            return Err(UnitError::Ambiguous(first.to_string(), second.to_string()));
        }
        _ => text.to_owned(),
    };
    let (mut rest, mut seconds) = (spelled.as_str(), 0.0);
    loop {
        let unit = split_number(rest).map_err(|_| UnitError::NotANumber(text.into()))?.2;
        let next = unit.find(|c: char| c.is_ascii_digit()).unwrap_or(unit.len());
        let (piece, after) = rest.split_at(rest.len() - (unit.len() - next));
        seconds += Quantity::Time.parse(piece, None)?;
        if after.is_empty() {
            return Duration::try_from_secs_f64(seconds)
                .map_err(|_| UnitError::TooLarge(text.into()));
        }
        rest = after;
    }
}

fn scaled(mut amount: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while amount >= step && unit + 1 < units.len() {
        amount /= step;
        unit += 1;
    }
    // Rounding down never shows a machine as having what it lacks.
    format!("{}{}", (amount * 10.0 + 1e-6).floor() / 10.0, units[unit])
}

/// A size in the unit that it was most likely written in.
pub fn format_size(bytes: u64) -> String {
    if bytes >= 1_000_000 && bytes.is_multiple_of(1_000_000) && !bytes.is_multiple_of(1 << 20) {
        return scaled(bytes as f64, 1e3, &["B", "kB", "MB", "GB", "TB", "PB"]);
    }
    scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"])
}

/// A duration in its two largest units, such as `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    if seconds == 0 && duration.subsec_millis() > 0 {
        return format!("{}ms", duration.subsec_millis());
    }
    let parts = [
        (seconds / 86_400, 'd'),
        (seconds / 3600 % 24, 'h'),
        (seconds / 60 % 60, 'm'),
        (seconds % 60, 's'),
    ];
    let largest = parts.iter().skip_while(|(count, _)| *count == 0).take(2);
    let text: String = largest
        .filter(|(count, _)| *count > 0)
        .map(|(count, unit)| format!("{count}{unit}"))
        .collect();
    if text.is_empty() { "0s".into() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimal_binary_and_slurm_sizes_differ() {
        for (text, bytes) in [
            ("40GB", 40_000_000_000),
            ("40 gb", 40_000_000_000),
            ("40 Go", 40_000_000_000),
            ("40GiB", 40 << 30),
            ("40G", 40 << 30),
            ("40Gi", 40 << 30),
            ("1.5TiB", 3 << 39),
            ("40536MiB", 40536 << 20),
            ("1e3B", 1000),
            ("0", 0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn a_bad_size_says_how_to_write_it() {
        assert!(parse_size("256").unwrap_err().to_string().contains("256GiB"));
        assert!(parse_size("2Gbps").unwrap_err().to_string().contains("not a unit of size"));
        for bad in ["", "-1GB", "GB", "1.2.3GB", "1e999GB", "99999PB", "nan"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn rates_are_bits_unless_they_say_bytes() {
        for text in ["100Gbps", "100 Gb/s", "100G", "100GbE", "100 Gbit/s", "100GBPS", "12.5GB/s"] {
            assert_eq!(Quantity::Rate.parse(text, None), Ok(1e11), "{text}");
        }
        assert!(Quantity::Rate.parse("100GB", None).is_err());
    }

    #[test]
    fn durations_add_up_their_parts() {
        for (text, seconds) in [
            ("90s", 90),
            ("1h30m", 5400),
            ("1h 30min", 5400),
            ("1.5h", 5400),
            ("2-12:00:00", 216_000),
            ("2-12", 216_000),
            ("3-0:00", 259_200),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for bad in ["10", "4:00", "", "1h30", "-1s", "2-x"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn amounts_are_shown_as_they_were_written() {
        assert_eq!(format_size(512 << 30), "512GiB");
        assert_eq!(format_size(80_000_000_000), "80GB");
        assert_eq!(format_size(40536 << 20), "39.5GiB");
        assert_eq!(format_size(424 << 20), "424MiB");
        assert_eq!(Quantity::Rate.format(2.5e9), "2.5Gbps");
        assert_eq!(Quantity::Time.format(0.008), "8ms");
        assert_eq!(format_duration(Duration::from_secs(5400)), "1h30m");
    }
}
