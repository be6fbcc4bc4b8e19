// Tasks' values, and their names, which say what differs between them.
//
// A task's `values` are its parameters, its result and its last metrics, under the names that
// `read_results` gives them: `item.lr`, `result.score`, `metric.loss`.

const LONGEST_WHOLE_LABEL = 70;

/** The tasks that have a label or values, in a list for each function, as only those compare. */
const sweeps = [...Map.groupBy(allTasks.filter((task) => task.label || task.values.size), functionOf).values()];

/** Returns the names of the values of one `kind` that any of `tasks` has. */
function namesIn(tasks, kind) {
  const names = new Set();
  for (const task of tasks) for (const name of task.values.keys()) names.add(name);
  return [...names].filter((name) => name === kind || name.startsWith(`${kind}.`));
}

const allNames = Object.fromEntries(["item", "result", "metric"].map((kind) => [kind, namesIn(allTasks, kind)]));
const knownNames = new Set(Object.values(allNames).flat());

/** Drops `item.` or `metric.` from a name, unless a parameter and a metric would then look alike. */
function shortName(name) {
  const short = name.replace(/^(item|metric)\./, "");
  return knownNames.has(`item.${short}`) && knownNames.has(`metric.${short}`) ? name : short;
}

/** Formats those of the named values that a task has, as `lr=0.1, width=64`. */
const listValues = ({ values }, names, format = figure) =>
  names
    .filter((name) => values.has(name))
    .map((name) => `${shortName(name)}=${format(values.get(name))}`)
    .join(", ");

function progressOf(task) {
  const step = task.step === undefined ? "" : `step=${figure(task.step)}`;
  return [step, listValues(task, allNames.metric)].filter(Boolean).join(", ");
}

/** Shortens long labels, such as commands, to their options that not all of them have. */
function whatDiffers(labels) {
  // An option stays with its value, as in `--lr 0.1` or `'lr': 0.1`.
  const partsOf = (label) => label.match(/(?:-\S+ (?!-)|\S+: )?\S+/g) ?? [];
  const isLong = (label) => label.length > LONGEST_WHOLE_LABEL;
  const long = labels.filter(isLong).map(partsOf);
  const shared = new Set(long[0]?.filter((part) => long.every((parts) => parts.includes(part))));
  return labels.map((label) => {
    if (!isLong(label)) return label;
    const short = partsOf(label).map((part) => (shared.has(part) ? "…" : part)).join(" ").replace(/…( …)+/g, "…");
    return short === "…" ? label : short;
  });
}

/** Names each task of a function by the parameters that differ, or else by its label. Returns those parameters. */
function nameTasks(sweep) {
  whatDiffers(sweep.map((task) => task.label)).forEach((name, n) => (sweep[n].name = name));
  const parameters = namesIn(sweep, "item");
  const tasks = sweep.filter((task) => parameters.some((name) => task.values.has(name)));
  const swept = parameters.filter((name) => tasks.some((task) => task.values.get(name) !== tasks[0].values.get(name)));
  const names = tasks.map((task) => listValues(task, swept));
  // The labels stay if they tell more tasks apart than the parameters do.
  if (swept.length && new Set(names).size >= new Set(tasks.map((task) => task.label)).size) {
    tasks.forEach((task, n) => Object.assign(task, { name: names[n], hasColumns: true }));
  }
  return swept;
}

const sweptNames = [...new Set(sweeps.flatMap(nameTasks))];
