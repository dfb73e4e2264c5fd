// What the views are made of. Text from the federation only ever becomes text nodes.

/** @typedef {any} Json A reply of the API, as /openapi.json describes it. */
/** @typedef {Node | string | number | null | undefined | false} Child */
/** @typedef {(main: HTMLElement, subject: string, signal: AbortSignal) => Promise<void>} View */

const SVG = ["svg", "g", "line", "circle", "rect", "text", "title"];

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {Child[]} children
 */
export function make(tag, attributes = {}, ...children) {
  const element = SVG.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  for (const child of children) if (child || child === 0) element.append(child instanceof Node ? child : String(child));
  return element;
}

/** @param {string} path @param {RequestInit} options */
export async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const reply = await fetch(`api/v1/${path}`, { ...options, headers }).catch((cause) => {
    throw new Error("The site's peer does not answer. `gridlore doctor` says why.", { cause });
  });
  if (reply.status === 401) throw new Error("You are not signed in. Run `gridlore web` to open this page.");
  if (!reply.ok) throw new Error(reply.status === 414 ? "That is too long." : (await reply.json()).error);
  return reply;
}

/** @param {string} path @param {AbortSignal} [signal] @returns {Promise<Json>} */
export const get = async (path, signal) => (await request(path, { signal })).json();

/** @param {unknown} error */
export const complaint = (error) => make("p", { class: "error", role: "alert" }, error instanceof Error ? error.message : String(error));

/**
 * Draws a reply now, and again whenever it changes, keeping the keyboard's place. Tells whether the first came.
 * @param {Element} parent @param {string} path @param {AbortSignal} signal @param {(reply: Json) => Child[]} draw
 */
export async function live(parent, path, signal, draw) {
  const box = parent.appendChild(make("div"));
  let shown = "";
  const refresh = async () => {
    const began = performance.now();
    try {
      const text = await (await request(path, { signal })).text();
      if (text !== shown) {
        const key = (/** @type {Element} */ stop) => `${stop.closest("tr")?.firstChild?.textContent} ${stop.outerHTML}`;
        const place = document.activeElement && box.contains(document.activeElement) && key(document.activeElement);
        box.replaceChildren(make("div", {}, ...draw(JSON.parse(text))));
        if (place) /** @type {HTMLElement | undefined} */ ([...box.querySelectorAll("a, button")].find((stop) => key(stop) === place))?.focus();
      }
      shown = text;
    } catch (error) {
      box.replaceChildren(complaint(error));
      shown = "";
    }
    if (!signal.aborted) setTimeout(refresh, 2000 + 10 * (performance.now() - began));
  };
  await refresh();
  return shown !== "";
}

/** @param {string} view @param {string} subject @param {Child} label */
export const link = (view, subject, label = subject) => make("a", { href: `#${view}/${encodeURIComponent(subject)}` }, label);

/** @param {Child[]} children */
export const note = (...children) => make("p", { class: "faint" }, ...children);

/** @param {string} name */
export const state = (name) => make("span", { class: `state ${name}` }, name);

const MAX_ROWS = 300;

/** @param {string[]} headings @param {Json[]} items @param {(item: Json) => Child[]} row @param {string} ifEmpty */
export function table(headings, items, row, ifEmpty = "") {
  if (items.length === 0) return note(ifEmpty);
  const rows = items.slice(0, MAX_ROWS).map((item) => make("tr", {}, ...row(item).map((cell) => make("td", {}, cell))));
  const head = make("tr", {}, ...headings.map((heading) => make("th", { scope: "col" }, heading)));
  const rest = items.length > MAX_ROWS && note(`And ${count(items.length - MAX_ROWS)} more.`);
  return make("div", {}, make("div", { class: "card" }, make("table", {}, head, ...rows)), rest);
}

/** @param {Record<string, Child>} facts */
export const pairs = (facts) =>
  make("dl", { class: "card" }, ...Object.entries(facts).flatMap(([label, value]) => (value || value === 0 ? [make("dt", {}, label), make("dd", {}, value)] : [])));

/** @param {number | null} number */
export const count = (number) => number?.toLocaleString("en", { maximumFractionDigits: Math.abs(number) < 1 ? 4 : 2 }) ?? "";

/** @param {number | null} bytes */
export const size = (bytes) => (!bytes ? "" : bytes < 2 ** 30 ? `${count(Math.round(bytes / 2 ** 20))} MiB` : `${count(Math.round((bytes / 2 ** 30) * 10) / 10)} GiB`);

/** @param {string | number | null} instant */
export const moment = (instant) => (instant ? new Date(instant).toLocaleString([], { dateStyle: "short", timeStyle: "medium" }) : "");

/** @typedef {{row: string, start: number, end: number, tone: string, label: string, hint: string}} Bar */

/** Bars of one row that overlap in time get lanes of their own. @param {Bar[]} bars @param {number} [now] */
export function gantt(bars, now) {
  const first = Math.min(now ?? Infinity, ...bars.map((bar) => bar.start));
  const length = Math.max(first + 1, ...bars.map((bar) => bar.end)) - first;
  const x = (/** @type {number} */ time) => 130 + (900 * (time - first)) / length;
  const shapes = [];
  let top = 12;
  for (const [row, own] of [...Map.groupBy(bars, (bar) => bar.row)].sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }))) {
    /** @type {number[]} */
    const lanes = [];
    for (const bar of own.sort((a, b) => a.start - b.start)) {
      const free = lanes.findIndex((end) => end <= bar.start);
      const lane = free < 0 ? lanes.length : free;
      const [y, width] = [top + 26 * lane, Math.max(2, x(bar.end) - x(bar.start))];
      lanes[lane] = bar.end;
      shapes.push(make("rect", { class: bar.tone, x: x(bar.start), y, width, height: 22, rx: 4 }, make("title", {}, bar.hint)));
      if (width > 7 * bar.label.length + 10) shapes.push(make("text", { x: x(bar.start) + 6, y: y + 15 }, bar.label));
    }
    shapes.push(make("text", { x: 120, y: top + 15, "text-anchor": "end" }, row.slice(0, 18)));
    top += 26 * lanes.length + 10;
  }
  const axis = [0, 1, 2, 3, 4].map((quarter) => first + (length * quarter) / 4).flatMap((time) => [
    make("line", { x1: x(time), x2: x(time), y1: 6, y2: top }),
    make("text", { class: "faint", x: x(time), y: top + 16, "text-anchor": "middle" }, moment(time)),
  ]);
  const mark = now !== undefined && make("line", { class: "now", x1: x(now), x2: x(now), y1: 2, y2: top });
  return make("div", { class: "card" }, make("svg", { viewBox: `0 0 1100 ${top + 28}`, role: "img", "aria-label": "Gantt chart" }, ...axis, ...shapes, mark));
}
