// The search. A word matches anywhere in a task's text, but `name=value` only a whole value.

/** Splits text into words, such that `'lr': 0.3`, `--lr 0.3` and `lr = 0.3` all give `lr=0.3`. */
const wordsOf = (text) =>
  text
    .toLowerCase()
    .replace(/['"]/g, "")
    .replace(/[\s,;()[\]{}]+/g, " ")
    .replace(/(?<!\S)--([^ =]+) (?!--)/g, "$1=")
    .replace(/(?<!\S)--| (?=[:=])|(?<=[:=]) /g, "")
    .replaceAll(":", "=")
    .split(" ")
    .filter(Boolean);

/** Lists a word's pairs as `.name=value `, so that a name's last part finds it, and 1e-2 is 0.01. */
function pairsIn(word) {
  const parts = word.split("=");
  const plain = (value) => (Number.isFinite(Number(value)) ? Number(value) : value);
  return parts.flatMap((value, n) => (n && parts[n - 1] && value ? `.${parts[n - 1]}=${plain(value)} ` : []));
}

/** Returns the words and the pairs in a task's row and errors, each joined into one text. */
function searchTexts(task) {
  const words = wordsOf(
    [
      ...[task.label, functionOf(task), task.place, ...outcomesOf(task), task.error, progressOf(task)],
      ...[...task.values].map(([name, value]) => `${name}=${exactly(value)} ${name}=${figure(value)}`),
      ...setbacksOf(task).map(({ message }) => message),
    ].join(" "),
  );
  return { words: words.join(" "), pairs: words.flatMap(pairsIn).join("") };
}

function matching(query) {
  const textsOf = (task) => (task.searchTexts ??= searchTexts(task));
  const tests = wordsOf(query).map((word) => {
    const pair = pairsIn(word).at(-1);
    // `Error: CUDA` is no pair if no task has that name, and must find `RuntimeError: CUDA`.
    const name = pair?.slice(0, pair.indexOf("=") + 1);
    return pair && allTasks.some((task) => textsOf(task).pairs.includes(name))
      ? (task) => pairsIn(word).every((one) => textsOf(task).pairs.includes(one))
      : (task) => word === task.id || textsOf(task).words.includes(word);
  });
  return allTasks.filter((task) => tests.every((test) => test(task)));
}
