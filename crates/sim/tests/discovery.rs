//! Discovery under faults, on a virtual clock.

use gridlore_discovery::{Reply, Request, Settings, SiteRecord, Stamp, Trace};
use gridlore_sim::{
    fleet::{Kind, fleet, spreadsheet},
    network::{Scenario, ask},
    world::World,
};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep};

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn inventories(sites: usize, machines: usize) -> Vec<String> {
    fleet(sites * machines, Kind::Crowded, 1).chunks(machines).map(spreadsheet).collect()
}

/// Runs a scenario on sites that have had time to publish.
fn with_sites(
    sites: usize,
    machines: usize,
    settings: Settings,
    scenario: impl AsyncFnOnce(Arc<World>),
) {
    World::run(1, settings, Duration::from_millis(5), async |world| {
        world.join(&inventories(sites, machines)).await;
        sleep(seconds(35)).await;
        scenario(world).await;
    });
}

/// How many machines a site finds, and whether it calls that complete.
async fn count(world: &World, asker: usize) -> (usize, bool) {
    let (names, found) = ask(&world.node(asker).unwrap(), "Machine", &mut Trace::default()).await;
    (names.len(), found.coverage.is_complete())
}

#[test]
fn the_smallest_federations_work_with_default_settings() {
    (1..=3).for_each(|sites| {
        with_sites(sites, 2, Settings::default(), async |world| {
            assert_eq!(count(&world, 0).await, (2 * sites, true))
        })
    });
}

#[test]
fn a_third_of_the_peers_fall_silent_at_once() {
    with_sites(60, 3, Settings::default(), async |world| {
        count(&world, 1).await;
        (0..60).step_by(3).for_each(|site| world.crash(site));
        for (asker, within) in [(1, 2), (2, 5), (4, 5), (5, 5)] {
            let began = Instant::now();
            assert_eq!(count(&world, asker).await, (180, true));
            assert!(began.elapsed() < seconds(within));
        }
        sleep(seconds(35)).await;
        assert_eq!(count(&world, 1).await, (120, true));
    });
}

#[test]
fn an_answer_that_lacks_a_site_says_so() {
    with_sites(30, 3, Settings { replicas: 1, ..Settings::default() }, async |world| {
        (0..20).for_each(|site| world.crash(site));
        let mut incomplete = 0;
        for asker in 20..30 {
            let (names, found) =
                ask(&world.node(asker).unwrap(), "Machine", &mut Trace::default()).await;
            assert!(
                !found.coverage.is_complete()
                    || names.len() == 3 * (30 - found.coverage.absent.len())
            );
            incomplete += usize::from(!found.coverage.is_complete());
        }
        assert!(incomplete > 0);
    });
}

#[test]
fn a_change_and_a_shutdown_reach_a_warm_peer_within_two_seconds() {
    with_sites(40, 3, Settings::default(), async |world| {
        for asker in 2..40 {
            count(&world, asker).await;
        }
        world.publish(0, "name\nonly").await;
        world.node(1).unwrap().withdraw().await;
        sleep(seconds(2)).await;
        for asker in 2..40 {
            assert_eq!(count(&world, asker).await, (115, true));
        }
    });
}

#[test]
fn a_partition_heals_and_a_whole_federation_restarts() {
    with_sites(30, 2, Settings::default(), async |world| {
        let cut = |is_cut_off| {
            world.state().sites[..8].iter_mut().for_each(|site| site.is_cut_off = is_cut_off)
        };
        cut(true);
        // Long enough for pages to expire too.
        sleep(seconds(400)).await;
        assert_eq!(
            [count(&world, 0).await.1, count(&world, 20).await == (44, true)],
            [false, true]
        );
        cut(false);
        sleep(seconds(40)).await;
        assert_eq!([count(&world, 0).await, count(&world, 20).await], [(60, true); 2]);
        world.start((0..30).zip(&inventories(30, 2))).await;
        sleep(seconds(2)).await;
        assert_eq!(count(&world, 7).await, (60, true));
    });
}

#[test]
fn a_site_that_cannot_reach_one_holder_is_still_found_by_all() {
    with_sites(6, 2, Settings::default(), async |world| {
        world.state().broken_link = Some((0, 1));
        for _ in 0..90 {
            sleep(seconds(1)).await;
            assert_eq!(count(&world, 1).await, (12, true));
        }
    });
}

#[test]
fn answers_stay_complete_when_every_site_has_been_replaced_twice() {
    with_sites(16, 1, Settings::default(), async |world| {
        let newcomers = inventories(52, 1).split_off(16);
        for round in 0..18 {
            [0, 1].into_iter().for_each(|site| world.crash(2 * round + site));
            let joined = world.join(&newcomers[2 * round..][..2]).await;
            sleep(seconds(200)).await;
            assert_eq!(count(&world, joined.start).await, (16, true), "round {round}");
        }
    });
}

#[test]
fn copies_move_to_new_peers_and_survive_the_loss_of_the_old_ones() {
    with_sites(12, 5, Settings::default(), async |world| {
        world.join(&vec!["name\n".into(); 60]).await;
        sleep(seconds(20)).await;
        (0..12).for_each(|owner| world.crash(owner));
        assert_eq!(count(&world, 50).await, (60, true));
    });
}

#[test]
fn a_crowded_class_splits_and_merges_again() {
    with_sites(24, 100, Settings { shard_bytes: 4096, ..Settings::default() }, async |world| {
        let shards = async || {
            let view = world.node(0).unwrap().view(&mut Trace::default()).await;
            let pages = view
                .sites()
                .flat_map(|site| &site.pages)
                .filter(|page| page.class.as_str() == "zen3");
            pages.map(|page| page.blob.key).collect::<std::collections::BTreeSet<_>>().len()
        };
        let crowded = shards().await;
        assert!(crowded >= 8);
        for site in 0..24 {
            world.publish(site, &format!("name,cpu\nleft{site},zen3")).await;
        }
        sleep(seconds(30)).await;
        assert!(shards().await * 2 <= crowded);
        assert_eq!(count(&world, 3).await, (24, true));
    });
}

#[test]
fn forged_replayed_and_oversized_records_change_nothing() {
    with_sites(3, 2, Settings::default(), async |world| {
        let [(victim, victims_key), (rogue, rogues_key)] = [0, 1].map(|site| {
            world
                .state()
                .sites
                .get(site)
                .map(|site| (site.peer.name.clone(), site.key.clone()))
                .unwrap()
        });
        let holder = world.node(2).unwrap();
        let old = holder.record(&victim).unwrap();
        world.publish(0, "name\nnew").await;
        sleep(seconds(1)).await;

        let far_ahead = SiteRecord {
            stamp: Stamp { generation: 99, version: 1 },
            pages: Vec::new(),
            ..old.value.clone()
        };
        let huge = SiteRecord {
            site: rogue.clone(),
            vocabulary: vec![u16::MAX; 1 << 20],
            ..far_ahead.clone()
        };
        let misnamed = SiteRecord { site: rogue.clone(), ..far_ahead.clone() };
        let attempts = [
            (&rogue, rogues_key.sign(far_ahead.clone())),
            (&victim, rogues_key.sign(far_ahead)),
            (&rogue, (*old).clone()),
            (&victim, (*old).clone()),
            (&rogue, rogues_key.sign(huge)),
            (&rogue, victims_key.sign(misnamed)),
        ];
        for (sender, record) in attempts {
            let reply = holder
                .serve(
                    sender,
                    Request::Lease {
                        stamp: record.value.stamp,
                        lasts: seconds(999),
                        record: Some(Arc::new(record)),
                    },
                )
                .await;
            assert!(matches!(reply, Reply::Refused(_) | Reply::Lacking), "{reply:?}");
        }
        // A blob is kept under its sender's name, whoever else lists it.
        holder
            .serve(
                &rogue,
                Request::Offer {
                    blobs: vec![old.value.pages[0].blob.hash],
                    lasting: Vec::new(),
                    lasts: Duration::MAX,
                },
            )
            .await;
        assert_eq!(count(&world, 2).await, (5, true));
    });
}

#[test]
fn a_run_with_churn_and_loss_finds_all_and_is_fixed_by_its_seed() {
    let (time, delay, settings) = (seconds(200), Duration::from_millis(20), Settings::default());
    let scenario = Scenario {
        peers: 50,
        machines_per_site: 20,
        time,
        churn: 0.6,
        loss: 0.02,
        delay,
        delays_handshakes: true,
        queries: 20,
        seed: 3,
        settings,
    };
    let report = scenario.run(|_| ());
    assert_eq!((report.replaced, report.recall, report.complete), (10, 1.0, 1.0));
    assert_eq!(report, scenario.run(|_| ()));
}
