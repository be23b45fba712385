// The page's state is the form's values, the chosen row and a pinned result. The address holds all three.
import { onOneScale, showCharts } from "./charts.js";
import { byId, copy, fill, h, list } from "./dom.js";
import * as form from "./form.js";
import * as importing from "./importing.js";
import { showAnswer, showPair, showRanking } from "./results.js";
import { ask, latestOnly } from "./server.js";
import * as take from "./take.js";

const TYPING_PAUSE_MS = 150;
const askView = latestOnly(), askCharts = latestOnly();
let shown = null; // {values, view}
let rank = 0; // the chosen row, from 1; 0 until the user picks one
let pinned = null; // {values, rank}
let pause;

const encoded = ({ values, rank }) => new URLSearchParams({ ...values, ...(rank ? { rank } : {}) });
const rowOf = (view, rank) => (view.choices[rank - 1] ? rank : view.closest ? 0 : view.choices.findIndex(Boolean) + 1);
const choiceOf = (view, rank) => view.choices[rowOf(view, rank) - 1] ?? view.closest;

function decoded(query) {
  const { rank, pinned, ...values } = Object.fromEntries(new URLSearchParams(query));
  return { values, rank: Number(rank) || 0, pinned: pinned ? decoded(pinned) : null };
}

function updateAddress() {
  const query = encoded({ values: form.values(), rank });
  if (pinned) query.set("pinned", encoded(pinned));
  history.replaceState(null, "", `#${query}`);
}

function restore(state) {
  ({ rank, pinned } = state);
  if (state.values.view) form.write(state.values);
  return update();
}

function changed({ isTyping, name }) {
  rank = 0;
  if (name === "model" || name === "view") byId("imported").hidden = true;
  if (name === "view") scrollTo(0, 0);
  setBusy();
  pause = setTimeout(update, isTyping ? TYPING_PAUSE_MS : 0);
}

function setBusy() {
  clearTimeout(pause);
  askView.withdraw();
  askCharts.withdraw();
  byId("main").ariaBusy = "true";
}

async function update() {
  setBusy();
  updateAddress();
  const values = form.values(), view = await askView("page/view", { values });
  if (!view) return;
  showProblem(view);
  if (!view.error) {
    shown = { values, view };
    byId("results").hidden = false;
    showRows();
    showChoice();
    byId("status").textContent = view.page.verdict;
  }
  byId("main").ariaBusy = "false";
}

function showProblem(answer) {
  const control = form.showError(answer);
  const mend = control && h("button", { class: "plain", onclick: () => control.focus() }, "Go to the field");
  fill(byId("problem"), answer.error, mend).hidden = !answer.error;
  byId("results").inert = Boolean(answer.error); // they answer an earlier question
  byId("first").hidden = true;
  byId("glance").textContent = answer.error ?? answer.page.verdict; // on a narrow screen, the results are below the form
}

function showRows() {
  const { view, values } = shown;
  showRanking(view, values.view === "compare" ? rank : rowOf(view, rank), picked);
}

function picked(row) {
  rank = row;
  updateAddress();
  showChoice();
}

/** Until a row is picked, the answer is that to the whole question. In a search, the first row is that answer. */
function showChoice() {
  const { view, values } = shown, choice = choiceOf(view, rank), isComparison = values.view === "compare";
  const isWhole = !view.choices[rank - 1] || (rank === 1 && !view.closest && !isComparison);
  const back = () => { picked(0); showRows(); byId("pin").focus(); };
  const wayBack = !isWhole && (isComparison || view.closest) && h("button", { onclick: back }, "Back to the overview");
  showAnswer(isWhole ? view.page : choice.page, isWhole ? "" : `Row ${rank}. `, wayBack);
  byId("pin").disabled = !choice;
  take.showTake(view, choice, rowOf(view, rank) ? `Row ${rowOf(view, rank)}` : "The closest plan");
  showPinned();
  loadCharts(view, isWhole && (isComparison || view.closest) ? null : choice, isWhole);
}

/** The charts that came with the answer show at once. The row's own follow, and the slowest wait for a click. */
async function loadCharts(view, choice, isWhole) {
  const holder = byId("charts"), own = choice?.chart_names ?? [];
  let charts = Object.fromEntries(Object.entries(view.charts).filter(([name]) => isWhole || !own.includes(name)));
  const lacking = own.filter((name) => !(name in charts));
  const later = lacking.filter((name) => choice.on_request.includes(name));
  const add = async (names, last = []) => {
    const more = names.length ? await askCharts("page/charts", { job: choice.job, names }) : {};
    if (!more) return;
    charts = { ...charts, ...(more.error ? {} : more) };
    const inOrder = Object.entries({ ...view.charts, ...charts }).filter(([name]) => name in charts); // as for any row
    showCharts(holder, Object.fromEntries(inOrder), more.error ? [h("p", { class: "notice bad full" }, more.error)] : last);
    holder.classList.remove("stale");
  };
  const onclick = async ({ target }) => {
    target.textContent = "Drawing…";
    await add(later);
    const hasLostFocus = document.activeElement === document.body; // with the button
    if (hasLostFocus) holder.querySelector(`[data-name="${later[0]}"]`)?.focus({ preventScroll: true });
  };
  const label = choice?.job.serve ? "Draw this fleet under other loads" : "Draw how this layout scales, and what less memory costs";

  askCharts.withdraw();
  holder.classList.toggle("stale", !isWhole);
  if (isWhole) showCharts(holder, charts);
  await add(lacking.filter((name) => !later.includes(name)), later.length ? [h("button", { class: "drop full", onclick }, label)] : []);
}

async function showPinned() {
  const [left, right] = [pinned, { ...shown, rank }], turn = (showPinned.turn = {});
  byId("pin").textContent = left ? "Pin this instead" : "Pin to compare";
  if (!left) return void (byId("pair").hidden = true);
  const view = left.view ?? await ask("page/view", { values: left.values });
  if (turn !== showPinned.turn) return;

  const kind = form.loadOf(left.values), areAlike = kind === form.loadOf(right.values), { exact } = left.values;
  const choices = areAlike && !view.error ? [choiceOf(view, left.rank), choiceOf(right.view, right.rank)] : [];
  const differ = JSON.stringify(choices[0]?.job) !== JSON.stringify(choices[1]?.job);
  const note = view.error
    ?? (!areAlike ? `A ${kind === "serve" ? "serving" : "training"} result is pinned. It shows beside another of its kind.`
      : !differ && "Change anything, or pick another row, to compare it with this one.");
  const sides = [exact ? "As imported" : "Pinned", "Now"]
    .map((name, side) => ({ name, facts: choices[side]?.facts ?? {} }));
  const swap = () => { byId("pin").focus(); restore({ ...left, pinned: right }); };
  const unpin = () => { byId("pin").focus(); pin(null); };
  showPair(...sides, note, exact ? { Unpin: unpin } : { Swap: swap, Unpin: unpin });
  byId("pair").hidden = false;

  const charted = differ && choices.every((each) => each?.paired_chart.length) ? choices : [];
  byId("pair-charts").classList.add("stale");
  const answers = await Promise.all(charted.map(({ job, paired_chart }) => ask("page/charts", { job, names: paired_chart })));
  if (turn !== showPinned.turn) return;
  const titled = (answer, side) => Object.values(answer.error ? {} : answer)
    .map(({ title, spec }) => [side, { title, note: sides[side].name, spec }]);
  showCharts(byId("pair-charts"), onOneScale(Object.fromEntries(answers.flatMap(titled))));
  byId("pair-charts").classList.remove("stale");
}

function pin(state) {
  pinned = state;
  updateAddress();
  showPinned();
}

/** A model replaces the model alone. A launch configuration's own plan is pinned, beside the best for the same job. */
function opened({ model, config, model_notes, load, fields, searched, format, ...notes }, name) {
  const chosen = config ? { config } : { model };
  if (fields) {
    const stateOf = (own) => ({ ...form.stateOf(load, own), ...chosen });
    form.write(stateOf(searched ?? fields));
    pinned = searched ? { values: { ...stateOf(fields), exact: "1" }, rank: 0 } : null;
  } else {
    form.setModel(chosen);
  }
  const [assumed, warnings] = ["assumed", "warnings"].map((key) => [...new Set([...(notes[key] ?? []), ...model_notes[key]])]);
  const note = fill(byId("imported"), `Read ${name}${format ? ` as ${format}` : ""}.`, list(warnings),
    assumed.length > 0 && h("details", {}, h("summary", {}, "What it leaves out"), list(assumed)));
  note.classList.toggle("warning", warnings.length > 0);
  note.hidden = false;
  changed({});
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  try { localStorage.theme = dataset.theme; } catch { /* storage is switched off */ }
}

try { if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme; } catch { /* likewise */ }
byId("theme").onclick = switchTheme;
byId("skip").onclick = () => byId("main").focus();
byId("copy-link").onclick = ({ target }) => { updateAddress(); copy(location.href, target); };
byId("pin").onclick = () => pin({ ...shown, rank });

const start = await ask("page/start");
if (start.error) {
  showProblem(start);
  byId("main").ariaBusy = "false";
} else {
  form.setUp(start, changed);
  importing.setUp(start, opened);
  take.setUp(start);
  addEventListener("hashchange", () => restore(decoded(location.hash.slice(1))));
  restore(decoded(location.hash.slice(1)));
}
