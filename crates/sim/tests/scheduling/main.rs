//! The scheduler's promises, on a virtual clock.

mod limits;
mod money;

use gridlore_model::job::{Ending, JobId};
use gridlore_scheduler::{Event, Policy, Queueing, Span, Spec, TicketId, Unit};
use gridlore_sim::cluster::{Cluster, spec};
use std::time::Duration;

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Every machine has 4 cores and 2 GPUs.
fn cluster_with(machines: &[usize], queueing: Queueing) -> Cluster {
    let mut cluster = Cluster::new(0, machines);
    for site in 0..machines.len() {
        cluster.sites[site].inventory.queueing = queueing;
        cluster.start(site);
    }
    cluster
}

fn cluster(machines: &[usize]) -> Cluster {
    cluster_with(machines, Queueing::default())
}

/// A job on one machine that runs to its limit.
fn job(each: (u32, u32), limit: u64) -> Spec {
    spec(1, each, limit, seconds(limit), 0)
}

fn spanning(machines: u32, limit: u64) -> Spec {
    Spec {
        span: Some(Span { unit: Unit::Machines, stretch: 1.0 }),
        ..spec(machines, (4, 0), limit, seconds(limit), 0)
    }
}

fn submit(cluster: &mut Cluster, home: usize, spec: Spec) -> JobId {
    let id = cluster.submit(home, spec).unwrap();
    cluster.run_for(Duration::from_millis(50));
    id
}

/// The second and the site of each start of a job's first task.
fn starts(cluster: &Cluster, job: &JobId) -> Vec<(u64, usize)> {
    assert_eq!(cluster.violation, None);
    let starts = cluster.starts.get(&(job.clone(), 0)).into_iter().flatten();
    let mut starts: Vec<_> = starts.map(|start| (start.at.as_secs(), start.site)).collect();
    starts.sort_unstable();
    starts
}

fn started(cluster: &Cluster, job: &JobId) -> Option<u64> {
    starts(cluster, job).first().map(|(second, _)| *second)
}

fn ending(cluster: &Cluster, job: &JobId) -> Option<Ending> {
    cluster.home(job).home().job(job.number).unwrap().ended().map(|(_, ending)| ending)
}

fn forecast(cluster: &Cluster, site: usize, job: &JobId) -> (u64, String) {
    let provider = cluster.sites[site].scheduler.as_ref().unwrap().provider();
    let forecast =
        provider.forecast(cluster.now, &TicketId { job: job.clone(), is_share: false }).unwrap();
    ((cluster.now + forecast.starts_in.unwrap()).as_secs(), forecast.reason)
}

#[test]
fn a_short_job_backfills_and_a_long_one_does_not_delay_the_wide_one() {
    for policy in [Policy::Adaptive, Policy::Easy, Policy::Conservative] {
        let cluster = &mut cluster_with(&[1, 0, 0], Queueing { policy, ..Queueing::default() });
        submit(cluster, 0, job((2, 0), 100));
        let wide = submit(cluster, 1, job((4, 0), 10));
        let long = submit(cluster, 2, job((1, 0), 2000));
        let short = submit(cluster, 2, job((2, 0), 50));
        let (start, reason) = forecast(cluster, 0, &wide);
        assert!(
            start == 103 && reason.ends_with("for it; it needs 4 cores, and 0 are free"),
            "{start} {reason}"
        );
        cluster.run_for(seconds(1000));
        assert_eq!(
            [&short, &wide, &long].map(|job| started(cluster, job)),
            [Some(0), Some(100), Some(110)]
        );
    }
}

#[test]
fn small_predicted_work_goes_first_unless_the_site_serves_in_order() {
    for (policy, expected) in [(Policy::Adaptive, [125, 120]), (Policy::Easy, [120, 1120])] {
        let cluster = &mut cluster_with(&[1, 0, 0], Queueing { policy, ..Queueing::default() });
        // Both users ask for an hour, and only the second's jobs have been short.
        let brief = || spec(1, (4, 0), 3600, seconds(5), 0);
        (0..3).for_each(|_| drop(submit(cluster, 2, brief())));
        cluster.run_for(seconds(20));
        submit(cluster, 0, job((4, 0), 100));
        let jobs = [
            submit(cluster, 1, spec(1, (4, 0), 3600, seconds(1000), 0)),
            submit(cluster, 2, brief()),
        ];
        cluster.run_for(seconds(2000));
        assert_eq!(jobs.map(|job| started(cluster, &job).unwrap()), expected);
    }
}

#[test]
fn only_conservative_backfilling_protects_the_second_job_that_waits() {
    for (policy, expected) in
        [(Policy::Easy, [100, 500, 0]), (Policy::Conservative, [100, 200, 300])]
    {
        let cluster = &mut cluster_with(&[1], Queueing { policy, ..Queueing::default() });
        submit(cluster, 0, job((3, 0), 100));
        let jobs = [(2, 100), (4, 100), (1, 500)]
            .map(|(cores, limit)| submit(cluster, 0, job((cores, 0), limit)));
        cluster.run_for(seconds(1000));
        assert_eq!(jobs.map(|job| started(cluster, &job).unwrap()), expected);
    }
}

#[test]
fn a_job_takes_the_tightest_fit_among_sites_and_machines() {
    let cluster = &mut cluster(&[2, 2, 2]);
    let first = submit(cluster, 1, job((3, 0), 100));
    let second = submit(cluster, 0, job((1, 0), 100));
    let wide = submit(cluster, 1, job((4, 0), 100));
    assert_eq!(
        [&first, &second, &wide].map(|job| starts(cluster, job)),
        [[(0, 1)], [(0, 1)], [(0, 1)]]
    );
}

#[test]
fn a_job_that_has_aged_starts_at_its_reservation_whatever_streams_past() {
    let whole = |each| spec(1, each, 600, seconds(10), 0);
    let cases = [
        (whole((4, 0)), (1, 0)),
        (whole((1, 2)), (1, 1)),
        (spec(2, (4, 0), 600, seconds(10), 0), (1, 0)),
        (Spec { launch: whole((4, 0)).launch, ..spanning(3, 600) }, (1, 0)),
    ];
    for (wide, small) in cases {
        let cluster =
            &mut cluster_with(&[2, 2, 0], Queueing { age: seconds(120), ..Queueing::default() });
        let stream = |cluster: &mut Cluster, length: u64| {
            for second in 0..length {
                submit(cluster, second as usize % 3, job(small, 17 + second % 7));
                cluster.run_for(Duration::from_millis(950));
            }
        };
        stream(cluster, 60);
        let (machines, wide) = (wide.ask.machines(), submit(cluster, 2, wide));
        stream(cluster, 110);
        assert_eq!(started(cluster, &wide), None, "small jobs go first");
        stream(cluster, 100);
        let starts = starts(cluster, &wide);
        // It ages at 180 s, and no job that is running then has more than 23 s left.
        assert!(starts.iter().all(|(second, _)| (180..=205).contains(second)), "{starts:?}");
        assert_eq!(starts.len(), if machines == 3 { 2 } else { 1 });
    }
}

#[test]
fn an_aged_job_is_reserved_for_at_one_site_only() {
    let cluster =
        &mut cluster_with(&[1, 1, 0], Queueing { age: seconds(6), ..Queueing::default() });
    submit(cluster, 0, job((3, 0), 500));
    submit(cluster, 1, job((3, 0), 100));
    let wide = submit(cluster, 2, job((4, 0), 3000));
    cluster.run_for(seconds(10));
    let small = [(); 2].map(|()| submit(cluster, 2, job((1, 0), 600)));
    assert!(forecast(cluster, 1, &wide).1.starts_with("m0 is reserved for it"));
    cluster.run_for(seconds(200));
    assert_eq!([starts(cluster, &small[0]), starts(cluster, &wide)], [[(10, 0)], [(100, 1)]]);
}

#[test]
fn a_reservation_outlives_restarts_of_its_site_and_its_home() {
    let cluster =
        &mut cluster_with(&[1, 0, 0], Queueing { age: seconds(1), ..Queueing::default() });
    submit(cluster, 0, job((2, 0), 100));
    let wide = submit(cluster, 1, spec(1, (4, 0), 3600, seconds(10), 0));
    cluster.run_for(seconds(5));
    let small = submit(cluster, 2, job((2, 0), 200));
    [0, 1].into_iter().for_each(|site| cluster.start(site));
    cluster.run_for(seconds(200));
    assert_eq!([started(cluster, &wide), started(cluster, &small)], [Some(100), Some(110)]);
}

#[test]
fn a_firm_job_whose_home_was_away_at_its_turn_is_first_again_when_it_returns() {
    for (policy, away) in [(Policy::Easy, 15), (Policy::Easy, 80), (Policy::Adaptive, 15)] {
        let cluster = &mut cluster_with(&[1, 0], Queueing { policy, age: seconds(1) });
        submit(cluster, 0, job((4, 0), 10));
        let wide = submit(cluster, 1, job((4, 0), 10));
        cluster.run_for(seconds(3));
        (0..200).for_each(|index| drop(submit(cluster, 0, job((1, 0), 7 + index % 5))));
        assert_eq!(started(cluster, &wide), Some(10));
        let wide = cluster.submit(1, job((4, 0), 10)).unwrap();
        cluster.run_for(seconds(3));
        (0..400).for_each(|index| drop(cluster.submit(0, job((1, 0), 7 + index % 5))));
        // Its home is gone from before its turn until some time after.
        let forecast = |cluster: &Cluster| forecast(cluster, 0, &wide).1;
        while forecast(cluster).contains("behind") {
            cluster.run_for(Duration::from_millis(200));
        }
        cluster.crash(1);
        cluster.run_for(seconds(away));
        let back = cluster.now.as_secs();
        cluster.start(1);
        cluster.run_for(seconds(600));
        assert!(
            started(cluster, &wide).is_some_and(|second| second <= back + 20),
            "{policy:?} {back} {:?}",
            starts(cluster, &wide)
        );
    }
}

#[test]
fn the_reservation_of_a_job_that_spans_outlives_restarts() {
    for restarted in [0, 2] {
        let cluster =
            &mut cluster_with(&[1, 1, 0], Queueing { age: seconds(1), ..Queueing::default() });
        submit(cluster, 1, job((4, 0), 100));
        let wide = submit(cluster, 2, Spec { launch: job((4, 0), 10).launch, ..spanning(2, 3600) });
        cluster.run_for(seconds(10));
        let small = submit(cluster, 0, job((1, 0), 200));
        cluster.start(restarted);
        cluster.run_for(seconds(200));
        assert_eq!([started(cluster, &wide), started(cluster, &small)], [Some(100), Some(110)]);
    }
}

#[test]
fn a_firm_place_at_a_site_that_has_died_does_not_keep_a_job_from_ageing_elsewhere() {
    let cluster = &mut Cluster::new(0, &[1, 1, 0]);
    (cluster.sites[0].inventory.queueing.policy, cluster.sites[1].inventory.queueing.age) =
        (Policy::Easy, seconds(2));
    (0..3).for_each(|site| cluster.start(site));
    (0..2).for_each(|site| drop(submit(cluster, site, job((4, 0), 500))));
    let job = submit(cluster, 2, job((4, 0), 10));
    cluster.crash(0);
    cluster.run_for(seconds(60));
    assert!(forecast(cluster, 1, &job).1.starts_with("m0 is reserved for it"));
}

#[test]
fn a_job_starts_even_if_a_round_trip_takes_longer_than_a_hold() {
    let cluster = &mut cluster(&[1, 0]);
    cluster.delay = seconds(3);
    let job = submit(cluster, 1, job((1, 0), 10));
    cluster.run_for(seconds(120));
    assert_eq!(ending(cluster, &job), Some(Ending::SUCCESS));
}

#[test]
fn gpus_that_are_free_but_not_together_are_explained() {
    let cluster = &mut cluster(&[4]);
    (0..4).for_each(|_| drop(submit(cluster, 0, job((3, 1), 100))));
    let job = submit(cluster, 0, job((1, 2), 10));
    assert!(forecast(cluster, 0, &job).1.ends_with("4 are free, at most 1 together"));
}

#[test]
fn two_jobs_that_can_run_start_behind_a_thousand_that_cannot() {
    let cluster = &mut cluster(&[1]);
    submit(cluster, 0, job((2, 0), 10_000));
    let blocked: Vec<JobId> =
        (0..1000).map(|_| cluster.submit(0, job((4, 0), 10)).unwrap()).collect();
    let small = [(); 2].map(|()| submit(cluster, 0, job((1, 0), 5000)));
    assert_eq!(
        (small.map(|job| started(cluster, &job)), cluster.starts.len()),
        ([Some(0), Some(0)], 3)
    );
    let (start, reason) = forecast(cluster, 0, &blocked[999]);
    assert!(
        (19_990..20_030).contains(&start) && reason.starts_with("it is behind 999 other jobs"),
        "{start} {reason}"
    );
}

#[test]
fn a_job_goes_to_the_site_that_is_free_first() {
    let cluster = &mut cluster(&[1; 20]);
    (0..20).for_each(|site| {
        drop(submit(
            cluster,
            site,
            spec(1, (4, 0), 500, seconds(if site == 17 { 20 } else { 500 }), 0),
        ))
    });
    let job = submit(cluster, 0, job((4, 0), 10));
    cluster.run_for(seconds(60));
    assert_eq!(starts(cluster, &job), [(20, 17)]);
}

#[test]
fn a_job_runs_elsewhere_within_a_second_when_the_best_sites_have_just_died() {
    let cluster = &mut cluster(&[0, 9, 9, 9, 9, 1]);
    (1..5).for_each(|site| cluster.crash(site));
    let job = submit(cluster, 0, job((1, 0), 10));
    cluster.run_for(seconds(5));
    assert_eq!(starts(cluster, &job), [(0, 5)]);
}

#[test]
fn of_two_jobs_that_each_need_both_sites_one_runs_whole_and_then_the_other() {
    for policies in [
        [Policy::Adaptive; 2],
        [Policy::Easy, Policy::Adaptive],
        [Policy::Conservative, Policy::Easy],
    ] {
        let cluster = &mut Cluster::new(0, &[1, 1]);
        for (site, policy) in policies.into_iter().enumerate() {
            cluster.sites[site].inventory.queueing.policy = policy;
            cluster.start(site);
        }
        let jobs = [0, 1].map(|home| cluster.submit(home, spanning(2, 50)).unwrap());
        cluster.run_for(seconds(200));
        let mut starts = jobs.map(|job| starts(cluster, &job));
        starts.sort();
        assert_eq!(starts, [[(0, 0), (0, 1)], [(50, 0), (50, 1)]], "{policies:?}");
    }
}

#[test]
fn a_job_that_fits_one_site_spans_only_if_that_finishes_sooner() {
    for (busy_for, stretch, expected) in
        [(0, 1.0, vec![(0, 0)]), (900, 1.0, vec![(1, 0), (1, 1)]), (20, 1.25, vec![(20, 0)])]
    {
        let cluster = &mut cluster(&[2, 1]);
        if busy_for > 0 {
            submit(cluster, 0, job((4, 0), busy_for));
        }
        let job = submit(
            cluster,
            1,
            Spec { span: Some(Span { unit: Unit::Machines, stretch }), ..spanning(2, 100) },
        );
        cluster.run_for(seconds(1000));
        assert_eq!(starts(cluster, &job), expected);
    }
}

#[test]
fn an_array_spreads_over_sites_in_batches_and_runs_each_task_once() {
    let cluster = &mut cluster(&[1, 1, 0]);
    let array = submit(
        cluster,
        2,
        Spec { array: Some(5000), ..spec(1, (1, 0), 60, Duration::from_millis(10), 0) },
    );
    cluster.run_for(seconds(10));
    let at = |site| {
        cluster.starts.values().filter(|starts| starts.len() == 1 && starts[0].site == site).count()
    };
    assert!(at(0) + at(1) == 5000 && at(0).min(at(1)) > 2000, "{} {}", at(0), at(1));
    assert_eq!(ending(cluster, &array), Some(Ending::SUCCESS));
    assert!(cluster.home(&array).home().job(array.number).unwrap().tries.len() < 200);
}

#[test]
fn a_job_that_fails_uses_its_retries_and_tries_another_site() {
    let cluster = &mut cluster(&[1, 1]);
    let job = submit(
        cluster,
        0,
        Spec { retries: 2, begin: seconds(30), ..spec(1, (1, 0), 60, seconds(5), 3) },
    );
    cluster.run_for(seconds(100));
    assert_eq!(
        (starts(cluster, &job), ending(cluster, &job)),
        (vec![(30, 0), (35, 1), (40, 0)], Some(Ending::Exited(3)))
    );
}

#[test]
fn a_job_whose_site_is_cut_off_runs_once_and_has_its_real_ending() {
    let cluster = &mut cluster(&[0, 1, 1]);
    let job = submit(cluster, 0, job((1, 0), 100));
    let site = starts(cluster, &job)[0].1;
    cluster.sites[site].side = 1;
    cluster.run_for(seconds(30));
    let reason = cluster.home(&job).waiting(cluster.now, job.number).reason.unwrap();
    assert!(reason.contains("has been unreachable"), "{reason}");
    cluster.run_for(seconds(200));
    assert!(matches!(ending(cluster, &job), Some(Ending::Lost(_))));
    cluster.sites[site].side = 0;
    cluster.run_for(seconds(100));
    assert_eq!((starts(cluster, &job).len(), ending(cluster, &job)), (1, Some(Ending::SUCCESS)));
}

#[test]
fn a_job_whose_site_dies_for_good_is_retried_within_two_minutes_though_its_home_restarts() {
    let cluster = &mut cluster(&[0, 1, 1]);
    let job = submit(cluster, 0, Spec { retries: 1, ..job((1, 0), 36_000) });
    let site = starts(cluster, &job)[0].1;
    cluster.crash(site);
    cluster.run_for(seconds(30));
    cluster.start(0);
    cluster.run_for(seconds(90));
    assert_eq!(starts(cluster, &job)[1].1, 3 - site);
    // The site that comes back is told to end its copy.
    cluster.start(site);
    cluster.run_for(seconds(20));
    assert_eq!(cluster.sites[site].scheduler.as_ref().unwrap().provider().running().count(), 0);
    cluster.tell(0, Event::Cancel(job.number));
    cluster.run_for(seconds(5));
    assert_eq!(ending(cluster, &job), Some(Ending::Cancelled));
}

#[test]
fn the_tickets_of_a_home_that_has_died_do_not_hold_up_a_site() {
    let cluster = &mut cluster(&[1, 0]);
    submit(cluster, 0, job((4, 0), 20));
    (0..100).for_each(|_| drop(submit(cluster, 1, job((4, 0), 10))));
    cluster.crash(1);
    let job = submit(cluster, 0, job((4, 0), 5000));
    cluster.run_for(seconds(60));
    assert_eq!(started(cluster, &job), Some(20));
}

#[test]
fn under_seeded_faults_nothing_is_overbooked_or_starts_twice_and_every_job_settles() {
    for seed in (0..2000).chain([8008, 32_700]) {
        assert_eq!(gridlore_sim::faults::run(seed).err(), None, "seed {seed}");
    }
}
