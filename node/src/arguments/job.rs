//! The options of `run` and `submit`.

use clap::{Args, value_parser};
use gridlore_model::{
    SiteName,
    job::{DEFAULT_TIME_LIMIT, MAX_ARRAY, MAX_MACHINES, MAX_RETRIES, Resources},
    money::Credits,
    units::{parse_duration, parse_size},
};
use gridlore_scheduler::Preference;
use jiff::{Timestamp, ZonedDateTime, civil};
use std::{path::PathBuf, time::Duration};

#[derive(Args, Clone, Copy, Default, PartialEq)]
pub struct Needs {
    /// Of each machine [default: 1, or the GPUs' share of the machine]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub cores: Option<u32>,
    /// Of each machine, such as 16GiB [default: the cores' or GPUs' share of the machine]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// GPUs of each machine, of those that the condition matches
    #[arg(long, default_value_t = 0, value_name = "N", hide_default_value = true)]
    pub gpus: u32,
    /// Scratch space on each machine, such as 200GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub disk: Option<u64>,
    /// The time limit, such as 90s or 1h30m [default: 1h]
    #[arg(long, value_parser = parse_duration)]
    pub time: Option<Duration>,
}

impl Needs {
    pub fn resolved(self) -> (Resources, Duration) {
        let Self { cores, memory, gpus, disk, time } = self;
        (
            Resources { cores, memory, gpus, disk: disk.unwrap_or(0), exclusive: false },
            time.unwrap_or(DEFAULT_TIME_LIMIT),
        )
    }
}

#[derive(Args)]
pub struct Job {
    /// What each machine must meet, as for `find`
    #[arg(long = "where", value_name = "EXPR")]
    pub condition: Option<String>,
    /// How many machines. The command runs once on each, all at the same time [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_MACHINES)))]
    pub machines: Option<u32>,
    /// Let the machines be at several sites, if no one site has enough or that starts sooner
    #[arg(long)]
    pub span_sites: bool,
    /// Run on groups of machines, as a file for `find --request` asks. They may be at several sites
    #[arg(long, value_name = "FILE", conflicts_with_all = ["condition", "machines"])]
    pub request: Option<PathBuf>,
    #[command(flatten)]
    pub needs: Needs,
    /// Run the command N times, with GRIDLORE_INDEX from 0
    #[arg(long, value_name = "N", value_parser = tasks)]
    pub array: Option<u32>,
    /// Run it again up to N times if it fails or is lost
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = value_parser!(u32).range(..=i64::from(MAX_RETRIES)))]
    pub retries: u32,
    /// Let it fail, and not queue again, if a site takes its machine back
    #[arg(long, conflicts_with = "retries")]
    pub no_restart: bool,
    /// The member that keeps the job, so that this host can sleep [default: `jobs.home`, or this site]
    #[arg(long, value_name = "SITE")]
    pub home: Option<SiteName>,
    /// A folder that is copied home as the job changes it, and restored if it starts again
    #[arg(long, value_name = "DIR", value_parser = inside)]
    pub checkpoint: Option<String>,
    /// Run where this data set is, and show it as /data/NAME
    #[arg(long, value_name = "NAME")]
    pub data: Vec<String>,
    /// Start no sooner than this: a wait such as 2h, a time such as 22:00, or a date and time
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| begin(text, &ZonedDateTime::now()))]
    pub begin: Option<Duration>,
    /// When it should have finished: a wait such as 2h, a time such as 08:00, or a date and time
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| begin(text, &ZonedDateTime::now()))]
    pub deadline: Option<Duration>,
    /// The most that it may cost, over all its tasks and retries
    #[arg(long, value_name = "CREDITS", value_parser = credits, allow_negative_numbers = true)]
    pub budget: Option<Credits>,
    /// What matters most [default: the first site to have room, and of several the best value]
    #[arg(long, value_name = "soon|cheap")]
    pub prefer: Option<Preference>,
    /// Show the sites' offers and which would win, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Set a variable for the job. NAME alone passes on its value here
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    pub env: Vec<(String, String)>,
    /// A file or folder to send along, relative to this folder. `.` honours .gitignore
    #[arg(long, value_name = "PATH", value_parser = inside)]
    pub input: Vec<String>,
    /// A file or folder that the job makes, to bring back however it ends
    #[arg(long, value_name = "PATH", value_parser = inside)]
    pub output: Vec<String>,
    /// Run in this container: a SIF file or a folder here, a full path at the site, or docker://NAME
    #[arg(long)]
    pub image: Option<String>,
    /// A batch script, which may have #SBATCH lines, and its arguments
    #[arg(value_name = "SCRIPT", required_unless_present = "command")]
    pub script: Vec<String>,
    /// The command
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<String>,
}

fn inside(text: &str) -> Result<String, String> {
    gridlore_files::relative(text.as_ref())
        .ok_or("it must be inside this folder, with no `..` or `/` in front".into())
}
/// A job's id, and a path in its working folder.
pub fn source(text: &str) -> Result<(String, String), String> {
    let (id, path) =
        text.split_once(':').ok_or("write the job and the path, as in lyon-12:model.pt")?;
    let below = std::path::Path::new(path)
        .strip_prefix(gridlore_executor::WORK)
        .map_or(path.into(), |below| below.to_string_lossy());
    let path = inside(if below.is_empty() { "." } else { &below });
    Ok((id.into(), path.map_err(|_| "the path must be inside the job's working folder")?))
}

/// The wait until a moment. A time of day is the next such, and a moment that has passed is now.
pub fn begin(text: &str, now: &ZonedDateTime) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let here = |time: civil::DateTime| {
        time.to_zoned_datetime(now.time_zone().clone()).ok().map(|at| at.timestamp())
    };
    let next = |time: civil::Time| {
        let today = here(now.date().to_datetime(time)).filter(|today| *today > now.timestamp());
        today.or_else(|| here(now.date().tomorrow().ok()?.to_datetime(time)))
    };
    let padded = if text.find(':') == Some(1) { format!("0{text}") } else { text.clone() };
    let moment = match text.split_once('+') {
        _ if text == "now" => Some(now.timestamp()),
        _ if text == "tomorrow" || text == "midnight" => next(civil::Time::midnight()),
        // Slurm's `now+60` is in seconds.
        Some(("now" | "", wait)) => {
            let seconds = wait.parse().map(Duration::from_secs);
            return seconds.or_else(|_| parse_duration(wait)).map_err(|error| error.to_string());
        }
        _ if text.find('-') == Some(4) => {
            text.parse::<Timestamp>().ok().or_else(|| here(text.parse().ok()?))
        }
        _ if text.contains(':') => padded.parse().ok().and_then(next),
        _ if !text.starts_with(|first: char| first.is_ascii_digit()) => None,
        _ => now
            .timestamp()
            .checked_add(parse_duration(&text).map_err(|error| format!("{error}; {FORMS}"))?)
            .ok(),
    };
    let wait = moment.ok_or(format!("that is no moment; {FORMS}"))?.duration_since(now.timestamp());
    Ok(wait.try_into().unwrap_or_default())
}

const FORMS: &str =
    "write a wait such as 2h, a time such as 22:00, or a date such as 2027-03-01T08:00";

fn tasks(text: &str) -> Result<u32, String> {
    text.trim().parse().ok().filter(|tasks| (1..=MAX_ARRAY).contains(tasks)).ok_or(format!(
        "it is a number of tasks, from 1 to {MAX_ARRAY}; a script's `#SBATCH --array` takes lists such as 1-10%2"
    ))
}

pub fn credits(text: &str) -> Result<Credits, String> {
    Credits::new(text.trim().parse().unwrap_or(f64::NAN))
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some(("", _)) => Err("the variable has no name".into()),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var(text)
            .map(|value| (text.into(), value))
            .map_err(|_| format!("{text} is not set here")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_beginning_is_a_wait_a_time_of_day_or_a_date() {
        let now: ZonedDateTime = "2027-01-02T10:00+01:00[+01:00]".parse().unwrap();
        for (text, minutes) in [
            ("90m", 90),
            ("now+2h", 120),
            ("NOW+120", 2),
            ("22:00", 720),
            ("9:30", 1410),
            ("tomorrow", 840),
            ("2027-01-02 10:45", 45),
            ("2027-01-02T10:00:00Z", 60),
            ("2027-01-02T11:00+01:00", 60),
            ("2027-01-03", 840),
            ("2026-01-01", 0),
        ] {
            assert_eq!(begin(text, &now), Ok(Duration::from_secs(minutes * 60)), "{text}");
        }
        for text in ["5", "25:00", "2027-13-01", "03/04/2027", "soon"] {
            assert!(begin(text, &now).unwrap_err().contains("such as 22:00"), "{text}");
        }
    }
}
