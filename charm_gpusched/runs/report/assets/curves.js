// The chart of one metric, with a line for each task that the table holds.

const MOST_LINES = 500;
const LINE_COLOURS = 8;
const MARGIN = { left: 58, right: 14, top: 10, bottom: 38 };
const CHART_REACH = 24;
const LARGEST_VALUE = 1e300; // Beyond it, the length of an axis may be infinite.

const curveTasks = [...new Set(run.curves.flatMap((curve) => Object.keys(curve.lines)))];
const lineTones = new Map(curveTasks.map((id, n) => [id, `var(--line${n % LINE_COLOURS})`]));
const chosenCurve = () => run.curves[byId("metric").selectedIndex];
let drawnLines = [];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Maps `values` onto the pixels from `from` to `to`, and has about `count` round ticks. */
function axisFor(values, from, to, count, { isLog = false, isWhole = false }) {
  const flat = isLog ? Math.log10 : (value) => value;
  let low = flat(values.reduce((a, b) => Math.min(a, b), values[0] ?? 1));
  let high = flat(values.reduce((a, b) => Math.max(a, b), values[0] ?? 1));
  if (high - low <= 1e-12 * Math.abs(high)) {
    const half = Math.abs(high) / 2 || 1;
    [low, high] = [low - half, high + half];
  }
  const roundTicks = (least, most, smallest) => {
    const step = Math.max(smallest, roundStep(most / count - least / count));
    const first = Math.ceil(least / step - 1e-9);
    const length = Math.floor(most / step + 1e-9) - first + 1;
    return Array.from({ length }, (_, n) => Number(((first + n) * step).toPrecision(14)));
  };
  let ticks = roundTicks(low, high, isLog || isWhole ? 1 : 0);
  if (isLog) ticks = ticks[1] === undefined ? roundTicks(10 ** low, 10 ** high, 0) : ticks.map((n) => 10 ** n);
  return { ticks, pixel: (value) => from + ((flat(value) - low) / (high - low)) * (to - from) };
}

function drawAxes(x, y, width, height, xName) {
  const bottom = height - MARGIN.bottom;
  const text = (left, top, anchor, words) =>
    shape("text", { x: left, y: top, "text-anchor": anchor }, words);
  return [
    ...y.ticks.flatMap((tick) => [
      shape("path", { class: "grid", d: `M${MARGIN.left} ${y.pixel(tick)}H${width - MARGIN.right}` }),
      text(MARGIN.left - 8, y.pixel(tick) + 4, "end", figure(tick)),
    ]),
    ...x.ticks.map((tick) => text(x.pixel(tick), bottom + 18, "middle", figure(tick))),
    text((MARGIN.left + width) / 2, height - 3, "middle", xName),
  ];
}

/** Draws a line, with a dot at its end and at each point that has no neighbour. */
function drawLine({ task, points }) {
  const at = ({ left, top }) => `${left.toFixed(1)} ${top.toFixed(1)}`;
  const path = points.map((point, n) => point && `${points[n - 1] ? "L" : "M"}${at(point)}`);
  const dots = points.filter((point, n) => point && !points[n + 1]);
  return shape(
    "g",
    { class: "curve", "data-task": task.id, style: `--tone: ${lineTones.get(task.id)}` },
    shape("path", { d: path.filter(Boolean).join("") }),
    ...dots.map(({ left, top }) => shape("circle", { cx: left, cy: top, r: 2.5 })),
  );
}

function drawCurves() {
  const curve = chosenCurve();
  if (!curve) return;
  const isLog = byId("logarithmic").checked;
  const { clientWidth: width, clientHeight: height } = byId("chart");
  const having = listedTasks.filter((task) => curve.lines[task.id]);
  const tasks = having.slice(0, MOST_LINES);
  if (having.indexOf(choice) >= MOST_LINES) tasks[MOST_LINES - 1] = choice;
  const canShow = ([, y]) => y !== null && Math.abs(y) < LARGEST_VALUE && (!isLog || y > 0);
  const all = tasks.flatMap((task) => curve.lines[task.id]);
  const [xs, ys] = [all.map(([x]) => x), all.filter(canShow).map(([, y]) => y)];
  const isWhole = xs.every(Number.isInteger);
  const x = axisFor(xs, MARGIN.left, width - MARGIN.right, Math.max(3, width / 90), { isWhole });
  const y = axisFor(ys, height - MARGIN.bottom, MARGIN.top, 7, { isLog });
  const place = (pair) => canShow(pair) && { pair, left: x.pixel(pair[0]), top: y.pixel(pair[1]) };
  drawnLines = tasks.map((task) => ({ task, points: curve.lines[task.id].map(place) }));

  const xName = curve.byStep ? "step" : "seconds since the first report";
  const chosenLast = drawnLines.toSorted((a, b) => (a.task === choice) - (b.task === choice));
  byId("chart").replaceChildren(...drawAxes(x, y, width, height, xName), ...chosenLast.map(drawLine));
  if (tasks.includes(choice)) byId("chart").lastChild.classList.add("chosen");
  byId("chart-note").textContent = [
    having.length > MOST_LINES
      ? `The table's first ${MOST_LINES} of ${number(having.length)} trials`
      : `${number(having.length)} ${having.length === 1 ? "trial" : "trials"}`,
    all.length > ys.length && `gaps where a value is ${isLog ? "not above 0, or " : ""}not finite`,
  ].filter(Boolean).join(", with ");
  refreshTooltip();
}

/** Returns the distance from a point to the straight segment between two others. */
function distanceToPiece(left, top, from, to) {
  const [across, down] = [to.left - from.left, to.top - from.top];
  const along = ((left - from.left) * across + (top - from.top) * down) / (across ** 2 + down ** 2);
  const share = Math.min(1, Math.max(0, along || 0));
  const distance = Math.hypot(from.left + share * across - left, from.top + share * down - top);
  return { distance, pair: (share < 0.5 ? from : to).pair };
}

function nearestLine(left, top) {
  let best = { distance: CHART_REACH };
  for (const { task, points } of drawnLines) {
    points.forEach((point, n) => {
      const found = point && distanceToPiece(left, top, point, points[n + 1] || point);
      if (found && found.distance < best.distance) best = { ...found, task };
    });
  }
  return best;
}

function describeLine(left, top) {
  const { task, pair } = nearestLine(left, top);
  if (!task) return [];
  const when = chosenCurve().byStep ? `at step ${figure(pair[0])}` : `after ${duration(pair[0])}`;
  return [titleOf(task), task.label, `${chosenCurve().metric}=${figure(pair[1])} ${when}`];
}

function stepThroughLines(direction) {
  const at = drawnLines.findIndex(({ task }) => task === choice);
  choose(drawnLines.at(at < 0 ? 0 : (at + direction) % drawnLines.length)?.task);
}

function fillCurves() {
  byId("curves").hidden = !run.curves.length;
  byId("metric").append(...run.curves.map(({ metric }) => element("option", "", metric)));
  byId("metric").onchange = fillTable;
  byId("logarithmic").onchange = drawCurves;
  const chart = byId("chart");
  chart.onclick = (event) => choose(nearestLine(...pointIn(chart, event)).task);
  addTooltip(chart, describeLine);
  onKeys(chart, {
    ArrowLeft: () => stepThroughLines(-1),
    ArrowRight: () => stepThroughLines(1),
    Enter: () => enterDetails(),
  });
  new ResizeObserver(drawCurves).observe(chart);
  onChoice.push(drawCurves);
}
