"use strict";
// The run's data, and how it is put into words.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);

/** Creates an element. Strings among the children become text, never markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const number = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const taskId = (bar) => `${bar.job}.${bar.item}`;
const secondsOf = ({ start, end }) => end - start;
const gibibytes = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;
const functionOf = (bar) => run.functions[bar.job] ?? "";

const badge = (word) => element("span", `badge ${word}`, word);

const spaced = (parts) => parts.flatMap((part) => [part, " "]);

/** Formats a list of GPUs so that it breaks between them, and not at a hyphen in a host's name. */
const gpusOf = ({ place }) =>
  element("span", "", ...spaced(place.split(" ").map((id) => element("span", "gpu", id))));

function button(className, text, onclick) {
  return Object.assign(element("button", className, text), { onclick });
}

/** Wraps text that is cut off after a few lines, and is whole in its tooltip. */
function clamped(text) {
  const made = element("span", "clamped", text);
  made.title = made.textContent;
  return made;
}

/** Lets a name such as `validation/mean_loss` break between its parts. */
const breakable = (name) =>
  element("span", "", ...name.split(/(?<=[._/])/).flatMap((part) => [part, element("wbr", "")]));

/** Formats a value with all its digits, and with Python's names for constants. */
const exactly = (value) =>
  value === null ? "None" : value === true ? "True" : value === false ? "False" : String(value);

/** Formats a value. Whole numbers are exact, and others are rounded. */
function figure(value, digits = 5) {
  if (typeof value !== "number" || Number.isSafeInteger(value)) return exactly(value);
  const rounded = Number(value.toPrecision(digits));
  const isHandy = Math.abs(rounded) >= 1e-4 && Math.abs(rounded) < 1e6;
  return isHandy ? String(rounded) : rounded.toExponential();
}

/** Fills `list` with the first of `entries`, and has the button `more` add the next. */
function showInPages(list, more, entries, pageSize, toElement) {
  more.onclick = () => {
    const shown = list.childElementCount;
    list.append(...entries.slice(shown, shown + pageSize).map(toElement));
    const left = entries.length - list.childElementCount;
    // Move the focus, or Tab would skip the new entries or lose its place with the button.
    if (shown) list.children[shown].querySelector("summary, button")?.focus({ preventScroll: true });
    more.hidden = !left;
    more.textContent = `Show more (${number(left)} left)`;
  };
  list.replaceChildren();
  more.onclick();
}

function duration(seconds) {
  if (seconds < 0.001) return `${Math.round(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${(seconds * 1e3).toPrecision(3)} ms`;
  if (seconds < 59.95) return `${seconds.toPrecision(3)} s`;
  const minutes = Math.floor(Math.round(seconds) / 60);
  if (minutes < 60) return `${minutes} min ${Math.round(seconds) % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Formats a time since the run began, exact enough to tell it from one `step` later. */
function moment(seconds, step) {
  const decimals = Math.min(6, Math.max(0, Math.ceil(-Math.log10(step) - 1e-9)));
  const [whole, fraction] = seconds.toFixed(decimals).split(".");
  const tail = fraction ? `.${fraction}` : "";
  if (run.seconds < 120) return `${whole}${tail} s`;
  const two = (value) => String(Math.floor(value)).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two((whole / 60) % 60)}:${two(whole % 60)}${tail}`;
}

/** Returns the least of 1, 2 and 5 times a power of ten that is at least `wanted`. */
function roundStep(wanted) {
  const decade = 10 ** Math.floor(Math.log10(wanted));
  return [1, 2, 5].map((factor) => factor * decade).find((step) => step >= wanted) ?? 10 * decade;
}

/** Binds keys on `target`: `actions` has a function for each. */
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key]();
  });
}
