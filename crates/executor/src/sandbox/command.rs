//! Starts a job's command as an unprivileged user under Landlock.
//!
//! The standard library forks to do that, which copies the init's page tables for every task. This
//! shares the init's memory until the `exec`, as `vfork` does, so the child may only make system calls.

use rustix::process::{self, Pid, WaitOptions};
use std::{
    collections::BTreeMap,
    ffi::{CString, c_char, c_int, c_void},
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    ptr::null,
};

/// The child's stack, besides a pointer for each argument, which `execvpe` may copy there.
const STACK_BYTES: usize = 128 << 10;

pub struct Command {
    /// Owns what `arguments` and `environment` point to.
    strings: Vec<CString>,
    arguments: Vec<*const c_char>,
    /// It ends with two places for the task's own variables, and a null.
    environment: Vec<*const c_char>,
    folder: CString,
    account: Option<u32>,
    ruleset: Option<OwnedFd>,
    /// With its own standard output and error, it also has its own process group.
    pub streams: Option<[std::fs::File; 2]>,
    /// Why the child could not `exec`.
    error: c_int,
}

extern "C" fn child(command: *mut c_void) -> c_int {
    // SAFETY: the parent lent its command, and sleeps until this has called `exec` or exited. Only
    // system calls are made, with pointers to that command's own strings and null-ended lists.
    unsafe {
        let command = &mut *command.cast::<Command>();
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        if let Some([out, err]) = &command.streams {
            libc::dup2(out.as_raw_fd(), 1);
            libc::dup2(err.as_raw_fd(), 2);
            libc::setpgid(0, 0);
        }
        let is_ready = libc::chdir(command.folder.as_ptr()) == 0
            && command.account.is_none_or(|id| {
                libc::syscall(libc::SYS_setgroups, 0, null::<u32>()) == 0
                    && libc::syscall(libc::SYS_setresgid, id, id, id) == 0
                    && libc::syscall(libc::SYS_setresuid, id, id, id) == 0
            })
            && libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize) == 0
            && command.ruleset.as_ref().is_none_or(|rules| {
                libc::syscall(libc::SYS_landlock_restrict_self, rules.as_raw_fd(), 0) == 0
            });
        if is_ready {
            libc::execvpe(
                command.arguments[0],
                command.arguments.as_ptr(),
                command.environment.as_ptr(),
            );
        }
        command.error = *libc::__errno_location();
        libc::_exit(127)
    }
}

impl Command {
    /// Of variables with one name, the last counts. The process must have one thread.
    pub fn new<'a>(
        words: &[String],
        environment: impl Iterator<Item = (&'a str, &'a str)>,
        folder: &Path,
        account: Option<u32>,
        ruleset: Option<OwnedFd>,
    ) -> io::Result<Self> {
        let environment: BTreeMap<&str, &str> = environment.collect();
        let variables = environment.iter().map(|(name, value)| format!("{name}={value}"));
        let strings = words
            .iter()
            .cloned()
            .chain(variables)
            .map(CString::new)
            .collect::<Result<Vec<_>, _>>()?;
        if let Some(path) = environment.get("PATH") {
            // SAFETY: no other thread reads the environment. `execvpe` searches this process's path.
            unsafe { std::env::set_var("PATH", path) };
        }
        let pointers = |strings: &[CString], nulls: usize| {
            strings
                .iter()
                .map(|string| string.as_ptr())
                .chain(std::iter::repeat_n(null(), nulls))
                .collect()
        };
        let (arguments, environment) =
            (pointers(&strings[..words.len()], 1), pointers(&strings[words.len()..], 3));
        let folder = CString::new(folder.as_os_str().as_bytes())?;
        Ok(Self {
            strings,
            arguments,
            environment,
            folder,
            account,
            ruleset,
            streams: None,
            error: 0,
        })
    }

    pub fn spawn(&mut self, variables: [Option<String>; 2]) -> io::Result<Pid> {
        let own =
            variables.into_iter().flatten().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let first = self.environment.len() - 3;
        for (index, place) in self.environment[first..].iter_mut().enumerate() {
            *place = own.get(index).map_or(null(), |variable| variable.as_ptr());
        }
        self.error = 0;
        let mut stack: Box<[MaybeUninit<u128>]> =
            Box::new_uninit_slice(STACK_BYTES / size_of::<u128>() + self.strings.len());
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the stack is aligned, grows down from its end, and outlives the child's use of it,
        // as does `own`, because this process sleeps until the child has called `exec` or exited.
        let pid = unsafe {
            libc::clone(
                child,
                stack.as_mut_ptr_range().end.cast(),
                flags,
                std::ptr::from_mut(self).cast(),
            )
        };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        if self.error == 0 {
            return Ok(pid);
        }
        let _ = process::waitpid(Some(pid), WaitOptions::empty());
        Err(io::Error::from_raw_os_error(self.error))
    }
}
