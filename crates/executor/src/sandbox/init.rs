//! The first process of a sandbox. It builds the job's file system, and runs each task until all of
//! that task's processes are gone.

use super::{NOBODY, Setting, Status, command::Command, filesystem, network, shepherd::Shepherd};
use gridlore_model::job::Ending;
use rustix::{
    fs::{Gid, Uid},
    process::{self, Signal},
};
use std::{
    fs, io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::PathBuf,
};

/// `report` says whether to go on to the next task.
pub fn run(
    setting: &Setting,
    (uid, gid): (Uid, Gid),
    hatch: Option<OwnedFd>,
    signals: &libc::sigset_t,
    report: &mut dyn FnMut(Status) -> bool,
) -> io::Result<()> {
    let Setting { work, rank, scratch, confined, .. } = *setting;
    // Jobs do not outlive their supervisor, because nothing would then enforce their limits.
    process::set_parent_process_death_signal(Some(if confined {
        Signal::KILL
    } else {
        Signal::USR1
    }))?;
    process::setsid()?;
    // The job cannot get at this process's descriptors.
    let outside = fs::File::open(scratch)?;
    let isolation = work.isolation.as_ref().filter(|_| confined);
    let (folders, ruleset): (Vec<PathBuf>, _) = if confined {
        if !uid.is_root() {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
            fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
        }
        if let Some((isolation, hatch)) = isolation.zip(hatch) {
            network::set_up(isolation, rank.number, &hatch)?;
        }
        ([filesystem::WORK, "/tmp", "/dev/shm"].map(Into::into).into(), filesystem::enter(setting)?)
    } else {
        process::set_child_subreaper(Some(process::getpid()))?;
        (vec![scratch.join("work"), scratch.join("tmp")], None)
    };
    process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if work.command.is_empty() || rank.is_idle {
        report(Status { ending: Ending::SUCCESS, has_next: false });
        return Ok(());
    }

    let [home, tmp] = [0, 1].map(|index| folders[index].to_string_lossy());
    let (mut words, mut path) = (work.command.clone(), work.extras.path.clone());
    if let Some(script) = &work.extras.script {
        let folder = folders[1].join(".gridlore");
        fs::create_dir(&folder)?;
        for (name, text) in [("script", script.as_str()), ("srun", include_str!("srun.sh"))] {
            fs::write(folder.join(name), text)?;
            fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755))?;
        }
        (words[0], path) =
            (format!("{}/script", folder.display()), format!("{}:{path}", folder.display()));
    }

    let proxies = isolation.map(network::variables).unwrap_or_default();
    let usual = [("PATH", &*path), ("HOME", &home), ("TMPDIR", &tmp), ("LANG", "C.UTF-8")];
    let (has_container, has_script) =
        (!work.extras.container.is_empty(), work.extras.script.is_some());
    let has_device =
        |name: &str| rank.devices.iter().any(|device| device.to_string_lossy().starts_with(name));
    let (own, srun) =
        (format!("{tmp}/.gridlore"), format!("() {{ '{tmp}/.gridlore/srun' \"$@\"; }}"));
    let special = [
        (has_container && fs::metadata(filesystem::FUSE).is_err(), "APPTAINER_UNSQUASH", "1"),
        (has_container && has_device("/dev/nvidia"), "APPTAINER_NV", "1"),
        (has_container && has_device("/dev/kfd"), "APPTAINER_ROCM", "1"),
        (has_container && has_script, "APPTAINERENV_PREPEND_PATH", &own),
        // A login shell sets its own path.
        (has_script && confined, "BASH_FUNC_srun%%", &srun),
    ];
    let usual = usual.into_iter().chain(
        special.into_iter().filter_map(|(applies, name, value)| applies.then_some((name, value))),
    );
    let asked = proxies
        .iter()
        .chain(&work.environment)
        .chain(&rank.environment)
        .map(|(name, value)| (&**name, &**value));
    let account = (confined && uid.is_root()).then_some(NOBODY);
    let environment: Vec<(&str, &str)> = usual.chain(asked).collect();
    let prepare = |words: Vec<String>| {
        let (words, ruleset) = (
            [work.extras.container.clone(), words].concat(),
            ruleset.as_ref().map(OwnedFd::try_clone).transpose()?,
        );
        Command::new(&words, environment.iter().copied(), &folders[0], account, ruleset)
    };
    let mut command = prepare(words)?;
    let indexes = |position: u32| {
        [
            work.tasks.as_ref().map(|tasks| format!("GRIDLORE_INDEX={}", tasks.start + position)),
            work.extras
                .indexes
                .get(position as usize)
                .map(|index| format!("SLURM_ARRAY_TASK_ID={index}")),
        ]
    };
    let visit = |words: Vec<String>, streams| {
        let program = words.first().cloned().unwrap_or_default();
        let started = prepare(words).and_then(|mut command| {
            command.streams = Some(streams);
            command.spawn(indexes(0))
        });
        started.map_err(|error| not_run(&program, &error))
    };
    let rank_folder = PathBuf::from(format!("/proc/self/fd/{}", outside.as_raw_fd()));
    let checkpoint = work.extras.checkpoint.as_deref().map(|folder| (folders[0].as_path(), folder));
    let mut shepherd = Shepherd::new(confined, signals, &rank_folder, checkpoint);
    let count_files = || {
        folders
            .iter()
            .map(|folder| fs::read_dir(folder).map(Iterator::count).ok())
            .collect::<Vec<_>>()
    };
    let count = work.task_count() as u32;
    let when_clean = (count > 1).then(count_files);
    for position in 0..count {
        let (ending, was_stopped) = match command.spawn(indexes(position)) {
            Ok(job) => shepherd.follow(job, &visit),
            Err(error) => (not_run(&work.command[0], &error), false),
        };
        let has_next = position + 1 < count && !was_stopped && when_clean == Some(count_files());
        if !report(Status { ending, has_next }) {
            break;
        }
    }
    Ok(())
}

fn not_run(program: &str, error: &io::Error) -> Ending {
    let program: String = program.chars().take(256).collect();
    match error.kind() {
        io::ErrorKind::NotFound => {
            Ending::NotStarted { code: 127, cause: format!("command not found: {program}") }
        }
        io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory => super::not_made(error),
        _ => Ending::NotStarted { code: 126, cause: format!("cannot run {program}: {error}") },
    }
}
