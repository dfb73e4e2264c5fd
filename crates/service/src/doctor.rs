//! What is wrong with a site's set-up or connections, and how to fix it.

use crate::{
    Client, Door, ErrorKind, Folder, Peer,
    api::{Examine, Finding, Level},
    routing::{self, PeerRequest},
    settings::Settings,
};
use futures::future::join_all;
use gridlore_discovery::{Reply, Request, Trace};
use gridlore_model::{
    text::{counted, some_of},
    units::format_size,
};
use gridlore_network::Failure;
use gridlore_trust::{Member, Refusal, Roster};
use std::{os::unix::fs::PermissionsExt, sync::Arc, time::Duration};

/// How many members are called, and how many of those are asked to call back.
const CALLED: usize = 128;
const CALLERS: usize = 3;
const DEADLINE: Duration = Duration::from_secs(3);
const LOW_DISK: u64 = 256 << 20;

fn fine(says: impl ToString) -> Finding {
    Finding { level: Level::Ok, says: says.to_string(), fix: None }
}

fn fault(level: Level, says: impl ToString, fix: impl ToString) -> Finding {
    Finding { level, says: says.to_string(), fix: Some(fix.to_string()) }
}

fn taken_ports(Settings { network, http, ldap, .. }: &Settings) -> impl Iterator<Item = Finding> {
    let chosen = [("network", network.listen), ("http", http.listen), ("ldap", ldap.listen)];
    chosen.into_iter().filter_map(|(section, address)| {
        let (address, fix) = (
            address?,
            format!("stop what listens there, or change `{section}.listen` in site.toml"),
        );
        let error = std::net::TcpListener::bind(address).err()?;
        Some(fault(Level::Error, format!("it cannot listen on {address}: {error}"), fix))
    })
}

/// Checks the folder, and then asks the peer if there is one.
pub fn examine(folder: &Folder) -> Vec<Finding> {
    let identity = match folder.identity() {
        Ok(identity) => identity,
        Err(error) if folder.has_site() => {
            return vec![fault(
                Level::Error,
                error,
                "run this as the account that owns the site, or restore the file from a backup",
            )];
        }
        Err(error) => return vec![Finding { level: Level::Error, says: error.message, fix: None }],
    };
    let mut findings = vec![fine(format!(
        "{} is the site {}",
        folder.path().display(),
        identity.certificate.name()
    ))];
    for secret in folder
        .secrets()
        .iter()
        .filter(|file| file.metadata().is_ok_and(|file| file.permissions().mode() & 0o077 != 0))
    {
        findings.push(fault(
            Level::Error,
            format!("other accounts can read {}", secret.display()),
            "make it private with `chmod 600`",
        ));
    }
    let settings = Settings::read(folder).and_then(|settings| {
        Door::guard("http", settings.http.listen, settings.tls.as_ref())?;
        Door::guard("ldap", settings.ldap.listen, settings.tls.as_ref())?;
        Ok(settings)
    });
    findings.extend(settings.as_ref().err().map(|error| {
        fault(Level::Error, error, "correct that in site.toml; the peer does not start until then")
    }));
    let free = gridlore_files::free_bytes(folder.path());
    if free < LOW_DISK {
        findings.push(fault(
            Level::Warning,
            format!("only {} is free on its disk", format_size(free)),
            "make room: the peer stops if it cannot write its journal",
        ));
    }
    match Client::new(folder).impatient(Duration::from_secs(30)).call(Examine) {
        Ok(more) => findings.extend(more),
        Err(error) if error.kind == ErrorKind::PeerDown => {
            findings.push(fault(
                Level::Error,
                "its peer is not running, or does not answer",
                "start it with `gridlore node`",
            ));
            findings.extend(settings.iter().flat_map(taken_ports));
        }
        Err(error) => findings.push(fault(Level::Error, error, "restart the peer")),
    }
    findings
}

impl Peer {
    pub(crate) async fn examine(&self) -> Vec<Finding> {
        let roster = self.network.roster().borrow().clone();
        let mut findings = self.examine_connections(&roster).await;
        findings.extend(self.examine_knowledge());
        let inventory = self.outline.borrow().inventory.clone();
        let runs_jobs = inventory
            .shapes
            .iter()
            .flat_map(|shape| &shape.names)
            .any(|name| inventory.policy.runners.include(name));
        let troubles = self.cluster.iter().flat_map(|cluster| cluster.troubles().clone()).flatten();
        findings.extend(troubles.map(|trouble| fault(Level::Error, trouble, "check `[slurm]` in site.toml, that Slurm's commands work for this account, and that the nodes have the spool and this program")));
        findings.push(match (self.executor.confinement(), runs_jobs, &inventory.policy.guests[..]) {
(_, _, []) if self.cluster.is_some() => fault(Level::Warning, "nobody is mapped to Slurm, so it runs no jobs", "add `[[slurm.users]]` to site.toml"),
(_, _, users) if self.cluster.is_some() => fine(format!("it hands the jobs of {} to Slurm", some_of(users, 8))),
            (_, false, _) => fine(format!("it runs no jobs, because no machine is described under this host's name, {}", gridlore_formats::host::name())),
            (Err(cause), ..) => fault(Level::Warning, format!("it cannot confine jobs, so it takes no guests: {cause}"), "use Linux 5.13 or later with Landlock, and run the peer as root or allow unprivileged user namespaces"),
            (Ok(()), _, []) => fine("it confines jobs, and runs only its own users'; `gridlore allow SITE` admits guests"),
            (Ok(()), _, guests) => fine(format!("it confines jobs, and runs those of {}", some_of(guests, 8))),
        });
        let strangers =
            inventory.terms.credit.sites.keys().filter(|site| roster.get(site).is_none());
        findings.extend(strangers.map(|site| {
            fault(
                Level::Warning,
                format!("`credit.sites` names {site}, which is no member"),
                "check its spelling in site.toml",
            )
        }));
        if roster.members().len() > 2 && roster.admins().eq([self.name()]) {
            findings.push(fault(
                Level::Warning,
                "this is the only admin, so if its folder is lost nobody can invite or revoke",
                "run `gridlore promote SITE`",
            ));
        }
        findings
    }

    async fn examine_connections(&self, roster: &Roster) -> Vec<Finding> {
        let others: Vec<&Arc<Member>> =
            roster.members().filter(|member| member.name() != self.name()).take(CALLED).collect();
        let ping = PeerRequest::Discovery(Request::Ping);
        let replies =
            join_all(others.iter().map(|member| {
                routing::call::<Reply>(&self.network, member.name(), &ping, DEADLINE)
            }))
            .await;
        let contacts = &self.site.identity.contacts;
        let standing = *self.network.standing().borrow();
        match (standing, others.is_empty()) {
            (Some(Err(refusal @ Refusal::Revoked)), _) => {
                return vec![fault(
                    Level::Error,
                    format!("the federation refuses this site: {refusal}"),
                    "ask an admin for an invitation under another name, and join in a new folder",
                )];
            }
            (_, true) if contacts.is_empty() => {
                return vec![fine("it is the only member; `gridlore invite NAME` adds one")];
            }
            (_, true) => {
                let addresses = some_of(contacts.iter().flat_map(|(_, addresses)| addresses), 6);
                return vec![fault(
                    Level::Error,
                    format!("it has never reached a member, at {addresses}"),
                    "check that the inviting site's peer runs, and that its firewall lets that TCP port in",
                )];
            }
            _ => {}
        }
        let with = |outcome: Option<Failure>| {
            others
                .iter()
                .zip(&replies)
                .filter(|(_, reply)| reply.as_ref().err() == outcome.as_ref())
                .map(|(member, _)| *member)
                .collect::<Vec<_>>()
        };
        let (answering, down, silent) =
            (with(None), with(Some(Failure::Down)), with(Some(Failure::Silent)));
        let level = if answering.is_empty() { Level::Error } else { Level::Warning };
        let mut findings = Vec::from_iter((!answering.is_empty()).then(|| {
            fine(format!("{} of {} answer", answering.len(), counted(others.len(), "other site")))
        }));
        if !down.is_empty() {
            let sites = some_of(down.iter().map(|member| member.name()), 8);
            findings.push(fault(
                level,
                format!("no peer is running at {sites}"),
                "start `gridlore node` there, or revoke a site that is gone for good",
            ));
        }
        if !silent.is_empty() {
            let sites = some_of(
                silent
                    .iter()
                    .map(|member| format!("{} ({})", member.name(), member.addresses().join(", "))),
                4,
            );
            findings.push(fault(level, format!("there is no answer from {sites}"), "check that those hosts are up and that no firewall drops those ports; `gridlore doctor` there says more"));
        }

        let (view, me) =
            (self.discovery.view(&mut Trace::default()).await, roster.get(self.name()));
        findings.extend(view.doubt.iter().map(|doubt| {
            fault(
                Level::Error,
                format!("its answers are incomplete: {doubt}"),
                "restore the connections above",
            )
        }));
        let Some(contact) = me.map(|me| &me.contact.value) else { return findings };
        let verdicts = join_all(
            answering
                .iter()
                .take(CALLERS)
                .map(|member| self.network.is_dialable_from(member.name())),
        )
        .await;
        let blocked: Vec<_> = answering
            .iter()
            .zip(&verdicts)
            .filter(|(_, verdict)| **verdict == Some(false))
            .map(|(member, _)| member.name())
            .collect();
        let addresses = contact.addresses.join(", ");
        if !blocked.is_empty() {
            let relays = roster
                .members()
                .filter(|member| contact.relays.contains(member.key()))
                .map(|member| member.name());
            let fallback = if contact.relays.is_empty() {
                String::new()
            } else {
                format!(", so it is reached through {}", some_of(relays, 4))
            };
            let fix = if contact.is_on_loopback() {
                "that address is on loopback: correct or remove `listen` and `advertise` in site.toml"
            } else {
                "that is enough to take part; to be dialled, open or forward the port, and set `advertise` in site.toml"
            };
            findings.push(fault(
                Level::Warning,
                format!(
                    "{} cannot dial this site at {addresses}{fallback}",
                    some_of(blocked, CALLERS)
                ),
                fix,
            ));
        } else if verdicts.contains(&Some(true)) {
            findings.push(fine(format!("others can dial it at {addresses}")));
        }
        findings
    }

    fn examine_knowledge(&self) -> Vec<Finding> {
        let (outline, progress) = (self.outline.borrow().clone(), self.discovery.progress());
        let machines: usize = outline.inventory.shapes.iter().map(|shape| shape.names.len()).sum();
        let mut findings = vec![fine(format!(
            "it offers {}, listed at {}",
            counted(machines, "machine"),
            counted(progress.leased, "peer")
        ))];
        for (site, cause) in progress.refusals.iter().take(4) {
            findings.push(fault(Level::Warning, format!("{site} refuses its records: {cause}"), "the next closest peer holds them instead; a full store needs a larger `discovery.store` there"));
        }
        findings.extend(outline.stale.map(|cause| fault(Level::Error, format!("another site has changed a term, and this site's descriptions no longer fit: {cause}"), "correct the file and load it again")));
        let host = outline
            .inventory
            .policy
            .runners
            .only()
            .and_then(|host| self.shape_of(host))
            .unwrap_or_default();
        let folders = host.parts.iter().filter_map(|part| {
            Some((part.label(), part.thing.text(&gridlore_model::term::gl::PATH)?))
        });
        findings.extend(folders.filter(|(_, path)| !std::path::Path::new(path).exists()).map(
            |(name, path)| {
                fault(
                    Level::Error,
                    format!("{name} is described at {path}, which is not there"),
                    "mount it, or correct its gl:path and load the file again",
                )
            },
        ));
        findings.extend(outline.warnings.iter().take(5).map(|warning| {
            fault(
                Level::Warning,
                gridlore_model::text::printable(&warning.to_string()),
                "correct the file and load it again",
            )
        }));
        findings
    }
}
