//! Which files of a folder some processes have open for writing, so that none is taken for finished.

use crate::{FORMAT, Processes};
use gridlore_model::codec;
use std::{collections::HashMap, fs, io, os::unix::fs::MetadataExt, path::Path};

/// In a rank's folder: what it was writing when it was sent a signal that may have killed it.
const TORN: &str = "torn";

pub struct Written {
    /// From the working folder.
    pub path: String,
    pub inode: u64,
    /// Whether it is only appended to.
    pub is_log: bool,
}

/// What the descendants of `root` are writing in `folder`, which is below `work`.
pub fn written(root: i32, work: &Path, folder: &str) -> Vec<Written> {
    let mut open = HashMap::new();
    for pid in Processes::read().descendants(root) {
        for descriptor in fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten() {
            let about = format!("/proc/{pid}/fdinfo/{}", descriptor.file_name().display());
            let about = fs::read_to_string(about).unwrap_or_default();
            let flags = about
                .lines()
                .find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
            if let Some(flags) = flags.filter(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
                && let Ok(file) = fs::metadata(descriptor.path())
            {
                *open.entry((file.dev(), file.ino())).or_insert(true) &=
                    flags & libc::O_APPEND != 0;
            }
        }
    }
    let files =
        walkdir::WalkDir::new(work.join(folder)).follow_root_links(false).into_iter().flatten();
    let written = files.filter_map(|file| {
        let about = file.metadata().ok().filter(fs::Metadata::is_file)?;
        let is_log = *open.get(&(about.dev(), about.ino()))?;
        let path = gridlore_files::relative(file.path().strip_prefix(work).ok()?)?;
        Some(Written { path, inode: about.ino(), is_log })
    });
    written.collect()
}

/// Each path with its inode. `None` if no signal of gridlore's has ended the rank, or it is not known what that tore.
pub fn torn(rank_folder: &Path) -> Option<Vec<(String, u64)>> {
    codec::decode(FORMAT, &fs::read(rank_folder.join(TORN)).ok()?).ok()
}

pub(crate) fn note_torn(rank_folder: &Path, torn: &[(String, u64)]) -> io::Result<()> {
    fs::write(rank_folder.join(TORN), codec::encode(FORMAT, torn))
}
