//! The file system that a confined job sees: the host's software, its own folders, and nothing else.
//!
//! What is not mounted cannot be reached, sockets included. Landlock then makes the software
//! read-only and forbids further mounts.

use super::Setting;
use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use std::{
    ffi::CString,
    fs, io,
    os::{fd::OwnedFd, unix::fs::symlink},
    path::{Path, PathBuf},
};

/// The job's working folder and home.
pub const WORK: &str = "/job";
const SOFTWARE: [&str; 12] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix", "/gnu", "/cvmfs",
    "/sys",
];
const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
const LANDLOCK: ABI = ABI::V6;

fn context<T, E: Into<io::Error>>(path: &Path, outcome: Result<T, E>) -> io::Result<T> {
    outcome.map_err(|error| io::Error::other(format!("{}: {}", path.display(), error.into())))
}

struct Root(PathBuf);

impl Root {
    fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        self.0.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    fn bind(&self, source: &Path, path: impl AsRef<Path>) -> io::Result<()> {
        let target = self.at(path);
        fs::create_dir_all(if source.is_dir() {
            &target
        } else {
            target.parent().unwrap_or(&self.0)
        })?;
        if !target.exists() {
            fs::write(&target, "")?;
        }
        context(source, mount::mount_bind_recursive(source, &target))
    }

    fn fresh(&self, kind: &str, path: impl AsRef<Path>, options: &str) -> io::Result<()> {
        let (target, options) = (self.at(&path), CString::new(options)?);
        fs::create_dir_all(&target)?;
        context(
            path.as_ref(),
            mount::mount(
                kind,
                &target,
                kind,
                MountFlags::NOSUID | MountFlags::NODEV,
                options.as_c_str(),
            ),
        )
    }
}

/// Builds the job's root and moves into it. Returns the rules that the command must be put under.
pub fn enter(setting: &Setting) -> io::Result<OwnedFd> {
    let Setting { work, rank, scratch, .. } = *setting;
    let root = Root(scratch.join("root"));
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    context(
        Path::new("/"),
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC),
    )?;
    root.fresh("tmpfs", "", "mode=755,size=1m")?;
    for path in SOFTWARE.map(Path::new) {
        match fs::read_link(path) {
            Ok(target) => symlink(target, root.at(path))?,
            Err(_) if path.is_dir() => root.bind(path, path)?,
            Err(_) => {}
        }
    }
    // Often a link into `/run`.
    if let Some(resolver) = fs::canonicalize("/etc/resolv.conf")
        .ok()
        .filter(|real| work.network && !root.at(real).exists())
    {
        root.bind(&resolver, &resolver)?;
    }
    root.bind(&scratch.join("work"), WORK)?;
    root.bind(&scratch.join("tmp"), "/tmp")?;
    let devices: Vec<&Path> = DEVICES
        .map(Path::new)
        .into_iter()
        .chain(rank.devices.iter().map(PathBuf::as_path))
        .filter(|device| device.exists())
        .collect();
    devices.iter().try_for_each(|device| root.bind(device, device))?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        symlink(format!("/proc/self/fd{target}"), root.at("/dev").join(name))?;
    }
    root.fresh(
        "tmpfs",
        "/dev/shm",
        &rank.memory.map_or("mode=1777".into(), |bytes| format!("mode=1777,size={}", bytes.max(1))),
    )?;
    root.fresh("proc", "/proc", "")?;
    work.shares.iter().try_for_each(|share| root.bind(share, share))?;
    // The site's own folder may lie under one of those.
    if root.at(setting.site_folder).exists() {
        root.fresh("tmpfs", setting.site_folder, "mode=0,size=4k")?;
    }

    std::env::set_current_dir(&root.0)?;
    context(&root.0, rustix::process::pivot_root(".", "."))?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;

    let own = [WORK, "/tmp", "/dev/shm"]
        .map(Path::new)
        .into_iter()
        .chain(devices)
        .chain(work.shares.iter().map(PathBuf::as_path));
    let rules = || {
        Ruleset::default()
            .handle_access(AccessFs::from_all(LANDLOCK))?
            .scope(Scope::from_all(LANDLOCK))?
            .create()?
            .add_rules(path_beneath_rules(["/"], AccessFs::from_read(LANDLOCK)))?
            // Threads are named by writing to `/proc`.
            .add_rules(path_beneath_rules(["/proc"], AccessFs::WriteFile | AccessFs::Truncate))?
            .add_rules(path_beneath_rules(own, AccessFs::from_all(LANDLOCK)))
    };
    let rules = rules().map_err(io::Error::other)?;
    // A kernel without Landlock gives no descriptor, and would let the job write where its user can.
    Option::from(rules).ok_or_else(|| io::Error::other("this kernel has no Landlock"))
}
