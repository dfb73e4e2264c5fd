//! Keeps a long-running peer's memory near what it uses.

/// Left alone, glibc gives threads up to eight arenas for each core, and each keeps the most that it
/// ever held. As blocking work wanders among threads, a peer would grow for hours.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "only libc has these settings")]
pub fn restrain(arenas: usize) {
    // SAFETY: it takes no pointer, and no other thread has been started.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, arenas as libc::c_int) };
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(30));
            // SAFETY: it takes no pointer, and locks each arena while it returns that one's free pages.
            unsafe { libc::malloc_trim(0) };
        }
    });
}

#[cfg(not(target_env = "gnu"))]
pub fn restrain(_arenas: usize) {}
