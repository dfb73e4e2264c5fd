// Signs in, and shows the view that the address names.

import { ontology, search } from "./finding.js";
import { jobs, workflows } from "./jobs.js";
import { complaint, get } from "./parts.js";
import { calendar, prices, sites } from "./sites.js";

const views = new Map(Object.entries({ search, sites, ontology, calendar, jobs, workflows, prices }));
const main = /** @type {HTMLElement} */ (document.querySelector("main"));
let leaving = new AbortController();

async function show() {
  if (location.hash.startsWith("#token=")) {
    sessionStorage.setItem("token", location.hash.slice("#token=".length));
    history.replaceState(null, "", "#search");
  }
  const [wanted, subject = ""] = location.hash.slice(1).split("/");
  const name = views.has(wanted) ? wanted : "search";
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.getAttribute("href") === `#${name}` ? "page" : null;
  const view = document.createElement("div");
  main.replaceChildren(view);
  main.focus();
  try {
    const site = /** @type {HTMLElement} */ (document.getElementById("site"));
    site.textContent ||= `at ${(await get("info", signal)).name}`;
    await views.get(name)?.(view, decodeURIComponent(subject), signal);
  } catch (error) {
    view.append(complaint(error));
  }
}

addEventListener("hashchange", show);
show();
