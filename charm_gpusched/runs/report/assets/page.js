// Everything around the timeline: the figures, the legend and the lists.

const ENTRIES_AT_ONCE = 50;
const SLOWEST = 10;
const FUNCTIONS_IN_LEGEND = 12;
const outages = lanes.flatMap((lane) => lane.outages).sort((a, b) => a.start - b.start);

function fillHeader() {
  const name = run.name || run.script.split("/").at(-1) || "Run";
  document.title = `${name} · ${run.run}`;
  byId("title").append(name, " ", badge(run.ending ?? run.state));
  const started = new Date(run.started * 1000).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "long",
  });
  const commit = run.commit && `commit ${run.commit.replace(/(?<=^\w{10})\w+/, "")}`;
  const facts = [`Run ${run.run}`, `started ${started}`, run.name && run.script, run.directory && `in ${run.directory}`, commit];
  byId("subtitle").textContent = facts.filter(Boolean).join(" · ");
  byId("notes").append(...run.notes.map((note) => element("p", "", note)));
}

function mostAtOnce(workers) {
  const changes = workers.flatMap(({ since, until }) => [[since, 1], [Math.max(until, since + 1e-6), -1]]);
  changes.sort(([time, change], [otherTime, otherChange]) => time - otherTime || change - otherChange);
  let present = 0;
  return changes.reduce((most, [, change]) => Math.max(most, (present += change)), 0);
}

function fillFigures() {
  const { done, restored, failed, cancelled, retries, queued, running } = run.tasks;
  const workers = run.lanes.filter((lane) => lane.isWorker);
  const total = (secondsOfLane) => workers.reduce((sum, lane) => sum + secondsOfLane(lane), 0);
  const busy = total((lane) => lane.busy) / total(timeGranted);
  const figures = [
    ["Duration", duration(run.seconds)],
    ["Tasks done", number(done)],
    restored > 0 && ["From a checkpoint", number(restored)],
    ["Failed", number(failed), failed ? "failed" : ""],
    cancelled > 0 && ["Cancelled", number(cancelled)],
    ["Retries", number(retries)],
    queued + running > 0 && ["Unfinished", number(queued + running)],
    run.slurmJobs.length > 0 && ["SLURM jobs", number(run.slurmJobs.filter(({ job }) => job).length)],
    [run.slurmJobs.length ? "Workers at most" : "Workers", number(mostAtOnce(workers))],
    workers.length > 0 && ["Busy", percent(busy)],
  ];
  for (const [name, value, tone = ""] of figures.filter(Boolean)) {
    byId("figures").append(element("div", "", element("dt", "", name), element("dd", tone, value)));
  }
}

function fillLegend() {
  function add(label, tone, pattern = "") {
    const swatch = element("i", pattern);
    swatch.style.setProperty("--tone", `var(--${tone})`);
    byId("legend").append(element("li", "", swatch, label));
  }
  const specials = lanes.flatMap((lane) => lane.rows.flatMap((row) => Object.values(row.special)));
  const outcomes = new Set(specials.map((bar) => bar.outcome));
  outcomes.delete("done");
  const states = new Set(outages.map(({ state }) => state));
  for (const name of functionNames.slice(0, FUNCTIONS_IN_LEGEND)) add(name, toneOfFunction(name));
  for (const outcome of outcomes) add(outcome, outcome);
  for (const state of states) add(`GPU ${state}`, state, "hatched");
  add("idle", "idle");
}

/** Makes a button that chooses a task or an outage, and shows one piece of it on the timeline. */
function linkTo(subject, piece, text) {
  const link = button("task", text, (event) => {
    event.preventDefault(); // Inside a <summary>, the click would also fold the entry.
    enterDetails(subject);
    goTo(piece);
  });
  link.title = "Show on the timeline";
  return link;
}

const taskLink = (bar) => linkTo(taskOf(bar), bar, taskId(bar));

/** Builds the row of one attempt in a short list. `remark` is the cell before its duration. */
function attemptRow(bar, place, remark) {
  const task = taskOf(bar);
  return rowOf(task, [
    element("td", "id", taskLink(bar)),
    element("td", "text", clamped(task.name || functionOf(bar))),
    element("td", "", gpusOf({ place })),
    element("td", "", remark),
    element("td", "figure", duration(secondsOf(bar))),
  ]);
}

function fillUnfinished() {
  const attempts = run.setbacks.filter(({ outcome }) => outcome === "unfinished");
  const how = ["killed", "interrupted"].includes(run.ending) ? `was ${run.ending}` : run.ending;
  byId("unfinished-section").hidden = !attempts.length;
  byId("unfinished-title").textContent = `Running when ${how ? `the run ${how}` : "this was written"}`;
  showInPages(byId("unfinished"), byId("more-unfinished"), attempts, ENTRIES_AT_ONCE, (bar) =>
    attemptRow(bar, bar.place, clamped(progressOf(taskOf(bar)))),
  );
}

/** Lists the tasks with the longest attempts, each with how it ended in the end. */
function fillSlowest() {
  const longest = allTasks
    .filter((task) => task.last && task.count === 1)
    .map(({ bars }) => bars.reduce((one, other) => (secondsOf(other) > secondsOf(one) ? other : one)));
  for (const bar of sortedBy(longest, secondsOf, -1).slice(0, SLOWEST)) {
    const { bars, outcome } = taskOf(bar);
    byId("slowest").append(attemptRow(bar, placeOf(bar, bars), badge(outcome)));
  }
}

function fillOutages() {
  const listed = outages.filter(({ state }) => state !== "lost"); // Losses have their own list.
  byId("outages-section").hidden = !listed.length;
  showInPages(byId("outages"), byId("more-outages"), listed, ENTRIES_AT_ONCE, (outage) => {
    const { lane, state, start, end, reason } = outage;
    const length = end < run.seconds ? `for ${duration(end - start)}` : "until the end";
    const when = element("span", "muted", `at ${moment(start, 0.1)}, ${length}`);
    const words = [badge(state), linkTo(outage, outage, lane), when, element("div", "", reason)];
    return markedAs(outage, element("li", "", ...spaced(words)));
  });
}

function lossEntry({ start, message }) {
  const gpus = outages.filter(({ state, reason }) => state === "lost" && reason === message);
  const ranks = run.setbacks.filter((one) => one.outcome === "lost" && one.message === message);
  const attempts = [...new Map(ranks.map((one) => [taskId(one), one])).values()];
  const line = (name, links) => (links.length ? [element("div", "", name, ...spaced(links))] : []);
  return element(
    "li",
    "",
    ...spaced([badge("lost"), element("span", "muted", `at ${moment(start, 0.1)}`), message]),
    ...line("Out of service: ", gpus.map((outage) => linkTo(outage, outage, outage.lane))),
    ...line("Lost attempts: ", attempts.map(taskLink)),
  );
}

function fillLosses() {
  byId("losses-section").hidden = !run.losses.length;
  byId("losses").append(...run.losses.map(lossEntry));
}

function slurmJobRow({ job, asked, waited, waitedFor, held, left, workers, state, message }) {
  const timeLeft = left === null ? "" : `${duration(left)} left`;
  const cells = [
    element("td", "id", job ?? "none"),
    element("td", "figure", moment(asked, 1)),
    element("td", "figure", duration(waited)),
    element("td", "text", clamped(waitedFor)),
    element("td", "figure", held === null ? "" : duration(held)),
    element("td", "figure", number(workers)),
    element("td", "text", ...spaced([badge(state), timeLeft]), clamped(message)),
  ];
  return element("tr", "", ...cells);
}

function fillSlurmJobs() {
  byId("slurm-section").hidden = !run.slurmJobs.length;
  showInPages(byId("slurm-jobs"), byId("more-slurm-jobs"), run.slurmJobs, ENTRIES_AT_ONCE, slurmJobRow);
}

function setbackEntry(setback) {
  const where = `${functionOf(setback)} on ${setback.place}`;
  const words = [
    badge(setback.outcome),
    taskLink(setback),
    element("span", "trial", taskOf(setback).name),
    element("span", "muted", where),
    element("div", "message", setback.message),
  ];
  const summary = element("summary", "", ...spaced(words));
  return markedAs(taskOf(setback), element("details", "", summary, ...setbackTexts(setback)));
}

function fillSetbacks() {
  const setbacks = run.setbacks.filter(({ outcome }) => outcome !== "unfinished");
  showInPages(byId("setbacks"), byId("more"), setbacks, ENTRIES_AT_ONCE, setbackEntry);
  if (setbacks.length) byId("setbacks").firstChild.open = true;
  else byId("setbacks").append(element("p", "muted", "No failure or retry was recorded."));
}

fillHeader();
fillFigures();
fillDetails();
fillLosses();
fillUnfinished();
fillTimeline();
fillLegend();
fillSlurmJobs();
fillOutages();
fillCurves();
fillExtremes();
fillSlowest();
fillSetbacks();
byId("search").oninput = fillTable;
// After Back, a browser restores the controls only once the scripts have run, and fires no `input`.
addEventListener("pageshow", fillTable);
