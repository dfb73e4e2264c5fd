//! Finds the entries of a search, parents first, and no more of them than are taken.

use crate::{
    Refusal,
    condition::Condition,
    filter::{Filter, under},
    narrowing::{first_machine, query},
    selection::Selection,
    tree::{Entry, Kind, Site, parts},
};
use gridlore_model::{Expr, Matcher, Op, PartKind, Shape, SiteName, Test};
use gridlore_service::{Found, Peer};
use ldap3_proto::proto::{LdapFilter, LdapResultCode as Code, LdapSearchRequest, LdapSearchScope};
use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

/// How long a search works before it lets the peer's other tasks run.
const TURN: Duration = Duration::from_millis(2);

/// An entry, by its places among the sites, the pages, a page's shapes and a shape's parts.
struct Hit {
    kind: Kind,
    site: Option<usize>,
    shape: Option<(usize, usize)>,
    part: Option<usize>,
}

pub struct Search {
    /// For each kind of entry.
    conditions: Vec<Condition>,
    /// In the order of their names.
    sites: Vec<Site>,
    found: Found,
    pages_read: usize,
    hits: VecDeque<Hit>,
    room: String,
}

impl Search {
    pub async fn begin(
        peer: &Peer,
        request: &LdapSearchRequest,
        selection: &Selection,
    ) -> Result<Self, Refusal> {
        let conditions = conditions(peer, request).await?;
        let found = peer.shapes(&discovery_query(&conditions)).await;
        let sites = found.view.sites().map(|record| Site {
            name: record.site.clone(),
            is_paused: record.policy.pause.is_some(),
            max_time: record.policy.limits.time,
            load: None,
        });
        let (sites, hits, room) = (sites.collect(), VecDeque::new(), String::new());
        let mut this = Self { conditions, sites, found, pages_read: 0, hits, room };
        this.fetch_loads(peer, selection).await;
        for kind in Kind::ABOVE_SITES {
            this.judge(Hit { kind, site: None, shape: None, part: None });
        }
        let kinds =
            Kind::OF_SITES.into_iter().filter(|kind| this.conditions[*kind as usize].may_hold());
        for kind in Vec::from_iter(kinds) {
            (0..this.sites.len()).for_each(|site| {
                this.judge(Hit { kind, site: Some(site), shape: None, part: None })
            });
        }
        Ok(this)
    }

    /// Asks the sites that may have an entry whose live figures are read or returned.
    async fn fetch_loads(&mut self, peer: &Peer, selection: &Selection) {
        let live = [Kind::Service, Kind::Share].map(|kind| (kind, &self.conditions[kind as usize]));
        let live = Vec::from_iter(live.into_iter().filter(|(kind, condition)| {
            condition.may_hold() && (condition.reads_live() || selection.reads_live(*kind))
        }));
        let needed = self.sites.iter().filter(|site| {
            live.iter().any(|(kind, condition)| {
                condition.holds(&Entry::new(*kind, Some(site)), &mut self.room) != Some(false)
            })
        });
        let needed: Vec<SiteName> = needed.map(|site| site.name.clone()).collect();
        if !needed.is_empty() {
            let mut loads = peer.loads(needed, &mut self.found.coverage.gaps).await;
            self.sites.iter_mut().for_each(|site| site.load = loads.remove(&site.name));
        }
    }

    fn judge(&mut self, hit: Hit) {
        if hit.meets(&self.conditions, &self.sites, &self.found, &mut self.room) {
            self.hits.push_back(hit);
        }
    }

    fn read_page(&mut self) {
        let (place, (name, page)) = (self.pages_read, &self.found.pages[self.pages_read]);
        self.pages_read += 1;
        let Ok(site) = self.sites.binary_search_by(|site| site.name.cmp(name)) else { return };
        let [environment, accelerator] =
            [Kind::Environment, Kind::Accelerator].map(|kind| &self.conditions[kind as usize]);
        let mut judge = |(number, shape): (usize, &Shape)| {
            let gpus = (0..shape.parts.len())
                .take_while(|_| accelerator.may_hold())
                .filter(|part| shape.parts[*part].kind == PartKind::Gpu);
            for part in [None].into_iter().chain(gpus.map(Some)) {
                let kind = part.map_or(Kind::Environment, |_| Kind::Accelerator);
                let hit = Hit { kind, site: Some(site), shape: Some((place, number)), part };
                if hit.meets(&self.conditions, &self.sites, &self.found, &mut self.room) {
                    self.hits.push_back(hit);
                }
            }
        };
        let mut named =
            [environment, accelerator].into_iter().filter(|it| it.may_hold()).map(first_machine);
        match named.next().flatten().filter(|name| named.all(|other| other == Some(name))) {
            Some(name) => page.led_by(name).for_each(&mut judge),
            None => self.found.candidates_on(page).for_each(&mut judge),
        }
    }
    /// Works until it has an entry to take, or knows that there are no more.
    pub async fn has_next(&mut self, deadline: Option<Instant>) -> Result<bool, Refusal> {
        let mut turn = None;
        while self.hits.is_empty() && self.pages_read < self.found.pages.len() {
            let now = Instant::now();
            if deadline.is_some_and(|deadline| now > deadline) {
                return Err((Code::TimeLimitExceeded, String::new()));
            } else if now > *turn.get_or_insert(now + TURN) {
                tokio::task::yield_now().await;
                turn = None;
            }
            self.read_page();
        }
        Ok(!self.hits.is_empty())
    }

    pub fn take(&mut self) -> Option<Entry<'_>> {
        Some(self.hits.pop_front()?.entry(&self.sites, &self.found))
    }

    /// Fails if entries may be missing.
    pub fn completeness(&self) -> Result<(), Refusal> {
        let gaps = &self.found.coverage.gaps;
        let refusal =
            || (Code::Unavailable, format!("the answer is incomplete: {}", gaps.join("; ")));
        gaps.is_empty().then_some(()).ok_or_else(refusal)
    }
}

impl Hit {
    fn meets(
        &self,
        conditions: &[Condition],
        sites: &[Site],
        found: &Found,
        room: &mut String,
    ) -> bool {
        conditions[self.kind as usize].holds(&self.entry(sites, found), room) == Some(true)
    }

    fn entry<'a>(&self, sites: &'a [Site], found: &'a Found) -> Entry<'a> {
        Entry {
            kind: self.kind,
            site: self.site.map(|site| &sites[site]),
            shape: self.shape.map(|(page, shape)| &found.pages[page].1.shapes[shape]),
            part: self.part,
        }
    }
}

async fn conditions(peer: &Peer, request: &LdapSearchRequest) -> Result<Vec<Condition>, Refusal> {
    let base = parts(&request.base)
        .ok_or_else(|| (Code::InvalidDNSyntax, "the base is no distinguished name".into()))?;
    let filter = Filter::new(&request.filter, peer).await?;
    let depths = match request.scope {
        LdapSearchScope::Base => base.len()..=base.len(),
        LdapSearchScope::OneLevel => base.len() + 1..=base.len() + 1,
        LdapSearchScope::Subtree => base.len().max(1)..=usize::MAX,
        LdapSearchScope::Children => base.len() + 1..=usize::MAX,
    };
    let condition = |kind: Kind| match depths.contains(&kind.path().len()) {
        true => Condition::all([under(&base, kind), filter.about(kind)]),
        false => Condition::FALSE,
    };
    Ok(Kind::all().map(condition).collect())
}

fn discovery_query(conditions: &[Condition]) -> Expr {
    let [environments, accelerators] =
        [Kind::Environment, Kind::Accelerator].map(|kind| query(&conditions[kind as usize]));
    let accelerators = (accelerators != Expr::FALSE)
        .then(|| Expr::all([accelerators, Expr::Test(Test::Gpus(Op::Ge, 1)).apart()]));
    let wanted = Expr::any([environments].into_iter().chain(accelerators));
    if wanted.within_limits() && Matcher::new(&wanted).is_ok() { wanted } else { Expr::TRUE }
}

/// Fails unless the base of a search is an entry.
pub async fn check_base(peer: &Peer, request: &LdapSearchRequest) -> Result<(), Refusal> {
    let request = LdapSearchRequest {
        scope: LdapSearchScope::Base,
        filter: LdapFilter::Present("objectClass".into()),
        attrs: vec!["1.1".into()],
        ..request.clone()
    };
    let mut search = Search::begin(peer, &request, &Selection::of(&request)).await?;
    if search.has_next(None).await? {
        return Ok(());
    }
    search.completeness()?;
    Err((Code::NoSuchObject, "there is no such entry; the top is o=glue".into()))
}
