//! A testnet with a fleet spread over its sites, and the ways to ask it.

use crate::measure::{output, resident_mib, timed};
use gridlore_formats::Source;
use gridlore_model::SiteName;
use gridlore_service::api::{Answer, Find, GetInfo, Info};
use gridlore_sim::fleet::{Machine, Query, spreadsheet};
use gridlore_testnet::{Options, Plan, Testnet};
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
    process::Command,
};
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gridlore");

pub struct Federation {
    pub net: Testnet,
    /// From nothing to everything published, with the making and starting of the sites.
    pub up_ms: f64,
    root: TempDir,
}

impl Federation {
    pub fn of_plans(plans: &[Plan]) -> Self {
        Self::up(plans, None, "")
    }

    fn up(plans: &[Plan], share: Option<&Path>, settings: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let options = Options { program: PROGRAM.as_ref(), share, settings, detached: false };
        let ((net, _), up_ms) = timed(|| Testnet::up(root.path(), plans, &options).unwrap());
        Self { net, up_ms, root }
    }

    /// A site for each inventory, in order, and last one that owns no machine.
    pub fn of_sites<'a>(inventories: impl Iterator<Item = &'a [Machine]>) -> Self {
        let asker = Plan::empty("visitor".parse().unwrap());
        Self::of_plans(&plans(inventories).chain([asker]).collect::<Vec<_>>())
    }

    /// A site for each inventory, with a folder that their jobs can write to.
    pub fn sharing<'a>(
        inventories: impl Iterator<Item = &'a [Machine]>,
        share: &Path,
        settings: &str,
    ) -> Self {
        Self::up(&plans(inventories).collect::<Vec<_>>(), Some(share), settings)
    }

    /// The same testnet, for a thread that partitions it.
    pub fn reopen(&self) -> Testnet {
        Testnet::open(self.root.path(), PROGRAM.as_ref()).unwrap()
    }

    pub fn of_fleet(fleet: &[Machine], sites: usize) -> Self {
        Self::of_sites(shares(fleet, sites))
    }

    pub fn asker(&self) -> &SiteName {
        self.net.sites().last().unwrap()
    }

    pub fn pid(&self, site: &SiteName) -> rustix::process::Pid {
        self.net.pid(site).unwrap()
    }

    pub fn resident_mib(&self, site: &SiteName) -> f64 {
        resident_mib(self.pid(site).as_raw_nonzero().get() as u32)
    }

    /// A figure from the `info` of every peer.
    pub fn figures(&self, of: fn(Info) -> u64) -> Vec<f64> {
        self.net.sites().iter().map(|site| of(self.info(site)) as f64).collect()
    }

    fn info(&self, site: &SiteName) -> Info {
        self.net.client(site).call(GetInfo).unwrap()
    }

    pub fn find(&self, site: &SiteName, condition: &str, limit: Option<u64>) -> Answer {
        let find = Find { condition: condition.into(), limit, why: false, trace: false };
        self.net.client(site).call(find).unwrap()
    }

    pub fn command(&self, site: &SiteName) -> Command {
        let mut command = Command::new(PROGRAM);
        command.arg("--dir").arg(self.net.folder(site).path());
        command
    }

    /// The hits and the milliseconds of a whole `gridlore find --json`.
    pub fn command_line(&self, site: &SiteName, query: &Query) -> (usize, f64) {
        let mut command = self.command(site);
        command.args(["find", "--json", &query.expression()]);
        let (answer, ms) = timed(|| output(&mut command));
        (hits(answer.as_bytes()), ms)
    }

    pub fn http(&self, site: &SiteName) -> Http {
        let address = self.info(site).http.unwrap();
        let stream = TcpStream::connect(address.trim_start_matches("http://")).unwrap();
        stream.set_nodelay(true).unwrap();
        Http { stream: BufReader::new(stream), token: self.net.folder(site).token().unwrap() }
    }
}

impl Drop for Federation {
    fn drop(&mut self) {
        let _ = self.net.down();
    }
}

fn plans<'a>(inventories: impl Iterator<Item = &'a [Machine]>) -> impl Iterator<Item = Plan> {
    inventories.enumerate().map(|(index, machines)| Plan {
        sources: vec![Source::new("fleet.csv", spreadsheet(machines))],
        ..Plan::empty(format!("s{index:03}").parse().unwrap())
    })
}

pub fn shares(fleet: &[Machine], sites: usize) -> impl Iterator<Item = &[Machine]> {
    (0..sites).map(move |site| &fleet[fleet.len() * site / sites..fleet.len() * (site + 1) / sites])
}

fn hits(answer: &[u8]) -> usize {
    let answer: serde_json::Value = serde_json::from_slice(answer).unwrap();
    assert_eq!(answer["complete"], true);
    answer["machines"].as_array().unwrap().len()
}

/// An open connection.
pub struct Http {
    stream: BufReader<TcpStream>,
    token: String,
}

impl Http {
    /// The hits, and the milliseconds up to the reply's last byte.
    pub fn ask(&mut self, query: &Query) -> (usize, f64) {
        let condition: String =
            query.expression().bytes().map(|byte| format!("%{byte:02X}")).collect();
        let (body, ms) = self.get(&format!("/api/v1/machines?where={condition}"));
        (hits(&body), ms)
    }

    pub fn get(&mut self, path: &str) -> (Vec<u8>, f64) {
        let request = format!(
            "GET {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\n\r\n",
            self.token
        );
        timed(|| {
            self.stream.get_mut().write_all(request.as_bytes()).unwrap();
            let lines = self.stream.by_ref().lines().map(Result::unwrap);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.unwrap().parse().unwrap()];
            self.stream.read_exact(&mut body).unwrap();
            body
        })
    }
}
