"""Uses the web page in Chromium. The arguments are its address, a name full of markup, and a gate.

With GRIDLORE_SCREENSHOTS set to a folder, it leaves a picture of every view there.
"""

import os
import pathlib
import re
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

url, markup, gate = sys.argv[1:]
origin = url.split("/#")[0]
expect.set_options(timeout=30_000)
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"),
        args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
    )
    page = browser.new_context(viewport={"width": 1200, "height": 720}).new_page()
    faults: list[str] = []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("request", lambda sent: None if origin in sent.url else faults.append(sent.url))
    main = page.locator("main")

    def shows(name: str, text: str) -> None:
        expect(main).to_contain_text(text)
        assert main.locator("img, script, b").count() == 0 and not faults, faults
        for scheme in ("light", "dark") if "GRIDLORE_SCREENSHOTS" in os.environ else ():
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=f"{os.environ['GRIDLORE_SCREENSHOTS']}/{name}-{scheme}.png")

    def visit(name: str) -> None:
        page.get_by_role("link", name=name, exact=True).first.press("Enter")

    page.goto(origin)
    expect(main).to_contain_text("not signed in")
    page.goto(url)
    expect(main).to_contain_text(markup)
    assert "token" not in page.url
    page.keyboard.type("gpus >= 2 and gpu is Amp")
    expect(main.locator("option[value$='is Ampere']")).to_have_count(1)
    page.keyboard.type("ere+\n")
    expect(page).to_have_url(f"{origin}/#search/gpus%20%3E%3D%202%20and%20gpu%20is%20Ampere%2B")
    main.get_by_text("why").first.press("Enter")
    shows("search", "common ontology")
    page.goto(f"{origin}/#search/gpus >= 99")
    shows("nothing", "gpus >= 99: ")
    page.goto(f"{origin}/#ontology/Ampere")
    shows("ontology", "A100")
    page.goto(f"{origin}/#ontology/odd:Big")
    shows("term", markup)
    visit("Sites")
    shows("sites", "Gbit/s")
    visit("odd")
    for state in ("running", "backfilled", "reserved"):
        expect(main.locator(f"rect.{state}")).to_have_count(1)
    shows("calendar", markup)
    visit("Workflows")
    visit("odd-w1")
    shows("workflow", markup)
    visit("Prices")
    shows("prices", "Balances")
    visit("Jobs")
    shows("jobs", markup)
    expect(page).to_have_title("Jobs · gridlore")
    visit("odd-4")
    expect(main.get_by_role("log")).to_have_text(f"{markup}\n")
    pathlib.Path(gate).touch()
    expect(main.get_by_role("log")).to_have_text(f"{markup}\nlater\n")
    shows("job", "succeeded")

    second = page.context.new_page()
    second.goto(f"{origin}/#jobs/odd-99")
    expect(second.get_by_role("alert")).to_have_text(re.compile("odd-99"))
    second.goto(f"{origin}/#search/50%")
    expect(second.get_by_label("What the machines must have")).to_have_value("50%")
