//! What a data set and a scratch space must state, since jobs are shown their folders.

use crate::reason::Individual;
use gridlore_model::{Part, PartKind, shape::Reason, term::gl};
use std::collections::HashSet;

const MAX_NAME_BYTES: usize = 128;

pub fn check(kind: PartKind, part: &Individual) -> Result<(), String> {
    let paths: Vec<_> = part.facts_of(gl::PATH).collect();
    // Otherwise another site's ontology could choose which folder is shown.
    let is_sound = matches!(&paths[..], [path] if path.reason == Reason::Stated
        && path.value.text().is_some_and(|path| path.len() > 1 && path.starts_with('/')));
    let is_name = |name: &str| {
        name.len() <= MAX_NAME_BYTES
            && name.starts_with(char::is_alphanumeric)
            && name.chars().all(|c| c.is_alphanumeric() || "-_.+@".contains(c))
    };
    let is_named = matches!(part.texts(gl::NAME).collect::<Vec<_>>()[..], [name] if is_name(name));
    Err(match kind {
        PartKind::Data if !is_named => format!(
            "a data set needs one gl:name, of up to {MAX_NAME_BYTES} letters, digits and `-_.+@`"
        ),
        _ if kind.is_storage() && !is_sound => format!(
            "gl:{} needs one gl:path of its own, in full, such as \"/srv/{0}\"",
            kind.word()
        ),
        PartKind::Scratch if part.number(gl::SIZE).is_none() => {
            "scratch space needs a gl:size, such as \"2TB\"".into()
        }
        _ => return Ok(()),
    })
}

pub fn check_names(parts: &[Part]) -> Result<(), String> {
    let mut names = HashSet::new();
    let mut sets = parts.iter().filter(|part| part.kind == PartKind::Data);
    sets.find(|set| !names.insert(set.label().to_ascii_lowercase()))
        .map_or(Ok(()), |set| Err(format!("a machine has two data sets called `{}`", set.label())))
}
