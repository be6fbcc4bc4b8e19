// The table of all tasks, which can be sorted and searched, and the extremes of its results.

const ROWS_AT_ONCE = 25;
const RESULT_COLUMNS = 20;
const METRIC_COLUMNS = 6;
const EXTREMES_AT_ONCE = 6;
const IDS_IN_A_JOB = 2 ** 32;
const SUCCESSES = ["done", "stopped", "restored"];

const collator = new Intl.Collator("en", { numeric: true });
const order = { key: "task", direction: 1 };
let listedTasks = [];

/** Lists the columns. Each is sorted by its value, and shows `cell(task)` or else that value. */
function tableColumns() {
  const ofValue = (kind) => (key) => ({ key, name: shortName(key), kind, value: (task) => task.values.get(key) });
  const inUse = [order.key, `metric.${chosenCurve()?.metric}`];
  const first = (count, names) => names.filter((name, n) => n < count || inUse.includes(name));
  const measures = [...first(RESULT_COLUMNS, allNames.result), ...first(METRIC_COLUMNS, allNames.metric)];
  const label = (task) => (task.hasColumns ? undefined : task.name || undefined);
  return [
    { key: "task", name: "Task", kind: "id", cell: taskCell, value: ({ job, item }) => job * IDS_IN_A_JOB + item },
    { key: "outcome", name: "Outcome", cell: badgesOf, value: (task) => task.outcome },
    functionNames.length > 1 && { key: "function", name: "Function", value: functionOf },
    { key: "label", name: "Label", kind: "text", value: label },
    ...sweptNames.map(ofValue("figure named")),
    ...measures.map(ofValue("figure named measured")),
    { key: "step", name: "Step", kind: "figure named", value: (task) => task.step },
    { key: "took", name: "Took", kind: "figure", cell: (task) => duration(task.seconds), value: (task) => task.seconds },
    { key: "gpu", name: "GPU", cell: gpusOf, value: (task) => task.place || undefined },
    { key: "memory", name: "Peak memory", kind: "figure", cell: (task) => gibibytes(task.memory), value: (task) => task.memory },
  ].filter((column) => column && allTasks.some((task) => column.value(task) !== undefined));
}

function taskCell(task) {
  const cell = button("task", task.id, () => enterDetails(task));
  if (task.count > 1) cell.append(` ×${number(task.count)}`);
  cell.style.setProperty("--dot", lineTones.get(task.id) ?? "none");
  cell.classList.toggle("dotted", lineTones.size > 0);
  return cell;
}

/** Sorts numbers first, then texts such as `nan`, then empty cells, in either direction. */
function sortedBy(tasks, value, direction) {
  const kindOf = (one) => (typeof one === "number" ? 0 : (one ?? "") === "" ? 2 : 1);
  const compare = (a, b) => (kindOf(a) ? collator.compare(a, b) : a - b);
  return tasks
    .map((task) => [value(task), task])
    .sort(([a], [b]) => kindOf(a) - kindOf(b) || (a === b ? 0 : direction * compare(a, b)))
    .map(([, task]) => task);
}

function sortTable(key, direction) {
  Object.assign(order, { key, direction });
  fillTable();
}

function headerCell({ key, name, kind = "" }) {
  const sort = button("", clamped(breakable(name)), () => {
    sortTable(key, order.key === key ? -order.direction : 1);
    byId("columns").querySelector("[aria-sort] button").focus();
  });
  const cell = element("th", kind, sort);
  if (order.key === key) cell.ariaSort = order.direction > 0 ? "ascending" : "descending";
  return cell;
}

function tableRow(task, columns) {
  const cells = columns.map(({ name, kind = "", value, cell }) => {
    if (value(task) === undefined) return element("td", `${kind} empty`);
    const made = element("td", kind, cell ? cell(task) : clamped(figure(value(task))));
    made.dataset.name = name;
    return made;
  });
  return rowOf(task, cells);
}

function fillTable() {
  const columns = tableColumns();
  const column = columns.find(({ key }) => key === order.key);
  listedTasks = sortedBy(matching(byId("search").value), column?.value, order.direction);
  byId("columns").replaceChildren(...columns.map(headerCell));
  const toRow = (task) => tableRow(task, columns);
  showInPages(byId("tasks"), byId("more-tasks"), listedTasks, ROWS_AT_ONCE, toRow);
  byId("found").textContent = `${number(listedTasks.length)} of ${number(allTasks.length)}`;
  drawCurves();
}

/** Builds the row with a measure's lowest and highest task. Only the reader knows which is best. */
function extremesRow(tasks, name) {
  const value = (task) => task.values.get(name);
  const measured = tasks.filter((task) => SUCCESSES.includes(task.outcome) && typeof value(task) === "number");
  if (measured.every((task) => value(task) === value(measured[0]))) return [];
  const cells = [["Lowest", 1], ["Highest", -1]].map(([word, direction]) => {
    const task = measured.reduce((one, other) => (direction * (value(other) - value(one)) < 0 ? other : one));
    const link = button("task", figure(value(task)), () => {
      sortTable(name, direction);
      enterDetails(task);
    });
    link.title = `Show task ${task.id}, and sort the table`;
    const cell = element("td", "named", element("div", "extreme", link, " ", clamped(task.name || `Task ${task.id}`)));
    cell.dataset.name = word;
    return markedAs(task, cell);
  });
  const title = functionNames.length > 1 ? `${functionOf(tasks[0])}: ${shortName(name)}` : shortName(name);
  return element("tr", "", element("td", "text", clamped(breakable(title))), ...cells);
}

function fillExtremes() {
  const rows = sweeps.flatMap((tasks) =>
    [...namesIn(tasks, "result"), ...namesIn(tasks, "metric")].flatMap((name) => extremesRow(tasks, name)),
  );
  byId("extremes-section").hidden = !rows.length;
  showInPages(byId("extremes"), byId("more-extremes"), rows, EXTREMES_AT_ONCE, (row) => row);
}
