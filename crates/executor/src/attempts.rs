//! The folders of a site's attempts: each has the job's files, its output and its tasks' endings.

use crate::{Work, sandbox::SCRATCH};
use gridlore_model::{
    codec,
    job::{Attempt, Ending, Stream},
};
use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

const ENDING_FORMAT: u8 = 1;
/// The file that lists an attempt's outputs, until they are taken.
const KEEP: &str = "keep";

/// How a task ended, and how long the attempt's two logs were then.
pub(crate) type Done = (Ending, [u64; 2]);

/// The tasks that a batch has finished. Nothing syncs it, so it is whole only until the host restarts.
pub(crate) struct Progress(File);

impl Progress {
    pub fn add(&mut self, done: &Done) -> io::Result<()> {
        self.0.write_all(&codec::frame(ENDING_FORMAT, done))
    }
}

/// Changes when the host restarts.
pub fn boot_id() -> Option<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}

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

    /// Where an attempt's working folders are filled before it starts.
    pub fn inputs(&self, attempt: &Attempt) -> PathBuf {
        self.root.join(".inputs").join(attempt.to_string())
    }

    pub fn make_root(&self) -> io::Result<()> {
        DirBuilder::new().mode(0o700).recursive(true).create(&self.root)
    }

    /// Gives a claimed attempt its inputs, and notes whether it has outputs.
    pub(crate) fn furnish(&self, work: &Work) -> io::Result<()> {
        let folder = self.folder(&work.attempt);
        if work.extras.has_inputs {
            fs::rename(self.inputs(&work.attempt), &folder)?;
        }
        note_outputs(&folder, work)
    }

    /// Claims an attempt whose folder is a pilot's, in the spool.
    pub fn link(&self, work: &Work, pilot: &Path) -> io::Result<()> {
        self.make_root()?;
        match std::os::unix::fs::symlink(pilot, self.folder(&work.attempt)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => note_outputs(pilot, work),
        }
    }

    pub fn folder(&self, attempt: &Attempt) -> PathBuf {
        self.root.join(attempt.to_string())
    }

    pub(crate) fn log(&self, attempt: &Attempt, stream: Stream) -> PathBuf {
        self.folder(attempt).join(if stream == Stream::Stdout { "stdout" } else { "stderr" })
    }

    /// Makes the attempt's folder. False if it was there, and so the attempt has been started before.
    /// A restart of the host may undo a claim, so [`Self::claim_all`] must follow one.
    pub(crate) fn claim(&self, attempt: &Attempt) -> io::Result<bool> {
        self.make_root()?;
        match fs::create_dir(self.folder(attempt)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            made => made.map(|()| true),
        }
    }

    /// Keeps these attempts from starting, because they may have before the host restarted.
    pub fn claim_all(&self, attempts: &[Attempt]) -> io::Result<()> {
        attempts.iter().try_for_each(|attempt| self.claim(attempt).map(drop))
    }

    pub(crate) fn begin_batch(&self, attempt: &Attempt) -> io::Result<Progress> {
        let mut file = File::create_new(self.folder(attempt).join("progress"))?;
        file.write_all(&codec::frame(ENDING_FORMAT, &boot_id())).map(|()| Progress(file))
    }

    /// The tasks that a batch has finished, and whether that is surely all.
    fn progress(&self, attempt: &Attempt) -> (Vec<Done>, bool) {
        let bytes = fs::read(self.folder(attempt).join("progress")).unwrap_or_default();
        let mut frames = codec::frames(&bytes);
        let boot: Option<String> =
            frames.next().and_then(|body| codec::decode(ENDING_FORMAT, body).ok()?);
        let done = frames.map_while(|body| codec::decode(ENDING_FORMAT, body).ok());
        (done.collect(), boot.is_some() && boot == boot_id())
    }

    fn finished(&self, attempt: &Attempt) -> Option<Vec<Done>> {
        codec::decode(ENDING_FORMAT, &fs::read(self.folder(attempt).join("ending")).ok()?).ok()
    }

    /// How the tasks ended of an attempt that was claimed, and that no supervisor is running.
    pub(crate) fn recover(&self, attempt: &Attempt, tasks: usize) -> Vec<Done> {
        self.finished(attempt).unwrap_or_else(|| {
            let (mut done, is_whole) = self.progress(attempt);
            let lost = Ending::Lost("its host or its supervisor went down while it ran".into());
            done.resize(
                if is_whole { tasks.min(done.len() + 1) } else { tasks },
                (lost, [u64::MAX; 2]),
            );
            done
        })
    }

    pub fn has_ended(&self, attempt: &Attempt) -> bool {
        self.folder(attempt).join("ending").exists()
    }

    /// Whether an attempt that has ended wrote more than its logs could take.
    pub fn is_cut_short(&self, attempt: &Attempt) -> bool {
        let Some((_, written)) = self.finished(attempt).and_then(|mut done| done.pop()) else {
            return false;
        };
        [Stream::Stdout, Stream::Stderr].into_iter().zip(written).any(|(stream, written)| {
            written < u64::MAX
                && fs::metadata(self.log(attempt, stream)).map_or(0, |log| log.len()) < written
        })
    }

    pub fn ended_ago(&self, attempt: &Attempt) -> Option<Duration> {
        ended_ago(&self.folder(attempt))
    }

    /// Only the first is kept, with its time.
    pub fn save_ending(&self, attempt: &Attempt, done: &[Done]) -> io::Result<()> {
        let path = self.folder(attempt).join("ending");
        match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            file => file?
                .write_all(&codec::encode(ENDING_FORMAT, done))
                .inspect_err(|_| _ = fs::remove_file(&path)),
        }
    }
    /// Where the output of a batch's task begins and ends in each log. `None` if it has not begun.
    pub fn bounds(&self, attempt: &Attempt, position: usize) -> Option<[Range<u64>; 2]> {
        let done = self.finished(attempt).unwrap_or_else(|| self.progress(attempt).0);
        let starts =
            position.checked_sub(1).map_or(Some([0; 2]), |last| Some(done.get(last)?.1))?;
        let ends = done.get(position).map_or([u64::MAX; 2], |(_, ends)| *ends);
        Some([0, 1].map(|stream| starts[stream]..ends[stream]))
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

    /// Removes what an attempt that has ended left in its working folders, except its outputs.
    pub fn clear(&self, attempt: &Attempt) -> io::Result<()> {
        remove(&self.inputs(attempt))?;
        let folder = self.folder(attempt);
        working_folders(&folder).try_for_each(|work| remove_tmp(work.parent().unwrap_or(&work)))?;
        let outputs: Vec<String> = match fs::read(folder.join(KEEP)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return remove(&folder.join(SCRATCH));
            }
            listed => codec::decode(ENDING_FORMAT, &listed?)?,
        };
        for work in working_folders(&folder) {
            fs::set_permissions(&work, fs::Permissions::from_mode(0o700))?;
            for entry in fs::read_dir(work)?.flatten() {
                match outputs
                    .iter()
                    .any(|path| path == "." || Path::new(path).starts_with(entry.file_name()))
                {
                    true => {}
                    false if entry.file_type()?.is_dir() => remove(&entry.path())?,
                    false => fs::remove_file(entry.path())?,
                }
            }
        }
        Ok(())
    }

    /// Clears an attempt whose outputs have been taken.
    pub fn release(&self, attempt: &Attempt) -> io::Result<()> {
        let _ = fs::remove_file(self.folder(attempt).join(KEEP));
        self.clear(attempt)
    }

    /// Removes the attempts that ended more than `keep` ago, and the oldest while they pass `most` bytes.
    /// What is `needed` stays, because its folder is what keeps it from starting again.
    pub fn prune(&self, keep: Duration, most: u64, needed: &HashSet<PathBuf>) {
        let folders =
            fs::read_dir(&self.root).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut ended: Vec<_> =
            folders.filter_map(|folder| Some((ended_ago(&folder)?, folder))).collect();
        ended.sort_unstable();
        let mut bytes = 0;
        for (age, folder) in ended.into_iter().filter(|(_, folder)| !needed.contains(folder)) {
            bytes += disk_use(&folder);
            if age > keep || bytes > most {
                let _ = fs::read_link(&folder).and_then(|pilot| remove(&pilot));
                let _ = remove(&folder);
            }
        }
    }
}

/// That of the rank which comes at `position` among those at this site.
pub fn working_folder(attempt_folder: &Path, position: usize) -> PathBuf {
    rank_folder(attempt_folder, position).join("work")
}

/// It has the rank's working folder, and files about the rank that the job cannot see.
pub fn rank_folder(attempt_folder: &Path, position: usize) -> PathBuf {
    attempt_folder.join(SCRATCH).join(position.to_string())
}

/// Removes a rank's `/tmp`, which may be on the machine's scratch space.
pub(crate) fn remove_tmp(rank_folder: &Path) -> io::Result<()> {
    let tmp = rank_folder.join("tmp");
    fs::read_link(&tmp).map_or(Ok(()), |elsewhere| remove(&elsewhere))?;
    remove(&tmp)
}
/// Those that are there, in order.
pub fn working_folders(attempt_folder: &Path) -> impl Iterator<Item = PathBuf> {
    (0..).map(|position| working_folder(attempt_folder, position)).take_while(|work| work.exists())
}

fn note_outputs(folder: &Path, work: &Work) -> io::Result<()> {
    let outputs = &work.extras.outputs;
    if outputs.is_empty() {
        Ok(())
    } else {
        fs::write(folder.join(KEEP), codec::encode(ENDING_FORMAT, outputs))
    }
}

pub fn disk_use(folder: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|about| about.blocks() * 512).sum()
}

fn ended_ago(folder: &Path) -> Option<Duration> {
    fs::metadata(folder.join("ending")).ok()?.modified().ok()?.elapsed().ok()
}

/// Removes a tree, even one whose folders a job made read-only.
pub fn remove(folder: &Path) -> io::Result<()> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use gridlore_model::job::JobId;

    #[test]
    fn the_oldest_logs_go_first_and_what_runs_stays() {
        let site = tempfile::tempdir().unwrap();
        let attempts = Attempts::of_site(site.path());
        let all = [1, 2, 3, 4]
            .map(|number| Attempt { job: JobId { home: "a".parse().unwrap(), number }, number: 1 });
        for (attempt, hours) in all.iter().zip([9, 8, 7, 0]) {
            attempts.claim(attempt).unwrap();
            fs::write(attempts.log(attempt, Stream::Stdout), [0; 100_000]).unwrap();
            if hours > 0 {
                let ended = File::create(attempts.folder(attempt).join("ending")).unwrap();
                ended
                    .set_modified(std::time::SystemTime::now() - Duration::from_secs(hours * 3600))
                    .unwrap();
            }
        }
        let kept = || all.each_ref().map(|attempt| attempts.folder(attempt).exists());
        attempts.prune(Duration::MAX, 150_000, &[attempts.folder(&all[0])].into());
        assert_eq!(kept(), [true, false, true, true]);
        attempts.prune(Duration::from_secs(3600), u64::MAX, &HashSet::new());
        assert_eq!(kept(), [false, false, false, true]);
    }
}
