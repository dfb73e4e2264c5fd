//! What other sites send.

use crate::{
    damaged, effort, fuzz, random,
    words::{EXAMPLE, QUERIES, answer, resolve},
};
use gridlore_discovery::{Request, Settings, Shard, Trace, groups::Needs};
use gridlore_files::{Entry, Kind, Manifest, chunk, merge};
use gridlore_model::{Expr, codec, explain::Clause, job::Ending, shape::Shapes};
use gridlore_scheduler::{
    Candidate, Candidates, Event, HEARTBEAT, Scheduler, Span, Spec, Step, Unit,
};
use gridlore_sim::{
    cluster::spec,
    fleet::{self, fleet, spreadsheet},
    network::ask,
    sites::{Seal, inventory, name, number},
    world::World,
};
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

#[test]
fn pages_and_filters() {
    let queries = QUERIES.map(|text| resolve(text).unwrap());
    let pages = EXAMPLE.shapes.iter().map(|shape| codec::encode(1, &Shapes(vec![shape.clone()])));
    fuzz(10_000, &Vec::from_iter(pages), |bytes| {
        let Ok(Shapes(shapes)) = codec::decode(1, bytes) else { return false };
        queries.iter().for_each(|clauses| answer(clauses, &shapes));
        true
    });
    fuzz(
        10_000,
        &queries.each_ref().map(|clauses| codec::encode(1, &Clause::join(clauses))),
        |bytes| {
            let filter = codec::decode::<Expr>(1, bytes);
            filter
                .map(|filter| answer(&[Clause::plain(String::new(), filter)], &EXAMPLE.shapes))
                .is_ok()
        },
    );
}

#[test]
fn manifests() {
    let kinds = [
        ("a", Kind::Folder),
        ("a/f", Kind::File(vec![chunk(b"x")])),
        ("a/l", Kind::Link("../a/f".into())),
    ];
    let entries = kinds.map(|(path, kind)| Entry {
        path: path.into(),
        mode: 0o644,
        kind,
        modified: Some(Duration::ZERO),
    });
    let good = Manifest { entries: entries.into() };
    fuzz(20_000, &[codec::encode(1, &good)], |bytes| {
        let tree = gridlore_model::job::Tree { manifest: vec![chunk(bytes)], bytes: 1 };
        let Ok(manifest) = Manifest::read(&tree, &mut |_| Ok(bytes.into())) else { return false };
        let _ = merge(vec![("0".into(), manifest.clone()), ("1".into(), good.clone())]);
        let root = tempfile::tempdir().unwrap();
        let _ = gridlore_files::unpack(&manifest, root.path(), None, &mut |_| Ok(b"x".into()));
        manifest.moved("a", "b").is_ok()
    });
}

/// A member damages its requests, and signs its damaged records. The other sites' machines are still found.
#[test]
fn discovery() {
    World::run(1, Settings::default(), Duration::from_millis(5), async |world| {
        let inventories =
            Vec::from_iter(fleet(9, fleet::Kind::Distinct, 1).chunks(3).map(spreadsheet));
        world.join(&inventories).await;
        tokio::time::sleep(Duration::from_secs(35)).await;
        let (rogue, key) = world
            .state()
            .sites
            .first()
            .map(|site| (site.peer.name.clone(), site.key.clone()))
            .unwrap();
        let (holder, lasts, random) =
            (world.node(1).unwrap(), Duration::from_secs(30), &mut random());
        let (record, filter) =
            (holder.record(&rogue).unwrap(), Clause::join(&resolve(QUERIES[0]).unwrap()));
        let hashes = Vec::from_iter(record.value.blobs().map(|blob| blob.hash));
        let groups = gridlore_knowledge::request::read(&gridlore_formats::Source::new(
            "r.toml",
            crate::files::REQUEST,
        ))
        .unwrap();
        let good = [
            Request::Lease { stamp: record.value.stamp, lasts, record: Some(record.clone()) },
            Request::Offer { blobs: hashes.clone(), lasting: hashes.clone(), lasts },
            Request::Renew { digest: 1, lasts },
            Request::List {
                shard: Shard::holding(0, 0),
                known: vec![(rogue.clone(), record.value.stamp)],
            },
            Request::Watch { shard: Shard::holding(0, 0), digest: 1 },
            Request::Fetch {
                blobs: vec![(rogue.clone(), hashes[0])],
                filter: Some(filter.clone()),
            },
            Request::Supply(Needs::new(&groups, vec![filter, Expr::TRUE])),
        ];
        for (round, good) in good.iter().cycle().take(10_000 * effort()).enumerate() {
            let Ok(mut request) = codec::decode(1, &damaged(random, &codec::encode(1, good)))
            else {
                continue;
            };
            if let Request::Lease { stamp, record: Some(record), .. } = &mut request {
                stamp.version = record.value.stamp.version.max(round as u64 + 99);
                *record = Arc::new(key.sign(gridlore_discovery::SiteRecord {
                    stamp: *stamp,
                    ..record.value.clone()
                }));
                ask(&holder, "Machine", &mut Trace::default()).await;
            }
            holder.serve(&rogue, request).await;
        }
        assert!(ask(&holder, "Machine", &mut Trace::default()).await.0.len() >= 6);
    });
}

/// Two sites run plain, array and spanning jobs, while a third of their messages are damaged.
#[test]
fn scheduling() {
    let (random, mut started) = (&mut random(), 0);
    let sites = [0, 1].map(|site| Candidate::new(name(site), 2, 8));
    let candidates = Arc::new(Candidates { sites: sites.into(), layouts: Vec::new() });
    let job = |machines| spec(machines, (2, 1), 60, Duration::ZERO, 0);
    let mut run = || {
        let mut now = Duration::from_secs(1);
        let mut schedulers = [0, 1].map(|site| {
            Scheduler::new(name(site), 1, Some(HEARTBEAT), now, [], Box::new(Seal(name(site))))
        });
        let mut mail = Vec::from(
            [0, 1].map(|site| (site, Event::Inventory(inventory(2, 4, 2, Default::default())))),
        );
        let span = Some(Span { unit: Unit::Machines, stretch: 1.0 });
        for spec in
            [Spec { span, ..job(3) }, Spec { array: Some(9), retries: 1, ..job(1) }, job(2), job(1)]
        {
            schedulers[0].submit(now, spec, candidates.clone(), &mut Step::default());
        }
        for _ in 0..60 {
            let mut steps = [(); 2].map(|()| Step::default());
            mail.drain(..)
                .for_each(|(site, event)| schedulers[site].handle(now, event, &mut steps[site]));
            for (site, mut step) in steps.into_iter().enumerate() {
                schedulers[site].advance(now, &mut step);
                schedulers[site].provider().timetable(now, &name(0));
                (1..5).for_each(|job| drop(schedulers[site].waiting(now, job)));
                for (to, message) in
                    step.messages.into_iter().filter(|(to, _)| [name(0), name(1)].contains(to))
                {
                    let bytes = codec::encode(1, &message);
                    let is_hit = random.u8(..3) == 0;
                    let other = (0..8 * u8::from(is_hit))
                        .find_map(|_| codec::decode(1, &damaged(random, &bytes)).ok());
                    mail.push((number(&to), Event::Message(name(site), other.unwrap_or(message))));
                }
                started += step.start.len();
                mail.extend(step.start.into_iter().map(|run| {
                    (site, Event::Ended(run.attempt, vec![Ending::SUCCESS], Duration::ZERO))
                }));
            }
            now += Duration::from_millis(random.u64(..1500));
        }
    };
    let fatal =
        (0..150 * effort()).filter(|_| catch_unwind(AssertUnwindSafe(&mut run)).is_err()).count();
    assert!(fatal == 0 && started > 150);
}
