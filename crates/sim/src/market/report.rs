//! What came of a market, as figures and as a web page.

use super::{BROKERS, DAY, Market, Outcome};
use crate::page::{self, POINTS, over_time, plot};
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Figures {
    pub jobs: f64,
    /// The share of the jobs that finished by their deadlines.
    pub on_time: f64,
    /// The share of the core time on offer that was used, and that was used by jobs which finished.
    pub utilization: f64,
    pub useful_utilization: f64,
    /// The budgets of the jobs that finished, less all spending, as a share of all budgets.
    pub utility: f64,
    pub spending: f64,
    pub cost_per_job: f64,
    /// Of a core for an hour, as posted.
    pub mean_price: f64,
    /// How many bags cost more than their budgets.
    pub over_budget: f64,
    /// Over time: use, the share on time, utility, spending and the price.
    #[serde(skip)]
    curves: [Vec<f64>; 5],
}

impl Figures {
    pub(super) fn new(market: &Market, Outcome { stints, prices }: &Outcome) -> Self {
        let (mut finished, mut spent) =
            (vec![0.0; market.bags.len()], vec![0.0; market.bags.len()]);
        let is_on_time = |stint: &super::Stint| {
            stint.is_finished && stint.end <= market.bags[stint.bag].deadline
        };
        for stint in stints {
            (finished[stint.bag], spent[stint.bag]) =
                (finished[stint.bag] + f64::from(is_on_time(stint)), spent[stint.bag] + stint.cost);
        }
        // Jobs, those on time, budgets, utility and spending, of the bags that came until each point.
        let mut sums = vec![[0.0; 5]; POINTS];
        for (index, bag) in market.bags.iter().enumerate() {
            let jobs = bag.runs.len() as f64;
            let own = [
                jobs,
                finished[index],
                bag.budget,
                bag.budget * finished[index] / jobs - spent[index],
                spent[index],
            ];
            sums.iter_mut()
                .skip((bag.submit / market.length * POINTS as f64) as usize)
                .for_each(|sum| *sum = std::array::from_fn(|at| sum[at] + own[at]));
        }
        let mean = |spells: &mut dyn Iterator<Item = (f64, f64, f64)>| {
            over_time(1, market.length, spells.map(|(start, end, amount)| (0, start, end, amount)))
                .swap_remove(0)
        };
        let spell = |stint: &super::Stint| {
            (stint.start, stint.end, f64::from(market.bags[stint.bag].width))
        };
        let (offered, used) = (mean(&mut market.supply()), mean(&mut stints.iter().map(spell)));
        let useful = mean(&mut stints.iter().filter(|stint| is_on_time(stint)).map(spell));
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let share = |part: &[f64]| ratio(part.iter().sum(), offered.iter().sum());
        let [jobs, on_time, budgets, utility, spending] = sums[POINTS - 1];
        let curve = |of: &dyn Fn(&[f64; 5]) -> f64| sums.iter().map(of).collect();
        let posted = || prices.iter().map(|(posted, _)| *posted);
        Self {
            jobs,
            on_time: ratio(on_time, jobs),
            utilization: share(&used),
            useful_utilization: share(&useful),
            utility: ratio(utility, budgets),
            spending,
            cost_per_job: ratio(spending, on_time),
            mean_price: ratio(posted().sum(), posted().filter(|price| *price > 0.0).count() as f64),
            over_budget: market
                .bags
                .iter()
                .zip(&spent)
                .filter(|(bag, spent)| **spent > bag.budget + 1e-6)
                .count() as f64,
            curves: [
                used.iter()
                    .zip(&offered)
                    .map(|(used, offered)| 100.0 * ratio(*used, *offered))
                    .collect(),
                curve(&|sum| 100.0 * ratio(sum[1], sum[0])),
                curve(&|sum| 100.0 * ratio(sum[3], sum[2]).max(0.0)),
                curve(&|sum| sum[4] / 1000.0),
                (0..POINTS)
                    .map(|point| {
                        prices.get(point * prices.len() / POINTS).map_or(0.0, |(posted, _)| *posted)
                    })
                    .collect(),
            ],
        }
    }
}

/// The means over some seeds, in the order of [`BROKERS`].
pub struct Comparison {
    pub means: [Figures; 3],
    pub runs: Vec<[Figures; 3]>,
    days: f64,
}

impl Comparison {
    pub fn new(runs: Vec<[Figures; 3]>, days: f64) -> Self {
        let mean = |broker: usize| {
            let of = |figure: &dyn Fn(&Figures) -> f64| {
                runs.iter().map(|run| figure(&run[broker])).sum::<f64>() / runs.len().max(1) as f64
            };
            Figures {
                jobs: of(&|run| run.jobs),
                on_time: of(&|run| run.on_time),
                utilization: of(&|run| run.utilization),
                useful_utilization: of(&|run| run.useful_utilization),
                utility: of(&|run| run.utility),
                spending: of(&|run| run.spending),
                cost_per_job: of(&|run| run.cost_per_job),
                mean_price: of(&|run| run.mean_price),
                over_budget: of(&|run| run.over_budget),
                curves: std::array::from_fn(|curve| {
                    (0..POINTS).map(|point| of(&|run| run.curves[curve][point])).collect()
                }),
            }
        };
        Self { means: std::array::from_fn(mean), runs, days }
    }

    /// A heading that starts with `>` is that of numbers.
    pub fn table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let row = |(name, figures): (&&str, &Figures)| {
            let shares =
                [figures.on_time, figures.utilization, figures.useful_utilization, figures.utility]
                    .map(|share| format!("{:.1}%", share * 100.0));
            let money = [
                format!("{:.0}", figures.spending),
                format!("{:.2}", figures.cost_per_job),
                format!("{:.2}", figures.mean_price),
            ];
            [name.to_string(), format!("{:.0}", figures.jobs)]
                .into_iter()
                .chain(shares)
                .chain(money)
                .collect()
        };
        (
            vec![
                "BROKER",
                ">JOBS",
                ">ON TIME",
                ">USE",
                ">USEFUL",
                ">UTILITY",
                ">SPENDING",
                ">PER JOB",
                ">PRICE",
            ],
            BROKERS.iter().zip(&self.means).map(row).collect(),
        )
    }
}

pub fn html(comparison: &Comparison, setting: &str) -> String {
    let titles = [
        "Cores in use, of those on offer (%)",
        "Jobs on time so far (%)",
        "Users' utility so far (% of budgets)",
        "Spending so far (thousands of credits)",
        "Posted price of a core for an hour",
    ];
    let days = page::days(comparison.days * DAY);
    // The last line is drawn boldest.
    let lines = |curve: usize| {
        [1, 2, 0].map(|broker| comparison.means[broker].curves[curve].clone()).into()
    };
    let plots: Vec<String> =
        titles.iter().enumerate().map(|(curve, title)| plot(title, &days, &lines(curve))).collect();
    let note = format!(
        "{setting} Every broker had the same sites, work, deadlines, budgets and mean price. \
        Useful is the use by tasks that finished on time. Utility is the budget of those tasks, less all spending, as a share of all budgets. \
        Each figure is the mean of the seeds' own, so the columns need not multiply out."
    );
    page::page(
        "A market under three brokers",
        &[BROKERS[1], BROKERS[2], BROKERS[0]],
        &plots,
        comparison.table(),
        &note,
    )
}
