// The run's tasks, gathered from their attempts, and the one that the reader has chosen.

const DECIDING_FIRST = ["unfinished", "cancelled", "failed", "done"];
const NO_TRIAL = { label: "", step: null, metrics: [] };
const NO_METRICS = new Map();

function barAt(lane, level, position) {
  const row = lane.rows[level];
  return {
    start: row.starts[position],
    end: row.ends[position],
    job: row.jobs[position],
    item: row.items[position],
    lane: lane.id,
    level,
    outcome: "done",
    tasks: 1,
    ...row.special[position],
  };
}

const barsOf = (lane) =>
  lane.rows.flatMap((row, level) => row.starts.map((_, at) => barAt(lane, level, at)));

/** Picks the attempt that says how a task ended. A group's ranks may have ended differently. */
function decidingBar(bars) {
  const last = bars.reduce((one, other) => (other.start >= one.start ? other : one));
  const isOver = (bar) => bar.outcome === "done" || bar.end <= last.start;
  if (last.outcome === "done" && bars.every(isOver)) return last;
  const found = DECIDING_FIRST.map((outcome) => bars.findLast((bar) => bar.outcome === outcome));
  return found.find(Boolean) ?? last;
}

function taskFrom(id, bars) {
  const last = bars.length > 1 ? decidingBar(bars.sort((a, b) => a.start - b.start)) : bars[0];
  const beside = bars.filter((bar) => bar === last || (bar.start < last.end && last.start < bar.end));
  const { label, step, metrics } = (last.tasks === 1 && run.trials[id]) || NO_TRIAL;
  return {
    id,
    bars,
    last,
    label,
    step,
    metrics: metrics.length ? new Map(metrics) : NO_METRICS,
    place: [...new Set(beside.map((bar) => bar.lane))].sort().join(", "),
  };
}

function gatherTasks() {
  const byTask = new Map();
  for (const bar of run.lanes.flatMap(barsOf)) {
    const id = taskId(bar);
    if (byTask.has(id)) byTask.get(id).push(bar);
    else byTask.set(id, [bar]);
  }
  for (const [id, bars] of byTask) byTask.set(id, taskFrom(id, bars));
  return byTask;
}

for (const lane of run.lanes) for (const outage of lane.outages) outage.lane = lane.id;
const tasksById = gatherTasks();
const taskOf = (bar) => tasksById.get(taskId(bar));

/** Returns a task's unsuccessful attempts, each once even if it has a bar on several GPUs. */
const setbacksOf = ({ bars }) => [...new Set(bars.flatMap((bar) => run.setbacks[bar.setback] ?? []))];

function titleOf({ id, last }) {
  const what = last.tasks > 1 ? `${number(last.tasks)} tasks from` : "Task";
  return `${what} ${id} · ${functionOf(last)}`;
}

function progressOf({ step, metrics }) {
  const pairs = [...(step === null ? [] : [["step", step]]), ...metrics];
  return pairs.map(([name, value]) => `${name}=${figure(value)}`).join(", ");
}

const describeOutage = ({ lane, state, start, end }) =>
  `${lane} ${state} for ${duration(end - start)}`;

/** The chosen task or outage, or null. Each part of the page marks it. */
let choice = null;
const onChoice = [];

function choose(chosen) {
  choice = chosen ?? null;
  for (const mark of onChoice) mark();
}
