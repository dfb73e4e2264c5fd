// Signs in, and shows the view that the address names.

import { ontology, search } from "./finding.js";
import { jobs, workflows } from "./jobs.js";
import { complaint, get } from "./parts.js";
import { calendar, prices, sites } from "./sites.js";

const views = new Map(Object.entries({ search, sites, ontology, calendar, jobs, workflows, prices }));
const main = /** @type {HTMLElement} */ (document.querySelector("main"));
let leaving = new AbortController();

/** An address that was typed may hold a bare `%`. @param {string} text */
const decoded = (text) => new URLSearchParams(`text=${text.replace(/[+&]/g, encodeURIComponent)}`).get("text") ?? "";

async function show() {
  if (location.hash.startsWith("#token=")) {
    localStorage.setItem("token", location.hash.slice("#token=".length));
    history.replaceState(null, "", "#search");
  }
  const [wanted, subject = ""] = location.hash.slice(1).split(/\/(.*)/);
  const name = views.has(wanted) ? wanted : "search";
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.getAttribute("href") === `#${name}` ? "page" : null;
  const view = document.createElement("div");
  main.replaceChildren(view);
  main.focus();
  try {
    const site = /** @type {HTMLElement} */ (document.getElementById("site"));
    document.title = `${document.querySelector("nav [aria-current]")?.textContent} · gridlore`;
    site.textContent ||= `at ${(await get("info", signal)).name}`;
    await views.get(name)?.(view, decoded(subject), signal);
  } catch (error) {
    view.append(complaint(error));
  }
}

addEventListener("hashchange", show);
show();
