"use strict";
// The run's data, and how it is put into words.

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("data").textContent);

/** A new element. Strings among the children become text, never markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const number = (value) => value.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const taskId = (bar) => `${bar.job}.${bar.item}`;
const functionOf = (bar) => run.functions[bar.job] ?? "";

function duration(seconds) {
  if (seconds < 0.001) return `${Math.round(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${(seconds * 1e3).toPrecision(3)} ms`;
  if (seconds < 59.95) return `${seconds.toPrecision(3)} s`;
  const minutes = Math.floor(Math.round(seconds) / 60);
  if (minutes < 60) return `${minutes} min ${Math.round(seconds) % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** A moment since the run began, exact enough to tell it from one `step` later. */
function moment(seconds, step) {
  const decimals = Math.min(6, Math.max(0, Math.ceil(-Math.log10(step) - 1e-9)));
  const [whole, fraction] = seconds.toFixed(decimals).split(".");
  const tail = fraction ? `.${fraction}` : "";
  if (run.seconds < 120) return `${whole}${tail} s`;
  const two = (value) => String(Math.floor(value)).padStart(2, "0");
  return `${Math.floor(whole / 3600)}:${two((whole / 60) % 60)}:${two(whole % 60)}${tail}`;
}
