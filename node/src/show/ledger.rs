//! Accounts, and the offers of a dry run.

use super::table::Table;
use gridlore_model::{money::Credits, text::counted, units::format_duration};
use gridlore_scheduler::{Appraisal, ledger::Account};
use gridlore_service::{accounts::Balance, api::Accounts};
use std::time::Duration;

fn hours(time: Duration) -> String {
    if time.is_zero() {
        String::new()
    } else {
        Credits((time.as_secs_f64() / 3600e-6) as u64).to_string()
    }
}

fn unless_zero(credits: Credits) -> String {
    if credits == Credits::ZERO { String::new() } else { credits.to_string() }
}

pub fn tables(all: &Accounts) -> String {
    let mut sites = Table::new(&[
        "SITE",
        ">EARNED",
        ">SPENT",
        ">BALANCE",
        ">LIMIT",
        ">UNCONFIRMED",
        ">DISPUTED",
    ]);
    for (site, Balance { earned, spent, unconfirmed }) in
        all.balances().into_iter().filter(|_| all.is_whole)
    {
        let balance = if earned.credits < spent.credits {
            format!("-{}", spent.credits - earned.credits)
        } else {
            (earned.credits - spent.credits).to_string()
        };
        let Account { disputed, disputed_credits, .. } = earned.plus(spent);
        let disputed = (disputed > 0)
            .then(|| format!("{disputed_credits} in {}", counted(disputed, "receipt")));
        let limit = all.limits.of(&site).map(|limit| limit.to_string());
        sites.row(vec![
            site.to_string(),
            earned.credits.to_string(),
            spent.credits.to_string(),
            balance,
            limit.unwrap_or_default(),
            unless_zero(unconfirmed),
            disputed.unwrap_or_default(),
        ]);
    }
    let mut users = Table::new(&[
        "USER",
        "HOME",
        "RAN AT",
        ">RECEIPTS",
        ">CORE HOURS",
        ">GPU HOURS",
        ">CREDITS",
        ">DISPUTED",
    ]);
    for (parties, account) in &all.accounts {
        let home =
            Some(&parties.home).filter(|home| **home != parties.user.site).map(ToString::to_string);
        let disputed =
            Some(account.disputed).filter(|count| *count > 0).map(|count| count.to_string());
        users.row(vec![
            parties.user.to_string(),
            home.unwrap_or_default(),
            parties.provider.to_string(),
            account.receipts.to_string(),
            hours(account.core_time),
            hours(account.gpu_time),
            account.credits.to_string(),
            disputed.unwrap_or_default(),
        ]);
    }
    match (sites.render(), users.render()) {
        (sites, users) if sites.is_empty() && users.is_empty() => {
            "No use has been accounted here.".into()
        }
        (sites, users) if sites.is_empty() => users,
        (sites, users) => {
            format!("{sites}A balance is what that site owes {}.\n\n{users}", all.site)
        }
    }
}

pub fn offers(offers: &[Appraisal], limit: Duration) -> String {
    let mut table = Table::new(&[
        "SITE",
        "START",
        ">PER HOUR",
        ">AT MOST",
        ">INPUTS",
        ">RECORD",
        ">UTILITY",
        "VERDICT",
    ]);
    for Appraisal { site, bid, transfer, reliability, utility, verdict } in offers {
        let start = bid.as_ref().map(|bid| match bid.starts_in {
            Some(Duration::ZERO) => "now".into(),
            Some(wait) => format!("within {}", format_duration(wait)),
            None => "unknown".into(),
        });
        let cells = [
            start,
            bid.as_ref().map(|bid| bid.rate.to_string()),
            bid.as_ref().map(|bid| bid.rate.over(limit).to_string()),
            (transfer.as_millis() > 0).then(|| format_duration(*transfer)),
            (*reliability < 1.0).then(|| format!("{:.0}%", reliability * 100.0)),
            utility.map(|utility| format!("{utility:.2}")),
        ];
        table.row(
            [site.to_string()]
                .into_iter()
                .chain(cells.map(Option::unwrap_or_default))
                .chain([verdict.clone()])
                .collect(),
        );
    }
    let is_chosen = offers.first().is_some_and(Appraisal::is_chosen);
    table.render()
        + if is_chosen || offers.is_empty() {
            "Nothing was submitted."
        } else {
            "No site would take it now, so it would wait. Nothing was submitted."
        }
}
