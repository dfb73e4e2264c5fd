//! Which files of a folder some processes have open for writing, so that none is taken for finished.

use crate::{FORMAT, Processes};
use gridlore_model::codec;
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, fs, io, os::unix::fs::MetadataExt, path::Path, time::Duration};

/// In a rank's folder: what it was writing when it was sent a signal that may have killed it.
const TORN: &str = "torn";

/// A job may write one checkpoint as several files, so it is whole only when nothing has changed for this long.
pub const QUIET: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Written {
    /// From the working folder.
    pub path: String,
    pub inode: u64,
    /// Whether it is only appended to.
    pub is_log: bool,
    /// Whether all who write it handle SIGTERM.
    pub is_guarded: bool,
}

/// What the descendants of `root` are writing in `folder`, which is below `work`.
pub fn written(root: i32, work: &Path, folder: &str) -> Vec<Written> {
    let mut open = HashMap::new();
    for pid in Processes::read().descendants(root) {
        let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let caught = String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
        let handles = caught.is_some_and(|signals| signals >> (libc::SIGTERM - 1) & 1 == 1);
        for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let about = format!("/proc/{pid}/fdinfo/{}", descriptor.file_name().display());
            let about = fs::read_to_string(about).unwrap_or_default();
            let flags = about
                .lines()
                .find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
            if let Some(flags) = flags.filter(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
                && let Ok(file) = fs::metadata(descriptor.path())
            {
                let (is_log, is_guarded) =
                    open.entry((file.dev(), file.ino())).or_insert((true, true));
                (*is_log, *is_guarded) =
                    (*is_log && flags & libc::O_APPEND != 0, *is_guarded && handles);
            }
        }
    }
    let files =
        walkdir::WalkDir::new(work.join(folder)).follow_root_links(false).into_iter().flatten();
    let written = files.filter_map(|file| {
        let about = file.metadata().ok().filter(fs::Metadata::is_file)?;
        let (is_log, is_guarded) = *open.get(&(about.dev(), about.ino()))?;
        let path = gridlore_files::relative(file.path().strip_prefix(work).ok()?)?;
        Some(Written { path, inode: about.ino(), is_log, is_guarded })
    });
    written.collect()
}

/// How a rank's checkpoint was when the rank was sent a signal that may have killed it.
#[derive(Default, Serialize, Deserialize)]
pub struct Torn {
    /// The files that were open.
    pub files: Vec<Written>,
    /// Whether it then exited with 0.
    pub has_finished: bool,
    /// Whether it may have been between two files of one checkpoint.
    pub was_restless: bool,
    /// Whether it then failed by itself, maybe while it was saving.
    pub has_crashed: bool,
}

/// `None` if no signal of gridlore's has been sent to the rank.
pub fn torn(rank_folder: &Path) -> Option<Torn> {
    codec::decode(FORMAT, &fs::read(rank_folder.join(TORN)).ok()?).ok()
}

/// For how long no file in a folder has changed, except `logs`.
pub(crate) fn quiet(work: &Path, folder: &str, logs: &[Written]) -> Duration {
    let all =
        walkdir::WalkDir::new(work.join(folder)).follow_root_links(false).into_iter().flatten();
    let files = all
        .filter_map(|file| file.metadata().ok())
        .filter(|about| about.is_file() && logs.iter().all(|log| log.inode != about.ino()));
    files.filter_map(|about| about.modified().ok()?.elapsed().ok()).min().unwrap_or(Duration::MAX)
}
pub(crate) fn note_torn(rank_folder: &Path, torn: &Torn) -> io::Result<()> {
    crate::put(&rank_folder.join(TORN), torn)
}
