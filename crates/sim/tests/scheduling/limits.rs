//! The bounds on what a scheduler keeps.

use crate::{cluster, job, seconds, submit};
use gridlore_model::{Expr, Test};
use gridlore_scheduler::{Event, Record, Scheduler, Spec, Step, Time};
use gridlore_sim::sites::{Seal, name};
use std::sync::Arc;

fn home(journal: impl IntoIterator<Item = Record>) -> Scheduler {
    Scheduler::new(name(0), 9, None, seconds(999), journal, Box::new(Seal(name(0))))
}

/// The number of a job that is cancelled at once.
fn end_one(home: &mut Scheduler) -> u64 {
    let (now, step): (Time, _) = (seconds(999), &mut Step::default());
    let number = home.submit(now, job((1, 0), 1), Arc::default(), step).unwrap().number;
    home.handle(now, Event::Cancel(number), step);
    number
}

#[test]
fn a_home_takes_a_million_waiting_jobs_and_no_more() {
    let (mut home, spec) = (home([]), job((1, 0), 1));
    let mut submit =
        || home.submit(seconds(999), spec.clone(), Arc::default(), &mut Step::default());
    assert_eq!(std::iter::from_fn(&mut submit).take(2_000_000).count(), 1_000_000);
}

#[test]
fn a_home_forgets_its_oldest_jobs_past_so_many_or_so_many_attempts() {
    let many = &mut home([]);
    assert_eq!((0..50_002).map(|_| end_one(many)).last(), Some(50_002));
    assert_eq!([2, 3].map(|number| many.home().job(number).is_some()), [false, true]);

    let cluster = &mut cluster(&[1]);
    submit(cluster, 0, job((1, 0), 1));
    cluster.run_for(seconds(10));
    let as_array = |record: &Record| match record.clone() {
        Record::Submission(mut submission) => {
            Arc::make_mut(&mut submission.spec).array = Some(1_000_001);
            vec![Record::Submission(submission)]
        }
        Record::Try(mut tried) => Vec::from_iter((0..1_000_001).map(|task| {
            (tried.number, tried.tasks) = (task + 1, task..task + 1);
            Record::Try(tried.clone())
        })),
        _ => Vec::new(),
    };
    let few = &mut home(cluster.sites[0].journal.values().flat_map(as_array));
    assert_eq!([end_one(few), end_one(few)], [2, 3]);
    assert_eq!([1, 2].map(|number| few.home().job(number).is_some()), [false, true]);
}

#[test]
fn one_site_can_queue_only_so_much_at_another() {
    let cluster = &mut cluster(&[1, 0, 0]);
    submit(cluster, 0, job((4, 0), 9999));
    let mut large: Spec = job((1, 0), 1);
    let unheard_of = Expr::Test(Test::Name(vec!["x".repeat(4 << 20).into()]));
    Arc::make_mut(&mut large.ask).demands[0].filter = Expr::Not(unheard_of.into());
    let is_refused = |home| {
        let id = submit(cluster, home, large.clone());
        let reason = cluster.home(&id).waiting(cluster.now, id.number).reason;
        reason.is_some_and(|reason| reason.contains("its queue is full"))
    };
    let refused = [1, 1, 1, 1, 1, 1, 1, 1, 2].map(is_refused);
    assert_eq!(refused, [false, false, false, false, false, false, false, true, false]);
}

#[test]
fn a_calendar_with_too_many_bookings_says_that_it_is_incomplete() {
    let cluster = &mut cluster(&[4097]);
    for (machines, is_whole) in [(4096, true), (1, false)] {
        let id =
            submit(cluster, 0, gridlore_sim::cluster::spec(machines, (4, 0), 99, seconds(99), 0));
        let calendar = cluster.home(&id).provider().timetable(cluster.now, &name(0));
        assert_eq!((calendar.bookings.len(), calendar.is_whole), (4096, is_whole));
    }
}
