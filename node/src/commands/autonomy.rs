//! Whose jobs run here, and when: `allow`, `ban`, `drain` and `pause`.

use crate::console::{Console, Exit};
use gridlore_model::{
    policy::Guests,
    text::{counted, some_of},
    units::format_duration,
};
use gridlore_service::{
    Client, Error, ErrorKind, Folder, Result,
    api::{GetInfo, Pause, Paused, SetBanned, SetDrained, SetGuests},
    json::instant,
};
use serde_json::json;

pub fn list(items: &[impl std::fmt::Display]) -> String {
    if items.is_empty() { "none".into() } else { some_of(items, 20) }
}

fn warn_of_strangers(console: &Console, client: &mut Client, named: &[Guests]) {
    let Some(info) = client.is_connected().then(|| client.call(GetInfo).ok()).flatten() else {
        return;
    };
    let (members, sites) = (some_of(&info.members, 12), named.iter().filter_map(Guests::site));
    let strangers = sites.filter(|site| !info.members.contains(site));
    let said = strangers.map(|site| {
        format!(
            "{site} is not a member yet; the members are {members}, and a user is written USER@SITE"
        )
    });
    console.warn(&said.collect::<Vec<_>>());
}

pub fn ban(console: &Console, folder: &Folder, who: Vec<Guests>, is_banned: bool) -> Result<Exit> {
    let mut client = Client::new(folder);
    let banned = client.call(SetBanned(who.clone(), is_banned))?;
    warn_of_strangers(console, &mut client, &who);
    console.result(|| json!({ "banned": banned }), || format!("Banned here: {}", list(&banned)));
    Ok(Exit::SUCCESS)
}

pub fn drain(
    console: &Console,
    folder: &Folder,
    machines: Vec<String>,
    is_drained: bool,
) -> Result<Exit> {
    let drained = Client::new(folder).call(SetDrained(machines, is_drained))?;
    console.result(|| json!({ "drained": drained }), || format!("Drained: {}", list(&drained)));
    Ok(Exit::SUCCESS)
}

pub fn pause(console: &Console, folder: &Folder, request: Pause) -> Result<Exit> {
    let is_end = matches!(request, Pause::End);
    let Paused { reason, until, guests, grace } =
        Client::new(folder).call(request).map_err(|error| match error.kind {
            ErrorKind::PeerDown => Error::failed(format!(
                "{error}. Jobs run on without it, and only it can send their checkpoints home"
            )),
            _ => error,
        })?;
    let text = || {
        let end = until.map_or("`gridlore resume`".into(), instant);
        let running = match (grace, counted(guests, "job")) {
            _ if guests == 0 => "None is running.".into(),
            (Some(grace), jobs) => format!("Stopping {jobs}, within {}.", format_duration(grace)),
            (None, jobs) => format!("Letting {jobs} finish; `gridlore pause --now` would not."),
        };
        match &reason {
            None => "Guests' jobs may start here.".into(),
            Some(reason) if is_end => format!("The pause is over, but {reason}."),
            Some(_) => format!("No guest's job starts here until {end}. {running}"),
        }
    };
    console.result(|| json!({ "paused": reason, "until": until.map(instant), "guest_jobs": guests, "grace": grace.map(|grace| grace.as_secs_f64()) }), text);
    Ok(Exit::SUCCESS)
}

pub fn set_guests(
    console: &Console,
    folder: &Folder,
    allow: Vec<Guests>,
    deny: Vec<Guests>,
) -> Result<Exit> {
    let mut client = Client::new(folder);
    let named = allow.clone();
    let guests = client.call(SetGuests { allow, deny })?;
    warn_of_strangers(console, &mut client, &named);
    console.result(
        || json!({ "guests": guests }),
        || format!("Guests who may run jobs here: {}", list(&guests)),
    );
    Ok(Exit::SUCCESS)
}
