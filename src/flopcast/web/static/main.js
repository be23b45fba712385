// From a change in the form to its answer: the chosen row, a pinned result, a log's diagnosis and the charts.
import { showCharts } from "./charts.js";
import { byId, copy, fill, h, list } from "./dom.js";
import { heldAs } from "./files.js";
import * as form from "./form.js";
import * as importing from "./importing.js";
import * as models from "./models.js";
import { hidePair, showPair } from "./pair.js";
import { showProblem } from "./problem.js";
import { showAnswer, showDiagnosis, showRanking } from "./results.js";
import { ask, latestOnly } from "./server.js";
import { recall, remember } from "./state.js";
import * as take from "./take.js";
import { linked, notice, textOf, wordsOf } from "./words.js";

const TYPING_PAUSE_MS = 150;
const KINDS = { log: "a training log", trace: "a trace of requests", "train.lengths": "the lengths of a dataset's examples" };
const askView = latestOnly(), askCharts = latestOnly(), askDiagnosis = latestOnly();
let shown = null; // {values, view}
let rank = 0; // the chosen row, from 1; 0 until the user picks one
let followed = null; // what that row is, by which it is found again after a change
let pinned = null; // {values, rank}, and its `view` once that is known
let pause;

const rowOf = (view, rank) => (view.choices[rank - 1] ? rank : view.closest ? 0 : view.choices.findIndex(Boolean) + 1);
const choiceOf = (view, rank) => view.choices[rowOf(view, rank) - 1] ?? view.closest;
const identityOf = (choice, values) => choice && (values.view === "compare" ? choice.gpu : choice.page.plan);
const kindOf = (values) => form.loadOf(values).replace("finetune", "train");

function restore(state) {
  ({ rank, pinned } = state);
  followed = null;
  byId("imported").hidden = true;
  return update();
}

function changed({ isTyping, control = {} }) {
  if (["model", "view"].includes(control.name)) byId("imported").hidden = true;
  if (control.name === "view") scrollTo(0, 0);
  if (!followed) rank = 0;
  setBusy();
  pause = setTimeout(() => update(isTyping ? control : {}), isTyping ? TYPING_PAUSE_MS : 0);
}

function setBusy() {
  clearTimeout(pause);
  [askView, askCharts, askDiagnosis, take].forEach((each) => each.withdraw());
  byId("main").ariaBusy = "true";
}

async function update(cause) {
  setBusy();
  remember({ rank, pinned }, cause);
  const values = form.values(), view = await askView("page/view", { values });
  if (!view) return;
  showProblem(view);
  byId("results").inert = Boolean(view.error); // they answer an earlier question
  byId("first").hidden = true;
  byId("glance").textContent = textOf(wordsOf(view)) || view.page.verdict; // on a narrow screen, the results are below the form
  if (!view.error) {
    shown = { values, view };
    if (followed) rank = view.choices.findIndex((choice) => identityOf(choice, values) === followed) + 1;
    byId("results").hidden = false;
    picked(rank);
    showRows();
    byId("status").textContent = view.page.verdict;
  }
  byId("main").ariaBusy = "false";
}

function showRows() {
  const { view, values } = shown;
  const applied = (fields) => { form.apply(fields); byId("main").focus(); changed({}); };
  showRanking(view, values.view === "compare" ? rank : rowOf(view, rank), picked, applied);
}

/** The first row of a search stands for the best, whatever that becomes. */
function picked(row) {
  const { view, values } = shown;
  rank = row;
  followed = (row > 1 || values.view === "compare") && identityOf(view.choices[row - 1], values);
  remember({ rank, pinned });
  showChoice();
}

/** Until a row is picked, the answer is that to the whole question. In a search, the first row is that answer. */
function showChoice() {
  const { view, values } = shown, choice = choiceOf(view, rank), isComparison = values.view === "compare";
  const isWhole = !view.choices[rank - 1] || (rank === 1 && !isComparison);
  const back = () => { picked(0); showRows(); byId("pin").focus(); };
  const wayBack = !isWhole && isComparison && h("button", { onclick: back }, "Back to the overview");
  const row = rowOf(view, rank) ? `Row ${rowOf(view, rank)}` : "The closest plan";
  showAnswer(isWhole ? view.page : choice.page, isWhole ? "" : `${row}. `, wayBack);
  byId("pin").disabled = !choice;
  take.showTake(view, choice, row);
  showPinned();
  loadDiagnosis(view.present ?? choice, view.present ? values.launch : row);
  loadCharts(view, isWhole && (isComparison || view.closest) ? null : choice, isWhole);
}

async function loadDiagnosis(choice, source) {
  const { log, view } = shown.values;
  askDiagnosis.withdraw();
  if (!heldAs(log) || !choice || view === "compare") return void (byId("diagnosis").hidden = true);
  const page = await askDiagnosis("page/diagnose", { job: choice.job, log });
  const advice = shown.view.present ? "" : " If another layout ran, fix it in the form, or drop its launch file.";
  if (page) showDiagnosis(log, page, `${source} gives the forecast.${advice}`);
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
    showCharts(holder, Object.fromEntries(inOrder), more.error ? [notice(wordsOf(more), "bad full")] : last);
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

/** Without a pin, a launch file's own plan stands beside the chosen one. */
async function showPinned() {
  const left = pinned, right = { ...shown, rank }, now = { name: "Now", choice: choiceOf(right.view, rank) };
  byId("pin").textContent = left ? "Pin this instead" : "Pin to compare";
  if (!left) {
    const sides = [{ name: "Your file", choice: right.view.present }, { ...now, name: `Row ${rowOf(right.view, rank)}` }];
    const note = !right.view.settings.length && "Keep your settings: no plan that this file can express is clearly better.";
    return right.view.present && !right.view.closest ? showPair(sides, { note }) : hidePair();
  }
  const view = (left.view ??= await ask("page/view", { values: left.values }));
  if (left !== pinned || right.view !== shown.view || right.rank !== rank) return;

  const choice = !view.error && kindOf(left.values) === kindOf(right.values) && choiceOf(view, left.rank);
  const isSame = JSON.stringify(choice?.job) === JSON.stringify(now.choice?.job);
  const note = textOf(wordsOf(view)) || (!choice ? "The pinned result is of another kind, and shows on its own tab."
    : isSame && "Change anything, or pick another row, to compare it with this one.");
  const Swap = () => { byId("pin").focus(); form.write(left.values); remember({ ...left, pinned: right }, {}); restore({ ...left, pinned: right }); };
  const Unpin = () => { byId("pin").focus(); pin(null); };
  showPair([{ name: "Pinned", choice }, now], { note, forms: [left.values, right.values], actions: { Swap, Unpin } });
}

function pin(state) {
  pinned = state;
  remember({ rank, pinned }, {});
  showPinned();
}

/** A job or a launch file fills a tab. Any other file changes only its own part of the form. */
function opened({ name, answers, attach, model, config, load, fields, format, assumed = [], warnings = [] }) {
  const chosen = config ? { config } : { model };
  if (fields) {
    const state = form.stateOf(load, fields), launch = attach && { launch: name, answers: JSON.stringify(answers) };
    const [gpu, typed] = ["system.gpu", "system.usd_per_gpu_hour"].map((field) => form.controlOf(field).value);
    const price = state.gpu && gpu.startsWith(state.gpu) ? typed : ""; // it is no price of another GPU
    form.write({ price, ...(attach ? form.unsaid(load) : {}), log: form.values().log, ...state, ...chosen, ...launch });
  } else if (attach) {
    form.attach(attach, name);
  } else {
    models.set(chosen);
  }
  const kind = KINDS[attach] ?? (format ? `a launch file (${format.replace(/[-_]/g, " ")})` : fields ? "a job" : "a model");
  const note = fill(byId("imported"), `Read ${name} as ${kind}.`, list(warnings.map(linked)),
    assumed.length > 0 && h("details", {}, h("summary", {}, "What it leaves out"), list(assumed.map(linked))));
  note.classList.toggle("warning", warnings.length > 0);
  note.hidden = false;
  followed = null;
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
byId("copy-link").onclick = ({ target }) => { remember({ rank, pinned }); copy(location.href, target); };
byId("pin").onclick = () => pin({ ...shown, rank });

const start = await ask("page/start");
if (start.error) {
  fill(byId("problem"), start.error).hidden = false;
  byId("main").ariaBusy = "false";
} else {
  form.setUp(start, changed);
  importing.setUp(start, opened);
  take.setUp(start);
  addEventListener("popstate", () => restore(recall()));
  restore(recall());
}
