//! Each feature through each interface, on a small fleet and a large one.

use crate::{MACHINES, SEED, SITES, federation::Federation};
use gridlore_sim::fleet::{Kind, fleet};
use std::{path::Path, process::Command};

pub fn run() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for size in [MACHINES / 10, MACHINES] {
        println!("{size} different machines at {SITES} sites");
        let federation = Federation::of_fleet(&fleet(size, Kind::Distinct, SEED + 1), SITES);
        let mut tour = Command::new(root.join("target/clients/bin/python"));
        tour.arg(root.join("tests/bench/tour.py")).arg(env!("CARGO_BIN_EXE_gridlore"));
        tour.arg(federation.net.folder(federation.asker()).path());
        assert!(tour.status().expect("`tests/run` installs the clients").success());
    }
}
