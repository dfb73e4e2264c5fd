//! What a job finds around it: its user's package cache, data sets, scratch space and a network.

use crate::{Peer, settings::GuestNetwork};
use gridlore_executor::{Isolation, Mount, NOBODY, disk_use, gateway::Reach, remove};
use gridlore_files::Manifest;
use gridlore_model::{PartKind, UserName, codec, term::gl};
use gridlore_scheduler::{Host, Placement, Run};
use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub const CACHE: &str = "/cache";
pub const DATA: &str = "/data";
const PROGRAMS: &str = "/gridlore/bin";

/// uv, pip, Hugging Face and PyTorch go by the first.
const CACHES: [(&str, &str); 6] = [
    ("XDG_CACHE_HOME", ""),
    ("UV_PYTHON_INSTALL_DIR", "/uv-python"),
    ("CONDA_PKGS_DIRS", "/conda"),
    ("npm_config_cache", "/npm"),
    ("APPTAINER_CACHEDIR", "/apptainer"),
    ("CUDA_CACHE_PATH", "/cuda"),
];

/// Projects that agree on these have the same packages.
const PYTHON_PROJECT: [&str; 4] = ["pyproject.toml", "uv.lock", "uv.toml", ".python-version"];

#[derive(Default)]
pub struct Surroundings {
    pub mounts: Vec<Mount>,
    pub variables: Vec<(String, String)>,
    pub path: String,
}

fn short_hash(bytes: &[u8]) -> String {
    hex::encode(&gridlore_files::chunk(bytes).hash[..16])
}

impl Peer {
    fn is_confined(&self, run: &Run) -> bool {
        run.pilot.is_some() || self.executor.confinement().is_ok()
    }

    /// The account that a job's files must belong to, if it is not the peer's.
    pub(crate) fn job_account(&self, run: &Run) -> Option<u32> {
        (rustix::process::geteuid().is_root() && self.is_confined(run)).then_some(NOBODY)
    }

    /// Under Slurm the nodes must reach it.
    fn caches(&self) -> PathBuf {
        self.cluster
            .as_ref()
            .map_or_else(|| self.site.folder.path().join("packages"), |cluster| cluster.packages())
    }

    fn cache_of(&self, user: &UserName) -> PathBuf {
        self.caches().join(short_hash(user.to_string().as_bytes()))
    }

    pub(crate) fn surroundings(&self, run: &Run) -> io::Result<Surroundings> {
        let (cache, is_confined) = (self.cache_of(&run.ask.user), self.is_confined(run));
        // The job owns the inner folder, so the outer one's time can say when it was last used.
        let inner = cache.join("cache");
        if !inner.exists() {
            DirBuilder::new().mode(0o700).recursive(true).create(&inner)?;
        }
        self.job_account(run)
            .map_or(Ok(()), |id| std::os::unix::fs::chown(&inner, Some(id), Some(id)))?;
        File::open(&cache)?.set_modified(SystemTime::now())?;
        let seen_at = if is_confined { CACHE.into() } else { inner.display().to_string() };
        let mut variables =
            Vec::from(CACHES.map(|(name, below)| (name.into(), format!("{seen_at}{below}"))));
        // Hard links cannot lead from the cache to the working folder, and uv would warn of that.
        variables.push(("UV_LINK_MODE".into(), "copy".into()));
        variables
            .extend((!run.launch.data.is_empty()).then(|| ("GRIDLORE_DATA".into(), DATA.into())));
        let lent = self.executor.lent_programs.iter().filter(|_| run.pilot.is_none());
        let programs = lent.clone().map(|source| Mount {
            source: source.clone(),
            target: Path::new(PROGRAMS).join(source.file_name().unwrap_or_default()),
            is_writable: false,
        });
        let more = lent.take(1).filter_map(|program| {
            if is_confined { Some(PROGRAMS) } else { program.parent()?.to_str() }
        });
        Ok(Surroundings {
            mounts: programs
                .chain([Mount { source: inner, target: CACHE.into(), is_writable: true }])
                .collect(),
            variables,
            path: [&*self.executor.path].into_iter().chain(more).collect::<Vec<_>>().join(":"),
        })
    }

    /// Has `uv run` keep a project's environment in the cache, unless the job looks for it in its usual place.
    pub(crate) fn python_environment(&self, run: &Run, inputs: &Manifest) -> Vec<(String, String)> {
        let launch = &run.launch;
        let text =
            launch.command.join(" ") + launch.script.as_ref().map_or("", |script| &script.text);
        let files = inputs.entries.iter().filter(|entry| {
            PYTHON_PROJECT.iter().any(|name| Path::new(&entry.path).ends_with(name))
        });
        let files: Vec<_> = files.map(|entry| (&entry.path, &entry.kind)).collect();
        // Several projects would overwrite each other's packages, as would runs with other extras.
        let projects = files.iter().filter(|(path, _)| path.ends_with(PYTHON_PROJECT[0])).count();
        let choice = ["-extra", "-group", "-dev", "--python"]
            .iter()
            .any(|option| text.contains(option))
            .then_some(&text);
        if projects != 1
            || !text.contains("uv run")
            || text.contains(".venv")
            || !self.is_confined(run)
        {
            return Vec::new();
        }
        let project = short_hash(&codec::encode(0, &(files, &launch.image, choice)));
        vec![("UV_PROJECT_ENVIRONMENT".into(), format!("{CACHE}/environments/{project}"))]
    }

    /// A rank's data sets, and its folder on the machine's scratch space.
    pub(crate) fn storage(
        &self,
        run: &Run,
        placement: &Placement,
        rank: u32,
    ) -> (Vec<Mount>, Option<PathBuf>) {
        let is_needed = !run.launch.data.is_empty() || placement.disk > 0;
        let Some(shape) = is_needed.then(|| self.shape_of(&placement.machine)).flatten() else {
            return Default::default();
        };
        let mount = |asked: &String| {
            let set = shape
                .parts_of(PartKind::Data)
                .find(|set| set.label().eq_ignore_ascii_case(asked))?;
            Some(Mount {
                source: set.thing.text(&gl::PATH)?.into(),
                target: Path::new(DATA).join(asked),
                is_writable: false,
            })
        };
        let space =
            shape.scratch().filter(|_| placement.disk > 0).and_then(|space| space.text(&gl::PATH));
        let own = |space| {
            Path::new(space).join(format!("gridlore-{}-{}.{rank}", self.name(), run.attempt))
        };
        (run.launch.data.iter().filter_map(mount).collect(), space.map(own))
    }

    /// `None` if the job shares the host's network. Unless all its ranks may, each gets a link to the others.
    pub(crate) fn isolation(&self, run: &Run, hosts: &[Host]) -> Option<Isolation> {
        let jobs = &self.settings.borrow().jobs;
        let is_open = run.placements.iter().all(|placement| placement.is_open);
        let is_linked =
            hosts.len() > 1 && run.pilot.is_none() && !hosts.iter().all(|host| host.is_open);
        let reach = Reach {
            web: jobs.guest_network != GuestNetwork::None,
            everything: is_open,
            also: jobs.guest_reach.clone(),
        };
        let ranks = hosts.iter().filter(|_| is_linked).map(|host| host.machine.to_string());
        (self.is_confined(run) && (is_linked || !is_open))
            .then(|| Isolation { reach, ranks: ranks.collect() })
    }

    /// Removes whole caches, those that were used longest ago first, except those of `users`.
    pub(crate) fn trim_caches<'a>(&self, users: impl Iterator<Item = &'a UserName>) {
        let (limits, in_use) = (
            self.settings.borrow().files.clone(),
            users.map(|user| self.cache_of(user)).collect::<HashSet<_>>(),
        );
        let age = |cache: &Path| {
            Some(fs::metadata(cache).ok()?.modified().ok()?.elapsed().unwrap_or_default())
        };
        let all = fs::read_dir(self.caches()).into_iter().flatten().flatten();
        let mut all: Vec<_> =
            all.filter_map(|cache| Some((age(&cache.path())?, cache.path()))).collect();
        all.sort_unstable();
        let mut bytes = 0;
        for (old, cache) in all {
            let size = disk_use(&cache);
            // A job may have started meanwhile.
            let is_idle = !in_use.contains(&cache) && age(&cache) >= Some(old);
            if is_idle && (old > limits.keep() || bytes + size > limits.packages()) {
                let doomed = cache.with_extension("old");
                let _ = remove(&doomed)
                    .and_then(|()| fs::rename(&cache, &doomed))
                    .and_then(|()| remove(&doomed));
            } else {
                bytes += size;
            }
        }
    }
}
