//! Prices, budgets, receipts and credit.

use super::*;
use gridlore_model::money::{Credits, PRICE_PACE, PRICE_RANGE};
use gridlore_scheduler::{
    Preference, Progress, ToHome, Wishes,
    ledger::{Bill, Notary, Receipt},
};
use gridlore_sim::sites::{Seal, name};
use std::sync::Arc;

const HOUR: u64 = 3600;

fn credits(amount: f64) -> Credits {
    Credits::new(amount).unwrap()
}

/// Site 0 has no machine. Each other has one, with this price for a core.
fn market(prices: &[f64], adjust: impl Fn(&mut gridlore_scheduler::Inventory)) -> Cluster {
    let mut cluster = Cluster::new(0, &[vec![0], vec![1; prices.len()]].concat());
    for (site, price) in [&[0.0], prices].concat().into_iter().enumerate() {
        cluster.sites[site].inventory.policy.prices.usual.core = Some(credits(price));
        adjust(&mut cluster.sites[site].inventory);
        cluster.start(site);
    }
    cluster
}

fn wishing(spec: Spec, prefer: Option<Preference>, budget: Option<f64>) -> Spec {
    Spec { wishes: Wishes { prefer, budget: budget.map(credits), ..Wishes::default() }, ..spec }
}

/// What site 0 has been charged by a site, as each of the two has it.
fn charged(cluster: &Cluster, by: usize) -> [f64; 2] {
    let ledger = |site: usize| cluster.sites[site].scheduler.as_ref().unwrap().ledger();
    [0, by].map(|site| {
        (ledger(site).between(&name(0), &name(by)).credits.number() * 100.0).round() / 100.0
    })
}

#[test]
fn a_job_waits_and_says_why_when_the_cheap_site_is_full_and_the_dear_one_over_budget() {
    let cluster = &mut market(&[1.0, 10.0], |_| ());
    submit(cluster, 1, wishing(job((4, 0), 500), None, Some(1.0)));
    let id = submit(cluster, 0, wishing(job((1, 0), HOUR), Some(Preference::Soon), Some(5.0)));
    cluster.run_for(seconds(5));
    let waiting = cluster.home(&id).waiting(cluster.now, id.number);
    assert_eq!(waiting.reason.unwrap(), "it is queued at s1");
    assert_eq!(waiting.aside.unwrap(), "its budget allows 5 credits an hour, too little for s2");
    cluster.run_for(seconds(2 * HOUR));
    assert_eq!((starts(cluster, &id), charged(cluster, 1)), (vec![(500, 1)], [1.0; 2]));
}

#[test]
fn a_budget_of_ten_runs_two_at_a_time_of_three_tasks_that_may_cost_four_each() {
    for (runs_for, third, total) in [(600, Some(600), 2.0), (HOUR, None, 8.0)] {
        let cluster = &mut market(&[4.0], |_| ());
        let tasks = Spec { array: Some(3), ..spec(1, (1, 0), HOUR, seconds(runs_for), 0) };
        let id = submit(cluster, 0, wishing(tasks, None, Some(10.0)));
        cluster.run_for(seconds(3 * HOUR));
        let began = |task| Some(cluster.starts.get(&(id.clone(), task))?[0].at.as_secs());
        assert_eq!([0, 1, 2].map(began), [Some(0), Some(0), third]);
        assert_eq!(charged(cluster, 1), [total; 2]);
        assert_eq!(
            ending(cluster, &id).map(|ending| ending == Ending::SUCCESS),
            Some(third.is_some())
        );
    }
}

#[test]
fn a_job_pays_its_quote_though_prices_rise_while_it_waits_and_runs() {
    let cluster = &mut market(&[2.0], |inventory| {
        (inventory.policy.prices.range, inventory.terms.price_pace) =
            (Some(PRICE_RANGE), PRICE_PACE)
    });
    submit(cluster, 1, job((4, 0), 600));
    submit(cluster, 0, job((4, 0), HOUR));
    cluster.run_for(seconds(500));
    submit(cluster, 1, job((4, 0), 100 * HOUR));
    cluster.run_for(seconds(2 * HOUR));
    assert!((4.0..4.05).contains(&charged(cluster, 1)[0]), "{:?}", charged(cluster, 1));
}

#[test]
fn a_job_that_holds_out_for_a_low_price_moves_when_its_deadline_comes_into_danger() {
    let cluster = &mut market(&[1.0, 3.0], |_| ());
    submit(cluster, 1, wishing(job((4, 0), 10 * HOUR), Some(Preference::Cheap), None));
    cluster.run_for(seconds(2));
    let mut hurried = wishing(job((1, 0), 600), Some(Preference::Cheap), None);
    let patient = submit(cluster, 0, hurried.clone());
    hurried.wishes.deadline = Some(seconds(1600));
    let hurried = submit(cluster, 0, hurried);
    cluster.run_for(seconds(11 * HOUR));
    assert_eq!(
        [&hurried, &patient].map(|job| starts(cluster, job)),
        [[(502, 2)], [(10 * HOUR, 1)]]
    );
}

#[test]
fn work_that_pays_better_goes_first_and_the_other_still_runs() {
    let cluster =
        &mut market(&[1.0], |inventory| inventory.policy.prices.usual.gpu = Some(credits(50.0)));
    submit(cluster, 0, job((4, 0), 100));
    let jobs = [0, 1].map(|gpus| submit(cluster, 0, job((4, gpus), 100)));
    cluster.run_for(seconds(1000));
    assert_eq!(jobs.map(|job| started(cluster, &job)), [Some(200), Some(100)]);
}

#[test]
fn a_site_lends_up_to_its_credit_limit_and_again_once_it_has_been_repaid_in_kind() {
    let mut cluster = Cluster::new(0, &[1, 1]);
    cluster.sites[1].inventory.terms.credit.usual = Some(credits(5.0));
    for site in 0..2 {
        cluster.sites[site].inventory.policy.prices.usual.core = Some(credits(1.0));
        cluster.start(site);
    }
    let cluster = &mut cluster;
    let at = |cluster: &mut Cluster, home: usize, site: usize| {
        let (mut spec, mut only) = (job((4, 0), HOUR), gridlore_scheduler::Candidates::default());
        Arc::make_mut(&mut spec.ask).user.site = name(home);
        only.sites.push(gridlore_scheduler::Candidate::new(name(site), 1, 4));
        cluster.submit_among(home, spec, Arc::new(only)).unwrap()
    };
    let jobs = [at(cluster, 0, 1), at(cluster, 0, 1)];
    cluster.run_for(seconds(3 * HOUR));
    let late = jobs.iter().find(|job| started(cluster, job).is_none()).unwrap();
    let reason = cluster.home(late).waiting(cluster.now, late.number).reason.unwrap();
    assert!(reason.contains("credit") && charged(cluster, 1) == [4.0; 2], "{reason}");
    at(cluster, 1, 0);
    cluster.run_for(seconds(3 * HOUR));
    assert_eq!(charged(cluster, 1), [8.0; 2]);
}

#[test]
fn replayed_forged_and_padded_bills_change_no_balance() {
    let cluster = &mut market(&[1.0], |_| ());
    submit(cluster, 0, job((1, 0), HOUR));
    cluster.run_for(seconds(HOUR + 10));
    let paid = cluster.sites[0].receipts[0].bill.receipt.clone();
    let running = submit(cluster, 0, job((1, 0), HOUR));
    let mut send = |receipt: Receipt, signer: usize| {
        let (attempt, signature) = (receipt.attempt.clone(), Seal(name(signer)).sign(&receipt));
        let (ran, bill) = (receipt.time, Some(Arc::new(Bill { receipt, signature })));
        let ended = Progress::Ended { ran, ago: seconds(0), endings: vec![Ending::SUCCESS], bill };
        let report = ToHome::Report(attempt, Arc::new([]), ended);
        cluster.tell(0, Event::Message(name(1), report.into()));
        let disputes =
            cluster.sites[0].receipts.iter().filter_map(|entry| entry.verdict.clone().err());
        (charged(cluster, 1)[0], disputes.collect::<Vec<_>>().join("; "))
    };
    let dearer = Receipt { cost: credits(2.0), ..paid.clone() };
    assert_eq!(send(paid.clone(), 1), (1.0, String::new()));
    assert_eq!(send(dearer.clone(), 0), (1.0, String::new()));
    assert_eq!(send(dearer, 1), (1.0, "the attempt has been settled already".into()));
    let mut early = paid;
    early.attempt.job = running;
    let (balance, disputes) = send(early, 1);
    assert!(balance == 1.0 && disputes.ends_with("more time than has passed"), "{disputes}");
}

#[test]
fn a_site_that_keeps_failing_is_avoided_and_later_tried_again() {
    let cluster = &mut market(&[1.0, 2.0], |_| ());
    let mut site_of = |status, after| {
        let id = submit(cluster, 0, spec(1, (1, 0), 60, seconds(1), status));
        cluster.run_for(seconds(after));
        starts(cluster, &id)[0].1
    };
    let sites = [(1, 5), (1, 5), (1, 5), (0, 5), (0, 60), (0, 5)]
        .map(|(status, after)| site_of(status, after));
    assert_eq!(sites, [1, 1, 1, 2, 2, 1]);
}

#[test]
fn in_a_busy_market_at_most_half_as_many_deadlines_are_missed_as_under_grace() {
    for seed in 0..2 {
        let [own, cost, time] =
            gridlore_sim::market::Market::synthetic(12, 1.0, 1.0, seed).compare();
        assert!(
            1.0 - own.on_time <= (1.0 - cost.on_time.max(time.on_time)) / 2.0,
            "{own:?} {cost:?} {time:?}"
        );
        assert!([own, cost, time].iter().all(|each| each.over_budget == 0.0 && each.jobs > 1000.0));
    }
}

#[test]
fn an_array_goes_to_the_cheap_site_and_does_not_spend_what_its_other_tasks_need() {
    for (tasks, budget) in [(4, None), (24, Some(25.0))] {
        let cluster = &mut market(&[4.0, 1.0], |_| ());
        let id = submit(
            cluster,
            0,
            wishing(Spec { array: Some(tasks), ..job((1, 0), HOUR) }, None, budget),
        );
        cluster.run_for(seconds(10 * HOUR));
        assert_eq!(
            (ending(cluster, &id), charged(cluster, 2)),
            (Some(Ending::SUCCESS), [tasks.into(); 2])
        );
    }
}

#[test]
fn a_job_waits_a_moment_for_a_much_cheaper_site_but_not_for_long() {
    for (busy_for, start) in [(20, (20, 1)), (10 * HOUR, (2, 2))] {
        let cluster = &mut market(&[1.0, 4.0], |_| ());
        submit(cluster, 1, job((4, 0), busy_for));
        cluster.run_for(seconds(2));
        let id = submit(cluster, 0, job((1, 0), HOUR));
        cluster.run_for(seconds(100));
        assert_eq!(starts(cluster, &id), [start]);
    }
}

#[test]
fn a_waiting_job_keeps_its_quote_when_its_site_restarts_with_higher_prices() {
    let cluster = &mut market(&[1.0], |_| ());
    submit(cluster, 1, job((4, 0), 100));
    submit(cluster, 0, job((1, 0), HOUR));
    cluster.crash(1);
    cluster.sites[1].inventory.policy.prices.usual.core = Some(credits(10.0));
    cluster.start(1);
    cluster.run_for(seconds(2 * HOUR));
    assert_eq!(charged(cluster, 1), [1.0; 2]);
}

#[test]
fn a_long_job_with_time_to_spare_leaves_the_last_cores_until_its_deadline_nears() {
    let mut cluster = Cluster::new(0, &[8]);
    cluster.start(0);
    let cluster = &mut cluster;
    (0..7).for_each(|_| drop(submit(cluster, 0, job((4, 0), 20 * HOUR))));
    let mut long = job((4, 0), 2 * HOUR);
    long.wishes.deadline = Some(seconds(4 * HOUR));
    let jobs = [submit(cluster, 0, long), submit(cluster, 0, job((4, 0), 60))];
    cluster.run_for(seconds(3 * HOUR));
    assert_eq!(jobs.map(|job| started(cluster, &job)), [Some(HOUR), Some(0)]);
}
