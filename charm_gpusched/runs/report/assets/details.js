// The panel with the details of the chosen task or outage.

const entries = new WeakMap();
let cameFrom = null;

/** Highlights a list's entry whenever its task or outage is the chosen one. */
function markedAs(subject, entry) {
  entries.set(entry, subject);
  entry.classList.add("entry");
  entry.classList.toggle("chosen", subject === choice);
  return entry;
}

/** Builds a table's row that chooses its task when it is clicked. */
function rowOf(task, cells) {
  const row = markedAs(task, element("tr", "", ...cells));
  row.onclick = () => choose(task);
  return row;
}

/** Builds the message, traceback and log of an attempt that did not succeed. */
function setbackTexts({ attempt, start, end, place, message, traceback, log }) {
  const heading = `Attempt ${attempt} on ${place}, after ${duration(end - start)}`;
  const told = traceback.includes(message) ? "" : `: ${message}`;
  const texts = [element("pre", "", `${heading}${told}\n${traceback}`.trimEnd())];
  if (log) texts.push(element("h3", "", "The end of its log"), element("pre", "log", log));
  return texts;
}

function aboutTask(task) {
  const { last, place, label, seconds, memory, error, savedBy } = task;
  const when = last && `, began at ${moment(last.start, Math.min(0.1, secondsOf(last)))}`;
  const peak = memory ? `, with a peak of ${gibibytes(memory)}` : "";
  const line = (name, text) => text && element("p", "", element("span", "muted", `${name} `), text);
  return [
    task.name && element("p", "trial", task.hasColumns ? task.name : label),
    line("Returned", listValues(task, allNames.result, exactly)),
    line("Last report", progressOf(task)),
    line("All parameters", listValues(task, allNames.item, exactly)),
    seconds !== undefined && element("p", "", [duration(seconds), place && ` on ${place}`, when, peak].join("")),
    savedBy && element("p", "", `Computed by run ${savedBy}`),
    error && !setbacksOf(task).some(({ message }) => error.includes(message)) && element("pre", "", error),
    ...setbacksOf(task).reverse().flatMap(setbackTexts),
  ];
}

const aboutOutage = ({ start, end, reason }) => [
  element("p", "", `From ${moment(start, 0.1)} to ${end < run.seconds ? moment(end, 0.1) : "the end"}`),
  reason && element("p", "", reason),
];

function showChoice() {
  for (const entry of document.querySelectorAll(".entry")) {
    entry.classList.toggle("chosen", entries.get(entry) === choice);
  }
  const panel = byId("details");
  panel.hidden = !choice;
  if (choice) {
    const title = choice.state ? [describeOutage(choice)] : [titleOf(choice), " ", badgesOf(choice)];
    byId("chosen").replaceChildren(...title);
    byId("about").replaceChildren(...(choice.state ? aboutOutage : aboutTask)(choice).filter(Boolean));
    byId("go-to").hidden = choice.bars?.length === 0;
    panel.scrollTop = 0;
  }
  // This keeps the browser from scrolling anything to a place behind the panel.
  document.documentElement.style.scrollPaddingBottom = `${panel.offsetHeight + 16}px`;
}

/** Chooses a task or outage, and moves the focus into the panel until it is closed. */
function enterDetails(subject = choice) {
  cameFrom = document.activeElement;
  choose(subject);
  cameFrom.scrollIntoView({ block: "nearest" });
  byId("details").focus({ preventScroll: true });
}

function closeDetails() {
  const hadFocus = byId("details").contains(document.activeElement);
  choose(null);
  if (hadFocus) cameFrom?.focus();
  cameFrom = null;
}

function fillDetails() {
  onChoice.push(showChoice);
  byId("close").onclick = closeDetails;
  byId("go-to").onclick = () => goTo(choice.last ?? choice);
  addEventListener("keydown", (event) => event.key === "Escape" && closeDetails());
}
