// The timeline: a canvas for each lane, all showing the same stretch of time.

const JOB_COLOURS = 6;
const NARROWEST_VIEW = 1e-4;
const REACH = 3; // How many pixels from a bar the pointer still means it.
const wholeRun = Math.max(run.seconds, 0.001);
const view = { start: 0, seconds: wholeRun };
const functionNames = [...new Set(Object.values(run.functions))];
const toneOfFunction = (name) => `job${Math.max(0, functionNames.indexOf(name)) % JOB_COLOURS}`;
const toneOfJob = Object.fromEntries(
  Object.entries(run.functions).map(([job, name]) => [job, toneOfFunction(name)]),
);

function barAt(row, position) {
  return {
    start: row.starts[position],
    end: row.ends[position],
    job: row.jobs[position],
    item: row.items[position],
    outcome: "done",
    tasks: 1,
    ...row.special[position],
  };
}

/** The position of the first bar that ends at or after `time`. */
function firstEndingAfter(row, time) {
  let [low, high] = [0, row.ends.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (row.ends[middle] < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

class Lane {
  constructor(data, crowded) {
    Object.assign(this, data);
    this.height = crowded ? 18 : Math.min(96, Math.max(34, 11 * this.rows.length));
    this.rowHeight = this.height / Math.max(1, this.rows.length);
    this.canvas = element("canvas", "");
    this.canvas.style.height = `${this.height}px`;
    this.canvas.setAttribute("aria-label", `Tasks on ${this.id}`);
    const label = element("div", "label", element("b", "", this.id));
    label.append(element("small", "muted", this.name));
    label.title = `${this.id} ${this.name}`;
    const share = element("span", "", percent(this.busy / wholeRun));
    this.element = element("div", "lane", label, this.canvas, share);
  }

  x(time) {
    return ((time - view.start) / view.seconds) * this.width;
  }

  draw(width, colour) {
    this.width = width;
    this.canvas.width = Math.round(width * devicePixelRatio);
    this.canvas.height = Math.round(this.height * devicePixelRatio);
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    for (const outage of this.outages) this.drawOutage(pen, outage, colour);
    this.rows.forEach((row, level) => this.drawSuccesses(pen, row, level, colour));
    // Last and never too thin to see: one failure must show among a hundred thousand tasks.
    this.rows.forEach((row, level) => {
      for (const [position, { outcome }] of Object.entries(row.special)) {
        if (outcome !== "done") this.drawBar(pen, row, position, level, colour(outcome));
      }
    });
  }

  drawOutage(pen, outage, colour) {
    const left = Math.max(this.x(outage.start), 0);
    const right = Math.min(this.x(outage.end), this.width);
    if (right < left) return;
    pen.save();
    pen.beginPath();
    pen.rect(left, 0, Math.max(right - left, 2), this.height);
    pen.clip();
    pen.beginPath();
    for (let x = left; x < right + this.height; x += 7) {
      pen.moveTo(x, 0);
      pen.lineTo(x - this.height, this.height);
    }
    pen.strokeStyle = colour(outage.state);
    pen.stroke();
    pen.restore();
  }

  /** Bars too thin to draw shade each pixel by how much of its time they fill. */
  drawSuccesses(pen, row, level, colour) {
    const filled = new Float32Array(this.width);
    const jobs = new Array(this.width);
    const viewEnd = view.start + view.seconds;
    for (let at = firstEndingAfter(row, view.start); row.starts[at] <= viewEnd; at++) {
      if (row.special[at] && row.special[at].outcome !== "done") continue;
      const left = this.x(row.starts[at]);
      const right = this.x(row.ends[at]);
      if (right - left >= 3) {
        this.drawBar(pen, row, at, level, colour(toneOfJob[row.jobs[at]] ?? "job0"));
        continue;
      }
      for (let x = Math.max(0, Math.floor(left)); x <= right && x < this.width; x++) {
        filled[x] += Math.min(right, x + 1) - Math.max(left, x);
        jobs[x] = row.jobs[at];
      }
    }
    jobs.forEach((job, x) => {
      pen.globalAlpha = Math.min(1, 0.2 + 0.8 * filled[x]);
      pen.fillStyle = colour(toneOfJob[job] ?? "job0");
      pen.fillRect(x, level * this.rowHeight, 1, this.barHeight());
    });
    pen.globalAlpha = 1;
  }

  barHeight() {
    return this.rowHeight - (this.rows.length > 1 && this.rowHeight > 4 ? 1 : 0);
  }

  drawBar(pen, row, position, level, fill) {
    const left = Math.max(this.x(row.starts[position]), -10);
    const right = Math.min(this.x(row.ends[position]), this.width + 10);
    if (right < left) return;
    const top = level * this.rowHeight;
    pen.fillStyle = fill;
    pen.fillRect(left, top, Math.max(right - left - 1, 2), this.barHeight());
    if (right - left < 24 || this.rowHeight < 14) return;
    const bar = barAt(row, position);
    const label = bar.tasks > 1 ? `×${bar.tasks}` : taskId(bar);
    const indent = Math.max(left, 0) + 4;
    if (indent + pen.measureText(label).width + 3 < right) {
      pen.fillStyle = "#fff";
      pen.fillText(label, indent, top + this.rowHeight / 2);
    }
  }

  /** Lines of text about what lies under a point of the canvas. */
  describe(x, y) {
    const perPixel = view.seconds / this.width;
    const time = view.start + x * perPixel;
    const row = this.rows[Math.floor(y / this.rowHeight)];
    const bar = row && nearestBar(row, time, REACH * perPixel);
    if (bar) return describeBar(bar, this.id, perPixel);
    const outage = this.outages.find(({ start, end }) => start <= time && time <= end);
    if (outage) {
      const length = duration(outage.end - outage.start);
      return [`${this.id} ${outage.state} for ${length}`, outage.reason];
    }
    let [from, until] = [0, wholeRun];
    for (const other of this.rows) {
      const next = firstEndingAfter(other, time);
      from = Math.max(from, other.ends[next - 1] ?? 0);
      until = Math.min(until, other.starts[next] ?? wholeRun);
    }
    for (const { start, end } of this.outages) {
      if (end < time) from = Math.max(from, end);
      else until = Math.min(until, start);
    }
    return until < time ? [] : [`${this.id} idle for ${duration(until - from)}`];
  }
}

/** The bar that the pointer means. A failure wins, since it is drawn over its neighbours. */
function nearestBar(row, time, reach) {
  let [best, bestDistance] = [null, Infinity];
  for (let at = firstEndingAfter(row, time - reach); row.starts[at] <= time + reach; at++) {
    const isSetback = row.special[at]?.setback != null;
    const distance = isSetback ? -1 : Math.max(row.starts[at] - time, time - row.ends[at], 0);
    if (distance < bestDistance) [best, bestDistance] = [at, distance];
  }
  return best === null ? null : barAt(row, best);
}

function describeBar(bar, place, step) {
  const what = bar.tasks > 1 ? `${number(bar.tasks)} tasks from` : "Task";
  const took = duration(bar.end - bar.start);
  return [
    `${what} ${taskId(bar)} · ${functionOf(bar)}`,
    `${bar.outcome} after ${took} on ${place}, began at ${moment(bar.start, step)}`,
    run.setbacks[bar.setback]?.message.slice(0, 400),
  ];
}

const lanes = run.lanes.map((lane) => new Lane(lane, run.lanes.length > 16));

function drawTicks(width) {
  const wanted = (view.seconds * 110) / width;
  const decade = 10 ** Math.floor(Math.log10(wanted));
  const clock = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
  const steps = wanted > 10 ? clock : [1, 2, 5, 10].map((factor) => factor * decade);
  const step = steps.find((one) => one >= wanted) ?? 86400 * Math.ceil(wanted / 86400);
  const ticks = [];
  for (let n = Math.ceil(view.start / step); n * step < view.start + view.seconds * 0.96; n++) {
    ticks.push(element("span", "", moment(n * step, step)));
    ticks.at(-1).style.left = percentOfView(n * step);
  }
  byId("ticks").replaceChildren(...ticks);
}

const percentOfView = (time) => `${(100 * (time - view.start)) / view.seconds}%`;

function draw() {
  const style = getComputedStyle(document.documentElement);
  const known = {};
  const colour = (tone) => (known[tone] ??= style.getPropertyValue(`--${tone}`));
  const width = Math.max(1, byId("ticks").clientWidth);
  drawTicks(width);
  for (const lane of lanes) lane.draw(width, colour);
}

let frame;
function show(start, seconds) {
  view.seconds = Math.min(wholeRun, Math.max(NARROWEST_VIEW, seconds));
  view.start = Math.min(wholeRun - view.seconds, Math.max(0, start));
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(draw);
}

/** Zoom so that the time at `anchor`, a share of the width, stays where it is. */
function zoom(factor, anchor = 0.5) {
  const seconds = Math.max(NARROWEST_VIEW, view.seconds / factor);
  show(view.start + anchor * (view.seconds - seconds), seconds);
}

function showBar(bar) {
  const seconds = Math.max(NARROWEST_VIEW, 3 * (bar.end - bar.start));
  show((bar.start + bar.end - seconds) / 2, seconds);
  byId("timeline").scrollIntoView({ block: "nearest" });
}

function showTooltip(lines, event) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", "", line)));
  tooltip.hidden = !lines.length;
  tooltip.style.left = "0";
  const left = Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20);
  const top = Math.min(event.clientY + 18, innerHeight - tooltip.offsetHeight - 4);
  Object.assign(tooltip.style, { left: `${left}px`, top: `${top}px` });
}

function listen(lane) {
  const { canvas } = lane;
  const pan = (pixels) => show(view.start + (pixels / lane.width) * view.seconds, view.seconds);
  let lastX;
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = (event) => {
    const dragging = canvas.hasPointerCapture(event.pointerId);
    if (dragging) pan((lastX ?? event.clientX) - event.clientX);
    lastX = event.clientX;
    showTooltip(dragging ? [] : lane.describe(event.offsetX, event.offsetY), event);
  };
  canvas.onpointerleave = (event) => {
    lastX = undefined;
    showTooltip([], event);
  };
  canvas.ondblclick = (event) => zoom(3, event.offsetX / lane.width);
  canvas.onwheel = (event) => {
    if (event.ctrlKey || event.metaKey) zoom(1.004 ** -event.deltaY, event.offsetX / lane.width);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
    else return;
    event.preventDefault();
  };
}

function fillTimeline() {
  byId("timeline").classList.toggle("crowded", lanes.length > 16);
  byId("timeline").append(...lanes.map((lane) => lane.element));
  lanes.forEach(listen);
  byId("zoom-in").onclick = () => zoom(2);
  byId("zoom-out").onclick = () => zoom(0.5);
  byId("zoom-reset").onclick = () => show(0, wholeRun);
  new ResizeObserver(draw).observe(byId("ticks"));
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  draw();
}
