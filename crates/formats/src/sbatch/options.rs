//! The options of `sbatch`, and what each means away from its cluster.

use gridlore_model::text::suggestion;
use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub enum Meaning {
    Honoured,
    /// It asks for what happens anyway.
    Harmless,
    /// It makes sense at one cluster only, or only tunes.
    Local,
    /// With what to do instead.
    Refused(&'static str),
}

pub struct Known {
    pub name: &'static str,
    letter: Option<char>,
    pub takes_value: bool,
    pub meaning: Meaning,
}

/// Each is `name`, then `/L` if it has a letter, then `=` if it needs a value.
const TABLE: [(Meaning, &str); 7] = [
    (
        Meaning::Honoured,
        "array/a= begin/b= constraint/C= cpus-per-gpu= cpus-per-task/c= exclude/x= exclusive export= gpus/G= \
         gpus-per-node= gpus-per-task= gres= job-name/J= mem= mem-per-cpu= mem-per-gpu= mincpus= nodelist/w= \
         nodes/N= ntasks/n= ntasks-per-node= time/t= tmp= no-requeue requeue",
    ),
    (Meaning::Harmless, "parsable quiet/Q verbose/v comment= use-min-nodes ignore-pbs"),
    (
        Meaning::Local,
        "partition/p= account/A= qos/q= reservation= clusters/M= cluster-constraint= wckey= mcs-label= \
         mail-type= mail-user= nice priority= profile= acctg-freq= network= switches= contiguous spread-job \
         prefer= hint= distribution/m= cpu-freq= gpu-freq= gpu-bind= mem-bind= gres-flags= core-spec/S= \
         thread-spec= threads-per-core= cores-per-socket= sockets-per-node= extra-node-info/B= ntasks-per-core= \
         ntasks-per-socket= oversubscribe/s share no-kill/k time-min= get-user-env propagate open-mode= \
         kill-on-invalid-dep= wait-all-nodes= delay-boot= reboot output/o= error/e=",
    ),
    (Meaning::Refused("; `gridlore wait` waits for a job"), "dependency/d= wait/W hold/H"),
    (
        Meaning::Refused("; a job starts in an empty folder, to which --input brings files"),
        "chdir/D= workdir= input/i=",
    ),
    (Meaning::Refused("; --image runs a job in a container"), "container= container-image="),
    (
        Meaning::Refused(""),
        "signal= deadline= licenses/L= overcommit/O ntasks-per-gpu= gpus-per-socket= nodefile/F= export-file= \
         bb= bbf= uid= gid= wrap= test-only batch= tres-per-task=",
    ),
];

pub static OPTIONS: LazyLock<Vec<Known>> = LazyLock::new(|| {
    let known = |meaning: Meaning, word: &'static str| {
        let (name, letter) =
            word.trim_end_matches('=').split_once('/').unwrap_or((word.trim_end_matches('='), ""));
        Known { name, letter: letter.chars().next(), takes_value: word.ends_with('='), meaning }
    };
    TABLE
        .into_iter()
        .flat_map(|(meaning, words)| words.split_whitespace().map(move |word| known(meaning, word)))
        .collect()
});

/// The option that a word names, in full, by its letter or by a start that no other has, and the
/// value that is attached to it.
pub fn find(word: &str) -> Result<(&'static Known, Option<&str>), String> {
    if let Some(long) = word.strip_prefix("--") {
        let (name, value) =
            long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
        let name = if name == "tasks-per-node" { "ntasks-per-node" } else { name };
        let begun: Vec<&Known> =
            OPTIONS.iter().filter(|option| option.name.starts_with(name)).collect();
        let found = begun
            .iter()
            .find(|option| option.name == name)
            .or(begun.first().filter(|_| begun.len() == 1));
        let hint = || suggestion(name, OPTIONS.iter().map(|option| option.name));
        return found
            .map(|option| (*option, value))
            .ok_or_else(|| format!("sbatch has no option --{name}{}", hint()));
    } else if ["hetjob", "packjob"].contains(&word) {
        return Err(
            "a heterogeneous job cannot be honoured; --request asks for groups of machines".into(),
        );
    }
    let mut letters = word.strip_prefix('-').ok_or(format!("{word:?} is not an option"))?.chars();
    let letter = letters.next();
    let option = OPTIONS.iter().find(|option| letter.is_some() && option.letter == letter);
    Ok((
        option.ok_or(format!("sbatch has no option {word}"))?,
        Some(letters.as_str()).filter(|value| !value.is_empty()),
    ))
}
