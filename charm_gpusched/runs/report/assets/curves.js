// The chart of one metric. The tasks that the table holds are in colour, and the others faint.
//
// The chosen line is drawn again on a layer of its own, so that a choice repaints no other line.

const MOST_LINES = 1000;
const MOST_THICK_LINES = 100; // Lines of one pixel are painted many times faster.
const LINE_COLOURS = 8;
const MARGIN = { top: 10, bottom: 38 };
const DIGIT_WIDTH = 7;
const CHART_REACH = 24;
const LARGEST_VALUE = 1e300; // Beyond it, the length of an axis may be infinite.
const FARTHEST_PIXEL = 1e5;
const OUTLIER_FACTOR = 30;

const curveTasks = [...new Set(run.curves.flatMap((curve) => Object.keys(curve.lines)))];
const lineTones = new Map(curveTasks.map((id, n) => [id, `var(--line${n % LINE_COLOURS})`]));
const chosenCurve = () => run.curves[byId("metric").selectedIndex];
let listedLines = [];
let lineOf = () => null;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const leastOf = (values) => values.reduce((a, b) => Math.min(a, b), values[0] ?? 1);
const greatestOf = (values) => values.reduce((a, b) => Math.max(a, b), values[0] ?? 1);

/** Makes an axis for `values`, with about `count` round ticks. `share` places a value on it. */
function axisFor(values, count, { isLog = false, isWhole = false }) {
  const flat = isLog ? Math.log10 : (value) => value;
  let [low, high] = [flat(leastOf(values)), flat(greatestOf(values))];
  if (high - low <= 1e-12 * Math.abs(high)) {
    const half = Math.abs(high) / 2 || 1;
    [low, high] = [low - half, high + half];
  }
  const roundTicks = (least, most, smallest) => {
    const step = Math.max(smallest, roundStep(most / count - least / count));
    const first = Math.ceil(least / step - 1e-9);
    const length = Math.floor(most / step + 1e-9) - first + 1;
    return Array.from({ length }, (_, n) => (first + n) * step);
  };
  let ticks = roundTicks(low, high, isLog || isWhole ? 1 : 0);
  if (isLog) ticks = ticks[1] === undefined ? roundTicks(10 ** low, 10 ** high, 0) : ticks.map((n) => 10 ** n);
  const label = (tick) => figure(tick, 14);
  const labelWidth = DIGIT_WIDTH * greatestOf(ticks.map((tick) => label(tick).length));
  return { ticks, label, labelWidth, share: (value) => (flat(value) - low) / (high - low) };
}

/**
 * Leaves out the trials that have diverged, which would flatten all others. Each trial is a list
 * of its values. None that stays within 1 is left out: it may be the only one that has learnt.
 */
function withoutOutliers(trials) {
  const sizes = trials.map((values) => (values.length ? greatestOf(values.map(Math.abs)) : 0));
  const sorted = sizes.filter(Boolean).sort((a, b) => a - b);
  const typical = sorted[(sorted.length - 1) >> 1] ?? 0;
  return trials.filter((_, n) => sizes[n] <= Math.max(1, OUTLIER_FACTOR * typical));
}

/** Draws a line, with a dot at its end and at each point that has no neighbour. */
function drawLine({ task, points }, className) {
  const at = ({ left, top }) => `${left.toFixed(1)} ${top.toFixed(1)}`;
  const path = points.map((point, n) => point && `${points[n - 1] ? "L" : "M"}${at(point)}`);
  const dots = points.filter((point, n) => point && !points[n + 1]);
  return shape(
    "g",
    { class: [className, ...outcomesOf(task)].join(" "), "data-task": task.id, style: `--tone: ${lineTones.get(task.id)}` },
    shape("path", { d: path.filter(Boolean).join("") }),
    ...dots.map(({ left, top }) => shape("circle", { cx: left, cy: top, r: 2.5 })),
  );
}

/** Draws axes for these values, and returns a function that gives a point's pixels. */
function drawAxes(xs, ys, isLog, xName) {
  const { clientWidth: width, clientHeight: height } = byId("chart");
  const x = axisFor(xs, Math.max(3, width / 90), { isWhole: xs.every(Number.isInteger) });
  const y = axisFor(ys, 7, { isLog });
  const from = Math.max(y.labelWidth + 10, x.labelWidth / 2);
  const [to, bottom] = [width - x.labelWidth / 2 - 4, height - MARGIN.bottom];
  const left = (value) => from + x.share(value) * (to - from);
  const top = (value) => bottom + y.share(value) * (MARGIN.top - bottom);
  const text = (x, y, anchor, words) => shape("text", { x, y, "text-anchor": anchor }, words);
  byId("axes").replaceChildren(
    ...y.ticks.flatMap((tick) => [
      shape("path", { class: "grid", d: `M${from} ${top(tick)}H${to}` }),
      text(from - 8, top(tick) + 4, "end", y.label(tick)),
    ]),
    ...x.ticks.map((tick) => text(left(tick), bottom + 18, "middle", x.label(tick))),
    text((from + to) / 2, height - 3, "middle", xName),
  );
  byId("chart").style.setProperty("--plot", `inset(0 0 ${MARGIN.bottom - 4}px ${from - 4}px)`);
  const near = (pixel) => Math.min(FARTHEST_PIXEL, Math.max(-FARTHEST_PIXEL, pixel));
  return (pair) => ({ pair, left: left(pair[0]), top: near(top(pair[1])) });
}

function drawCurves() {
  const curve = chosenCurve();
  if (!curve) return;
  const isLog = byId("logarithmic").checked;
  const having = listedTasks.filter((task) => curve.lines[task.id]);
  const isListed = new Set(having);
  const listed = having.slice(0, MOST_LINES);
  const others = allTasks.filter((task) => curve.lines[task.id] && !isListed.has(task));
  const faint = others.slice(0, MOST_LINES - listed.length);

  const canShow = ([, y]) => y !== null && Math.abs(y) < LARGEST_VALUE && (!isLog || y > 0);
  const lines = (listed.length ? listed : faint).map((task) => curve.lines[task.id]);
  const values = lines.map((line) => line.filter(canShow).map(([, y]) => y));
  const usual = withoutOutliers(values);
  const fitted = byId("fit-all").checked ? values : usual;
  const ends = (all) => (all.length ? [leastOf(all), greatestOf(all)] : []);
  const xs = lines.flatMap((line) => ends(line.map(([x]) => x)));
  const place = drawAxes(xs, fitted.flatMap(ends), isLog, curve.byStep ? "step" : "seconds since the first report");
  lineOf = (task) =>
    curve.lines[task?.id] && { task, points: curve.lines[task.id].map((pair) => canShow(pair) && place(pair)) };

  listedLines = listed.map(lineOf);
  byId("lines").classList.toggle("many", listed.length > MOST_THICK_LINES);
  byId("lines").replaceChildren(
    ...faint.map((task) => drawLine(lineOf(task), "faint")),
    ...listedLines.map((line) => drawLine(line, "curve")),
  );
  byId("y-name").textContent = curve.metric;
  byId("fit-all").parentElement.hidden = usual.length === values.length;
  byId("chart-note").textContent = [
    listed.length < having.length + others.length && `${number(listed.length)} of `,
    `${number(having.length + others.length)} ${having.length + others.length === 1 ? "trial" : "trials"}`,
    fitted.length < values.length && `; ${number(values.length - fitted.length)} off the chart`,
    lines.some((line, n) => line.length > values[n].length) &&
      `; gaps where a value is ${isLog ? "not above 0, or " : ""}not finite`,
  ].filter(Boolean).join("");
  drawChosenLine();
}

function drawChosenLine() {
  const line = lineOf(choice);
  byId("chosen-line").replaceChildren(...(line ? [drawLine(line, "picked")] : []));
  byId("lines").classList.toggle("dimmed", Boolean(line));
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
  for (const { task, points } of listedLines) {
    points.forEach((point, n) => {
      const next = points[n + 1] || point;
      if (!point || point.left > left + CHART_REACH || next.left < left - CHART_REACH) return;
      const found = distanceToPiece(left, top, point, next);
      if (found.distance < best.distance) best = { ...found, task };
    });
  }
  return best;
}

function describeLine(left, top) {
  const { task, pair } = nearestLine(left, top);
  if (!task) return [];
  const when = chosenCurve().byStep ? `at step ${figure(pair[0])}` : `after ${duration(pair[0])}`;
  return [titleOf(task), task.name, `${chosenCurve().metric}=${figure(pair[1])} ${when}`];
}

function stepThroughLines(direction) {
  const at = listedLines.findIndex(({ task }) => task === choice);
  choose(listedLines.at(at < 0 ? 0 : (at + direction) % listedLines.length)?.task);
}

function fillCurves() {
  byId("curves").hidden = !run.curves.length;
  byId("metric").append(...run.curves.map(({ metric }) => element("option", "", metric)));
  byId("metric").onchange = fillTable;
  byId("logarithmic").onchange = byId("fit-all").onchange = drawCurves;
  const chart = byId("chart");
  chart.onclick = (event) => choose(nearestLine(...pointIn(chart, event)).task);
  addTooltip(chart, describeLine);
  onKeys(chart, {
    ArrowLeft: () => stepThroughLines(-1),
    ArrowRight: () => stepThroughLines(1),
    Enter: () => enterDetails(),
  });
  new ResizeObserver(drawCurves).observe(chart);
  onChoice.push(drawChosenLine);
}
