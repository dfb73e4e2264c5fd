//! Small helpers for messages to people.

use std::borrow::Cow;

/// A name without letter case or punctuation, so that `x86-64_V3` and `x86_64_v3` are one.
pub fn fold(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// FNV-1a with a final mix. Peers must agree on it, so it cannot be the standard library's.
pub fn stable_hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step);
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The candidate that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = fold(word);
    let allowed = word.chars().count().div_ceil(3).min(3);
    candidates
        .into_iter()
        .filter_map(|candidate| {
            let folded = fold(candidate);
            let distance = strsim::damerau_levenshtein(&word, &folded);
            let abbreviates = word.len() >= 3 && folded.starts_with(&word);
            let shared = word.chars().zip(folded.chars()).take_while(|(a, b)| a == b).count();
            (distance <= allowed || abbreviates).then_some((
                distance,
                std::cmp::Reverse(shared),
                candidate,
            ))
        })
        .min()
        .map(|(_, _, candidate)| candidate)
}

/// "did you mean …?" for the [`closest`] candidate.
pub fn did_you_mean<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<String> {
    closest(word, candidates).map(|candidate| format!("did you mean `{candidate}`?"))
}

/// [`did_you_mean`] as the end of a message, or nothing.
pub fn suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    did_you_mean(word, candidates).map(|hint| format!("; {hint}")).unwrap_or_default()
}

/// Whether a terminal would obey it, or turn the text around it.
pub fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with everything escaped that could steer a terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(steers) {
        return text.into();
    }
    let escape = |c: char| if steers(c) { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(escape).collect::<String>().into()
}

/// "1 machine", "2 machines".
pub fn counted<N: std::fmt::Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == N::from(1) { "" } else { "s" })
}

/// The first few items, and how many more there are.
pub fn some_of<T: std::fmt::Display>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(most).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// For a cell of a spreadsheet, which would take some texts for formulas.
pub fn inert(text: &str) -> String {
    let text = printable(text);
    let is_formula =
        text.trim_start().starts_with(['=', '+', '-', '@']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}") } else { text.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_and_abbreviations_get_a_suggestion_and_strangers_none() {
        let words = ["memory", "cores", "Ampere"];
        assert_eq!(closest("memroy", words), Some("memory"));
        assert_eq!(closest("mem", words), Some("memory"));
        assert_eq!(closest("amper", words), Some("Ampere"));
        assert_eq!(closest("banana", words), None);
    }

    #[test]
    fn terminal_escapes_become_text() {
        assert_eq!(printable("a\x1b[2Jb\n"), "a\\u{1b}[2Jb\\n");
        assert_eq!(printable("é"), "é");
    }
}
