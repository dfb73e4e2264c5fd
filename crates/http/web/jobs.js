// Jobs and workflows.

import { complaint, count, gantt, link, live, make, moment, pairs, request, state, table } from "./parts.js";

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

/** @type {View} */
export async function jobs(main, id, signal) {
  main.append(make("h1", {}, id ? `Job ${id}` : "Jobs"));
  if (!id) {
    return live(main, "jobs", signal, (reply) => [
      table(["Job", "State", "Site", "Command", "Cost", "Reason"], reply.jobs.reverse(), (job) => [
        link("jobs", job.id), state(job.state), job.site, make("code", {}, job.command.join(" ").slice(0, 120)), job.cost > 0 && count(job.cost), job.reason,
      ], "There are none. `gridlore submit` queues one."),
    ]);
  }
  const path = `jobs/${encodeURIComponent(id)}`;
  await live(main, path, signal, (job) => [
    pairs({
      State: state(job.state), Reason: job.reason, Command: make("code", {}, job.command.join(" ")), Asks: job.where, User: job.user,
      Where: job.site && [job.machine, job.site].filter(Boolean).join(" at "), "Expected start": moment(job.expected_start), "Exit status": job.exit_code, Credits: count(job.cost),
    }),
    cancel(path, job),
  ]);
  const log = make("pre", { class: "card", tabindex: 0, role: "log", "aria-label": "Output" });
  main.append(make("h2", {}, "Output"), log);
  const reader = (await request(`${path}/logs?follow=true`, { signal })).body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let part = await reader?.read(); part && !part.done; part = await reader?.read()) {
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
    log.textContent = (log.textContent + part.value).slice(-MAX_LOG);
    if (follows) log.scrollTop = log.scrollHeight;
  }
}

/** @param {Json} workflow */
const counts = (workflow) => Object.entries(workflow.counts).map(([name, tasks]) => `${count(tasks)} ${name}`).join(", ");

/** @type {View} */
export async function workflows(main, id, signal) {
  main.append(make("h1", {}, id ? `Workflow ${id}` : "Workflows"));
  if (!id) {
    return live(main, "workflows", signal, (reply) => [
      table(["Workflow", "Name", "State", "Tasks", "Started"], reply.workflows.reverse(), (each) => [
        link("workflows", each.id), each.name, state(each.state), counts(each), moment(each.submitted),
      ], "There are none. `gridlore workflow run` starts one."),
    ]);
  }
  const path = `workflows/${encodeURIComponent(id)}`;
  await live(main, path, signal, (workflow) => {
    const bars = workflow.tasks.filter((/** @type {Json} */ task) => task.started && task.site).slice(-2000).map((/** @type {Json} */ task) => ({
      row: task.site, start: Date.parse(task.started), end: task.ended ? Date.parse(task.ended) : Date.now(), tone: task.state, label: task.name, hint: task.name,
    }));
    return [
      pairs({ State: state(workflow.state), Reason: workflow.reason, Name: workflow.name, Tasks: counts(workflow), "Expected end": moment(workflow.expected_end), Credits: count(workflow.cost) }),
      cancel(path, workflow),
      bars.length > 0 && gantt(bars),
      table(["Task", "State", "Site", "Job", "Note"], workflow.tasks, (task) => [task.name, state(task.state), task.site, task.job && link("jobs", task.job), task.reason]),
    ];
  });
}
