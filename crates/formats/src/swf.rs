//! Job logs in the Standard Workload Format of the Parallel Workloads Archive.

use crate::{Problem, Source};
use gridlore_model::{job::MAX_TIME_LIMIT, text::stable_hash};

/// The fields up to the time limit must be there.
const LEAST_FIELDS: usize = 9;
/// No time in a log is later than this many seconds, which allows for times since 1970.
const MAX_SECONDS: f64 = 1e10;

/// Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Job {
    pub number: u64,
    pub submit: f64,
    /// No longer than the limit, at which the job is stopped.
    pub run: f64,
    pub limit: f64,
    pub width: u32,
    /// Equal for the jobs of one user.
    pub user: u64,
    /// Its number, or a hash of its name.
    pub partition: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    /// `MaxProcs`, or else `MaxNodes`.
    pub cores: Option<u32>,
    pub jobs: Vec<Job>,
    /// How many jobs were left out because they have no submit time, run time or width.
    pub dropped: usize,
}

fn job(fields: &[&str]) -> Result<Option<Job>, String> {
    if fields.len() < LEAST_FIELDS {
        return Err(format!(
            "a job has {LEAST_FIELDS} to 18 fields, and this line has {}",
            fields.len()
        ));
    }
    let number = |field: usize, name: &str, most: f64| {
        let text = fields[field - 1];
        match text.parse::<f64>().or_else(|_| text.replace(',', ".").parse()) {
            _ if text.is_empty() => Ok(-1.0),
            Ok(number) if number.abs() <= most => Ok(number),
            Ok(_) => {
                Err(format!("field {field}, the {name}, is {text}, and may be at most {most}"))
            }
            Err(_) => Err(format!("field {field}, the {name}, is {text:?} and not a number")),
        }
    };
    let name = |field: usize| fields.get(field - 1).map_or(0, |text| stable_hash(text.bytes()));
    let (run, asked) = (number(4, "run time", MAX_SECONDS)?, number(9, "time limit", MAX_SECONDS)?);
    let submit = number(2, "submit time", MAX_SECONDS)?;
    let widths = [number(8, "requested width", 1e9)?, number(5, "width", 1e9)?];
    let Some(width) =
        widths.into_iter().find(|width| *width > 0.0).filter(|_| run > 0.0 && submit >= 0.0)
    else {
        return Ok(None);
    };
    let limit = (if asked > 0.0 { asked } else { run }).min(MAX_TIME_LIMIT.as_secs_f64() / 4.0);
    Ok(Some(Job {
        number: number(1, "job's number", 1e15)? as u64,
        submit,
        run: run.min(limit),
        limit,
        width: width.ceil() as u32,
        user: name(12),
        partition: fields.get(15).map_or(-1, |text| text.parse().unwrap_or(name(16) as i64)),
    }))
}

pub fn read(source: &Source) -> Result<Log, Problem> {
    let (text, mut log, mut sizes) = (source.text()?, Log::default(), [None; 2]);
    let (mut fields, separators) = (Vec::new(), [';', ',', '"']);
    for (line, number) in text.lines().zip(1..) {
        let line = line.trim().trim_start_matches('"');
        let is_job = line.starts_with(|c: char| c.is_ascii_digit());
        let is_header = line.starts_with([';', '#']) || log.jobs.len() + log.dropped == 0;
        if !is_job && (is_header || line.trim_matches(separators).is_empty()) {
            let (label, value) = line.split_once(':').unwrap_or_default();
            let label = gridlore_model::text::fold(label);
            let size = value
                .split(|c: char| c.is_whitespace() || separators.contains(&c))
                .find(|word| !word.is_empty());
            let known =
                ["maxprocs", "maxnodes"].iter().zip(&mut sizes).find(|(name, _)| **name == label);
            known
                .into_iter()
                .for_each(|(_, known)| *known = size.and_then(|size| size.parse().ok()));
            continue;
        }
        fields.clear();
        match [';', ','].into_iter().find(|mark| {
            line.split_whitespace().count() < LEAST_FIELDS && line.contains(*mark)
                || line.split_whitespace().next().is_some_and(|first| first.ends_with(*mark))
        }) {
            Some(mark) => {
                fields.extend(line.split(mark).map(|field| field.trim().trim_matches('"')))
            }
            None => fields.extend(line.split_whitespace().map(|field| field.trim_matches('"'))),
        }
        match job(&fields).map_err(|cause| Problem::new(&source.name, number, cause))? {
            Some(job) => log.jobs.push(job),
            None => log.dropped += 1,
        }
    }
    if log.jobs.is_empty() {
        let cause =
            "it has no job with a run time and a width; is it in the Standard Workload Format?";
        return Err(Problem::new(&source.name, 0, cause));
    }
    log.cores = sizes.into_iter().flatten().find(|cores| *cores > 0);
    Ok(log)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "; MaxNodes: 4\n; MaxProcs: 8\n\
        1 5 0 100.5 2 -1 -1 -1 60 -1 1 7 1 -1 1 1 -1 -1\n\
        2 6 0 30 2 -1 -1 4 -1 -1 1 7 1 -1 1 1 -1 -1\n\
        3 7 0 0 2 -1 -1 4 60 -1 1 8 1 -1 1 1 -1 -1\n";

    fn parse(text: &str) -> Result<Log, String> {
        read(&Source::new("a.swf", text)).map_err(|problem| problem.to_string())
    }

    #[test]
    fn a_job_has_its_requested_width_and_is_stopped_at_its_limit() {
        let log = parse(LOG).unwrap();
        let jobs: Vec<_> = log.jobs.iter().map(|job| (job.width, job.run, job.limit)).collect();
        assert_eq!(
            (log.cores, log.dropped, jobs),
            (Some(8), 1, vec![(2, 60.0, 60.0), (4, 30.0, 30.0)])
        );
        assert_eq!(parse(&LOG.replace("2 6 0", "2 -1 0")).unwrap().dropped, 2);
        assert_eq!(parse(&LOG.replace("MaxProcs: 8", "MaxProcs: -1")).unwrap().cores, Some(4));
    }

    #[test]
    fn a_log_as_people_save_it_reads_the_same() {
        for text in [
            format!("\u{feff}Our cluster\n\n{}", LOG.to_uppercase().replace('\n', "\r\n\r\n")),
            LOG.replace(' ', "\t"),
            LOG.replace(' ', ","),
            LOG.replace(' ', ", "),
            LOG.replace(' ', ";").replace('.', ","),
        ] {
            assert_eq!(parse(&text), parse(LOG), "{text}");
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        assert!(
            parse(&format!("{LOG}4 8 0 10\n")).unwrap_err().starts_with("a.swf:6: a job has 9")
        );
        assert!(
            parse(&LOG.replace("100.5", "long")).unwrap_err().contains(":3: field 4, the run time")
        );
        assert!(parse(&LOG.replace("100.5", "NaN")).unwrap_err().contains(":3: field 4"));
        assert!(parse("name,cores\n").unwrap_err().contains("Standard Workload Format"));
    }
}
