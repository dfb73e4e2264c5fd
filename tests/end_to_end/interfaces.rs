//! LDAP, HTTP and the web page, through other people's clients.

use crate::doors::{Doors, has};
use crate::support::{PROGRAM, Ran, Testnet, python, scratch, skip, turtle, write};
use serde_json::json;
use std::{fs, path::Path, process::Command};

const MARKUP: &str = "=1+<b>x</b>*)(cn=\\,\"";

/// The example federation, and a site whose machine and term are full of markup.
fn odd(options: &[&str]) -> (Testnet, Doors) {
    let body = format!(
        ":m a gl:Machine ; gl:name {MARKUP:?} ; gl:cores 4 .\n:Big rdfs:subClassOf gl:Machine ; rdfs:comment {MARKUP:?} ."
    );
    let mut files = vec![
        ("odd/m.ttl".to_owned(), turtle("odd", &body)),
        (
            "odd/site.toml".into(),
            "[prices]\ncore = 2.0\ndynamic = true\n[scheduler]\npolicy = 'easy'".into(),
        ),
    ];
    for site in
        fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../testnet/example")).unwrap().flatten()
    {
        let own = fs::read_dir(site.path()).into_iter().flatten().flatten();
        files.extend(own.map(|file| {
            (
                format!("{}/{}", site.file_name().display(), file.file_name().display()),
                fs::read_to_string(file.path()).unwrap(),
            )
        }));
    }
    let net = Testnet::up(&files, options);
    let doors = Doors::of(&net, "odd");
    (net, doors)
}

#[test]
fn ldapsearch_ldap3_sparqlwrapper_curl_and_the_command_line_agree_on_grid5000() {
    let archive =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data/inventories/grid5000.tar.gz");
    let (Ok(archive), Some(mut clients), true) =
        (fs::File::open(archive), python("clients.py"), has("ldapsearch slapadd curl"))
    else {
        return skip("it needs Grid'5000's inventory");
    };
    let root = scratch();
    tar::Archive::new(flate2::read::GzDecoder::new(archive)).unpack(root.path()).unwrap();
    let sites =
        Ran::of(Command::new("find").arg(root.path()).args(["-path", "*/data/grid5000/sites"]))
            .ok();
    let net = Testnet::of_folder(root, Path::new(&sites), &[]);
    let (doors, site) = (Doors::of(&net, "lille"), net.site("lille"));
    let figures = json!([796, 27936, site.count("gpus >= 1")]);
    assert_eq!(
        Ran::of(clients.args([&doors.http, &doors.ldap, &doors.token])).json(),
        json!([figures, figures])
    );
    let pairs = [
        ("(objectclass=glue2executionenvironment)", "Machine"),
        ("(&(gridloreGPUs>=2)(gridloreGPUCapability>=80))", "gpus >= 2 and gpu.capability >= 8"),
        (
            "(|(GLUE2ExecutionEnvironmentLogicalCPUs=32)(GLUE2ExecutionEnvironmentLogicalCPUs<=12))",
            "cores = 32 or cores <= 12",
        ),
        (
            "(&(GLUE2ExecutionEnvironmentNetworkInfo~=InfiniBand)(!(GLUE2ResourceID=nan*/*)))",
            "network is InfiniBand and not site = nancy",
        ),
        (
            "(&(GLUE2DomainID:dn:=lille)(GLUE2ExecutionEnvironmentMainMemorySize>=300000))",
            "site = lille and memory >= 300GB",
        ),
        ("(gridloreWhere=cpu is zen3+)", "cpu is zen3+"),
    ];
    for (filter, condition) in pairs {
        let found = doors
            .search(&["-E", "pr=40/noprompt", filter, "GLUE2ExecutionEnvironmentTotalInstances"])
            .ok();
        let by_ldap: usize = found
            .lines()
            .filter_map(|line| line.split_once("Instances: ")?.1.parse::<usize>().ok())
            .sum();
        let by_curl =
            doors.json(
                "/api/v1/machines",
                &["-G", "--data-urlencode", &format!("where={condition}")],
            )["total"]
                .as_u64()
                .map(|total| total as usize);
        assert!(
            by_ldap > 0 && [site.count(condition), by_curl] == [Some(by_ldap); 2],
            "{filter}: {by_ldap} {by_curl:?}"
        );
    }
    doors.assert_loads_into_openldap();
}

#[test]
fn the_directory_has_scopes_limits_and_live_figures_and_needs_a_token_even_over_tls() {
    let keys = scratch();
    let [key, certificate] =
        ["key.pem", "certificate.pem"].map(|name| keys.path().join(name).display().to_string());
    if !has("ldapsearch slapadd curl openssl") {
        return;
    }
    Ran::of(Command::new("openssl").args([
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=test",
        "-keyout",
        &key,
        "-out",
        &certificate,
    ]))
    .ok();
    let (net, mut doors) =
        odd(&["--set", &format!("tls = {{ key = '{key}', certificate = '{certificate}' }}")]);
    assert!(doors.ldap.starts_with("ldaps://") && doors.http.starts_with("https://"));
    let found = doors.names(&["(gridloreMachines==1+<b>x</b>\\2a\\29\\28cn=\\5c,\")"]);
    let (own, service) = (&*found[0], found[0].split_once(',').unwrap().1);
    assert_eq!(
        (doors.names(&["-b", own, "-s", "base"]), doors.names(&["-b", service, "-s", "one"]).len()),
        (found.clone(), 3)
    );
    doors.search(&["-b", "o=nothing"]).fails(32, "");
    doors.search(&["-z", "2"]).fails(4, "Size limit");
    doors.search(&["(gridloreWhere=gpu is Ampear)"]).fails(53, "Ampere");

    doors.assert_loads_into_openldap();
    let csv = doors
        .curl(
            "/sparql",
            &[
                "-H",
                "Accept: text/csv",
                "--data-urlencode",
                "query=SELECT ?n { ?m <urn:gridlore:core#name> ?n FILTER(CONTAINS(?n, 'cn')) }",
            ],
        )
        .1;
    assert!(csv.starts_with("n\r\n\"'=1+"), "{csv}");

    let site = net.site("odd");
    site.comes_to_be(
        &site.submit(&["--where", "site = odd", "--cores", "3"], &net.gate("never")),
        "running",
    );
    assert_eq!(doors.names(&["(GLUE2ComputingShareUsedSlots=3)"]).len(), 1);
    net.control("pause", &["oslo"]).ok();
    assert_eq!(doors.names(&["(objectClass=GLUE2ComputingShare)"]).len(), 6);
    doors.search(&["(&(gridloreGPUs>=1)(objectClass=*))"]).ok();
    doors.search(&["(objectClass=GLUE2ComputingShare)"]).fails(52, "oslo did not answer");

    let anonymous = |base: &str| {
        Ran::of(Command::new("ldapsearch").env("LDAPTLS_REQCERT", "never").args([
            "-x",
            "-H",
            &doors.ldap,
            "-s",
            "base",
            "-b",
            base,
        ]))
    };
    anonymous("o=glue").fails(50, "");
    assert!(anonymous("").ok().contains("namingContexts: o=glue"));
    let token = site.json(&["token", "create", "--read-only"]);
    doors.token = token["token"].as_str().unwrap().into();
    let statuses = [
        doors.curl("/api/v1/jobs/1", &[]),
        doors.curl("/api/v1/jobs/1/cancel", &["-XPOST"]),
        doors.curl("/api/v1/info", &["-H", "Origin: https://example.org"]),
    ];
    assert_eq!(
        (statuses.map(|(status, _)| status), doors.names(&["(o=glue)"]).len()),
        ([200, 403, 403], 1)
    );
    site.run(&["token", "revoke", token["id"].as_str().unwrap()]).ok();
    assert_eq!(doors.curl("/api/v1/info", &[]).0, 401);
    doors.search(&[]).fails(49, "");
}

#[test]
fn a_job_runs_through_http_and_neither_schemathesis_nor_promtool_finds_a_fault() {
    let (Some(python), true) = (python(""), has("curl promtool")) else { return };
    let net = Testnet::up(&[("a/m.csv", "name,cores,gpus,gpu\nm,4,1,T4\n")], &[]);
    let doors = Doors::of(&net, "a");
    let job = json!({ "command": ["sh", "-c", "tr a-z A-Z < in/x | tee out"], "files": { "in/x": "hello" }, "outputs": ["out"] });
    assert_eq!(doors.json("/api/v1/jobs", &["-d", &job.to_string()])["id"], "a-1");
    assert_eq!(doors.curl("/api/v1/jobs/a-1/logs?follow=true", &[]).1, "HELLO");
    net.site("a").run(&["wait", "1"]).ok();
    assert_eq!(doors.curl("/api/v1/jobs/a-1/file?path=out", &[]).1, "HELLO");
    let first = format!(
        "curl -sN --noproxy '*' --oauth2-bearer {} {}/api/v1/events | grep -m1 data:",
        doors.token, doors.http
    );
    assert!(Ran::of(Command::new("sh").args(["-c", &first])).ok().contains("\"succeeded\""));

    let metrics = fs::File::open(net.file("metrics", &doors.curl("/metrics", &[]).1)).unwrap();
    Ran::of(Command::new("promtool").args(["check", "metrics"]).stdin(metrics)).ok();

    // With no machine left, none of the commands that it makes up can run.
    net.site("a").run(&["drain", "m"]).ok();
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth";
    let mut fuzzer = Command::new(Path::new(python.get_program()).with_file_name("schemathesis"));
    fuzzer.current_dir(&net.share).env("NO_PROXY", "*").args([
        "run",
        &format!("{}/openapi.json", doors.http),
        "-H",
        &format!("Authorization: Bearer {}", doors.token),
    ]);
    let said = fuzzer
        .args([
            "--checks",
            checks,
            "--seed",
            "1",
            "-n",
            "10",
            "--phases",
            "examples,coverage,fuzzing",
            "--suppress-health-check",
            "all",
            "--exclude-path-regex",
            "/(events|logs)$",
        ])
        .output()
        .unwrap();
    assert!(said.status.success(), "{}", String::from_utf8_lossy(&said.stdout));
}

#[test]
fn the_page_works_by_keyboard_in_chromium_and_markup_stays_text() {
    let (Some(mut browser), true) = (python("page.py"), has("chromium")) else { return };
    let (net, _) = odd(&[]);
    let (site, here) = (net.site("odd"), ["--where", "site = odd"]);
    site.run(&[
        "workflow",
        "run",
        &net.file("w.toml", &format!("[tasks.{MARKUP:?}]\ncommand = 'true'")),
    ])
    .ok();
    site.comes_to_be(
        &site.submit(&[&here[..], &["--cores", "3"]].concat(), &net.gate("never")),
        "running",
    );
    site.submit(&[&here[..], &["--cores", "4", "--time", "10m"]].concat(), "true");
    let short = site.submit(
        &[&here[..], &["--time", "45m"]].concat(),
        &format!("printf '%s\\n' '{MARKUP}'; {}; echo later", net.gate("go")),
    );
    site.comes_to_be(&short, "running");
    Ran::of(
        browser.args([&site.run(&["web", "--no-open"]).ok(), MARKUP]).arg(net.share.join("go")),
    )
    .ok();
}

#[test]
fn there_are_completions_and_a_manual_page() {
    let said = |arguments: &[&str]| Ran::of(Command::new(PROGRAM).args(arguments)).ok();
    assert!(
        said(&["completions", "bash"]).contains("--checkpoint")
            && said(&["man"]).contains(".TH gridlore 1")
    );
}

#[test]
fn without_tls_nothing_listens_beyond_loopback() {
    for interface in ["http", "ldap"] {
        let root = scratch();
        let site = crate::support::Site::at(root.path().join("a"));
        write(
            &site.folder.join("site.toml"),
            &format!("[{interface}]\nlisten = '192.0.2.1:7469'\n"),
        );
        crate::federation::found(&site, "a");
        site.run(&["node"]).fails(2, "needs `[tls]`");
    }
}
