//! Sites, their accounts and their tokens.

use super::instant;
use crate::api::{Accounts, Info, SiteState, Sites};
use gridlore_model::money::{Credits, PriceList, Rates};
use gridlore_scheduler::{Load, ledger::Account};
use serde_json::{Value, json};

/// As they are now.
fn prices(list: &PriceList, level: f64) -> Value {
    let of = |rates: &Rates, unset: Option<f64>| {
        let [core, memory, gpu] = [rates.core, rates.memory, rates.gpu]
            .map(|rate| rate.map(|rate| rate.scaled(level).number()).or(unset));
        json!({ "core": core, "memory": memory, "gpu": gpu })
    };
    let class = |(condition, _, rates): &(String, _, Rates)| {
        let mut class = of(rates, None);
        class["where"] = json!(condition);
        class
    };
    let mut all = of(&list.usual, Some(0.0));
    (all["dynamic"], all["level"], all["classes"]) =
        (list.range.is_some().into(), level.into(), list.classes.iter().map(class).collect());
    all
}

pub fn ledger(all: &Accounts) -> Value {
    let account = |account: &Account| {
        json!({
            "receipts": account.receipts,
            "core_seconds": account.core_time.as_secs_f64(),
            "gpu_seconds": account.gpu_time.as_secs_f64(),
            "credits": account.credits.number(),
            "disputed": account.disputed,
            "disputed_credits": account.disputed_credits.number(),
        })
    };
    let sites = all.balances().into_iter().filter(|_| all.is_whole).map(|(site, balance)| {
        let (earned, spent) = (balance.earned.credits, balance.spent.credits);
        json!({
            "site": site,
            "balance": (earned - spent).number() - (spent - earned).number(),
            "earned": account(&balance.earned),
            "spent": account(&balance.spent),
            "unconfirmed": balance.unconfirmed.number(),
            "limit": all.limits.of(&site).map(Credits::number),
        })
    });
    let users = all.accounts.iter().map(|(parties, own)| {
        let mut row = account(own);
        [row["user"], row["home"], row["provider"]] =
            [parties.user.to_string(), parties.home.to_string(), parties.provider.to_string()]
                .map(Into::into);
        row
    });
    json!({ "site": all.site, "sites": sites.collect::<Value>(), "users": users.collect::<Value>() })
}

pub fn sites(Sites { coverage, sites }: &Sites) -> Value {
    let site = |site: &SiteState| {
        let figure = |of: fn(&Load) -> u64| site.load.as_ref().map(of);
        json!({
            "name": site.name,
            "state": site.state(),
            "described": site.offer.map(|(machines, _)| machines),
            "takes_your_jobs": site.takes_callers_jobs(),
            "policy": site.load.as_ref().map(|load| load.policy_name()),
            "machines": figure(|load| load.machines[1]),
            "machines_used": figure(|load| load.machines[0]),
            "cores": figure(|load| load.cores[1]),
            "cores_used": figure(|load| load.cores[0]),
            "gpus": figure(|load| load.gpus[1]),
            "gpus_used": figure(|load| load.gpus[0]),
            "running": figure(|load| load.running),
            "queued": figure(|load| load.queued),
            "prices": site.load.as_ref().map(|load| prices(&site.prices, load.price_level)),
            "paused": site.load.as_ref().map(|load| &load.pause),
        })
    };
    json!({ "complete": coverage.is_complete(), "gaps": coverage.gaps, "sites": sites.iter().map(site).collect::<Value>() })
}

pub fn info(info: &Info) -> Value {
    json!({
        "name": info.name,
        "peers": info.members.len() - 1,
        "connected": info.connected,
        "stored_bytes": info.stored_bytes,
        "sent_bytes": info.sent_bytes,
        "federation": info.federation,
        "members": info.members,
        "ldap": info.ldap,
        "admins": info.admins,
        "revoked": info.revoked,
        "addresses": info.addresses,
        "http": info.http,
        "machines": info.machines,
        "sources": info.sources.iter().map(|(name, _)| name).collect::<Vec<_>>(),
        "published": info.published,
        "guests": info.guests,
        "banned": info.banned,
        "drained": info.drained,
        "paused": info.pause,
        "outside_use": info.outside,
        "client": info.is_client,
        "confined": info.confinement.is_ok(),
        "running_jobs": info.running_jobs,
        "users": info.users.iter().map(ToString::to_string).collect::<Value>(),
    })
}

pub fn token(token: &crate::api::Token) -> Value {
    json!({
        "id": token.id,
        "name": token.name,
        "user": token.user.to_string(),
        "read_only": token.is_read_only,
        "created": instant(token.created),
        "expires": token.expires.map(instant),
    })
}
