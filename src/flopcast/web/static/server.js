// Calls to the server. An answer never changes, so the latest are kept.

const KEPT = 60;
const TAB = Math.random().toString(36).slice(2); // by which the server finds the worker that has this tab's last search
const answers = new Map();

/** Resolves to the answer, to `{error, field}`, or to null once the signal has withdrawn the question. */
export async function ask(path, body, signal) {
  const text = JSON.stringify(body), key = path + text;
  if (answers.has(key)) return answers.get(key);
  const request = body ? { method: "POST", headers: { "content-type": "application/json" }, body: text } : {};
  try {
    const answer = await (await fetch(`${path}?tab=${TAB}`, { ...request, signal })).json();
    if (!answer.error) answers.set(key, answer);
    if (answers.size > KEPT) answers.delete(answers.keys().next().value);
    return signal?.aborted ? null : answer;
  } catch {
    return signal?.aborted ? null : { error: "The server does not answer. Is “flopcast web” still running?" };
  }
}

/** An `ask` whose every question withdraws the one before, which lets the server stop working on it. */
export function latestOnly() {
  let controller;
  const asking = async (path, body) => {
    asking.withdraw();
    const { signal } = (controller = new AbortController());
    const answer = await ask(path, body, signal);
    return signal.aborted ? null : answer;
  };
  asking.withdraw = () => controller?.abort();
  return asking;
}
