//! Asking some sites for their outlooks, and waiting a moment for the answers.

use crate::{
    Time, Turn, Unit,
    links::SILENT,
    protocol::{Outlook, Serial, ToSite, sane},
};
use gridlore_model::{
    SiteName,
    job::{Ask, JobId},
};
use std::{sync::Arc, time::Duration};

const PATIENCE: Duration = Duration::from_secs(5);

pub struct Question {
    pub site: SiteName,
    pub ask: Arc<Ask>,
    serial: Serial,
    pub outlook: Option<Outlook>,
}

pub struct Inquiry {
    pub questions: Vec<Question>,
    pub until: Time,
}

impl Inquiry {
    pub fn send<'a>(
        job: &JobId,
        asks: impl Iterator<Item = (&'a SiteName, &'a Arc<Ask>)>,
        (weight, unit, most): (u64, Unit, u32),
        turn: &mut Turn,
    ) -> Self {
        let mut questions = Vec::new();
        for (site, ask) in asks {
            if turn.silence(site) < SILENT {
                let (job, question) = (job.clone(), turn.serial());
                turn.send(
                    site,
                    ToSite::Inquire { job, question, ask: ask.clone(), weight, unit, most },
                );
                let (site, ask) = (site.clone(), ask.clone());
                questions.push(Question { site, ask, serial: question, outlook: None });
            }
        }
        Self { questions, until: turn.now + PATIENCE }
    }

    pub fn hear(&mut self, from: &SiteName, serial: Serial, outlook: &Outlook) {
        let is_meant = |asked: &&mut Question| asked.serial == serial && asked.site == *from;
        if let Some(question) = self.questions.iter_mut().find(is_meant) {
            question.outlook = Some(outlook.clone());
        }
    }

    pub fn is_over(&self, now: Time) -> bool {
        self.until <= now || self.questions.iter().all(|question| question.outlook.is_some())
    }

    pub fn answers(&self) -> impl Iterator<Item = (&Question, &Outlook)> + Clone {
        self.questions.iter().filter_map(|question| Some((question, question.outlook.as_ref()?)))
    }
}

impl Outlook {
    /// From when on how many units are free, for a job that comes after the site's aged ones.
    pub(super) fn steps(&self) -> impl Iterator<Item = (Duration, u32)> + Clone {
        self.later.iter().map(|(wait, units)| (sane(*wait) + sane(self.backlog), *units))
    }

    pub(super) fn wait_for(&self, units: u32) -> Option<Duration> {
        let later = || self.steps().find(|(_, free)| *free >= units).map(|(wait, _)| wait);
        if self.now >= units { Some(Duration::ZERO) } else { later() }
    }
}
