//! Tokens, and opening the web page.

use crate::{
    arguments::Token,
    console::{Console, Exit},
    show::table::Table,
};
use gridlore_service::{
    Client, Context, Folder, Result,
    api::{CreateToken, GetInfo, ListTokens, RevokeToken},
    json::{self, instant},
};
use serde_json::{Value, json};
use std::{io::Write, process::Stdio, time::Duration};

const SESSION: Duration = Duration::from_secs(12 * 3600);

pub fn token(console: &Console, folder: &Folder, verb: Token) -> Result<Exit> {
    let mut client = Client::new(folder);
    match verb {
        Token::Create { name, read_only, expires } => {
            let (token, secret) = client.call(CreateToken {
                name: name.unwrap_or_default(),
                is_read_only: read_only,
                lasting: expires,
            })?;
            let mut json = json::token(&token);
            json["token"] = json!(secret);
            console.result(|| json, || secret);
        }
        Token::List => {
            let (all, mut table) = (
                client.call(ListTokens)?,
                Table::new(&["ID", "NAME", "USER", "MAY", "CREATED", "EXPIRES"]),
            );
            for token in &all {
                let may = if token.is_read_only { "read" } else { "write" };
                table.row(vec![
                    token.id.clone(),
                    token.name.clone(),
                    token.user.to_string(),
                    may.into(),
                    instant(token.created),
                    token.expires.map(instant).unwrap_or_default(),
                ]);
            }
            console.result(
                || json!({ "tokens": all.iter().map(json::token).collect::<Value>() }),
                || table.render(),
            );
        }
        Token::Revoke { id } => {
            client.call(RevokeToken(id.clone()))?;
            console.result(|| json!({ "revoked": id }), || format!("Revoked {id}."));
        }
    }
    Ok(Exit::SUCCESS)
}

pub fn web(console: &Console, folder: &Folder, opens: bool) -> Result<Exit> {
    let mut client = Client::new(folder);
    let (_, secret) = client.call(CreateToken {
        name: "web".into(),
        is_read_only: false,
        lasting: Some(SESSION),
    })?;
    let url = format!("{}/#token={secret}", client.call(GetInfo)?.http.unwrap_or_default());
    console.result(|| json!({ "url": url }), || url.clone());
    if opens
        && !console.json
        && ["DISPLAY", "WAYLAND_DISPLAY", "BROWSER"]
            .iter()
            .any(|name| std::env::var_os(name).is_some())
    {
        // Other accounts can read a command's arguments, so the browser is given a private file that leads there.
        let mut file = tempfile::Builder::new()
            .prefix("gridlore-")
            .suffix(".html")
            .disable_cleanup(true)
            .tempfile()
            .doing("write a file for the browser")?;
        write!(
            file,
            "<meta http-equiv=refresh content=\"0;url={}\">",
            gridlore_sim::page::escape(&url)
        )
        .doing("write a file for the browser")?;
        let opened = std::process::Command::new("xdg-open")
            .arg(file.path())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        console.warn(&Vec::from_iter(
            opened.err().map(|_| "there is no xdg-open; open that address yourself"),
        ));
    }
    Ok(Exit::SUCCESS)
}
