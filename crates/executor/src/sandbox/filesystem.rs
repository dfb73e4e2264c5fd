//! The file system that a confined job sees: the host's software, its own folders, and nothing else.
//!
//! What is not mounted cannot be reached, sockets included. Landlock then makes the software
//! read-only and forbids further mounts. A container needs mounts, so its software is mounted read-only.

use super::Setting;
use crate::Mount;
use landlock::{
    ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope, path_beneath_rules,
};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{getgid, getuid};
use std::{
    ffi::CString,
    fs, io,
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
};

/// The job's working folder and home.
pub const WORK: &str = "/job";
const SOFTWARE: [&str; 12] = [
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix", "/gnu", "/cvmfs",
    "/sys",
];
const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
/// With it a container's image is mounted. Otherwise it is unpacked.
pub const FUSE: &str = "/dev/fuse";
const LANDLOCK: ABI = ABI::V6;

fn context<T, E: Into<io::Error>>(path: &Path, outcome: Result<T, E>) -> io::Result<T> {
    outcome.map_err(|error| io::Error::other(format!("{}: {}", path.display(), error.into())))
}

/// With all that is mounted below it.
fn make_read_only(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    let change = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the path ends with a null, and the size is that of the structure.
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            libc::AT_RECURSIVE,
            &raw const change,
            size_of_val(&change),
        )
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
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
pub fn enter(setting: &Setting) -> io::Result<Option<OwnedFd>> {
    let Setting { work, rank, scratch, .. } = *setting;
    let (root, has_container) = (Root(scratch.join("root")), !work.extras.container.is_empty());
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    context(
        Path::new("/"),
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC),
    )?;
    root.fresh("tmpfs", "", "mode=755,size=1m")?;
    for path in SOFTWARE.map(Path::new) {
        match fs::read_link(path) {
            Ok(target) => symlink(target, root.at(path))?,
            Err(_) if path.is_dir() => {
                root.bind(path, path)?;
                if has_container {
                    context(path, make_read_only(&root.at(path)))?;
                }
            }
            Err(_) => {}
        }
    }
    // Often a link into `/run`.
    if let Some(resolver) = fs::canonicalize("/etc/resolv.conf")
        .ok()
        .filter(|real| work.isolation.is_none() && !root.at(real).exists())
    {
        root.bind(&resolver, &resolver)?;
    }
    if let Some(isolation) = work
        .isolation
        .as_ref()
        .filter(|isolation| !isolation.ranks.is_empty() && Path::new("/etc/hosts").is_file())
    {
        fs::write(scratch.join("hosts"), super::network::hosts(isolation, rank.number))?;
        root.bind(&scratch.join("hosts"), "/etc/hosts")?;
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
    for Mount { source, target, is_writable } in &rank.mounts {
        root.bind(source, target)?;
        if !is_writable {
            context(target, make_read_only(&root.at(target)))?;
        }
    }
    let shown = rank
        .mounts
        .iter()
        .filter(|mount| !mount.is_writable)
        .filter_map(|mount| Some((mount.source.canonicalize().ok()?, &mount.target)));
    let within = shown.flat_map(|(source, target)| {
        setting
            .hidden
            .iter()
            .filter_map(move |hidden| Some(target.join(hidden.strip_prefix(&source).ok()?)))
    });
    for hidden in
        setting.hidden.iter().cloned().chain(within).filter(|hidden| root.at(hidden).exists())
    {
        root.fresh("tmpfs", hidden, "mode=0,size=4k")?;
    }
    if has_container {
        // Apptainer looks its account up, which may be one that only a directory service knows.
        for (file, id, rest) in
            [("passwd", getuid().as_raw(), ":0::/job:/bin/sh"), ("group", getgid().as_raw(), ":")]
        {
            let known = fs::read_to_string(format!("/etc/{file}"))?;
            fs::write(
                scratch.join(file),
                format!("{}\ngridlore:x:{id}{rest}\n", known.trim_end()),
            )?;
            root.bind(&scratch.join(file), format!("/etc/{file}"))?;
        }
        if fs::metadata(FUSE).is_ok_and(|device| device.mode() & 0o006 == 0o006) {
            root.bind(Path::new(FUSE), FUSE)?;
        }
        fs::create_dir(root.at("/dev/pts"))?;
        mount::mount(
            "devpts",
            root.at("/dev/pts"),
            "devpts",
            MountFlags::NOSUID,
            c"newinstance,ptmxmode=0666",
        )?;
        symlink("pts/ptmx", root.at("/dev/ptmx"))?;
        // It has no controlling terminal, so this opens nothing.
        root.bind(Path::new("/dev/tty"), "/dev/tty")?;
        // Apptainer mounts its sessions on a folder under `/var`, which must be there.
        for folder in ["/var/tmp", "/var/lib/apptainer/mnt/session", "/var/apptainer/mnt/session"] {
            fs::create_dir_all(root.at(folder))?;
        }
    }
    // Last, so that nothing above follows them. A name that is taken stays as it is.
    for name in work.extras.volumes.iter().filter(|name| !name.contains('/')) {
        let _ = symlink(format!("{WORK}/fs/{name}"), root.at(name));
    }
    std::env::set_current_dir(&root.0)?;
    context(&root.0, rustix::process::pivot_root(".", "."))?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")?;

    if has_container {
        let rules = Ruleset::default().scope(Scope::from_all(LANDLOCK)).and_then(Ruleset::create);
        return rules.map(Into::into).map_err(io::Error::other);
    }
    let own = [WORK, "/tmp", "/dev/shm"]
        .map(Path::new)
        .into_iter()
        .chain(devices)
        .chain(work.shares.iter().map(PathBuf::as_path))
        .chain(
            rank.mounts
                .iter()
                .filter(|mount| mount.is_writable)
                .map(|mount| mount.target.as_path()),
        );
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
    Option::from(rules).map(Some).ok_or_else(|| io::Error::other("this kernel has no Landlock"))
}
