//! The folders of a site's attempts: each has the job's files, its output and, at last, its ending.

use gridlore_model::{
    codec,
    job::{Attempt, Ending, Stream},
};
use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

const ENDING_FORMAT: u8 = 1;
/// Output is kept this long. The scheduler forgets an uncollected attempt no later.
const KEEP: Duration = Duration::from_secs(31 * 86_400);

#[derive(Clone)]
pub struct Attempts {
    root: PathBuf,
}

impl Attempts {
    pub fn of_site(site_folder: &Path) -> Self {
        Self { root: site_folder.join("jobs") }
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn folder(&self, attempt: &Attempt) -> PathBuf {
        self.root.join(attempt.to_string())
    }

    pub(crate) fn log(&self, attempt: &Attempt, stream: Stream) -> PathBuf {
        self.folder(attempt).join(if stream == Stream::Stdout { "stdout" } else { "stderr" })
    }

    /// Makes the attempt's folder. False if it was there, and so the attempt has been started before.
    pub(crate) fn claim(&self, attempt: &Attempt) -> io::Result<bool> {
        DirBuilder::new().mode(0o700).recursive(true).create(&self.root)?;
        match fs::create_dir(self.folder(attempt)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            made => made.and_then(|()| File::open(&self.root)?.sync_all()).map(|()| true),
        }
    }

    pub fn ending(&self, attempt: &Attempt) -> Option<Ending> {
        codec::decode(ENDING_FORMAT, &fs::read(self.folder(attempt).join("ending")).ok()?).ok()
    }

    pub fn ended_ago(&self, attempt: &Attempt) -> Option<Duration> {
        ended_ago(&self.folder(attempt))
    }

    /// Only the first is kept, with its time.
    pub(crate) fn save_ending(&self, attempt: &Attempt, ending: &Ending) -> io::Result<()> {
        File::create_new(self.folder(attempt).join("ending"))?
            .write_all(&codec::encode(ENDING_FORMAT, ending))
    }

    /// Up to `most` bytes of an attempt's output, from `offset` on. `None` if its folder is gone.
    pub fn read_log(
        &self,
        attempt: &Attempt,
        stream: Stream,
        offset: u64,
        most: usize,
    ) -> io::Result<Option<Vec<u8>>> {
        let file = match File::open(self.log(attempt, stream)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(self.folder(attempt).exists().then(Vec::new));
            }
            file => file?,
        };
        let mut bytes =
            vec![0; file.metadata()?.len().saturating_sub(offset).min(most as u64) as usize];
        file.read_exact_at(&mut bytes, offset.min(i64::MAX as u64))?;
        Ok(Some(bytes))
    }

    /// Removes what an attempt that has ended left in its working folders.
    pub fn clear(&self, attempt: &Attempt) -> io::Result<()> {
        remove(&self.folder(attempt).join(crate::sandbox::SCRATCH))
    }

    /// Removes the attempts that ended long ago.
    pub fn prune(&self) {
        for folder in
            fs::read_dir(&self.root).into_iter().flatten().flatten().map(|entry| entry.path())
        {
            if ended_ago(&folder).is_some_and(|age| age > KEEP) {
                let _ = remove(&folder);
            }
        }
    }
}

fn ended_ago(folder: &Path) -> Option<Duration> {
    fs::metadata(folder.join("ending")).ok()?.modified().ok()?.elapsed().ok()
}

/// Removes a tree, even one whose folders a job made read-only.
fn remove(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        outcome => return outcome,
    }
    let mut pending = vec![folder.to_owned()];
    while let Some(folder) = pending.pop() {
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))?;
        let entries = fs::read_dir(&folder)?.flatten();
        pending.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
    }
    fs::remove_dir_all(folder)
}
