// The table of all tasks, which can be sorted and searched.

const ROWS_AT_ONCE = 25;
const METRIC_COLUMNS = 6;
const IDS_IN_A_JOB = 2 ** 32;

const allTasks = [...tasksById.values()];
const metricNames = [...new Set(allTasks.flatMap((task) => [...task.metrics.keys()]))];
const collator = new Intl.Collator("en", { numeric: true });
const order = { key: "task", direction: 1 };
let listedTasks = [];

/** Lists the columns. Each is sorted by its value, and shows `cell(task)` or else that value. */
function tableColumns() {
  const some = (has) => allTasks.some(has);
  const shownMetrics = metricNames.filter(
    (name, position) => position < METRIC_COLUMNS || name === chosenCurve()?.metric,
  );
  const seconds = ({ last }) => last.end - last.start;
  return [
    { key: "task", name: "Task", kind: "id", cell: taskCell, value: ({ last }) => last.job * IDS_IN_A_JOB + last.item },
    some((task) => task.label) && { key: "label", name: "Label", kind: "text", value: (task) => task.label },
    functionNames.length > 1 && { key: "function", name: "Function", value: ({ last }) => functionOf(last) },
    { key: "gpu", name: "GPU", cell: gpusOf, value: (task) => task.place },
    { key: "outcome", name: "Outcome", cell: ({ last }) => badge(last.outcome), value: ({ last }) => last.outcome },
    { key: "took", name: "Took", kind: "figure", cell: (task) => duration(seconds(task)), value: seconds },
    some((task) => task.step !== null) && { key: "step", name: "Step", kind: "figure named", value: (task) => task.step },
    ...shownMetrics.map((name) => ({
      key: `metric ${name}`,
      name,
      kind: "figure named",
      value: (task) => task.metrics.get(name),
    })),
  ].filter(Boolean);
}

function taskCell(task) {
  const cell = button("task", task.id, () => enterDetails(task));
  if (task.last.tasks > 1) cell.append(` ×${number(task.last.tasks)}`);
  if (lineTones.has(task.id)) cell.style.setProperty("--dot", lineTones.get(task.id));
  cell.classList.toggle("dotted", lineTones.has(task.id));
  return cell;
}

/** Sorts numbers first, then texts such as `nan`, then empty cells, in either direction. */
function sortedBy(tasks, { value }, direction) {
  const kindOf = (one) => (typeof one === "number" ? 0 : (one ?? "") === "" ? 2 : 1);
  const compare = (a, b) => (kindOf(a) ? collator.compare(a, b) : a - b);
  return tasks
    .map((task) => [value(task), task])
    .sort(([a], [b]) => kindOf(a) - kindOf(b) || (a === b ? 0 : direction * compare(a, b)))
    .map(([, task]) => task);
}

/** A task matches if each word is its id, or occurs in its row or in one of its errors. */
function matching(tasks, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (task) => {
    const row = [task.label, functionOf(task.last), task.place, task.last.outcome, progressOf(task)];
    return [...row, ...setbacksOf(task).map(({ message }) => message)].join(" ");
  };
  return tasks.filter((task) =>
    words.every((word) => word === task.id || (task.text ??= textOf(task).toLowerCase()).includes(word)),
  );
}

function headerCell({ key, name, kind = "" }) {
  const cell = element("th", kind);
  cell.append(
    button("", name, () => {
      Object.assign(order, { key, direction: order.key === key ? -order.direction : 1 });
      fillTable();
      byId("columns").querySelector("[aria-sort] button").focus();
    }),
  );
  if (order.key === key) cell.ariaSort = order.direction > 0 ? "ascending" : "descending";
  return cell;
}

function tableRow(task, columns) {
  const cells = columns.map(({ name, kind = "", value, cell }) => {
    const made = element("td", kind, cell ? cell(task) : figure(value(task)));
    made.dataset.name = name;
    made.classList.toggle("empty", !made.textContent.trim());
    return made;
  });
  const row = markedAs(task, element("tr", "", ...cells));
  row.onclick = () => choose(task);
  return row;
}

function fillTable() {
  const columns = tableColumns();
  if (!columns.some(({ key }) => key === order.key)) Object.assign(order, { key: "task", direction: 1 });
  const column = columns.find(({ key }) => key === order.key);
  listedTasks = sortedBy(matching(allTasks, byId("search").value), column, order.direction);
  byId("columns").replaceChildren(...columns.map(headerCell));
  const toRow = (task) => tableRow(task, columns);
  showInPages(byId("tasks"), byId("more-tasks"), listedTasks, ROWS_AT_ONCE, toRow);
  byId("found").textContent = `${number(listedTasks.length)} of ${number(allTasks.length)}`;
  drawCurves();
}
