//! Changing the local knowledge base, all or nothing, and publishing it.

use crate::{
    Error, Peer, Result,
    api::{Load, Loaded, Unload},
    database::Batch,
    site::{IMPORTS, SOURCES, Site},
};
use gridlore_discovery::{Content, Prepared, TooLarge, Trace};
use gridlore_formats::{MAX_SOURCE_BYTES, Source, host};
use gridlore_knowledge::{KnowledgeBase, Ontologies, Ontology, sparql::Fingerprints};
use gridlore_model::{
    SiteName,
    policy::JobPolicy,
    text::{did_you_mean, some_of},
};
use gridlore_scheduler::Inventory;
use serde_bytes::ByteBuf;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

/// How often the ontologies that this site builds on are checked for changes.
const IMPORT_CHECK: Duration = Duration::from_millis(400);
/// How long a change waits to reach its holders before the command returns anyway.
const PUBLISH_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Change {
    Load(Vec<Source>),
    Unload(String),
    /// The sources stay, and are only derived again.
    None,
}

impl From<Load> for Change {
    fn from(Load(sources): Load) -> Self {
        Self::Load(sources)
    }
}

impl From<Unload> for Change {
    fn from(Unload(name): Unload) -> Self {
        Self::Unload(name)
    }
}

/// A knowledge base that is built, and takes effect when `batch` is committed.
pub struct Revision {
    pub base: KnowledgeBase,
    pub batch: Batch,
    listing: Vec<(String, usize)>,
    added: BTreeSet<String>,
    dropped: Vec<String>,
}

/// What the peer keeps of its knowledge base between changes.
#[derive(Default)]
pub struct Knowledge {
    pub content: Content,
    uses: BTreeSet<SiteName>,
    pub imports: Ontologies,
}

/// What can be said of the knowledge base without waiting for a change to finish.
#[derive(Clone, Default)]
pub struct Outline {
    pub inventory: Inventory,
    pub sources: Vec<(String, usize)>,
    pub warnings: Vec<gridlore_formats::Problem>,
    /// Why the imports could not be applied, if they could not.
    pub stale: Option<String>,
}

impl Revision {
    fn report(&self, published: bool) -> Loaded {
        // A load reports on its own files, and on contradictions wherever it has caused them.
        let is_news = |warning: &&gridlore_formats::Problem| {
            self.added.contains(&warning.file) || warning.cause.starts_with("contradiction")
        };
        let warnings = self.base.warnings.iter().filter(is_news).take(1000).cloned().collect();
        Loaded {
            added: self.added.len(),
            dropped: self.dropped.clone(),
            machines: self.base.machines(),
            warnings,
            published,
        }
    }

    fn content(&self) -> Content {
        let KnowledgeBase { shapes, topology, ontology, description, vocabulary, .. } = &self.base;
        Content {
            shapes: Arc::new(shapes.clone()),
            ontology: Arc::new(ontology.clone()),
            description: Arc::new(description.clone()),
            vocabulary: Fingerprints::of(vocabulary).0,
            topology: topology.clone(),
            policy: JobPolicy::default(),
        }
    }
}

/// The name of the source or folder that `path`, or its last part, means.
fn source_named(path: &str, sources: &[Source]) -> Result<String> {
    let all = || {
        sources
            .iter()
            .flat_map(|source| source.folder.iter().chain([&source.name]))
            .map(String::as_str)
    };
    let last = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    [path, last]
        .into_iter()
        .find(|name| all().any(|known| known == *name))
        .map(Into::into)
        .ok_or_else(|| {
            let listed: BTreeSet<&str> = sources
                .iter()
                .map(|source| source.folder.as_deref().unwrap_or(&source.name))
                .collect();
            let loaded = if listed.is_empty() {
                "nothing is loaded".into()
            } else {
                format!("loaded are {}", some_of(listed, 12))
            };
            Error::bad_input(format!(
                "no source is called {path:?}; {}",
                did_you_mean(last, all()).unwrap_or(loaded)
            ))
        })
}

fn prepare(content: Content, site: &SiteName) -> Result<Prepared> {
    content.prepare(site).map_err(|TooLarge(cause)| Error::bad_input(cause))
}

impl Site {
    pub fn knowledge_sources(&self) -> Result<Vec<Source>> {
        Ok(self.database.all(&SOURCES)?.into_iter().map(|(_, source)| source).collect())
    }

    pub fn imports(&self) -> Result<Ontologies> {
        let read = |(site, text): (String, ByteBuf)| {
            site.parse().ok().map(|site| (Arc::new(Ontology::read(&site, text.into_vec())), site))
        };
        Ok(self
            .database
            .all(&IMPORTS)?
            .into_iter()
            .filter_map(read)
            .map(|(ontology, site)| (site, ontology))
            .collect())
    }

    pub fn revise(&self, old: &[Source], change: Change, imports: &Ontologies) -> Result<Revision> {
        let (new, unloaded) = match change {
            Change::None => (Vec::new(), None),
            Change::Load(new) => {
                let probed = |source: Source| {
                    if host::is_probed(&source) {
                        host::describe(self.name(), self.folder.path(), &host::gpus())
                    } else {
                        source
                    }
                };
                (new.into_iter().map(probed).collect(), None)
            }
            Change::Unload(path) => (Vec::new(), Some(source_named(&path, old)?)),
        };
        // A folder replaces all that came from it, so files that were deleted there go too.
        let names: BTreeSet<&str> =
            new.iter().map(|source| source.name.as_str()).chain(unloaded.as_deref()).collect();
        let folders: BTreeSet<&str> = new
            .iter()
            .filter_map(|source| source.folder.as_deref())
            .chain(unloaded.as_deref())
            .collect();
        let is_dropped = |old: &Source| {
            names.contains(old.name.as_str())
                || old.folder.as_deref().is_some_and(|folder| folders.contains(folder))
        };
        let (mut batch, added) =
            (Batch::default(), new.iter().map(|source| source.name.clone()).collect());
        let (dropped, kept): (Vec<&Source>, Vec<&Source>) =
            old.iter().partition(|old| is_dropped(old));
        dropped.iter().for_each(|source| _ = batch.set(&SOURCES, &source.name, None));
        new.iter().for_each(|source| _ = batch.set(&SOURCES, &source.name, Some(source)));
        let mut sources: Vec<Source> = kept.into_iter().cloned().chain(new).collect();
        sources.sort_by(|a, b| a.name.cmp(&b.name));
        if sources.iter().map(|source| source.bytes.len()).sum::<usize>() > MAX_SOURCE_BYTES {
            return Err(Error::bad_input(format!(
                "a site's sources may hold at most {} MiB together",
                MAX_SOURCE_BYTES >> 20
            )));
        }
        let mut listing: BTreeMap<String, usize> = BTreeMap::new();
        sources.iter().for_each(|source| {
            *listing.entry(source.folder.as_ref().unwrap_or(&source.name).clone()).or_default() += 1
        });
        let base = KnowledgeBase::build(self.name(), &sources, imports)?;
        Ok(Revision {
            base,
            batch,
            listing: listing.into_iter().collect(),
            added,
            dropped: dropped.iter().map(|source| source.name.clone()).collect(),
        })
    }

    pub fn revise_alone(&self, change: Change) -> Result<Loaded> {
        let revision = self.revise(&self.knowledge_sources()?, change, &self.imports()?)?;
        prepare(revision.content(), self.name())?;
        self.database.commit(&revision.batch)?;
        Ok(revision.report(false))
    }
}

impl Peer {
    /// Derives and publishes the saved sources, with the host probed anew if it is one of them.
    pub(crate) async fn start_knowledge(self: &Arc<Self>) -> Result<()> {
        let mut knowledge = self.knowledge.lock().await;
        let site = &self.site;
        let was_probed = site
            .database
            .get(&SOURCES, host::SOURCE_NAME)?
            .is_some_and(|source| host::is_probed(&source));
        let change = match was_probed {
            // The peer's own host is not one of a cluster's nodes, and a client offers nothing.
            true if self.cluster.is_some() || self.settings.borrow().network.client => {
                Change::Unload(host::SOURCE_NAME.into())
            }
            _ => Change::Load(Vec::from_iter(was_probed.then(host::placeholder))),
        };
        let revision = self.revise(change, site.imports()?).await;
        let (revision, imports) = match revision {
            Ok(revision) => (revision, site.imports()?),
            Err(_) => (self.revise(Change::None, Ontologies::new()).await?, Ontologies::new()),
        };
        self.adopt(&mut knowledge, &revision, imports).await
    }

    async fn revise(self: &Arc<Self>, change: Change, imports: Ontologies) -> Result<Revision> {
        self.blocking(move |peer| {
            peer.site.revise(&peer.site.knowledge_sources()?, change, &imports)
        })
        .await
    }

    async fn adopt(
        self: &Arc<Self>,
        knowledge: &mut Knowledge,
        revision: &Revision,
        mut imports: Ontologies,
    ) -> Result<()> {
        imports.retain(|site, _| revision.base.uses.contains(site));
        let (prices, unpriced) = self.price_list(&revision.base.ontology, &imports);
        let content = Content {
            policy: JobPolicy { prices: prices.clone(), ..self.policy() },
            ..revision.content()
        };
        let mut batch = revision.batch.clone();
        knowledge.imports.keys().for_each(|site| _ = batch.set(&IMPORTS, site, None));
        imports.iter().for_each(|(site, ontology)| {
            _ = batch.set(&IMPORTS, site, Some(&ontology.text.clone().into()))
        });
        let draft = content.clone();
        let prepared = self
            .blocking(move |peer| {
                prepare(draft, peer.name())
                    .and_then(|prepared| peer.site.database.commit(&batch).map(|()| prepared))
            })
            .await?;
        *crate::lock(&self.prices) = prices;
        *knowledge = Knowledge { content, uses: revision.base.uses.clone(), imports };
        self.outline.send_modify(|outline| {
            (outline.sources, outline.warnings, outline.stale) = (
                revision.listing.clone(),
                unpriced.iter().chain(&revision.base.warnings).take(20).cloned().collect(),
                None,
            )
        });
        self.publish(&knowledge.content, prepared).await;
        Ok(())
    }

    async fn publish(&self, content: &Content, prepared: Prepared) {
        self.update_inventory(content).await;
        self.discovery.publish(prepared).await;
    }

    pub(crate) async fn publish_policy(self: &Arc<Self>) -> Result<()> {
        let mut knowledge = self.knowledge.lock().await;
        knowledge.content.policy = self.policy();
        let content = knowledge.content.clone();
        let prepared = self.blocking(move |peer| prepare(content, peer.name())).await?;
        self.publish(&knowledge.content, prepared).await;
        self.await_holders().await;
        Ok(())
    }

    pub(crate) async fn await_holders(&self) {
        let _ = tokio::time::timeout(PUBLISH_PATIENCE, self.discovery.published()).await;
    }

    pub(crate) async fn change_knowledge(self: &Arc<Self>, change: Change) -> Result<Loaded> {
        let mut knowledge = self.knowledge.lock().await;
        let mut imports = knowledge.imports.clone();
        let mut revision = self.revise(change.clone(), imports.clone()).await?;
        // Only the first reading shows whose terms the new files use.
        if !revision.base.uses.is_empty() {
            imports
                .extend(self.ontologies(revision.base.uses.clone(), &mut Trace::default()).await.0);
            imports.remove(self.name());
            if imports != knowledge.imports {
                revision = self.revise(change, imports.clone()).await?;
            }
        }
        let mut report = revision.report(true);
        for site in revision
            .base
            .uses
            .iter()
            .filter(|site| !imports.contains_key(site) && !knowledge.uses.contains(site))
        {
            let cause = format!(
                "terms of {site} are used, but no such site has published an ontology; they take effect when it does"
            );
            report.warnings.extend(
                revision.added.first().map(|file| gridlore_formats::Problem::new(file, 0, cause)),
            );
        }
        self.adopt(&mut knowledge, &revision, imports).await?;
        drop(knowledge);
        self.await_holders().await;
        Ok(report)
    }

    /// Derives the knowledge base again if an ontology that it builds on has changed.
    pub(crate) async fn refresh_imports(self: &Arc<Self>) {
        let uses = self.knowledge.lock().await.uses.clone();
        if uses.is_empty() {
            return;
        }
        let (fetched, _) = self.ontologies(uses, &mut Trace::default()).await;
        let mut knowledge = self.knowledge.lock().await;
        let mut imports = knowledge.imports.clone();
        imports.extend(fetched.into_iter().filter(|(site, _)| site != self.name()));
        let is_same = |site| {
            imports.get(site).map(|ontology| &ontology.text)
                == knowledge.imports.get(site).map(|ontology| &ontology.text)
        };
        if knowledge.uses.iter().all(is_same) {
            return;
        }
        let adopted = match self.revise(Change::None, imports.clone()).await {
            Ok(revision) => self.adopt(&mut knowledge, &revision, imports.clone()).await,
            Err(error) => Err(error),
        };
        if let Err(error) = adopted {
            tracing::warn!(
                "another site's ontology has changed, and this site's descriptions do not fit it: {error}"
            );
            self.outline.send_modify(|outline| outline.stale = Some(error.message));
            knowledge.imports = imports;
        }
    }

    pub(crate) async fn follow_imports(self: Arc<Self>) -> Result<()> {
        loop {
            self.refresh_imports().await;
            tokio::time::sleep(IMPORT_CHECK).await;
        }
    }
}
