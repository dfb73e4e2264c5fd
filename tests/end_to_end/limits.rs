//! The refusals of `docs/limits.md`. Those that no command can reach are tested in their crates.

mod connections;
mod descriptions;
mod jobs;
mod queries;

use crate::support::Testnet;

/// The texts for the numbers below `count`, one after another.
fn many(count: usize, each: impl Fn(usize) -> String) -> String {
    (0..count).map(each).collect()
}

/// One site, `a`, with one machine.
fn alone() -> Testnet {
    Testnet::up(&[("a/m.csv", "name,cores,memory\nm,4,4GiB")], &[])
}

/// A file of zeros that takes no room.
fn hollow(net: &Testnet, name: &str, bytes: u64) -> String {
    let path = net.file(name, "");
    std::fs::File::options().write(true).open(&path).unwrap().set_len(bytes).unwrap();
    path
}
