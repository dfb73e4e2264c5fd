//! What a site publishes, cut into blobs.

use crate::{
    Page, pages,
    record::{Blob, Hash, MAX_BLOB_BYTES, PageEntry, SiteRecord, Stamp},
    ring::{self},
};
use gridlore_model::{
    Shape, SiteName, policy::JobPolicy, shape::Shapes, summary::Summary, topology::Topology,
};
use std::{collections::HashMap, sync::Arc};

const CHUNK_BYTES: usize = 256 << 10;

/// All that a site publishes.
#[derive(Clone, Default)]
pub struct Content {
    pub shapes: Arc<Vec<Shape>>,
    pub ontology: Arc<Vec<u8>>,
    pub description: Arc<Vec<u8>>,
    pub vocabulary: Vec<u16>,
    pub topology: Topology,
    pub policy: JobPolicy,
}

/// Content that holders would refuse.
#[derive(Debug, PartialEq)]
pub struct TooLarge(pub String);

/// Content cut into blobs, ready to be published.
pub struct Prepared {
    pub(crate) shapes: Arc<Vec<Shape>>,
    pub(crate) blobs: HashMap<Hash, Arc<[u8]>>,
    /// Without its stamp and the keys of its pages.
    pub(crate) draft: SiteRecord,
}

impl Content {
    pub fn prepare(self, site: &SiteName) -> Result<Prepared, TooLarge> {
        let mut blobs = HashMap::new();
        let mut blob = |bytes: &[u8]| {
            let hash = Hash::of(bytes);
            blobs.insert(hash, Arc::from(bytes));
            Blob {
                hash,
                key: ring::key(&[site.as_str().as_bytes(), &hash.0]),
                length: bytes.len() as u32,
                machines: 0,
            }
        };
        let ontology = self.ontology.chunks(CHUNK_BYTES).map(&mut blob).collect();
        let description = self.description.chunks(CHUNK_BYTES).map(&mut blob).collect();
        let (mut pages, mut pending) = (Vec::new(), pages::cut(&self.shapes));
        while let Some((class, shapes)) = pending.pop() {
            let mut shapes = Shapes(shapes);
            let bytes = Page::encode(&shapes);
            if bytes.len() > CHUNK_BYTES && shapes.0.len() > 1 {
                pending.push((class.clone(), shapes.0.split_off(shapes.0.len() / 2)));
                pending.push((class, shapes.0));
            } else if bytes.len() > MAX_BLOB_BYTES {
                return Err(TooLarge(format!(
                    "the machine `{}` takes more than {} MiB to describe",
                    shapes.0[0].names[0],
                    MAX_BLOB_BYTES >> 20
                )));
            } else {
                let machines = shapes.0.iter().map(|shape| shape.names.len() as u32).sum();
                pages.push(PageEntry {
                    blob: Blob { machines, ..blob(&bytes) },
                    class,
                    summary: Summary::of(&shapes.0),
                });
            }
        }
        let Self { shapes, vocabulary, topology, policy, .. } = self;
        let draft = SiteRecord {
            site: site.clone(),
            stamp: Stamp::default(),
            offering: true,
            pages,
            ontology,
            description,
            vocabulary,
            topology,
            policy,
        };
        draft.excess().map_or(Ok(()), |excess| Err(TooLarge(excess)))?;
        Ok(Prepared { shapes, blobs, draft })
    }
}

#[test]
fn content_that_holders_would_refuse_is_not_published() {
    let cases = [
        (Content { description: vec![0; (128 << 20) + 1].into(), ..Content::default() }, "128 MiB"),
        (Content { vocabulary: vec![0; 2 << 20], ..Content::default() }, "2 MiB"),
    ];
    for (content, saying) in cases {
        let TooLarge(cause) = content.prepare(&"a".parse().unwrap()).err().unwrap();
        assert!(cause.contains(saying), "{cause}");
    }
}
