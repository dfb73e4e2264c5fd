//! The ways into a peer: HTTP, LDAP, its socket, and calls from other sites.

use super::{alone, hollow, many};
use crate::{
    doors::{Doors, has},
    support::{eventually, skip},
};
use gridlore_formats::Source;
use gridlore_network::{Config, Failure, MAX_MESSAGE_BYTES, Network};
use gridlore_service::api::{CreateToken, FindGroups, GetInfo};
use gridlore_trust::{Admin, Certificate, Contact, Invitation, Member, Roster, SecretKey};
use rustix::process::{Resource, Rlimit, Uid, getrlimit, setrlimit};
use std::{
    io::Read,
    net::{TcpListener, TcpStream},
    os::unix::net::UnixStream,
    time::Duration,
};

fn allow_many_descriptors() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
}

#[test]
fn a_request_past_a_limit_is_refused_over_http_and_ldap() {
    if !has("curl ldapsearch") {
        return;
    }
    let net = alone();
    let doors = Doors::of(&net, "a");
    let body = format!("@{}", hollow(&net, "large", (16 << 20) + 1));
    let (status, said) = doors.curl("/api/v1/jobs", &["--data-binary", &body]);
    assert!(status == 413 && said.contains("16 MiB"), "{said}");
    let (status, said) = doors.curl("/ga4gh/tes/v1/tasks?page_size=2048", &[]);
    assert!(status == 400 && said.contains("2047"), "{said}");
    assert_eq!(doors.curl(&format!("/api/v1/terms?text={}", "x".repeat(1 << 16)), &[]).0, 414);

    doors.search(&[&format!("(o={})", "x".repeat(1 << 16))]).fails(2, "65536 bytes");
    doors.search(&[&format!("{}(o=x){}", "(!".repeat(65), ")".repeat(65))]).fails(2, "64 deep");
    let names = many(1025, |n| format!("a{n} "));
    doors.search(&Vec::from_iter(names.split_whitespace())).fails(11, "1024 attributes");
    doors.search(&[&format!("(|{})", "(o=x)".repeat(1025))]).fails(11, "1024 conditions");
}

#[test]
fn a_user_has_only_so_many_tokens() {
    let net = alone();
    let site = net.site("a");
    site.run(&["token", "create", &"x".repeat(129)]).fails(2, "128 bytes");
    let token = || CreateToken { name: String::new(), is_read_only: true, lasting: None };
    (0..256).for_each(|_| drop(site.client().call(token()).unwrap()));
    site.run(&["token", "create"]).fails(2, "256 tokens");
}

#[test]
fn connections_past_the_limit_are_closed_and_the_admin_still_gets_in() {
    if !has("curl") {
        return;
    }
    allow_many_descriptors();
    let net = alone();
    let doors = Doors::of(&net, "a");
    for url in [&doors.http, &doors.ldap] {
        let connect = || TcpStream::connect(url.rsplit('/').next().unwrap()).unwrap();
        let _open = Vec::from_iter((0..1024).map(|_| connect()));
        assert_eq!(connect().read(&mut [0]).unwrap(), 0);
        net.site("a").run(&["info"]).ok();
    }
    eventually("HTTP is open again", || doors.try_curl("/api/v1/info", &[]).code == 0);
}

#[test]
fn another_account_gets_only_so_much_of_the_socket() {
    if !rustix::process::geteuid().is_root() {
        return skip("changing accounts needs root");
    }
    allow_many_descriptors();
    let net = alone();
    let site = net.site("a");
    let as_other = || {
        rustix::thread::set_thread_uid(Uid::from_raw(54322)).unwrap();
        let mut client = site.client();
        client.call(GetInfo).unwrap();
        let connect = || UnixStream::connect(site.folder.join("peer.sock")).unwrap();
        let open = Vec::from_iter((1..4096).map(|_| connect()));
        assert_eq!(connect().read(&mut [0]).unwrap(), 0);
        let request = Source::new("r.toml", vec![0; 64 << 20]);
        let refusal = client.call(FindGroups { request, within: Duration::ZERO, trace: false });
        assert!(refusal.unwrap_err().message.contains("at most 64 MiB"));
        open
    };
    let _open = std::thread::scope(|scope| scope.spawn(as_other).join().unwrap());
    site.run(&["info"]).ok();
}

#[tokio::test]
async fn a_message_that_is_too_large_is_not_sent_and_calls_past_the_limit_wait_or_fail() {
    let [(first, a), (second, b)] =
        ["a", "b"].map(|name| (SecretKey::generate(), name.parse().unwrap()));
    let certificates = [
        Certificate::of_founder(&first, a),
        Invitation::new(&Admin::founder(&first), b, u64::MAX, Vec::new()).certify(second.public()),
    ];
    let (mut roster, mut sites) = (Roster::new(first.public()), Vec::new());
    for (key, certificate) in [first, second].into_iter().zip(certificates) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let contact = Contact::new(1, vec![listener.local_addr().unwrap().to_string()]);
        let me = Member::new(certificate, key.sign(contact));
        roster.learn(me.clone()).unwrap();
        sites.push((key, me, Some(listener)));
    }
    let mut start = || {
        let (key, me, listener) = sites.remove(0);
        Network::start(Config { key, me, roster: roster.clone(), contacts: Vec::new(), listener })
            .unwrap()
    };
    let ((caller, _), (_callee, mut requests)) = (start(), start());
    let call = |body: Vec<u8>| {
        let caller = caller.clone();
        tokio::spawn(async move { caller.call(&"b".parse().unwrap(), body, Duration::MAX).await })
    };
    assert_eq!(call(vec![0; MAX_MESSAGE_BYTES + 1]).await.unwrap(), Err(Failure::Silent));

    let mut calls = Vec::from_iter((0..=32 + 1024_u16).map(|n| call(n.to_be_bytes().into())));
    assert_eq!(calls.remove(32).await.unwrap(), Err(Failure::Silent));
    tokio::spawn(async move {
        while let Some(request) = requests.recv().await {
            request.reply.send(request.body).unwrap();
        }
    });
    assert_eq!(calls.pop().unwrap().await.unwrap(), Ok(1056_u16.to_be_bytes().into()));
}
