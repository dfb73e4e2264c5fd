//! The running peer: starting it, keeping its state saved, and stopping it.

use crate::{
    Context, Error, Folder, Result,
    api::{Impair, Info},
    audit::Audit,
    checkpoints::Checkpoints,
    control,
    database::Batch,
    executor::Executor,
    homes::Homes,
    knowledge::{Knowledge, Outline},
    ontologies::Parsed,
    owner::Owner,
    ranks::Ranks,
    routing::Router,
    scheduling::Scheduling,
    settings::Settings,
    setup::{ADMITTED, refused},
    site::{LASTING, Site},
    slurm::Cluster,
    transfer::Files,
};
use gridlore_discovery::{Coverage, Discovery};
use gridlore_model::SiteName;
use gridlore_network::{Config, Network};
use gridlore_scheduler::Event;
use gridlore_trust::{Refusal, Roster};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};
use tokio::{
    sync::{Mutex, Semaphore, watch},
    task::JoinSet,
    time::{self, Instant},
};

/// How long a starting peer waits for the federation before it answers its users anyway.
const FIRST_CONTACT: Duration = Duration::from_millis(1500);
/// How long a stopping peer waits for its holders to hear of that.
const FAREWELL: Duration = Duration::from_secs(2);

pub struct Peer {
    pub(crate) site: Site,
    pub(crate) settings: watch::Sender<Settings>,
    pub(crate) network: Network,
    pub(crate) discovery: Arc<Discovery<Router>>,
    pub(crate) scheduling: Scheduling,
    pub(crate) executor: Executor,
    pub(crate) cluster: Option<Cluster>,
    pub(crate) files: Files,
    pub(crate) audit: Audit,
    pub(crate) prices: std::sync::Mutex<gridlore_model::money::PriceList>,
    pub(crate) recent: crate::candidates::Recent,
    pub(crate) homes: Homes,
    pub(crate) owner: Owner,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) ranks: Ranks,
    pub(crate) workflows: crate::workflows::Workflows,
    /// Locked for the whole of each change.
    pub(crate) knowledge: Mutex<Knowledge>,
    pub(crate) outline: watch::Sender<Outline>,
    pub(crate) parsed: std::sync::Mutex<Parsed>,
    pub(crate) sparql_turns: Semaphore,
    /// Whether it has ever had the roster from another member, or is the founder.
    admitted: AtomicBool,
    saved_roster: std::sync::Mutex<Arc<Roster>>,
    token: String,
    pub(crate) http: String,
    ldap: String,
}

/// A peer that is serving.
pub struct Running {
    pub peer: Arc<Peer>,
    /// For HTTP and LDAP to take.
    pub doors: Option<[crate::Door; 2]>,
    tasks: JoinSet<Result<()>>,
    _discovery: JoinSet<()>,
}

async fn open(folder: &Folder) -> Result<Site> {
    // A command may have the site open for a moment, or the last peer may still be stopping.
    let deadline = Instant::now() + FAREWELL * 2;
    loop {
        match Site::open(folder)? {
            Some(site) => return Ok(site),
            None if Instant::now() < deadline => time::sleep(Duration::from_millis(20)).await,
            None => {
                let holder = gridlore_executor::pid_lock::holder(&folder.lock_file())
                    .map(|pid| format!(", as process {}", pid.as_raw_nonzero()));
                return Err(Error::failed(format!(
                    "the peer of {} is running already{}",
                    folder.path().display(),
                    holder.unwrap_or_default()
                )));
            }
        }
    }
}

impl Peer {
    pub async fn start(folder: &Folder) -> Result<Running> {
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
        let site = open(folder).await?;
        let settings = Settings::read(folder)?;
        let socket = control::listen(folder, crate::folder::SOCKET, 0o666)?;
        let (listener, addresses) = site.listen_for_peers(&settings.network)?;
        let http = crate::Door::open(&site, "http", settings.http.listen, settings.tls.as_ref())?;
        let ldap = crate::Door::open(&site, "ldap", settings.ldap.listen, settings.tls.as_ref())?;
        let (bound, network_settings) =
            (listener.local_addr().doing("listen")?, settings.network.clone());
        let (executor, supervisor) = Executor::start(folder).await?;
        let (me, roster) = site.announce(addresses, settings.network.client)?;

        let (generation, key, contacts) =
            (me.generation(), site.identity.key.clone(), site.identity.contacts.clone());
        let config = Config {
            key: key.clone(),
            me,
            roster: roster.clone(),
            contacts,
            listener: Some(listener),
        };
        let (network, requests) = Network::start(config).doing("start the network")?;
        let (discovery, discovery_tasks) = Discovery::start(
            site.name().clone(),
            key,
            generation,
            settings.discovery.resolved(),
            Router::new(network.clone()),
        );
        for (name, lasting) in site.database.all(&LASTING)? {
            name.parse().iter().for_each(|name| discovery.restore(name, lasting.clone()));
        }
        let (scheduling, steps) = Scheduling::start(
            &site,
            generation,
            crate::ledger::Keys(site.identity.key.clone(), network.roster()),
        )?;
        let peer = Arc::new(Self {
            admitted: site.number(ADMITTED)?.is_some().into(),
            saved_roster: Arc::new(roster).into(),
            token: folder.token()?,
            http: http.url.clone(),
            ldap: ldap.url.clone(),
            cluster: settings
                .slurm
                .clone()
                .map(|slurm| Cluster::new(slurm, &site.identity.key.public())),
            files: Files::new(folder, &settings.files),
            audit: Audit::new(folder),
            prices: Default::default(),
            recent: Default::default(),
            homes: Homes::open(&site)?,
            owner: Owner::open(&site, &settings)?,
            checkpoints: Checkpoints::open(&site)?,
            ranks: Ranks::default(),
            workflows: Default::default(),
            settings: watch::Sender::new(settings),
            knowledge: Mutex::default(),
            outline: watch::Sender::default(),
            parsed: Default::default(),
            sparql_turns: Semaphore::new(crate::sparql::CONCURRENT_QUERIES),
            site,
            network,
            discovery,
            scheduling,
            executor,
        });

        let mut tasks = JoinSet::new();

        tasks.spawn(peer.clone().keep_saved());
        tasks.spawn(peer.clone().earn_admission());
        peer.claim_after_reboot().await?;
        // Other sites' tickets must find the inventory in place.
        peer.start_knowledge().await?;
        // Not among the tasks: other sites are served until the very end.
        tokio::spawn(peer.clone().serve_peers(requests));
        tasks.spawn(peer.clone().carry_out(steps));
        tasks.spawn(peer.clone().follow_supervisor(supervisor));
        let _ = time::timeout(FIRST_CONTACT, async {
            let _ = peer.network.rejoin().await;
            peer.discovery.routing().catch_up().await;
        })
        .await;
        let (network, key) = (peer.network.clone(), peer.site.identity.key.clone());
        tasks.spawn(async move {
            match network
                .stay_reachable(key, move || crate::listen::advertised(&network_settings, bound))
                .await {}
        });
        peer.resume_workflows()?;
        peer.resume_tasks()?;
        tasks.spawn(peer.clone().follow_imports());
        tasks.spawn(peer.clone().follow_candidates());
        tasks.spawn(peer.clone().keep_tidy());
        tasks.spawn(peer.clone().follow_owner());
        tasks.spawn(peer.clone().link_ranks());
        tasks.spawn(peer.clone().follow_slurm());
        tasks.spawn(peer.clone().serve_socket(socket));
        Ok(Running { peer, doors: Some([http, ldap]), tasks, _discovery: discovery_tasks })
    }

    pub fn name(&self) -> &SiteName {
        self.site.name()
    }

    pub fn token(&self) -> &str {
        &self.token
    }

    /// Runs work that reads the disk or reasons, off the threads that keep the peer responsive.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let peer = self.clone();
        tokio::task::spawn_blocking(move || work(&peer)).await.doing("finish")?
    }

    /// An answer's coverage, with the doubt of a site that has never seen the roster.
    pub(crate) fn qualified(&self, mut coverage: Coverage) -> Coverage {
        match *self.network.standing().borrow() {
            None if !self.admitted.load(Ordering::Relaxed) => coverage
                .gaps
                .push("this site has not reached any member of the federation yet".into()),
            Some(Err(Refusal::Revoked)) => coverage.gaps.push("this site has been revoked".into()),
            _ => {}
        }
        coverage
    }

    /// A site that joined while no member answered learns here whether its invitation was good.
    async fn earn_admission(self: Arc<Self>) -> Result<()> {
        if !self.admitted.load(Ordering::Relaxed) {
            let standing =
                *self.network.standing().wait_for(Option::is_some).await.doing("join")?;
            standing.unwrap_or(Ok(())).map_err(refused)?;
            self.blocking(|peer| peer.site.set_number(ADMITTED, 1)).await?;
            self.admitted.store(true, Ordering::Relaxed);
        }
        std::future::pending().await
    }

    /// Saves the roster and what is held for other sites as they change. Both can be learnt again,
    /// so a full disk does not stop the peer.
    async fn keep_saved(self: Arc<Self>) -> Result<()> {
        let mut rosters = self.network.roster();
        let mut seen = rosters.borrow().clone();
        loop {
            let roster = rosters.borrow_and_update().clone();
            let restarted = roster.members().filter(|member| {
                seen.get(member.name()).is_some_and(|old| old.generation() != member.generation())
            });
            for site in restarted.map(|member| member.name().clone()).collect::<Vec<_>>() {
                self.scheduling.handle(Event::Restarted(site)).await;
            }
            seen = roster;
            self.blocking(Self::save).await.unwrap_or_else(|error| tracing::warn!("{error}"));
            time::sleep(Duration::from_millis(50)).await;
            let _ = time::timeout(Duration::from_secs(2), rosters.changed()).await;
        }
    }

    pub(crate) fn save(&self) -> Result<()> {
        let mut saved = crate::lock(&self.saved_roster);
        let roster = self.network.roster().borrow().clone();
        self.site.save_roster(&roster, &saved)?;
        *saved = roster;
        let mut batch = Batch::default();
        self.discovery
            .take_unsaved()
            .iter()
            .for_each(|(site, lasting)| _ = batch.set(&LASTING, site, lasting.as_ref()));
        self.site.database.commit(&batch)
    }

    pub async fn info(&self) -> Info {
        let (traffic, roster) =
            (self.network.traffic().await, self.network.roster().borrow().clone());
        let Outline { inventory, sources, .. } = self.outline.borrow().clone();
        let users = |scheduler: &gridlore_scheduler::Scheduler, _| {
            scheduler.provider().running().map(|run| run.ask.user.clone()).collect::<Vec<_>>()
        };
        let users = self.scheduling.read(users).await;
        Info {
            name: self.name().clone(),
            federation: roster.federation().to_string()[..16].into(),
            addresses: roster
                .get(self.name())
                .map(|me| me.addresses().to_vec())
                .unwrap_or_default(),
            http: Some(self.http.clone()),
            ldap: self.ldap.clone(),
            members: roster.members().map(|member| member.name().clone()).collect(),
            admins: roster.admins().cloned().collect(),
            revoked: roster
                .revoked()
                .chain(self.is_revoked().then(|| self.name()))
                .cloned()
                .collect(),
            connected: traffic.connected,
            machines: inventory.shapes.iter().map(|shape| shape.names.len() as u64).sum(),
            sources,
            pause: inventory.policy.pause,
            outside: self.describe_outside_use(),
            is_client: self.settings.borrow().network.client,
            guests: inventory.policy.guests,
            banned: inventory.policy.banned,
            drained: gridlore_model::hostlist::fold(
                inventory.terms.drained.iter().map(|name| name.as_str()),
            ),
            confinement: self.executor.confinement(),
            running_jobs: users.len(),
            users: users.into_iter().collect(),
            stored_bytes: self.discovery.stored_bytes() as u64,
            sent_bytes: traffic.sent_bytes,
            stamp: self
                .discovery
                .record(self.name())
                .map(|record| record.value.stamp)
                .unwrap_or_default(),
            published: self.discovery.is_published(),
        }
    }

    pub(crate) async fn settle(self: &Arc<Self>) -> Info {
        self.refresh_imports().await;
        self.await_holders().await;
        self.info().await
    }

    pub(crate) fn impair(&self, Impair(impairments): &Impair) -> Result<()> {
        let is_testnet = self.settings.borrow().jobs.stand_in;
        is_testnet
            .then(|| self.network.impair(impairments))
            .ok_or(Error::failed("only the sites of a testnet can be cut off or delayed"))
    }
}
impl Running {
    /// Serves until `stop` completes or a task fails, then takes the site's machines off offer.
    pub async fn serve_until(mut self, stop: impl Future<Output = ()>) -> Result<()> {
        let outcome = tokio::select! {
            () = stop => Ok(()),
            Some(ended) = self.tasks.join_next() => ended.doing("go on").flatten(),
        };
        self.tasks.abort_all();
        let _ = std::fs::remove_file(self.peer.site.folder.path().join(crate::folder::SOCKET));
        let _ = time::timeout(FAREWELL, self.peer.discovery.withdraw()).await;
        outcome.and(self.peer.save())
    }
}
