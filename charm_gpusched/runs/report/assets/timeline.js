// The timeline: its axis, and how pointer and keyboard move through it.

const PIXELS_OF_A_DRAG = 5;
const lanes = run.lanes.map((lane) => new Lane(lane, run.lanes.length > 12));

function drawTicks(width) {
  const wanted = (view.seconds * Math.min(110, width / 4)) / width;
  const clock = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
  const inDays = 86400 * Math.ceil(wanted / 86400);
  const step = wanted > 10 ? (clock.find((one) => one >= wanted) ?? inDays) : roundStep(wanted);
  const last = view.start + view.seconds * (1 - 48 / width);
  const ticks = [];
  for (let n = Math.ceil(view.start / step); n * step < last; n++) {
    ticks.push(element("span", "", moment(n * step, step)));
    ticks.at(-1).style.left = `${(100 * (n * step - view.start)) / view.seconds}%`;
  }
  byId("ticks").replaceChildren(...ticks);
}

function drawTimeline() {
  const style = getComputedStyle(document.documentElement);
  const known = {};
  const colour = (tone) => (known[tone] ??= style.getPropertyValue(`--${tone}`));
  const width = Math.max(1, byId("ticks").clientWidth);
  drawTicks(width);
  for (const lane of lanes) lane.draw(width, colour);
  refreshTooltip();
}

let frame;
function show(start, seconds) {
  view.seconds = Math.min(wholeRun, Math.max(NARROWEST_VIEW, seconds));
  view.start = Math.min(wholeRun - view.seconds, Math.max(0, start));
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(drawTimeline);
}

/** Zooms so that the time at `anchor`, a share of the width, stays where it is. */
function zoom(factor, anchor = 0.5) {
  const seconds = Math.max(NARROWEST_VIEW, view.seconds / factor);
  show(view.start + anchor * (view.seconds - seconds), seconds);
}

function centre({ start, end }, seconds) {
  show((start + end - seconds) / 2, seconds);
}

/** Zooms and scrolls to a bar or an outage. */
function goTo(piece) {
  centre(piece, Math.max(NARROWEST_VIEW, 3 * (piece.end - piece.start)));
  const place = piece.lane ?? piece.place.split(", ")[0];
  lanes.find((lane) => lane.id === place)?.canvas.scrollIntoView({ block: "nearest" });
}

let cursor = null; // The bar or outage from which the arrow keys move.

function choosePiece(piece) {
  cursor = piece;
  choose(piece && (piece.state ? piece : taskOf(piece)));
}

function stepInLane(lane, direction) {
  const pieces = lane.pieces();
  const isCursor = ({ start, level }) => start === cursor.start && level === cursor.level;
  const at = cursor?.lane === lane.id ? pieces.findIndex(isCursor) : -1;
  const since = cursor?.start ?? view.start;
  const piece = at < 0 ? (pieces.find(({ end }) => end > since) ?? pieces.at(-1)) : pieces[at + direction];
  if (!piece) return;
  if (piece.end < view.start || piece.start > view.start + view.seconds) centre(piece, view.seconds);
  choosePiece(piece);
}

function listenToKeys(lane, position) {
  const toLane = (other) => {
    other?.canvas.focus();
    if (other) stepInLane(other, 0);
  };
  // All lanes together are one stop for the Tab key.
  lane.canvas.tabIndex = position ? -1 : 0;
  lane.canvas.onfocus = () => lanes.forEach((one) => (one.canvas.tabIndex = one === lane ? 0 : -1));
  onKeys(lane.canvas, {
    ArrowLeft: () => stepInLane(lane, -1),
    ArrowRight: () => stepInLane(lane, 1),
    ArrowUp: () => toLane(lanes[position - 1]),
    ArrowDown: () => toLane(lanes[position + 1]),
    "+": () => (cursor ? centre(cursor, view.seconds / 2) : zoom(2)),
    "-": () => zoom(0.5),
    0: () => show(0, wholeRun),
    Enter: () => enterDetails(),
  });
}

function listenToPointer(lane) {
  const { canvas } = lane;
  const pan = (pixels) => show(lane.timeAt(pixels), view.seconds);
  let lastX, dragged;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    [lastX, dragged] = [event.clientX, 0];
  };
  canvas.onpointermove = (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    pan(lastX - event.clientX);
    dragged += Math.abs(lastX - event.clientX);
    lastX = event.clientX;
  };
  canvas.onclick = (event) => {
    if (dragged < PIXELS_OF_A_DRAG) choosePiece(lane.pieceAt(...pointIn(canvas, event)));
  };
  canvas.ondblclick = (event) => zoom(3, event.offsetX / lane.width);
  canvas.onwheel = (event) => {
    if (event.ctrlKey || event.metaKey) zoom(1.004 ** -event.deltaY, event.offsetX / lane.width);
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX);
    else return;
    event.preventDefault();
  };
  addTooltip(canvas, (x, y) => lane.describe(x, y));
}

function fillTimeline() {
  byId("timeline").classList.toggle("crowded", lanes.length > 12);
  byId("timeline").append(...lanes.map((lane) => lane.element));
  lanes.forEach(listenToPointer);
  lanes.forEach(listenToKeys);
  byId("zoom-in").onclick = () => zoom(2);
  byId("zoom-out").onclick = () => zoom(0.5);
  byId("zoom-reset").onclick = () => show(0, wholeRun);
  new ResizeObserver(drawTimeline).observe(byId("ticks"));
  matchMedia("(prefers-color-scheme: dark)").onchange = drawTimeline;
  onChoice.push(drawTimeline);
  drawTimeline();
}
