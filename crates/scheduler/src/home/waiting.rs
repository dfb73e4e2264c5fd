//! What a home can tell of a job that has not ended, without asking anyone.

use super::{
    Home,
    filing::{Filing, Standing},
};
use crate::{
    TicketId, Time,
    links::{Links, SILENT},
};
use gridlore_model::{SiteName, text::some_of, units::format_duration};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Waiting {
    pub expected_start: Option<Time>,
    pub reason: Option<String>,
    /// Why it does not go where it could start sooner.
    pub aside: Option<String>,
    /// The tickets that sites could say more about.
    pub tickets: Vec<(SiteName, TicketId)>,
}

impl Home {
    pub(crate) fn waiting(&self, now: Time, number: u64, links: &Links) -> Waiting {
        let because = |reason: String| Waiting { reason: Some(reason), ..Waiting::default() };
        let Some(job) = self.job(number).filter(|job| !job.has_ended()) else {
            return Waiting::default();
        };
        let is_cancelled = job.submission.cancelled.is_some();
        let tries = self.open_tries(number).map(|index| &job.tries[index]);
        let legs =
            tries.clone().flat_map(|tried| &tried.legs).filter(|leg| leg.ended_at().is_none());
        let silences = legs.clone().map(|leg| (links.silence(now, &leg.site), &leg.site));
        if let Some((silence, site)) = silences.max().filter(|(silence, _)| *silence > SILENT) {
            let cancel = if is_cancelled { ", and will be told to cancel it" } else { "" };
            let silence = format_duration(silence);
            return because(format!(
                "{site} has been unreachable for {silence}{cancel}; the job may be running or have ended"
            ));
        } else if is_cancelled {
            return because("it is being cancelled".into());
        } else if let Some(ending) = legs.clone().find_map(|leg| leg.preemption.as_ref()) {
            return because(format!(
                "{}, and it is being stopped",
                ending.reason().unwrap_or_default()
            ));
        } else if tries.clone().any(|tried| tried.is_stopping) {
            return because("a part of it has failed, and the rest is being stopped".into());
        } else if legs.clone().any(|leg| leg.started.is_some()) {
            return Waiting::default();
        } else if job.open > 0 {
            return because(format!("it is starting at {}", some_of(legs.map(|leg| &leg.site), 3)));
        }
        let Some(seeker) = self.seekers.get(&number) else { return Waiting::default() };
        if now < seeker.search.since {
            let expected_start = Some(seeker.search.since);
            return Waiting { expected_start, ..because("it waits for its --begin time".into()) };
        }
        let is_share = seeker.whole.filings.is_empty();
        let filings = if is_share { &seeker.spanning.filings } else { &seeker.whole.filings };
        let is_asked =
            |filing: &&Filing| !filing.is_refused() && links.silence(now, &filing.site) <= SILENT;
        let sites = || filings.iter().filter(is_asked).map(|filing| &filing.site);
        let setback = |filing: &Filing| match &filing.standing {
            Standing::Refused(reason) => format!("{} refused: {reason}", filing.site),
            Standing::TooDear => {
                format!("{} asks {} credits an hour", filing.site, filing.quote.unwrap_or_default())
            }
            _ => format!("{} is unreachable", filing.site),
        };
        let start = |filing: &Filing| match filing.standing {
            Standing::Queued { start, .. } => start,
            _ => None,
        };
        let start = if is_share {
            seeker.spanning.start
        } else {
            filings.iter().filter(is_asked).filter_map(start).min()
        };
        let search = &seeker.search;
        let dear = filings.iter().filter(|filing| filing.standing == Standing::TooDear);
        let (over, dearer): (Vec<&Filing>, Vec<&Filing>) =
            dear.partition(|filing| filing.quote > Some(search.most()));
        let avoided: Vec<_> = search
            .whole_sites()
            .map(|site| &site.site)
            .filter(|site| search.avoids(site, now))
            .collect();
        let paused: Vec<_> = search
            .candidates
            .sites
            .iter()
            .filter(|site| site.is_paused)
            .map(|site| &site.site)
            .collect();
        let named = |filings: &[&Filing]| some_of(filings.iter().map(|filing| &filing.site), 3);
        let asides = [
            (!over.is_empty()).then(|| {
                format!(
                    "its budget allows {} credits an hour, too little for {}",
                    search.most(),
                    named(&over)
                )
            }),
            seeker.spanning.unaffordable.map(|rate| {
                format!(
                    "together they ask {rate} credits an hour, and its budget allows {}",
                    search.most()
                )
            }),
            (!dearer.is_empty()).then(|| {
                format!("it does better by waiting than at the price of {}", named(&dearer))
            }),
            (filings.is_empty() && !paused.is_empty())
                .then(|| format!("no guest starts at {}", some_of(&paused, 3))),
            (!avoided.is_empty()).then(|| {
                format!(
                    "{} is avoided for now, because your last jobs there failed",
                    some_of(avoided, 3)
                )
            }),
        ];
        Waiting {
            aside: asides.into_iter().flatten().reduce(|all, more| format!("{all}; {more}")),
            expected_start: start.map(|start| start.max(now)),
            reason: Some(match sites().next() {
                _ if filings.is_empty() && seeker.spanning.unaffordable.is_some() => {
                    "it waits for cheaper sites".into()
                }
                _ if filings.is_empty() => {
                    "too few of the sites that could run it are on offer now".into()
                }
                None => some_of(filings.iter().map(setback), 3),
                Some(_) if is_share => {
                    format!("it waits for room at {} together", some_of(sites(), 5))
                }
                Some(_) => format!("it is queued at {}", some_of(sites(), 5)),
            }),
            tickets: sites().map(|site| (site.clone(), seeker.search.ticket(is_share))).collect(),
        }
    }
}
