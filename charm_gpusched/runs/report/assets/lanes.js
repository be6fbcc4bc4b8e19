// Draws one lane of the timeline, and finds what lies where in it. All lanes show the same `view`.

const JOB_COLOURS = 6;
const NARROWEST_VIEW = 1e-4;
const REACH = 3; // Pixels by which the pointer may miss a bar and still pick it.
const wholeRun = Math.max(run.seconds, 0.001);
const view = { start: 0, seconds: wholeRun };
const functionNames = [...new Set(Object.values(run.functions))];
const toneOfFunction = (name) => `job${Math.max(0, functionNames.indexOf(name)) % JOB_COLOURS}`;
const toneOfJob = Object.fromEntries(
  Object.entries(run.functions).map(([job, name]) => [job, toneOfFunction(name)]),
);

/** A GPU is the pool's for the whole run, unless a SLURM job of its own has brought it. */
const timeGranted = (lane) => Math.max(lane.until - lane.since, 0.001);

/** Returns the position of the first bar that ends at or after `time`. */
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
    this.canvas.setAttribute("aria-label", `Tasks on ${this.id}. The arrow keys choose one.`);
    this.canvas.setAttribute("role", "application");
    const label = element("div", "label", element("b", "", this.id));
    label.append(element("small", "muted", this.name));
    label.title = `${this.id} ${this.name}`;
    const share = element("span", "share", percent(this.busy / timeGranted(this)));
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
    this.drawAbsence(pen, colour);
    for (const outage of this.outages) this.drawOutage(pen, outage, colour);
    this.rows.forEach((row, level) => this.drawSuccesses(pen, row, level, colour));
    // Failures are drawn last and never too thin, so that one shows among 100,000 tasks.
    this.rows.forEach((row, level) => {
      for (const [position, { outcome }] of Object.entries(row.special)) {
        if (outcome !== "done") this.drawBar(pen, row, position, level, colour(outcome));
      }
    });
    this.drawChoice(pen, colour);
  }

  /** Blanks the lane before and after its SLURM job, so that this does not look like idle time. */
  drawAbsence(pen, colour) {
    const clamp = (time) => Math.min(Math.max(this.x(time), 0), this.width);
    pen.fillStyle = colour("card");
    if (this.since > 0) pen.fillRect(0, 0, clamp(this.since), this.height);
    if (this.until < run.seconds) pen.fillRect(clamp(this.until), 0, this.width, this.height);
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

  /** Draws bars that are thinner than a pixel, as a shade for how much of its time they fill. */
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
    const left = Math.max(Math.floor(this.x(row.starts[position])), -10);
    const right = Math.min(Math.floor(this.x(row.ends[position])), this.width + 10);
    if (right < 0 || left > this.width) return;
    const top = level * this.rowHeight;
    pen.fillStyle = fill;
    pen.fillRect(Math.min(left, this.width - 2), top, Math.max(right - left - 1, 2), this.barHeight());
    if (right - left < 24 || this.rowHeight < 14) return;
    const bar = barAt(this, level, position);
    const label = bar.tasks > 1 ? `×${bar.tasks}` : taskId(bar);
    const indent = Math.max(left, 0) + 6;
    if (indent + pen.measureText(label).width + 3 < right) {
      pen.fillStyle = "#fff";
      pen.fillText(label, indent, top + this.rowHeight / 2);
    }
  }

  /** Draws a frame around each attempt of the chosen task, or around the chosen outage. */
  drawChoice(pen, colour) {
    for (const { start, end, level, lane } of choice?.bars ?? (choice ? [choice] : [])) {
      if (lane !== this.id) continue;
      const left = Math.max(this.x(start), -10);
      const width = Math.max(Math.min(this.x(end), this.width + 10) - left - 1, 6);
      const height = level === undefined ? this.height : Math.max(this.barHeight(), 6);
      for (const [tone, inset] of [["ink", 1], ["card", 3]]) {
        pen.strokeStyle = colour(tone);
        pen.lineWidth = 2;
        const top = (level ?? 0) * this.rowHeight;
        pen.strokeRect(left + inset, top + inset, width - 2 * inset, height - 2 * inset);
      }
    }
  }

  /** Returns the lane's bars and outages, in the order of time. */
  pieces() {
    this.inOrder ??= [...this.outages, ...barsOf(this)].sort((a, b) => a.start - b.start);
    return this.inOrder;
  }

  timeAt(x) {
    return view.start + (x * view.seconds) / this.width;
  }

  /** Returns the bar or the outage under a point of the canvas. */
  pieceAt(x, y) {
    const time = this.timeAt(x);
    const level = Math.floor(y / this.rowHeight);
    const position = nearestInRow(this.rows[level], time, (REACH * view.seconds) / this.width);
    if (position !== null) return barAt(this, level, position);
    return this.outages.find(({ start, end }) => start <= time && time <= end);
  }

  /** Returns lines of text about what lies under a point of the canvas. */
  describe(x, y) {
    const piece = this.pieceAt(x, y);
    if (piece?.state) return [describeOutage(piece), piece.reason];
    if (piece) return describeBar(piece, view.seconds / this.width);
    const time = this.timeAt(x);
    if (this.since > 0 && time < this.since) return [`${this.id} was not granted yet`];
    if (this.until < run.seconds && time > this.until) return [`${this.id} had left with its SLURM job`];
    let [from, until] = [this.since, this.until];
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

/** Returns the position of the bar under the pointer. A failure wins, as it is drawn on top. */
function nearestInRow(row, time, reach) {
  if (!row) return null;
  let [best, bestDistance] = [null, Infinity];
  for (let at = firstEndingAfter(row, time - reach); row.starts[at] <= time + reach; at++) {
    const isSetback = row.special[at]?.setback != null;
    const distance = isSetback ? -1 : Math.max(row.starts[at] - time, time - row.ends[at], 0);
    if (distance < bestDistance) [best, bestDistance] = [at, distance];
  }
  return best;
}

function describeBar(bar, step) {
  const task = taskOf(bar);
  const took = duration(bar.end - bar.start);
  const outcome = bar.outcome === "done" && task.outcome === "stopped" ? "stopped" : bar.outcome;
  return [
    titleOf(task),
    task.name,
    `${outcome} after ${took} on ${bar.lane}, began at ${moment(bar.start, step)}`,
    progressOf(task).slice(0, 400),
    run.setbacks[bar.setback]?.message.slice(0, 400),
  ];
}
