// The tooltip, which says what is under the pointer now.

function showTooltip(lines, pointer) {
  const tooltip = byId("tooltip");
  tooltip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", "", line)));
  tooltip.hidden = !lines.length;
  if (tooltip.hidden) return;
  tooltip.style.left = "0";
  const left = Math.min(pointer.clientX + 14, innerWidth - tooltip.offsetWidth - 20);
  const top = Math.min(pointer.clientY + 18, innerHeight - tooltip.offsetHeight - 4);
  Object.assign(tooltip.style, { left: `${Math.max(left, 0)}px`, top: `${top}px` });
}

const describers = new Map();
let pointer = null;

/** Gives `target` a tooltip, whose lines for a point come from `describe(x, y)`. */
const addTooltip = (target, describe) => describers.set(target, describe);

/** Updates the tooltip. Call this whenever something may have moved under the pointer. */
function refreshTooltip() {
  const under = pointer && document.elementFromPoint(pointer.clientX, pointer.clientY);
  const describe = describers.get(under);
  showTooltip(describe ? describe(...pointIn(under, pointer)) : [], pointer);
}

function pointIn(target, { clientX, clientY }) {
  const { left, top } = target.getBoundingClientRect();
  return [clientX - left, clientY - top];
}

function followPointer(event) {
  const isHovering = event.type === "pointermove" && event.pointerType !== "touch";
  pointer = isHovering && !event.buttons ? event : null;
  refreshTooltip();
}

addEventListener("pointermove", followPointer);
document.documentElement.addEventListener("pointerleave", followPointer);
addEventListener("scroll", refreshTooltip);
