"""Times each feature through each interface. The arguments are the program and a site's folder."""

import json
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable

from playwright.sync_api import sync_playwright

PROGRAM, FOLDER = sys.argv[1:]
HERE = pathlib.Path(tempfile.mkdtemp())
QUERY = "gpus >= 4 and gpu is Ampere+"
SPARQL = "SELECT (COUNT(*) AS ?n) { ?m gl:gpu [ a gl:H100 ] }"
GROUPS = f"[groups.a]\nmachines = 4\nwhere = '{QUERY}'\nbandwidth = '25Gbps'\n"
WORKFLOW = "[lists]\nn = 20\n[tasks.t]\neach = 'n'\ncommand = 'true'\n"


def run(*words: str) -> str:
    return subprocess.run(words, cwd=HERE, check=True, capture_output=True, text=True).stdout


def cli(*words: str) -> str:
    return run(PROGRAM, "--dir", FOLDER, *words)


INFO = json.loads(cli("--json", "info"))
TOKEN = cli("token", "create").strip()


def http(path: str, body: object = None, **fields: str) -> bytes:
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    url = f"{INFO['http']}{path}?{urllib.parse.urlencode(fields)}"
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {TOKEN}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return bytes(reply.read())


def api(path: str, body: object = None, **fields: str) -> bytes:
    return http(f"/api/v1/{path}", body, **fields)


def ldap(*words: str) -> str:
    login = ("-H", INFO["ldap"], "-D", "cn=gridlore", "-w", TOKEN)
    return run("ldapsearch", "-LLL", "-x", *login, "-b", "o=glue", *words)


def job_by_http() -> None:
    api(f"jobs/{json.loads(api('jobs', {'command': ['true']}))['id']}/logs", follow="true")


def row(name: str, *ways: Callable[[], object] | None) -> None:
    def median(way: Callable[[], object]) -> str:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            way()
            times.append(time.perf_counter() - began)
        return f"{statistics.median(times) * 1e3:8.0f}"

    print(f"  {name:40}", *(median(way) if way else " " * 8 for way in ways), flush=True)


(HERE / "groups.toml").write_text(GROUPS)
(HERE / "w.toml").write_text(WORKFLOW)
SITE = next(site for site in INFO["members"] if site != INFO["name"])
print(f"  {'Median of 5, in ms':40}  command     HTTP     page     LDAP")
with sync_playwright() as playwright:
    tab = playwright.chromium.launch(
        executable_path=shutil.which("chromium"),
        args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
    ).new_page()
    tab.goto(cli("web", "--no-open").strip())

    def page(view: str, shown: str = "table") -> None:
        """From a change of the address to the frame that has the view."""
        tab.evaluate(
            """async ([view, shown]) => {
                const frame = () => new Promise(requestAnimationFrame);
                document.querySelector("main").replaceChildren();
                history.replaceState(null, "", `#${view}`);
                dispatchEvent(new Event("hashchange"));
                while (!document.querySelector(`main ${shown}`)) await frame();
                await frame();
            }""",
            [view, shown],
        )

    row(
        "the best 100 of a query",
        lambda: cli("find", "--why", "--limit", "100", QUERY),
        lambda: api("machines", where=QUERY, why="true", limit="100"),
        lambda: page(f"search/{urllib.parse.quote(QUERY)}"),
        lambda: ldap(f"(gridloreWhere={QUERY})"),
    )
    row(
        "every machine",
        lambda: cli("--json", "find", "Machine"),
        lambda: api("machines"),
        lambda: page("search"),
        lambda: ldap("(objectClass=GLUE2ExecutionEnvironment)"),
    )
    row(
        "why nothing matches",
        lambda: cli("find", "gpus >= 9 and cores >= 64"),
        lambda: api("machines", where="gpus >= 9 and cores >= 64"),
        lambda: page("search/gpus >= 9 and cores >= 64"),
    )
    row(
        "free machines",
        lambda: cli("find", "--free", "--limit", "100", "Machine"),
        lambda: api("machines", free="true", limit="100"),
    )
    row(
        "a request for groups",
        lambda: cli("find", "--request", "groups.toml"),
        lambda: api("groups", GROUPS.encode()),
    )
    row(
        "a term",
        lambda: cli("terms", "Ampere"),
        lambda: api("terms", text="Ampere"),
        lambda: page("ontology/Ampere", "dl"),
    )
    row("SPARQL", lambda: cli("sparql", SPARQL), lambda: http("/sparql", query=SPARQL))
    row(
        "the sites and their use",
        lambda: cli("sites"),
        lambda: api("sites"),
        lambda: page("sites"),
        lambda: ldap("(objectClass=GLUE2ComputingShare)"),
    )
    row(
        "a dry run",
        lambda: cli("run", "--dry-run", "--", "true"),
        lambda: api("jobs", {"command": ["true"], "dry_run": True}),
    )
    row("a job, to its end", lambda: cli("run", "--", "true"), job_by_http)
    row("a workflow of 20 tasks, to its end", lambda: cli("workflow", "run", "w.toml"))
    for _ in range(500):
        where = f"site = {SITE} and gpus = 8"
        api("jobs", {"command": ["sleep", "999"], "where": where, "gpus": 8})
    row("500 jobs", lambda: cli("jobs"), lambda: api("jobs"), lambda: page("jobs"))
    row(
        "their calendar",
        None,
        lambda: api(f"sites/{SITE}/calendar"),
        lambda: page(f"calendar/{SITE}"),
    )
    row("the ledger", lambda: cli("ledger"), lambda: api("ledger"), lambda: page("prices", "h2"))
    row("the site's figures", lambda: cli("info"), lambda: http("/metrics"))
shutil.rmtree(HERE)
