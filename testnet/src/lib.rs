//! Federations on one host: a real peer process on loopback for each site.

pub mod example;
mod faults;
mod plan;
mod process;

pub use plan::Plan;

use gridlore_executor::pid_lock;
use gridlore_model::{
    SiteName,
    text::{did_you_mean, some_of},
};
use gridlore_service::{
    Client, Context, Error, Folder, Result,
    api::{GetInfo, Invite, Load, Settle},
    settings::{self, Settings},
    setup,
};
use serde::{Deserialize, Serialize};
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub const MAX_SITES: usize = 1024;
const MANIFEST: &str = "testnet.toml";
const MANIFEST_VERSION: u32 = 1;
/// How long a testnet may go without making progress towards being ready.
const PATIENCE: Duration = Duration::from_secs(120);
/// How many sites are worked on at once.
const WORKERS: usize = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Manifest {
    version: u32,
    /// The founder first.
    sites: Vec<SiteName>,
    /// The settings of every site, as TOML.
    settings: String,
    /// The sites that are cut off from the others.
    partition: Vec<SiteName>,
    /// Microseconds, one way. No sites means all of them, and one means it and all others.
    delays: Vec<(Vec<SiteName>, u64)>,
}

pub struct Testnet {
    root: PathBuf,
    /// The `gridlore` binary.
    program: PathBuf,
    manifest: Manifest,
    /// Whether its peers outlive the terminal that started them.
    detached: bool,
}

pub struct Status {
    pub name: SiteName,
    pub folder: Folder,
    /// Of its peer, or of its last one.
    pub pid: Option<i32>,
    pub state: &'static str,
    pub is_cut_off: bool,
    pub http: Option<String>,
    pub ldap: Option<String>,
    pub token: Option<String>,
}

/// Runs `work` on a few items at a time, and returns the outcomes in order, or the first error.
fn each<T: Sync, U: Send>(items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
    std::thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(WORKERS).max(1));
        let workers: Vec<_> = shares
            .map(|share| scope.spawn(|| share.iter().map(&work).collect::<Result<Vec<U>>>()))
            .collect();
        let outcomes: Vec<_> = workers
            .into_iter()
            .map(|worker| worker.join().unwrap_or(Err(Error::failed("a worker failed"))))
            .collect();
        Ok(outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

pub struct Options<'a> {
    pub program: &'a Path,
    pub share: Option<&'a Path>,
    /// TOML for every site.
    pub settings: &'a str,
    pub detached: bool,
}

impl Testnet {
    /// Returns once everything is published and derived, with the warnings of loading. A testnet that
    /// was there before and is down is started again, and given these descriptions.
    pub fn up(root: &Path, plans: &[Plan], options: &Options) -> Result<(Self, Vec<String>)> {
        let is_new = !root.join(MANIFEST).exists();
        if is_new && plans.is_empty() {
            return Err(Error::bad_input(
                "there is no site to start: --sites names a folder with a sub-folder for each, and --peers adds empty ones",
            ));
        }
        let mut this = match is_new {
            true => Self {
                root: Folder::new(root).path().into(),
                program: options.program.into(),
                manifest: Manifest::default(),
                detached: options.detached,
            },
            false => Self { detached: options.detached, ..Self::open(root, options.program)? },
        };
        if this.sites().iter().any(|site| this.pid(site).is_some()) {
            return Err(Error::bad_input(format!(
                "a testnet is running in {0}; stop it with `gridlore testnet down {0}`",
                root.display()
            )));
        }
        if let Some(plan) =
            plans.iter().find(|plan| is_new && this.folder(&plan.name).path().exists())
        {
            return Err(Error::bad_input(format!(
                "{} is in the way; a testnet needs a folder of its own",
                this.folder(&plan.name).path().display()
            )));
        }
        Settings::parse("the testnet's settings", options.settings)?;
        fs::create_dir_all(root).doing(format_args!("make {}", root.display()))?;
        let shares = options.share.map(open_share).transpose()?.into_iter().collect::<Vec<_>>();
        let base = [
            settings::one("network", "listen", "127.0.0.1:0"),
            settings::one("jobs", "guests", vec!["*"]),
            settings::one("jobs", "stand_in", true),
            settings::one("jobs", "shares", shares),
        ];
        this.manifest = Manifest {
            version: MANIFEST_VERSION,
            sites: this.manifest.sites,
            settings: settings::merged(&base.concat(), options.settings)?,
            ..Manifest::default()
        };
        let started = each(this.sites(), |site| {
            settings::change(&this.folder(site), &this.manifest.settings)
                .and_then(|_| this.launch(site))
        });
        match started.and_then(|_| this.add(plans)) {
            Ok(warnings) => Ok((this, warnings)),
            Err(error) => {
                this.down()?;
                if is_new {
                    plans
                        .iter()
                        .for_each(|plan| _ = fs::remove_dir_all(this.folder(&plan.name).path()));
                    let _ = fs::remove_file(root.join(MANIFEST));
                }
                Err(error)
            }
        }
    }

    pub fn open(root: &Path, program: &Path) -> Result<Self> {
        let text = fs::read_to_string(root.join(MANIFEST))
            .map_err(|_| Error::bad_input(format!("there is no testnet in {}", root.display())))?;
        let manifest: Manifest =
            toml::from_str(&text).doing(format_args!("read {}", root.join(MANIFEST).display()))?;
        if manifest.version != MANIFEST_VERSION {
            return Err(Error::failed(format!(
                "the testnet has version {}, and this gridlore reads version {MANIFEST_VERSION}",
                manifest.version
            )));
        }
        Ok(Self {
            root: Folder::new(root).path().into(),
            program: program.into(),
            manifest,
            detached: true,
        })
    }

    fn save(&self) -> Result<()> {
        let path = self.root.join(MANIFEST);
        fs::write(&path, toml::to_string(&self.manifest).doing("write the testnet's state")?)
            .doing(format_args!("write {}", path.display()))
    }

    pub fn sites(&self) -> &[SiteName] {
        &self.manifest.sites
    }

    pub fn folder(&self, site: &SiteName) -> Folder {
        Folder::new(self.root.join(site.as_str()))
    }

    pub fn client(&self, site: &SiteName) -> Client {
        Client::new(&self.folder(site)).impatient(PATIENCE)
    }

    /// The site of this name.
    pub fn site(&self, name: &str) -> Result<SiteName> {
        name.parse().ok().filter(|site| self.sites().contains(site)).ok_or_else(|| {
            let hint = did_you_mean(name, self.sites().iter().map(SiteName::as_str))
                .unwrap_or(format!("it has {}", some_of(self.sites(), 12)));
            Error::bad_input(format!("the testnet has no site {name:?}; {hint}"))
        })
    }

    /// The sites whose peers run and are not paused.
    fn awake(&self) -> Vec<SiteName> {
        self.sites()
            .iter()
            .filter(|site| self.pid(site).is_some_and(|pid| !pid_lock::is_stopped(pid)))
            .cloned()
            .collect()
    }

    /// Starts the sites that are new, and loads every plan's descriptions.
    pub fn add(&mut self, plans: &[Plan]) -> Result<Vec<String>> {
        let mut new: Vec<&Plan> =
            plans.iter().filter(|plan| !self.sites().contains(&plan.name)).collect();
        let is_founding = self.sites().is_empty();
        if let Some(founder) = self
            .sites()
            .first()
            .filter(|founder| self.pid(founder).is_some_and(pid_lock::is_stopped))
        {
            return Err(Error::failed(format!(
                "{founder} issues the invitations, and it is paused"
            )));
        }
        self.manifest.sites.extend(new.iter().map(|plan| plan.name.clone()));
        self.save()?;
        let options = |plan: &Plan| {
            Ok::<_, Error>(setup::Options {
                settings: settings::merged(&self.manifest.settings, &plan.settings)?,
                describe_host: false,
                knock: false,
            })
        };
        let Some(founder) = self.sites().first() else { return Ok(Vec::new()) };
        if is_founding {
            setup::init(&self.folder(founder), founder.clone(), &options(new.remove(0))?)?;
            self.launch(founder)?;
        }
        each(&new, |plan| {
            let token = self
                .client(founder)
                .call(Invite { name: plan.name.clone(), valid_for: PATIENCE * 30 })?;
            setup::join(&self.folder(&plan.name), &token, &options(plan)?)?;
            self.launch(&plan.name)
        })?;
        // Loading once all are members places each record only once.
        self.impair()?;
        self.settle()?;
        let warnings = each(plans, |plan| {
            let at_site = |message: &dyn std::fmt::Display| format!("{}: {message}", plan.name);
            let loaded = (!plan.sources.is_empty())
                .then(|| self.client(&plan.name).call(Load(plan.sources.clone())))
                .transpose();
            let loaded = loaded.map_err(|error| Error::new(error.kind, at_site(&error)))?;
            // An ontology that another site is about to load is not missing.
            let warnings = loaded.iter().flat_map(|loaded| &loaded.warnings).filter(|warning| {
                !warning.cause.contains(" ontology of ") && !warning.cause.starts_with("terms of ")
            });
            Ok(warnings.map(|warning| at_site(warning)).collect::<Vec<_>>())
        })?;
        self.settle().map(|()| warnings.concat())
    }

    /// Waits until the running sites know each other, and a round changes nothing that any publishes.
    pub fn settle(&self) -> Result<()> {
        let (sites, mut last, mut progress) = (self.awake(), Vec::new(), Instant::now());
        loop {
            let infos = each(&sites, |site| self.client(site).call(Settle))?;
            let is_member =
                |site: &&SiteName| infos.iter().all(|info| !info.revoked.contains(site));
            let members: Vec<&SiteName> = sites.iter().filter(is_member).collect();
            let knows_all = |known: &[SiteName]| {
                !self.manifest.partition.is_empty()
                    || members.iter().all(|site| known.binary_search(site).is_ok())
            };
            let lagging: Vec<&SiteName> = infos
                .iter()
                .filter(|info| !(info.published && knows_all(&info.members)))
                .map(|info| &info.name)
                .filter(is_member)
                .collect();
            let state: Vec<_> = infos.iter().map(|info| (info.stamp, info.members.len())).collect();
            if state != last {
                (last, progress) = (state, Instant::now());
            } else if lagging.is_empty() {
                return Ok(());
            } else if progress.elapsed() > PATIENCE {
                return Err(Error::failed(format!(
                    "these sites do not become ready: {}; see `peer.log` in their folders",
                    some_of(lagging, 8)
                )));
            } else {
                std::thread::sleep(Duration::from_millis(50));
            }
        }
    }

    /// Restarts the sites that are not running, and returns when they are serving.
    pub fn start(&self, sites: &[SiteName]) -> Result<()> {
        each(sites, |site| self.launch(site))?;
        self.impair()?;
        each(sites, |site| self.client(site).call(Settle)).map(drop)
    }

    pub fn status(&self) -> Result<Vec<Status>> {
        each(self.sites(), |site| {
            let (folder, pid) = (self.folder(site), self.pid(site));
            let state = pid
                .map_or("down", |pid| if pid_lock::is_stopped(pid) { "paused" } else { "running" });
            let info = (state == "running")
                .then(|| Client::new(&folder).impatient(Duration::from_secs(5)).call(GetInfo).ok())
                .flatten();
            let pid = pid
                .or_else(|| pid_lock::last_holder(&folder.lock_file()))
                .map(|pid| pid.as_raw_nonzero().get());
            Ok(Status {
                name: site.clone(),
                pid,
                state,
                is_cut_off: self.manifest.partition.contains(site),
                ldap: info.as_ref().map(|info| info.ldap.clone()),
                http: info.and_then(|info| info.http),
                token: folder.token().ok(),
                folder,
            })
        })
    }

    /// Stops every peer, and then every job.
    pub fn down(&self) -> Result<()> {
        let locks = |lock: &dyn Fn(Folder) -> PathBuf| {
            self.sites().iter().map(|site| lock(self.folder(site))).collect::<Vec<_>>()
        };
        process::kill(&locks(&|folder| folder.lock_file()))?;
        process::kill(&locks(&|folder| folder.path().join(gridlore_executor::LOCK)))
    }
}

/// Makes a folder that jobs can write to. Under root they run as `nobody`, so it is opened to all.
fn open_share(path: &Path) -> Result<String> {
    let action = format!("share {}", path.display());
    fs::create_dir_all(path).doing(&action)?;
    if rustix::process::geteuid().is_root() {
        let mode = fs::metadata(path).doing(&action)?.permissions().mode();
        fs::set_permissions(path, fs::Permissions::from_mode(mode | 0o777)).doing(&action)?;
    }
    Ok(path.canonicalize().doing(action)?.to_string_lossy().into())
}
