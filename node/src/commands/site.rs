//! Making a site, and changing the federation's members.

use crate::{
    arguments::NewSite,
    console::{Console, Exit},
    show::{machines, table},
};
use gridlore_model::{SiteName, text::counted, units::format_duration};
use gridlore_service::{
    Client, Error, Folder, Result,
    api::{GetInfo, Invite, Leave, Promote, Revoke},
    settings,
    setup::{self, Made},
};
use serde_json::json;
use std::time::Duration;

fn options(NewSite { listen, advertise }: &NewSite) -> setup::Options {
    let listen = listen.map(|listen| settings::one("network", "listen", listen.to_string()));
    let advertise =
        (!advertise.is_empty()).then(|| settings::one("network", "advertise", advertise.clone()));
    setup::Options {
        settings: listen.into_iter().chain(advertise).collect(),
        describe_host: true,
        knock: true,
    }
}

fn report(console: &Console, folder: &Folder, made: &Made, headline: String) -> Exit {
    let json = || json!({ "name": made.name, "dir": folder.path(), "addresses": made.addresses, "peers": made.others });
    console.result(json, || {
        let mut rows = vec![
            ("folder", folder.path().display().to_string()),
            ("address", made.addresses.join(", ")),
        ];
        rows.extend(made.host.iter().map(|host| ("this host", machines::one_line(host))));
        format!("{headline}\n{}Start its peer with `gridlore node`.", table::pairs(&rows))
    });
    Exit::SUCCESS
}

pub fn init(console: &Console, folder: &Folder, name: SiteName, new: &NewSite) -> Result<Exit> {
    let made = setup::init(folder, name, &options(new))?;
    Ok(report(
        console,
        folder,
        &made,
        format!("Founded a federation, with the site {}.", made.name),
    ))
}

pub fn join(
    console: &Console,
    folder: &Folder,
    token: &str,
    (is_client, home): (bool, Option<SiteName>),
    new: &NewSite,
) -> Result<Exit> {
    let mut options = options(new);
    options.settings.extend(is_client.then(|| settings::one("network", "client", true)));
    options.settings.extend(home.map(|home| settings::one("jobs", "home", home.as_str())));
    let made = setup::join(folder, &super::argument_or_input(token)?, &options)?;
    if made.others == 0 {
        console.warn(&["no member answered; the site joins when its peer reaches one, which must be before the invitation expires"]);
        return Ok(report(console, folder, &made, format!("Made the site {}.", made.name)));
    }
    Ok(report(
        console,
        folder,
        &made,
        format!("Joined {} as {}.", counted(made.others, "site"), made.name),
    ))
}

pub fn invite(
    console: &Console,
    folder: &Folder,
    name: SiteName,
    valid_for: Duration,
) -> Result<Exit> {
    let token = Client::new(folder).call(Invite { name: name.clone(), valid_for })?;
    console.result(|| json!({ "name": name, "token": token }), || token.clone());
    if !console.json {
        console.note(&format!("Run `gridlore join TOKEN` at {name} within {}. Keep it secret: it admits whoever uses it first.", format_duration(valid_for)));
    }
    Ok(Exit::SUCCESS)
}

pub fn promote(console: &Console, folder: &Folder, name: SiteName) -> Result<Exit> {
    Client::new(folder).call(Promote(name.clone()))?;
    console.result(|| json!({ "promoted": name }), || format!("{name} is an admin."));
    Ok(Exit::SUCCESS)
}

pub fn revoke(
    console: &Console,
    folder: &Folder,
    name: SiteName,
    invitation: bool,
) -> Result<Exit> {
    Client::new(folder).call(Revoke { name: name.clone(), invitation })?;
    console.result(
        || json!({ "revoked": name }),
        || format!("{name} is revoked, and its name cannot be used again."),
    );
    Ok(Exit::SUCCESS)
}

pub fn leave(console: &Console, folder: &Folder, name: &SiteName) -> Result<Exit> {
    let mut client = Client::new(folder);
    let own = client.call(GetInfo)?.name;
    if own != *name {
        return Err(Error::bad_input(format!(
            "this site is {own}; `gridlore revoke` puts another out"
        )));
    }
    client.call(Leave)?;
    console.result(
        || json!({ "left": name }),
        || {
            format!(
                "{name} has left the federation. Stop its peer; its audit log stays in its folder."
            )
        },
    );
    Ok(Exit::SUCCESS)
}
