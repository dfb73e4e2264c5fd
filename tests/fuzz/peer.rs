//! A running peer's socket, HTTP and LDAP.

use crate::{files::REQUEST, fuzz, words::QUERIES};
use gridlore_formats::Source;
use gridlore_model::{
    codec,
    job::{DEFAULT_TIME_LIMIT, Launch, Resources},
};
use gridlore_scheduler::Wishes;
use gridlore_service::api::*;
use gridlore_testnet::{Options, Testnet, example};
use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    os::unix::net::UnixStream,
    time::Duration,
};

struct Running(Testnet);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.down();
    }
}

/// Questions, and a job that is only appraised.
fn requests() -> Vec<Request> {
    let (condition, time) = (QUERIES[0].to_owned(), DEFAULT_TIME_LIMIT);
    let resources =
        Resources { cores: Some(2), memory: Some(1 << 30), gpus: 1, ..Resources::default() };
    let machines = Machines::Alike {
        condition: None,
        count: 2,
        may_span: true,
        features: vec![vec!["zen3".into()]],
    };
    let launch = Launch { command: vec!["true".into()], ..Launch::default() };
    let wishes =
        Wishes { deadline: Some(time * 2), budget: Some(Default::default()), ..Wishes::default() };
    let job = Submit { wishes, array: Some(3), ..Submit::plain(machines, resources, time, launch) };
    vec![
        Find { condition: condition.clone(), limit: Some(2), why: true, trace: true }.into(),
        FindFree { condition, limit: Some(2), resources, time }.into(),
        FindGroups {
            request: Source::new("r.toml", REQUEST),
            within: Duration::from_secs(1),
            trace: false,
        }
        .into(),
        Terms("lyon:Big".into()).into(),
        Appraise(job).into(),
        GetJob { id: "1".into(), wait: false }.into(),
    ]
}

/// An anonymous search below a base, with each kind of filter and paging.
fn search() -> Vec<u8> {
    let ber = |tag: u8, parts: &[&[u8]]| {
        let content = parts.concat();
        [&[tag, 0x81, content.len() as u8][..], &content].concat()
    };
    let text = |text: &str| ber(4, &[text.as_bytes()]);
    let filters = [
        ber(0xa5, &[&text("gridloreGPUs"), &text("2")]),
        ber(0xa2, &[&ber(0x87, &[b"o"])]),
        ber(0xa4, &[&text("o"), &ber(0x30, &[&ber(0x80, &[b"g"]), &ber(0x82, &[b"e"])])]),
        ber(0xa9, &[&ber(0x82, &[b"o"]), &ber(0x83, &[b"glue"]), &ber(0x84, &[&[255]])]),
    ];
    let options = [10, 1, 2, 10, 1, 0, 2, 1, 9, 2, 1, 0, 1, 1, 0];
    let base = text("GLUE2GroupID=\\67rid, o=glue");
    let request =
        ber(0x63, &[&base, &options, &ber(0xa1, &[&filters.concat()]), &ber(0x30, &[&text("*")])]);
    let paging =
        ber(0x30, &[&text("1.2.840.113556.1.4.319"), &ber(4, &[&[0x30, 5, 2, 1, 2, 4, 0]])]);
    ber(0x30, &[&[2, 1, 1], &request, &ber(0xa0, &[&paging])])
}

#[test]
fn interfaces() {
    let root = tempfile::tempdir().unwrap();
    let program = env!("CARGO_BIN_EXE_gridlore").as_ref();
    let options =
        Options { program, share: None, settings: "ldap.anonymous = true", detached: false };
    let net = Running(Testnet::up(root.path(), &example::plans(), &options).unwrap().0);
    let sites = net.0.status().unwrap();
    let site = &sites[0];
    let connect = |url: &Option<String>| {
        TcpStream::connect(url.as_ref().unwrap().rsplit('/').next().unwrap()).unwrap()
    };

    let good = requests();
    let kinds = Vec::from_iter(good.iter().map(std::mem::discriminant));
    fuzz(
        3000,
        &Vec::from_iter(good.iter().map(|request| codec::encode(FORMAT, request))),
        |bytes| {
            let decoded = codec::decode::<Request>(FORMAT, bytes).ok();
            let Some(request) =
                decoded.filter(|request| kinds.contains(&std::mem::discriminant(request)))
            else {
                return false;
            };
            let mut stream = UnixStream::connect(site.folder.path().join("peer.sock")).unwrap();
            stream
                .write_all(&codec::frame(FORMAT, &request))
                .and_then(|()| stream.read_exact(&mut [0; 4]))
                .unwrap();
            true
        },
    );
    fuzz(3000, &[search()], |bytes| {
        let (mut stream, mut answer) = (connect(&site.ldap), Vec::new());
        let _ = stream
            .write_all(bytes)
            .and_then(|()| stream.shutdown(Shutdown::Write))
            .and_then(|()| stream.read_to_end(&mut answer));
        answer.escape_ascii().to_string().contains("objectClass")
    });
    let job = r#"{"command": ["true"], "gpus": 1, "memory": 9000000, "time_limit": 60, "deadline": 99, "budget": 2.5, "array": 2, "files": {"a/b": "c"}, "dry_run": true}"#;
    fuzz(1000, &[job], |body| {
        let (mut stream, mut answer) = (connect(&site.http), String::new());
        let head = format!(
            "POST /api/v1/jobs HTTP/1.0\r\nAuthorization: Bearer {}\r\nContent-Length: {}\r\n\r\n",
            site.token.as_ref().unwrap(),
            body.len()
        );
        stream
            .write_all(&[head.as_bytes(), body].concat())
            .and_then(|()| stream.read_to_string(&mut answer))
            .unwrap();
        answer.contains("\"offers\"")
    });
    for site in &sites {
        let log = std::fs::read_to_string(site.folder.path().join("peer.log")).unwrap();
        assert!(!log.contains("panicked"), "{log}");
    }
}
