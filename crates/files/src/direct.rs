//! Reads and writes whole chunks past the page cache, where the file system allows that.
//!
//! A large input is copied three times. Through the cache that pushes out what the host's own users
//! have there, and making the pages costs more than the disk does.

use crate::CHUNK_BYTES;
use rustix::fs::{OFlags, fcntl_setfl};
use std::{fs::File, io, os::unix::fs::FileExt};

const ALIGNMENT: usize = 4096;

/// While it is on, only the functions here may use the file.
pub fn set(file: &File, is_on: bool) {
    let _ = fcntl_setfl(file, if is_on { OFlags::DIRECT } else { OFlags::empty() });
}

fn with_buffer<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut room = vec![0; CHUNK_BYTES + ALIGNMENT];
    let start = room.as_ptr().align_offset(ALIGNMENT);
    work(&mut room[start..start + CHUNK_BYTES])
}

pub fn read(file: &File) -> io::Result<Vec<u8>> {
    with_buffer(|buffer| file.read_exact_at(buffer, 0).map(|()| buffer.to_vec()))
}

/// Writes the whole chunk that comes at `position` in the file.
pub fn write(file: &File, position: usize, bytes: &[u8]) -> io::Result<()> {
    with_buffer(|buffer| {
        buffer.copy_from_slice(bytes);
        file.write_all_at(buffer, (position * CHUNK_BYTES) as u64)
    })
}
