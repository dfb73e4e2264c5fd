//! A site's HTTP and LDAP, through curl and ldapsearch.

use crate::support::{Ran, Testnet, scratch, skip, write};
use serde_json::Value;
use std::process::Command;

pub struct Doors {
    pub http: String,
    pub ldap: String,
    pub token: String,
}

pub fn has(programs: &str) -> bool {
    let is_there = Command::new("which")
        .args(programs.split(' '))
        .output()
        .is_ok_and(|found| found.status.success());
    if !is_there {
        skip(&format!("it needs {programs}"));
    }
    is_there
}

impl Doors {
    pub fn of(net: &Testnet, name: &str) -> Self {
        let status = net.control("status", &["--json"]).json();
        let site =
            status["sites"].as_array().unwrap().iter().find(|site| site["name"] == name).unwrap();
        let [http, ldap, token] =
            ["http", "ldap", "token"].map(|key| site[key].as_str().unwrap().into());
        Self { http, ldap, token }
    }

    pub fn search(&self, arguments: &[&str]) -> Ran {
        let options = [
            "-LLL",
            "-x",
            "-o",
            "ldif-wrap=no",
            "-H",
            &self.ldap,
            "-D",
            "cn=gridlore",
            "-w",
            &self.token,
        ];
        let base = if arguments.contains(&"-b") { &[][..] } else { &["-b", "o=glue"] };
        Ran::of(
            Command::new("ldapsearch")
                .env("LDAPTLS_REQCERT", "never")
                .args(options)
                .args(base)
                .args(arguments),
        )
    }

    pub fn names(&self, arguments: &[&str]) -> Vec<String> {
        self.search(&[arguments, &["1.1"]].concat())
            .ok()
            .lines()
            .filter_map(|line| line.strip_prefix("dn: "))
            .map(Into::into)
            .collect()
    }

    pub fn try_curl(&self, path: &str, arguments: &[&str]) -> Ran {
        let options =
            ["-sk", "--noproxy", "*", "-w", "%{http_code}", "--oauth2-bearer", &self.token];
        Ran::of(
            Command::new("curl").args(options).args(arguments).arg(format!("{}{path}", self.http)),
        )
    }

    /// The status and the body.
    pub fn curl(&self, path: &str, arguments: &[&str]) -> (u16, String) {
        let said = self.try_curl(path, arguments).ok();
        (said[said.len() - 3..].parse().unwrap(), said[..said.len() - 3].into())
    }
    pub fn json(&self, path: &str, arguments: &[&str]) -> Value {
        let (status, body) = self.curl(path, arguments);
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    pub fn assert_loads_into_openldap(&self) {
        let folder = scratch();
        let schemas = [
            "/etc/ldap/schema/core.schema",
            "/etc/ldap/schema/GLUE20.schema",
            concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/gridlore.schema"),
        ];
        let settings = schemas.map(|schema| format!("include {schema}\n")).concat()
            + &format!(
                "moduleload back_mdb\ndatabase mdb\ndirectory {}\nsuffix o=glue\n",
                folder.path().display()
            );
        let (settings, entries) = (
            write(&folder.path().join("slapd.conf"), &settings),
            write(&folder.path().join("all.ldif"), &(self.search(&[]).ok() + "\n")),
        );
        Ran::of(Command::new("slapadd").args([
            "-o",
            "value-check=yes",
            "-f",
            &settings,
            "-l",
            &entries,
        ]))
        .ok();
    }
}
