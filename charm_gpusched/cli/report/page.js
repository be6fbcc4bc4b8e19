// Everything around the timeline: the figures, the legend and the two lists.

const SETBACKS_AT_ONCE = 50;
const FUNCTIONS_IN_LEGEND = 12;

function fillHeader() {
  const script = run.script.split("/").at(-1) || "Run";
  document.title = `${script} · ${run.run}`;
  byId("script").textContent = script;
  byId("script").title = run.script;
  byId("state").textContent = run.state;
  byId("state").classList.add(run.state);
  const started = new Date(run.started * 1000).toLocaleString([], {
    dateStyle: "medium",
    timeStyle: "long",
  });
  byId("subtitle").textContent = `Run ${run.run} · started ${started}`;
  byId("notes").append(...run.notes.map((note) => element("p", "", note)));
}

function fillFigures() {
  const { done, restored, failed, retries, queued, running } = run.tasks;
  const workers = run.lanes.filter((lane) => lane.isWorker);
  const busy = workers.reduce((sum, lane) => sum + lane.busy, 0) / (workers.length * wholeRun);
  const figures = [
    ["Duration", duration(run.seconds)],
    ["Tasks done", number(done)],
    restored > 0 && ["From a checkpoint", number(restored)],
    ["Failed", number(failed), failed ? "failed" : ""],
    ["Retries", number(retries)],
    queued + running > 0 && ["Unfinished", number(queued + running)],
    ["Workers", number(workers.length)],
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
  const states = new Set(lanes.flatMap((lane) => lane.outages.map((outage) => outage.state)));
  for (const name of functionNames.slice(0, FUNCTIONS_IN_LEGEND)) add(name, toneOfFunction(name));
  for (const outcome of outcomes) add(outcome, outcome);
  for (const state of states) add(state, state, "hatched");
  add("idle", "idle");
}

function taskButton(bar) {
  const button = element("button", "task", taskId(bar));
  button.title = "Show on the timeline";
  button.onclick = () => showBar(bar);
  return button;
}

function fillSlowest() {
  for (const bar of run.slowest) {
    const cells = [taskButton(bar), functionOf(bar), bar.place, duration(bar.end - bar.start)];
    byId("slowest").append(element("tr", "", ...cells.map((cell) => element("td", "", cell))));
  }
}

function showMoreSetbacks() {
  const list = byId("setbacks");
  const shown = list.childElementCount;
  for (const setback of run.setbacks.slice(shown, shown + SETBACKS_AT_ONCE)) {
    const { outcome, attempt, place, message, traceback } = setback;
    const summary = element(
      "summary",
      "",
      element("span", `badge ${outcome}`, outcome),
      taskButton(setback),
      element("span", "muted", [functionOf(setback), place].filter(Boolean).join(" on ")),
      message,
    );
    const heading = `Attempt ${attempt}, after ${duration(setback.end - setback.start)}`;
    const told = traceback.includes(message) ? "" : `: ${message}`;
    const body = element("pre", "", `${heading}${told}\n${traceback}`.trimEnd());
    list.append(element("details", "", summary, body));
  }
  const left = run.setbacks.length - list.childElementCount;
  byId("more").hidden = !left;
  byId("more").textContent = `Show more (${number(left)} left)`;
}

function fillSetbacks() {
  showMoreSetbacks();
  byId("more").onclick = showMoreSetbacks;
  if (run.setbacks.length) byId("setbacks").firstChild.open = true;
  else byId("setbacks").append(element("p", "muted", "No failure or retry was recorded."));
}

fillHeader();
fillFigures();
fillTimeline();
fillLegend();
fillSlowest();
fillSetbacks();
