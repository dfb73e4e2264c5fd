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

    for (path, body, said) in [
        ("/api/v1/jobs", r#"{"command": ["true"], "memory": 4}"#, "asks for 4 bytes"),
        ("/api/v1/jobs", r#"{"command": ["true"], "gpus": "one"}"#, "gpus: "),
        ("/api/v1/policy", r#"{"allow": ["*"], "drain": ["nothing"]}"#, "give one of"),
        ("/sparql", "update=CLEAR ALL", "no updates"),
        ("/sparql", "query=ASK {}&timeout=3601", "at most 1h"),
    ] {
        let (status, reply) = doors.curl(path, &["-d", body]);
        assert!(status == 400 && reply.contains(said), "{reply}");
    }

    // With no machine left, none of the commands that it makes up can run.
    net.site("a").run(&["drain", "m"]).ok();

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
            "all",
            // A request that fits the schema may still name no term, site or job.
            "--exclude-checks",
            "positive_data_acceptance",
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
        &format!(
            "printf '%s\\n' '{MARKUP}'; {}; printf '9%%\\r\\033[1mlater\\033[0m\\r\\n'",
            net.gate("go")
        ),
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
    let page = said(&["man", "run"]);
    assert!(page.contains(".TH gridlore-run 1") && page.contains(".SH EXAMPLES"), "{page}");
    Ran::of(Command::new(PROGRAM).args(["man", "rnu"])).fails(2, "`run`");
    let folder = scratch();
    said(&["man", "--into", folder.path().to_str().unwrap()]);
    assert_eq!(fs::read_to_string(folder.path().join("gridlore-run.1")).unwrap().trim(), page);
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
        assert!(site.run(&["doctor"]).out.contains("needs `[tls]`"));
        let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let settings = format!("[{interface}]\nlisten = '{}'\n", taken.local_addr().unwrap());
        write(&site.folder.join("site.toml"), &settings);
        assert!(site.run(&["doctor"]).out.contains(&format!("change `{interface}.listen`")));
    }
}

#[test]
fn a_log_breaks_off_when_its_token_is_revoked() {
    use std::io::{BufRead, BufReader, Read};
    if !has("curl") {
        return;
    }
    let net = Testnet::up(&[("a/m.csv", "name,cores\nm,4\n")], &[]);
    let (site, doors) = (net.site("a"), Doors::of(&net, "a"));
    let id = site.submit(&[], &format!("echo before; {}; echo after", net.gate("go")));
    let token = site.run(&["token", "create", "reader"]).ok();
    let url = format!("{}/api/v1/jobs/{id}/logs?follow=true", doors.http);
    let mut curl = Command::new("curl")
        .args(["-sN", "--noproxy", "*", "--oauth2-bearer", &token, &url])
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    let (mut log, mut seen) = (BufReader::new(curl.stdout.take().unwrap()), String::new());
    log.read_line(&mut seen).unwrap();
    site.run(&["token", "revoke", "reader"]).ok();
    write(&net.share.join("go"), "");
    log.read_to_string(&mut seen).unwrap();
    assert_eq!((&*seen, curl.wait().unwrap().success()), ("before\n", false));
}

#[test]
fn the_directory_looks_up_ids_keeps_groups_whole_and_knows_undefined() {
    if !has("ldapsearch") {
        return;
    }
    let net = Testnet::up(
        &[
            ("a/m.csv", "name,cores,gpus,gpu\nn[0001-5000],4,,\ng,8,2,T4\n"),
            ("b/m.csv", "name,cores\ng,8\n"),
        ],
        &[],
    );
    let doors = Doors::of(&net, "b");
    let group = doors.search(&["(gridloreWhere=name = n4999)"]).ok();
    assert!(
        group.starts_with("dn: GLUE2ResourceID=a/n0001,")
            && group.contains("TotalInstances: 5000\n")
            && group.contains("gridloreMachines: n[0001-5000]"),
        "{group}"
    );
    for (filter, entries) in [
        ("(objectClass=GLUE2ExecutionEnvironment)", 3),
        ("(objectClass=glue2exec*)", 3),
        ("(GLUE2ResourceID= a/g )", 1),
        ("(GLUE2ResourceID=A/g)", 0),
        ("(GLUE2ResourceID~=A/G)", 1),
        ("(GLUE2ResourceID=a/n0002)", 0),
        ("(GLUE2ResourceID=a/*)", 2),
        ("(GLUE2ResourceID=*/g)", 2),
        ("(GLUE2ResourceManagerForeignKey=a:manager)", 2),
        ("(GLUE2AcceleratorEnvironmentExecutionEnvironmentForeignKey=a/g)", 1),
        ("(&(gridloreGPUs=*)(!(gridloreGPUs>=1)))", 2),
        ("(&(gridloreGPUs=*)(!(GLUE2ResourceID=a/g)))", 2),
        ("(&(gridloreGPUs=*)(!(GLUE2EntityOtherInfo=x)))", 3),
        ("(gridloreGPUCapability=75)", 1),
        ("(!(gridloreGPU>=1))", 0),
        ("(!(gridloreGPUs>=many))", 0),
        ("(&(gridloreGPUs=*)(!(gridloreWhere=memory >= 1GB)))", 0),
    ] {
        assert_eq!(doors.names(&[filter]).len(), entries, "{filter}");
    }
    let own = &doors.names(&["(GLUE2ResourceID=a/g)"])[0];
    assert_eq!([doors.names(&["-b", own]).len(), doors.names(&["-b", own, "(o=x)"]).len()], [2, 0]);
    doors.search(&["-b", &own.replace("a/g", "a/h")]).fails(32, "");
    let all = doors.names(&[]);
    assert_eq!(
        [doors.names(&["-E", "pr=1/noprompt"]), doors.names(&["-z", &all.len().to_string()])],
        [all.clone(), all]
    );
}
