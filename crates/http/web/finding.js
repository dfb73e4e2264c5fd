// The search for machines, and the ontology browser.

import { count, get, link, make, note, pairs, size, table } from "./parts.js";

/** @import { Json, View } from "./parts.js" */

const WORDS = "and or not is has gpus gpu gpu.memory gpu.capability cpu cores memory disk network network.bandwidth site name".split(" ");
const EXAMPLES = ["gpus >= 4 and gpu is Ampere+", "cpu has avx512f and memory >= 256GiB", "network is InfiniBand"];

/** A field that completes its last word. @param {string} view @param {string} text @param {string} label */
function searchBox(view, text, label) {
  const input = /** @type {HTMLInputElement} */ (make("input", { value: text, list: "completions", "aria-label": label, placeholder: label, autocomplete: "off", spellcheck: "false" }));
  const completions = make("datalist", { id: "completions" });
  const form = make("form", { role: "search" }, input, completions, make("button", {}, "Search"));
  input.addEventListener("input", async () => {
    const typed = input.value;
    const word = typed.match(/[\w.:]*$/)?.[0] ?? "";
    const found = word.length > 1 ? await get(`terms?text=${encodeURIComponent(word)}`).catch(() => null) : null;
    const all = [...(view === "search" ? WORDS : []), ...(found?.terms ?? []).map((/** @type {Json} */ entry) => entry.term)];
    const fitting = [...new Set(all)].filter((each) => word && each.toLowerCase().includes(word.toLowerCase())).slice(0, 12);
    if (typed === input.value) completions.replaceChildren(...fitting.map((each) => make("option", { value: typed.slice(0, -word.length) + each })));
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    location.hash = `${view}/${encodeURIComponent(input.value)}`;
  });
  return form;
}

/** @param {Json[]} all */
const parts = (all) => all.map((part) => `${part.count > 1 ? `${part.count} × ` : ""}${part.model}`).join(", ");

/** @param {Json[] | undefined} chains */
const why = (chains) =>
  chains && make("details", {}, make("summary", {}, "why"), ...chains.flatMap((chain) => [
    make("code", {}, chain.clause),
    make("ul", {}, ...chain.steps.map((/** @type {Json} */ step) => make("li", {}, step.says, " ", make("span", { class: "faint" }, `(${step.by})`)))),
  ]));

/** @type {View} */
export async function search(main, text, signal) {
  main.append(make("h1", {}, "Find machines"), searchBox("search", text, "What the machines must have"));
  main.append(make("p", { class: "chips faint" }, "Try", ...EXAMPLES.map((example) => link("search", example))));
  main.querySelector("input")?.focus();
  const found = await get(`machines?limit=100&why=${text !== ""}&where=${encodeURIComponent(text || "Machine")}`, signal);
  const shown = found.total > found.machines.length ? `, of which these are the best ${found.machines.length}` : "";
  main.append(
    make("p", { role: "status" }, `${count(found.total)} ${found.total === 1 ? "machine" : "machines"}${shown}.`),
    ...found.gaps.map((/** @type {string} */ gap) => make("p", { class: "error" }, `The answer is incomplete: ${gap}`)),
    ...found.unknown.map((/** @type {Json} */ open) => note(`${count(open.total)} more do not state what “${open.clause}” asks.`)),
    table(["Machine", "Site", "Cores", "Memory", "CPU", "GPUs", "Network", ""], found.machines, (machine) => [
      machine.name, link("calendar", machine.site), machine.cores, size(machine.memory), parts(machine.cpu), parts(machine.gpu), parts(machine.network), why(machine.why),
    ], found.explanation?.summary),
    table(["Nearest", "Site", "Falls short"], found.explanation?.nearest ?? [], (miss) => [
      miss.hosts, miss.site, miss.shortfalls.map((/** @type {Json} */ each) => `${each.clause}: ${each.detail}`).join("; "),
    ]),
  );
}

/** @param {string[]} terms */
const links = (terms) => terms.length > 0 && make("span", { class: "chips" }, ...terms.map((term) => link("ontology", term)));

/** @type {View} */
export async function ontology(main, text, signal) {
  main.append(make("h1", {}, "Ontology"), searchBox("ontology", text, "A term, a word, or SITE: for a site's own terms"));
  const { named, terms } = await get(`terms?text=${encodeURIComponent(text)}`, signal);
  if (!named) {
    main.append(table(["Term", "Kind", "Under", "Meaning"], terms, (entry) => [link("ontology", entry.term), entry.kind, links(entry.wider), entry.comment], "No term is called or mentions that."));
  }
  for (const entry of named ? terms : []) {
    main.append(make("h2", {}, entry.term), pairs({
      Meaning: entry.comment, Includes: entry.definitions.join("; "), Each: entry.facts.join("; "),
      Under: links(entry.wider), Above: links(entry.narrower), Succeeds: links(entry.earlier), "Followed by": links(entry.later),
      Find: entry.usage && link("search", entry.usage),
    }));
  }
}
