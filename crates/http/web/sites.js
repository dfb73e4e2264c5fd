// The sites: their links, their calendars and their prices.

import { count, gantt, get, link, live, make, moment, note, state, table } from "./parts.js";

/** @import { Json, View } from "./parts.js" */

const MAX_DRAWN = 48;
const STANDINGS = { running: "", backfilled: ": started early, in a gap", reserved: ": its start is promised", next: ": planned, but another job may go first" };

/** Sites lie on a ring, and the networks that join them on a smaller one. @param {Json[]} sites @param {Json[]} links */
function picture(sites, links) {
  const names = sites.map((site) => site.name);
  const hubs = [...new Set(links.flatMap((each) => [each.from, each.to]))].filter((name) => !names.includes(name) && links.some((each) => each.to === name)).slice(0, MAX_DRAWN);
  const ring = (/** @type {string[]} */ all, /** @type {number} */ scale) =>
    all.map((name, index) => {
      const angle = (2 * Math.PI * index) / all.length - Math.PI / 2;
      return /** @type {const} */ ([name, { x: 550 + 400 * scale * Math.cos(angle), y: 195 + 150 * scale * Math.sin(angle) }]);
    });
  const places = new Map([...ring(names, 1), ...ring(hubs, hubs.length > 1 ? 0.5 : 0)]);
  const lines = links.flatMap((each) => {
    const [from, to] = [places.get(each.from), places.get(each.to)];
    const label = [each.bandwidth && `${count(each.bandwidth / 1e9)} Gbit/s`, each.latency && `${count(each.latency * 1e3)} ms`].filter(Boolean).join(", ");
    if (!from || !to) return [];
    return [
      make("line", { class: "link", x1: from.x, y1: from.y, x2: to.x, y2: to.y, "stroke-width": 1 + Math.log10(1 + (each.bandwidth ?? 0) / 1e9) }, make("title", {}, label)),
      links.length <= 16 && make("text", { class: "faint", x: (from.x + to.x) / 2, y: (from.y + to.y) / 2 - 6, "text-anchor": "middle" }, label),
    ];
  });
  const most = Math.max(1, ...sites.map((site) => site.cores ?? 0));
  const dots = [...places].flatMap(([name, { x, y }]) => {
    const site = sites.find((each) => each.name === name);
    const r = site ? 8 + 18 * Math.sqrt((site.cores ?? 0) / most) : 4;
    return [make("circle", { class: site?.state ?? "", cx: x, cy: y, r }, make("title", {}, name)), site && make("text", { x, y: y + r + 15, "text-anchor": "middle" }, name)];
  });
  return make("div", { class: "card" }, make("svg", { viewBox: "0 0 1100 400", role: "img", "aria-label": "The sites and their links" }, ...lines, ...dots));
}

/** @param {number | null} used @param {number | null} all */
const share = (used, all) => all ? make("span", {}, make("meter", { value: used ?? 0, max: all }), `${count(used)} of ${count(all)}`) : "";

/** @type {View} */
export async function sites(main, _, signal) {
  main.append(make("h1", {}, "Sites"));
  const { links } = await get("links", signal);
  await live(main, "sites", signal, (reply) => [
    picture(reply.sites.toSorted((/** @type {Json} */ a, /** @type {Json} */ b) => b.cores - a.cores).slice(0, MAX_DRAWN), links),
    table(["Site", "State", "Machines", "Cores in use", "GPUs in use", "Running", "Queued", "Takes your jobs"], reply.sites, (site) => [
      link("calendar", site.name), state(site.paused ? "paused" : site.state), count(site.described), share(site.cores_used, site.cores), share(site.gpus_used, site.gpus),
      count(site.running), count(site.queued), site.takes_your_jobs ? "yes" : "no",
    ]),
  ]);
}

/** @type {View} */
export async function calendar(main, chosen, signal) {
  const { name, members } = await get("info", signal);
  const site = chosen || name;
  main.append(make("h1", {}, `Calendar of ${site}`), make("p", { class: "chips" }, ...members.map((/** @type {string} */ member) => link("calendar", member))));
  await live(main, `sites/${encodeURIComponent(site)}/calendar`, signal, ({ bookings, now, queued, complete }) => {
    const bars = bookings.slice(0, 1000).map((/** @type {Json} */ each) => ({
      row: each.machine, start: Date.parse(each.start), end: Date.parse(each.end), tone: each.state,
      label: `${each.job ?? "another's job"}, ${each.state}`, hint: `${each.job ?? "Another's job"}: ${each.cores} cores, ${each.gpus} GPUs`,
    }));
    return [
      bars.length > 0 && gantt(bars, Date.parse(now)),
      make("p", { class: "chips" }, ...Object.entries(STANDINGS).map(([name, meaning]) => make("span", {}, state(name), make("span", { class: "faint" }, meaning)))),
      note(`A bar lasts until its job's time limit. ${count(queued)} queued.`, (!complete || bars.length < bookings.length) && " Not all bookings are drawn."),
      table(["Machine", "Job", "State", "Cores", "GPUs", "From", "Until"], bookings, (each) => [
        each.machine, each.job && link("jobs", each.job), state(each.state), each.cores, each.gpus, moment(each.start), moment(each.end),
      ], "Nothing runs or is reserved there."),
    ];
  });
}

/** @type {View} */
export async function prices(main, _, signal) {
  main.append(make("h1", {}, "Prices"), note("In credits for an hour."));
  await live(main, "sites", signal, (reply) => {
    const lists = reply.sites.filter((/** @type {Json} */ site) => site.prices).flatMap((/** @type {Json} */ { name, prices }) =>
      [prices, ...prices.classes].map((each) => ({ name, level: prices.dynamic ? `${count(Math.round(prices.level * 100) / 100)} × the list` : "fixed", each })));
    return [table(["Site", "Machines", "Core", "GiB", "GPU", "Now"], lists, ({ name, level, each }) => [name, each.where ?? "all", count(each.core), count(each.memory), count(each.gpu), level])];
  });
  await live(main, "ledger", signal, (ledger) => [
    make("h2", {}, "Balances"),
    table(["With", "Earned", "Spent", "Balance", "Limit"], ledger.sites, (each) => [each.site, count(each.earned.credits), count(each.spent.credits), count(each.balance), count(each.limit)], "There are none."),
    make("h2", {}, "Use"),
    table(["User", "At", "Core hours", "GPU hours", "Credits"], ledger.users, (each) => [each.user, each.provider, count(each.core_seconds / 3600), count(each.gpu_seconds / 3600), count(each.credits)], "Nothing has run yet."),
  ]);
}
