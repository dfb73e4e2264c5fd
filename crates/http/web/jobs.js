// Jobs and workflows.

import { complaint, count, gantt, link, live, make, moment, pairs, request, size, state, table } from "./parts.js";

/** @import { Json, View } from "./parts.js" */

const MAX_LOG = 200_000;

/** @param {string} path @param {Json} subject */
function cancel(path, subject) {
  const button = make("button", {}, "Cancel");
  button.addEventListener("click", () => {
    if (confirm(`Cancel ${subject.id}?`)) request(`${path}/cancel`, { method: "POST" }).catch((error) => button.after(complaint(error)));
  });
  return ["queued", "running"].includes(subject.state) && button;
}

/** As it would be typed. @param {Json} job */
const command = (job) => job.command.map((/** @type {string} */ word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");

/** @param {Record<string, number>} tasks By their state. */
const counts = (tasks) => Object.entries(tasks).filter(([name, some]) => some && name !== "total").map(([name, some]) => `${count(some)} ${name}`).join(", ");

/** @param {number} number @param {string} noun */
const counted = (number, noun) => number && `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {Json} job */
const resources = (job) =>
  [job.machines > 1 && `${job.machines} machines`, counted(job.cores, "core"), size(job.memory), counted(job.gpus, "GPU")].filter(Boolean).join(", ");

/** What a terminal would leave of it: no colours, and of a line that was written over only the last. @param {string} output */
const settled = (output) =>
  // eslint-disable-next-line no-control-regex
  output.replace(/\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))/g, "").split("\n").map((line) => line.split("\r").findLast(Boolean) ?? "").join("\n");

/** @type {View} */
export async function jobs(main, id, signal) {
  main.append(make("h1", {}, id ? `Job ${id}` : "Jobs"));
  if (!id) {
    return void await live(main, "jobs", signal, (reply) => [
      table(["Job", "State", "Site", "Command", "Size", "Submitted", "Cost", "Note"], reply.jobs.reverse(), (job) => [
        link("jobs", job.id), state(job.state), job.site, make("code", {}, command(job).replace(/^(.{120}).+/s, "$1…")), resources(job), moment(job.submitted),
        job.cost > 0 && count(job.cost), job.reason ?? (job.tasks && counts(job.tasks)),
      ], "There are none. `gridlore submit` queues one."),
    ]);
  }
  const path = `jobs/${encodeURIComponent(id)}`;
  const exists = await live(main, path, signal, (job) => [
    pairs({
      State: state(job.state), Reason: job.reason, Command: make("code", {}, command(job)), Tasks: job.tasks && counts(job.tasks),
      Asks: job.where, Size: resources(job), "Time limit": counted(job.time_limit / 60, "minute"), User: job.user,
      Where: job.site && [job.machine, job.site].filter(Boolean).join(" at "), Submitted: moment(job.submitted), "Expected start": moment(job.expected_start),
      Started: moment(job.started), Ended: moment(job.ended), "Exit status": job.exit_code, Credits: count(job.cost),
    }),
    cancel(path, job),
  ]);
  if (!exists) return;
  const log = make("pre", { class: "card", tabindex: 0, role: "log", "aria-label": "Output" });
  main.append(make("h2", {}, "Output"), log);
  const reader = (await request(`${path}/logs?follow=true`, { signal })).body?.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader?.read().catch((cause) => Promise.reject(new Error("The output broke off. Reload to try again.", { cause })));
  for (let output = "", part = await next(); part && !part.done; part = await next()) {
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
    output = (output + part.value).slice(-MAX_LOG);
    log.textContent = settled(output);
    if (follows) log.scrollTop = log.scrollHeight;
  }
}

/** @type {View} */
export async function workflows(main, id, signal) {
  main.append(make("h1", {}, id ? `Workflow ${id}` : "Workflows"));
  if (!id) {
    return void await live(main, "workflows", signal, (reply) => [
      table(["Workflow", "Name", "State", "Tasks", "Started"], reply.workflows.reverse(), (each) => [
        link("workflows", each.id), each.name, state(each.state), counts(each.counts), moment(each.submitted),
      ], "There are none. `gridlore workflow run` starts one."),
    ]);
  }
  const path = `workflows/${encodeURIComponent(id)}`;
  await live(main, path, signal, (workflow) => {
    const bars = workflow.tasks.filter((/** @type {Json} */ task) => task.started && task.site).slice(-2000).map((/** @type {Json} */ task) => ({
      row: task.site, start: Date.parse(task.started), end: task.ended ? Date.parse(task.ended) : Date.now(), tone: task.state, label: task.name, hint: task.name,
    }));
    return [
      pairs({ State: state(workflow.state), Reason: workflow.reason, Name: workflow.name, Tasks: counts(workflow.counts), "Expected end": moment(workflow.expected_end), Credits: count(workflow.cost) }),
      cancel(path, workflow),
      bars.length > 0 && gantt(bars),
      table(["Task", "State", "Site", "Job", "Note"], workflow.tasks, (task) => [task.name, state(task.state), task.site, task.job && link("jobs", task.job), task.reason]),
    ];
  });
}
