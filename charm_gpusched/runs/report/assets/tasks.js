// The run's tasks, gathered from their attempts and records, and the one that the reader has chosen.

const NO_VALUES = new Map();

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

/** Names the lanes of one attempt, which are several for a group or a task with several GPUs. */
function placeOf(attempt, bars) {
  const beside = bars.filter((bar) => bar === attempt || (bar.start < attempt.end && attempt.start < bar.end));
  return [...new Set(beside.map((bar) => bar.lane))].sort().join(", ");
}

/** Builds a task. One that never ran here, such as a restored one, has no bars and no `last`. */
function taskFrom(id, bars) {
  const last = bars.sort((a, b) => a.start - b.start).at(-1);
  const [job, item] = id.split(".").map(Number);
  const count = last?.tasks ?? 1;
  const { values, ...recorded } = (count === 1 && run.trials[id]) || {};
  return {
    id,
    job,
    item,
    count,
    bars,
    last,
    label: "",
    name: "",
    outcome: "done",
    seconds: last && secondsOf(last),
    place: placeOf(last, bars),
    values: values ? new Map(Object.entries(values)) : NO_VALUES,
    ...recorded,
  };
}

function gatherTasks() {
  const barsById = new Map(Object.keys(run.trials).map((id) => [id, []]));
  for (const bar of run.lanes.flatMap(barsOf)) {
    const id = taskId(bar);
    if (barsById.has(id)) barsById.get(id).push(bar);
    else barsById.set(id, [bar]);
  }
  return [...barsById].map(([id, bars]) => taskFrom(id, bars));
}

for (const lane of run.lanes) for (const outage of lane.outages) outage.lane = lane.id;
const allTasks = gatherTasks().sort((a, b) => a.job - b.job || a.item - b.item);
const tasksById = new Map(allTasks.map((task) => [task.id, task]));
const taskOf = (bar) => tasksById.get(taskId(bar));

/** Returns a task's unsuccessful attempts, each once even if it has a bar on several GPUs. */
const setbacksOf = ({ bars }) => [...new Set(bars.flatMap((bar) => run.setbacks[bar.setback] ?? []))];

/** Returns a task's outcome, and for a restored one also whether it had been stopped. */
const outcomesOf = (task) => (task.wasStopped ? [task.outcome, "stopped"] : [task.outcome]);
const badgesOf = (task) => element("span", "", ...spaced(outcomesOf(task).map(badge)));

const titleOf = (task) =>
  `${task.count > 1 ? `${number(task.count)} tasks from` : "Task"} ${task.id} · ${functionOf(task)}`;

const describeOutage = ({ lane, state, start, end }) =>
  `${lane} ${state} for ${duration(end - start)}`;

/** The chosen task or outage, or null. Each part of the page marks it. */
let choice = null;
const onChoice = [];

function choose(chosen) {
  choice = chosen ?? null;
  for (const mark of onChoice) mark();
}
