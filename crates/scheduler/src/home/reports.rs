//! What sites tell a home, and all that follows for its jobs.

use super::{Home, Job, Spec, Try, TryKey, predict, search};
use crate::{
    Key, Note, Placement, Record, Turn,
    protocol::{Answer, Progress, ToHome, ToSite},
};
use gridlore_model::{
    SiteName,
    job::{Attempt, Ending},
};
use search::Seeker;
use std::sync::Arc;

/// The oldest ended jobs are forgotten once there are more, or they have more attempts together.
const MAX_ENDED_JOBS: usize = 50_000;

const MAX_ENDED_TRIES: usize = 1_000_000;

/// How long a home that has restarted takes to find its jobs' sites again.
const RESUMING: std::time::Duration = std::time::Duration::from_secs(20);

/// The end of a job moves no more of the jobs that wait than this.
const MAX_REWEIGHED: usize = 256;

impl Home {
    pub(crate) fn receive(&mut self, from: &SiteName, message: ToHome, turn: &mut Turn) {
        let number = message.job().number;
        if message.job().home != self.site {
            return;
        }
        match message {
            ToHome::Answer(id, revision, answer) => {
                let (is_refusal, offered) = match answer {
                    Answer::Offer { hold, rate, .. } => (false, Some((hold, rate))),
                    _ => (matches!(answer, Answer::Refused(_) | Answer::TooDear(_)), None),
                };
                let seeker = self.seekers.get_mut(&number);
                if !seeker.is_some_and(|seeker| seeker.hear(turn.now, from, &id, revision, answer))
                {
                    // A repeat of an offer that was granted must not have its hold withdrawn.
                    let is_granted = |index: usize| {
                        self.jobs[&number].tries[index].holds(from, offered.map(|(hold, _)| hold))
                    };
                    // After a restart the ticket may be the job's own, and is about to be filed again.
                    let may_be_own = turn.now < self.started + RESUMING
                        && self.jobs.get(&number).is_some_and(|job| {
                            job.is_waiting() && job.submission.at < self.started
                        });
                    if !is_refusal && !may_be_own && !self.open_tries(number).any(is_granted) {
                        search::disclaim(from, id, revision, turn);
                    }
                    return;
                }
                // An array takes every offer, but compares them for a task that may have failed there.
                self.refresh(number, turn.now);
                let (job, Seeker { search, whole, .. }) =
                    (&self.jobs[&number], &*self.seekers[&number]);
                let is_repeat = job.tasks.next().is_some_and(|task| job.tasks.retries_of(task) > 0)
                    && search.avoid.as_ref() == Some(from);
                if let Some((hold, rate)) =
                    offered.filter(|_| !id.is_share && job.spec().array.is_some() && !is_repeat)
                    && rate <= whole.most(search, turn)
                    && !search.avoids(from, turn.now)
                {
                    self.grant(number, vec![(from.clone(), hold, rate)], turn);
                }
            }
            ToHome::Outlook(_, question, outlook) => {
                let Some(seeker) = self.seekers.get_mut(&number) else { return };
                let inquiries = seeker.whole.inquiry.iter_mut().chain(&mut seeker.spanning.inquiry);
                inquiries.for_each(|inquiry| inquiry.hear(from, question, &outlook));
            }
            ToHome::Report(attempt, placements, progress) => {
                return self.take_report(from, attempt, placements, progress, turn);
            }
        }
        self.seek_at(number, Some(turn.now));
    }

    fn take_report(
        &mut self,
        from: &SiteName,
        attempt: Attempt,
        placements: Arc<[Placement]>,
        progress: Progress,
        turn: &mut Turn,
    ) {
        let (number, is_over) = (attempt.job.number, matches!(progress, Progress::Ended { .. }));
        let key = (number, (attempt.number as usize).wrapping_sub(1));
        let is_declined = progress == Progress::Declined;
        let never_began = is_declined
            && self
                .job(number)
                .and_then(|job| job.tries.get(key.1))
                .is_some_and(|tried| tried.started_at().is_none());
        let bill =
            if let Progress::Ended { bill, .. } = &progress { bill.as_deref() } else { None };
        let verdict =
            (is_over || never_began).then(|| self.settle(key, from, bill, turn)).flatten();
        if self.job(number).is_some_and(|job| key.1 < job.tries.len()) {
            self.open.entry(key).and_modify(|prompts| prompts.doubts = false);
            self.change_try(key, turn, |tried, spec, turn| {
                tried.hear(turn.now, from, placements, progress, spec)
            });
            if is_over || is_declined {
                self.disowned.remove(&(key, from.clone()));
            }
        }
        if let Some(seeker) = self.seekers.get_mut(&number).filter(|_| is_declined) {
            // The site may have restarted, and an array's ticket there have gone with the hold.
            seeker.refile(from, false, turn);
        }
        if is_over {
            turn.send(from, ToSite::Collected(attempt, verdict));
        }
        if is_over || is_declined {
            // The budget, or the credit at that site, may now have room.
            self.seekers
                .get_mut(&number)
                .into_iter()
                .for_each(|seeker| seeker.ask_again(from, turn));
            self.review(number, turn);
        }
    }

    pub(super) fn learn(&mut self, spec: &Spec, tried: &Try) {
        if tried.ended_at().is_some() {
            self.standings.learn(&spec.ask.user, tried);
        }
        let endings = tried.endings();
        let has_run = |ending: &Ending| {
            !matches!(ending, Ending::Cancelled | Ending::Preempted(_) | Ending::Lost(_))
        };
        if tried.ended_at().is_some() && !endings.is_empty() && endings.iter().all(has_run) {
            let stretch =
                spec.span.filter(|_| tried.legs.len() > 1).map_or(1.0, |span| span.stretch);
            self.predictor.learn(&spec.ask, tried.ran().div_f64(stretch * endings.len() as f64));
        }
    }

    /// Moves the jobs that wait with the same user, limit and width, if their prediction has moved far.
    fn reweigh(&mut self, spec: &Spec, turn: &mut Turn) {
        let kind = predict::kind(&spec.ask);
        let alike = self.alike.range((kind.clone(), 0)..(kind, u64::MAX)).take(MAX_REWEIGHED);
        for number in alike.map(|(_, number)| *number).collect::<Vec<_>>() {
            let Some(seeker) = self.seekers.get_mut(&number) else { continue };
            let weight =
                self.predictor.weight(&seeker.search.spec.ask, seeker.search.whole_sites().count());
            seeker.search.run_time = self.predictor.run_time(&seeker.search.spec.ask);
            if seeker.reweigh(weight, turn) {
                self.seek_at(number, Some(turn.now));
            }
        }
    }

    /// Applies a change to an attempt, and if that says that it was one, all that follows from it.
    pub(super) fn change_try(
        &mut self,
        key: TryKey,
        turn: &mut Turn,
        change: impl FnOnce(&mut Try, &Spec, &Turn) -> bool,
    ) {
        let Some(job) = self.jobs.get_mut(&key.0) else { return };
        let (spec, tried) = (job.submission.spec.clone(), &mut job.tries[key.1]);
        let (was_over, phase) = (tried.ended_at().is_some(), tried.phase());
        let (end, counted, retried) = (tried.tasks.end, tried.early.len(), job.tasks.retries_used);
        let committed = tried.commitment(&spec);
        if !change(tried, &spec, turn) {
            return;
        }
        job.committed = job.committed - committed + tried.commitment(&spec);
        let tried = tried.clone();
        if was_over {
            *job = Job::new(job.submission.clone(), std::mem::take(&mut job.tries));
        } else {
            job.tasks.add(tried.tasks.end..end);
            job.settle(key.1, counted);
        }
        if let Some(seeker) =
            self.seekers.get_mut(&key.0).filter(|_| job.tasks.retries_used > retried)
        {
            seeker.search.avoid = Some(tried.legs[0].site.clone());
        }
        if tried.ended_at().is_some() {
            self.prompt_at(key, None);
            self.open.remove(&key);
            self.learn(&spec, &tried);
            self.reweigh(&spec, turn);
            let has_outputs = spec.part.is_none()
                && !spec.launch.outputs.is_empty()
                && tried.started_at().is_some();
            turn.step.notes.extend(has_outputs.then(|| Note::Finished(self.attempt(key))));
        } else if tried.phase() != phase {
            self.open.entry(key).and_modify(|prompts| prompts.sent = 0);
            self.prompt_at(key, Some(turn.now));
        }
        self.disown(key, &spec, &tried, turn.now);
        turn.save(Record::Try(tried));
        self.review(key.0, turn);
    }

    /// Has a job's tickets follow its waiting tasks, and retires it if it has ended.
    pub(super) fn review(&mut self, number: u64, turn: &mut Turn) {
        let (Some(job), Some(seeker)) = (self.jobs.get_mut(&number), self.seekers.get_mut(&number))
        else {
            return;
        };
        if job.wanted(seeker.search.least_rate) > 0 {
            return self.seek_at(number, Some(turn.now));
        }
        if job.is_waiting() && job.open == 0 {
            (job.submission.cancelled, job.submission.is_broke) = (Some(turn.now), true);
            turn.save(Record::Submission(job.submission.clone()));
        }
        self.alike.remove(&(predict::kind(&job.spec().ask), number));
        seeker.withdraw(turn);
        self.seeking.set(&number, &mut seeker.due, None);
        if !job.has_ended() {
            return;
        }
        self.seekers.remove(&number);
        self.ended.push_back(number);
        self.ended_tries += job.tries.len();
        while self.ended.len() > 2
            && (self.ended.len() > MAX_ENDED_JOBS || self.ended_tries > MAX_ENDED_TRIES)
        {
            // The newest job always stays, because the next number follows from it.
            let is_newest =
                self.ended.front() == self.jobs.last_key_value().map(|(newest, _)| newest);
            let oldest = self.ended.remove(usize::from(is_newest));
            let Some((oldest, job)) = oldest.and_then(|oldest| self.jobs.remove_entry(&oldest))
            else {
                break;
            };
            self.ended_tries -= job.tries.len();
            job.tries.iter().for_each(|tried| turn.forget(Key::Try(oldest, tried.number)));
            turn.forget(Key::Submission(oldest));
        }
    }
}
