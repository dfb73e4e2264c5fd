//! `testnet`.

use crate::{
    arguments::{self, Sites},
    console::{Console, Exit},
    show::table::Table,
};
use gridlore_model::{SiteName, text::counted};
use gridlore_service::{Context, Error, Result};
use gridlore_testnet::{Options, Plan, Status, Testnet};
use serde_json::json;
use std::path::Path;

pub fn run(console: &Console, command: arguments::Testnet) -> Result<Exit> {
    use arguments::Testnet as Command;
    let program = std::env::current_exe().doing("find this program")?;
    let open = |root: &Path, names: &[String]| {
        let testnet = Testnet::open(root, &program)?;
        let sites = names.iter().map(|name| testnet.site(name)).collect::<Result<Vec<_>>>()?;
        Ok::<_, Error>((testnet, sites))
    };
    let some = |sites: Vec<SiteName>| {
        if sites.is_empty() { Err(Error::bad_input("name at least one site")) } else { Ok(sites) }
    };
    let (testnet, said) = match command {
        Command::Up { root, sites, peers, share, set } => {
            let options = Options {
                program: &program,
                share: share.as_deref(),
                settings: &set.join("\n"),
                detached: true,
            };
            let (testnet, warnings) =
                Testnet::up(&root, &Plan::read_all(sites.as_deref(), peers)?, &options)?;
            console.warn(&warnings);
            let (sites, first) =
                (counted(testnet.sites().len(), "site"), root.join(testnet.sites()[0].as_str()));
            (
                testnet,
                format!(
                    "{sites} ready. Try `gridlore --dir {} find Machine`, and stop with `gridlore testnet down {}`.",
                    first.display(),
                    root.display()
                ),
            )
        }
        Command::Status { root } => (open(&root, &[])?.0, String::new()),
        Command::Add { root, name, from } => {
            let mut testnet = open(&root, &[])?.0;
            if testnet.sites().contains(&name) {
                return Err(Error::bad_input(format!("the testnet has a site {name} already")));
            }
            console.warn(&testnet.add(&[
                from.map_or(Ok(Plan::empty(name.clone())), |folder| {
                    Plan::read(name.clone(), &folder)
                })?,
            ])?);
            (testnet, format!("Added {name}."))
        }
        Command::Start(Sites { root, names }) => {
            let (testnet, sites) = open(&root, &names)?;
            let sites = if sites.is_empty() {
                testnet.sites().iter().filter(|site| testnet.pid(site).is_none()).cloned().collect()
            } else {
                sites
            };
            testnet
                .start(&sites)
                .map(|()| (testnet, format!("Started {}.", counted(sites.len(), "site"))))?
        }
        Command::Kill(Sites { root, names }) => {
            let (testnet, sites) = open(&root, &names)?;
            testnet
                .kill(&some(sites)?)
                .map(|()| (testnet, format!("Killed {}.", counted(names.len(), "peer"))))?
        }
        Command::Pause(Sites { root, names }) => {
            let (testnet, sites) = open(&root, &names)?;
            testnet
                .pause(&some(sites)?, true)
                .map(|()| (testnet, format!("Paused {}.", counted(names.len(), "peer"))))?
        }
        Command::Resume(Sites { root, names }) => {
            let (testnet, sites) = open(&root, &names)?;
            let sites = if sites.is_empty() {
                testnet.sites().iter().filter(|site| testnet.pid(site).is_some()).cloned().collect()
            } else {
                sites
            };
            testnet.pause(&sites, false).map(|()| (testnet, "Resumed.".into()))?
        }
        Command::Partition(Sites { root, names }) => {
            let (mut testnet, sites) = open(&root, &names)?;
            let said = if sites.is_empty() {
                "Healed.".into()
            } else {
                format!("Cut {} off from the rest.", counted(sites.len(), "site"))
            };
            testnet.partition(sites).map(|()| (testnet, said))?
        }
        Command::Delay { root, time, names } => {
            let (mut testnet, sites) = open(&root, &names)?;
            testnet.delay(sites, time).map(|()| (testnet, "Set the delay.".into()))?
        }
        Command::Down { root } => {
            let testnet = open(&root, &[])?.0;
            testnet.down().map(|()| (testnet, "Stopped.".into()))?
        }
    };
    let sites = if console.json || said.is_empty() { testnet.status()? } else { Vec::new() };
    let site = |site: &Status| json!({ "name": site.name, "dir": site.folder.path(), "pid": site.pid, "state": site.state, "cut_off": site.is_cut_off, "http": site.http, "token": site.token, "ldap": site.ldap });
    console.result(
        || json!({ "sites": sites.iter().map(site).collect::<Vec<_>>() }),
        || if said.is_empty() { table(&sites) } else { said },
    );
    Ok(Exit::SUCCESS)
}

fn table(sites: &[Status]) -> String {
    let mut table = Table::new(&["SITE", "STATE", ">PID", "HTTP", "FOLDER"]);
    for Status { name, folder, pid, state, is_cut_off, http, .. } in sites {
        let pid = pid.filter(|_| *state != "down").map_or(String::new(), |pid| pid.to_string());
        table.row(vec![
            name.to_string(),
            format!("{state}{}", if *is_cut_off { ", cut off" } else { "" }),
            pid,
            http.clone().unwrap_or_default(),
            folder.path().display().to_string(),
        ]);
    }
    table.render()
}
