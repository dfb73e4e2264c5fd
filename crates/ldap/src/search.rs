//! Finds the entries of a search, and writes them.

use crate::selection::Selection;
use crate::{
    Refusal,
    filter::Filter,
    tree::{Entry, Kind, Site},
};
use gridlore_model::{Expr, Matcher, PartKind, Test, Truth};
use gridlore_service::Peer;
use ldap3_proto::proto::{LdapResultCode as Code, LdapSearchRequest, LdapSearchScope};
use std::{collections::BTreeMap, sync::Arc};

/// The parts of a name as RFC 4514 writes it, from the top.
fn parts(name: &str) -> Option<Vec<(String, String)>> {
    let (mut all, mut part, mut rest) = (Vec::new(), Vec::new(), name.trim_start().as_bytes());
    while !name.trim().is_empty() {
        match rest {
            [b'\\', high, low, more @ ..] if high.is_ascii_hexdigit() => {
                part.push(u8::from_str_radix(str::from_utf8(&[*high, *low]).ok()?, 16).ok()?);
                rest = more;
            }
            [] | [b',', ..] => {
                let text = String::from_utf8(std::mem::take(&mut part)).ok()?;
                all.push(
                    text.split_once('=')
                        .map(|(attribute, value)| (attribute.trim().into(), value.trim().into()))?,
                );
                let Some(more) = rest.get(1..) else { break };
                rest = more;
            }
            [b'\\', byte, more @ ..] | [byte, more @ ..] => {
                part.push(*byte);
                rest = more;
            }
        }
    }
    all.reverse();
    Some(all)
}

/// The entries, parents first, and what the answer lacks.
pub async fn find(
    peer: &Peer,
    request: &LdapSearchRequest,
) -> Result<(Vec<Entry>, Vec<String>), Refusal> {
    let base = parts(&request.base)
        .ok_or((Code::InvalidDNSyntax, "the base is no distinguished name".into()))?;
    let filter = Filter::new(request.filter.clone(), peer)
        .await
        .map_err(|error| (Code::UnwillingToPerform, error.message))?;
    let depths = match request.scope {
        LdapSearchScope::Base => base.len()..=base.len(),
        LdapSearchScope::OneLevel => base.len() + 1..=base.len() + 1,
        LdapSearchScope::Subtree => base.len().max(1)..=usize::MAX,
        LdapSearchScope::Children => base.len() + 1..=usize::MAX,
    };
    let query =
        |kind: Kind| if depths.contains(&kind.depth()) { filter.query(kind) } else { Expr::FALSE };
    let [environments, accelerators, services, shares] =
        [Kind::Environment, Kind::Accelerator, Kind::Service, Kind::Share].map(query);
    let [with_environments, with_accelerators, with_services, with_shares] =
        [&environments, &accelerators, &services, &shares].map(|query| *query != Expr::FALSE);
    let accelerators = if with_accelerators {
        Expr::all([accelerators, Expr::Test(Test::Gpus(gridlore_model::Op::Ge, 1)).apart()])
    } else {
        accelerators
    };
    // The base has to be found too, whatever the filter says.
    let wanted = if base.len() > Kind::Service.depth() {
        Expr::TRUE
    } else {
        Expr::any([environments, accelerators])
    };
    let (wanted, matcher) = Matcher::new(&wanted)
        .ok()
        .filter(|_| wanted.within_limits())
        .map_or((Expr::TRUE, None), |matcher| (wanted.clone(), Some(matcher)));
    let found = peer.shapes(&wanted).await;
    let records = || {
        found
            .view
            .sites()
            .filter(|record| base.get(2).is_none_or(|(_, site)| *site == record.site.as_str()))
    };

    let needs_load = (with_services || with_shares)
        && (filter.reads_live() || Selection::of(request).reads_live());
    let (mut loads, mut gaps) = (BTreeMap::new(), found.coverage.gaps.clone());
    if needs_load {
        loads = peer.loads(records().map(|record| record.site.clone()).collect(), &mut gaps).await;
    }
    let site = |record: &gridlore_service::SiteRecord| {
        let (name, policy) = (record.site.clone(), &record.policy);
        (
            name.clone(),
            Arc::new(Site {
                load: loads.remove(&name),
                name,
                is_paused: policy.pause.is_some(),
                max_time: policy.limits.time,
            }),
        )
    };
    let (sites, mut hits, mut has_base): (BTreeMap<_, _>, _, _) =
        (records().map(site).collect(), Vec::new(), base.is_empty());
    let mut judge = |entry: Entry| {
        let is_same =
            |((attribute, value), (wanted, given)): ((&str, String), &(String, String))| {
                attribute.eq_ignore_ascii_case(wanted)
                    && (value == *given
                        || (["o", "GLUE2GroupID"].contains(&attribute)
                            && value.eq_ignore_ascii_case(given)))
            };
        if entry.kind.depth() >= base.len() && entry.path().zip(&base).all(is_same) {
            has_base = true;
            if depths.contains(&entry.kind.depth())
                && filter.holds(&entry, &entry.attributes()) == Some(true)
            {
                hits.push(entry);
            }
        }
    };
    [Kind::Server, Kind::Suffix, Kind::Grid]
        .into_iter()
        .for_each(|kind| judge(Entry { kind, site: None, shape: None }));
    let kinds: Vec<Kind> = [Kind::Domain, Kind::Group, Kind::Service, Kind::Share, Kind::Manager]
        .into_iter()
        .filter(|kind| kind.depth() == base.len() || query(*kind) != Expr::FALSE)
        .collect();
    for site in sites.values() {
        kinds
            .iter()
            .for_each(|kind| judge(Entry { kind: *kind, site: Some(site.clone()), shape: None }));
    }
    gridlore_service::heavy(&found, || {
        for (name, shape) in found.candidates() {
            let may_hold = matcher.as_ref().is_none_or(|matcher| {
                matcher.runs(name, shape).any(|(_, machine)| matcher.truth(machine) == Truth::True)
            });
            let Some(site) = may_hold.then(|| sites.get(name)).flatten() else { continue };
            let entry = |kind, part| Entry {
                kind,
                site: Some(site.clone()),
                shape: Some((shape.clone(), part)),
            };
            if with_environments || base.len() == Kind::Environment.depth() {
                judge(entry(Kind::Environment, 0));
            }
            let gpus = (0..shape.parts.len()).filter(|part| {
                shape.parts[*part].kind == PartKind::Gpu
                    && (with_accelerators || base.len() == Kind::Accelerator.depth())
            });
            gpus.for_each(|part| judge(entry(Kind::Accelerator, part)));
        }
    });
    if has_base || !gaps.is_empty() {
        Ok((hits, gaps))
    } else {
        Err((Code::NoSuchObject, "there is no such entry; the top is o=glue".into()))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_read_with_their_escapes() {
        let read = super::parts(r"a=x\2Cy\,z\c3\a9 , O=glue").unwrap();
        assert_eq!(read, [("O".into(), "glue".into()), ("a".into(), "x,y,zé".into())]);
        assert_eq!(
            [super::parts("glue"), super::parts("o=glue,"), super::parts(" ")],
            [None, None, Some(Vec::new())]
        );
    }
}
