// The form. A tab's state is a flat table of texts, which is also what a link holds and what the server reads.
import { byId, fill, h } from "./dom.js";
import { heldAs } from "./files.js";
import * as models from "./models.js";
import * as offers from "./offers.js";

const LOADS = ["train", "finetune", "rl", "serve"];
const form = byId("form");
const controls = () => [...form.elements].filter((each) => each.name && each.type !== "radio");
const partOf = (control) => control.closest("[data-load]")?.dataset.load ?? "";
const option = ([value, label]) => h("option", { value }, label);
let flags, fields, instances, changed;

export const loadOf = ({ view, load }) => LOADS.find((each) => each === (view === "compare" ? load : view)) ?? "train";
export const values = () => Object.fromEntries([...new FormData(form)].filter(([, text]) => text.trim()));
const loadNow = () => loadOf({ view: form.elements.view.value, load: form.elements.load.value });
export const named = (name, load = loadNow()) => controls().find((each) => each.name === name && ["", load].includes(partOf(each)));

export const controlOf = (field, load = loadNow()) => named(flags[load][field], load) ?? named(field, load);
export const givenIn = (section) => fields.filter((field) => field.startsWith(`${section}.`) && controlOf(field)?.value);

/** A message may name a field by its last key alone. */
const fieldOf = (key) => [loadNow(), "train", "plan", "system", ...LOADS].map((section) => `${section}.${key}`).find((each) => fields.includes(each)) ?? key;

export function setUp(start, onChanged) {
  ({ flags, fields, instances } = start);
  changed = onChanged;
  const options = (choices) => choices.map(([name, inner]) =>
    Array.isArray(inner) ? h("optgroup", { label: name }, inner.map(option)) : option([name, inner]));
  for (const select of form.querySelectorAll("select[name]")) {
    fill(select, options(start.choices[`${partOf(select)} ${select.name}`] ?? start.choices[select.name]));
    put(select, select.dataset.start ?? "");
  }
  offers.setUp(options(start.choices.gpu), () => changed({}));
  models.setUp(start);

  document.addEventListener("input", ({ target }) => {
    if (target.form !== form || target.type === "file") return;
    follow(target);
    if (target.name === "view" && target.value !== "compare") form.elements.load.value = target.value;
    showParts();
    changed({ isTyping: ["text", "textarea"].includes(target.type) && target.name !== "model", control: target });
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("keydown", (event) => event.key === "Enter" && event.target.type === "text" && !event.defaultPrevented && changed({}));
  refresh();
}

/** The other controls that this one's value changes. */
function follow({ name, value, dataset }) {
  const instance = instances[form.elements.instance.value], count = named("gpus");
  if (dataset.insteadOf && value) named(dataset.insteadOf).value = "";
  if (name === "gpu" && instance?.gpu !== value) form.elements.instance.value = "";
  if (name !== "instance" || !instance) return;
  form.elements.gpu.value = instance.gpu;
  if (count.value % instance.gpus) count.value = Math.ceil(count.value / instance.gpus) * instance.gpus;
}

function put(control, value) {
  const isNew = control.options && value && ![...control.options].some((each) => each.value === value);
  if (isNew) control.append(option([value, value]));
  control.value = value;
  if (control.selectedIndex < 0) control.selectedIndex = 0;
}

export function showTab(view, load = view) {
  form.elements.view.value = view === "compare" ? view : loadOf({ view });
  form.elements.load.value = load;
  showParts();
}

/** Puts one tab into this state. A control that the state leaves out is empty. */
export function write(state) {
  showTab(state.view, loadOf(state));
  const isOwn = (control) => !control.closest(":is([data-view], [data-load])[hidden]");
  for (const control of controls().filter(isOwn)) {
    put(control, state[control.name] ?? "");
    if (state[control.name] && control.name !== "software") control.closest("details:not(:has([name=set]))")?.setAttribute("open", "");
  }
  models.set(state);
  refresh();
}

/** What the user has typed or dropped on a tab, of the things that a launch file cannot say. */
export const unsaid = (load) => Object.fromEntries(controls()
  .filter((each) => partOf(each) === load && (each.dataset.file || ("unsaid" in each.dataset && each.value !== each.defaultValue)))
  .map((each) => [each.name, each.value]));

/** The values of every tab, and the way back to them. */
export const everything = () => Object.fromEntries(controls().map((each) => [`${partOf(each)} ${each.name}`, each.value]));
export function restoreEverything(saved) {
  controls().forEach((each) => put(each, saved[`${partOf(each)} ${each.name}`] ?? ""));
}

/** The state that gives a job's dotted fields. Those without a control of their own become lines of `set`. */
export function stateOf(load, given) {
  const state = { view: load }, lines = [];
  for (const [field, text] of Object.entries(given)) {
    const control = !text.startsWith("{") && controlOf(field, load), needs = control && control.closest("[data-unless]")?.dataset.unless;
    if (control && !(needs && given[fieldOf(needs)])) state[control.name] = text;
    else lines.push(`${field}=${text}`);
  }
  return lines.length ? { ...state, set: lines.join("\n") } : state;
}

/** Changes some fields, and leaves the rest. "null" leaves a field, or a whole section, open. */
export function apply(given) {
  const lines = named("set");
  for (const [field, text] of Object.entries(given)) {
    const isPart = (other) => other === field || other.startsWith(`${field}.`), control = controlOf(field);
    const kept = lines.value.split("\n").filter((line) => line.trim() && !isPart(line.split("=")[0].trim()));
    lines.value = [...kept, ...(control || text === "null" ? [] : [`${field}=${text}`])].join("\n");
    if (text === "null") fields.filter(isPart).forEach((each) => controlOf(each) && put(controlOf(each), ""));
    else if (control) put(control, text);
    if (control) follow(control);
  }
  refresh();
}

/** Names a dropped file in the control for its kind, on a tab that has one. */
export function attach(kind, name) {
  if (form.elements.view.value === "compare" ? kind === "log" || !named(kind) : !named(kind)) {
    showTab(LOADS.find((load) => named(kind, load)));
  }
  const examples = named("train.examples");
  if (kind === "train.lengths" && examples.value === examples.defaultValue) examples.value = ""; // the file counts them
  named(kind).value = name;
  refresh();
}

/** To the field's control, or else to a line for it under More settings. */
export function goTo(key) {
  const field = fieldOf(key), own = controlOf(field), control = own?.matches(":enabled:not([type=hidden])") ? own : named("set");
  if (own?.closest("[data-view][hidden]")) return offers.controlAt(0).focus(); // a comparison has its own GPUs and prices
  const hasLine = control.value.split("\n").some((line) => line.split("=")[0].trim() === field);
  if (own?.dataset.file && !own.value) return (controlOf(`${field}.mean`) ?? byId("choose")).focus();
  if (control !== own && !hasLine) control.value = `${control.value.trim()}\n${field}=`.trim();
  control.closest("details")?.setAttribute("open", "");
  control.focus();
}

function refresh() {
  offers.show();
  showFiles();
  showParts();
}

function showFiles() {
  form.querySelectorAll(".file").forEach((each) => each.remove());
  for (const control of controls().filter((each) => each.dataset.file && each.value)) {
    const files = heldAs(control.value), others = Object.keys(files ?? {}).filter((name) => name !== control.value).join(", ");
    const remove = () => {
      control.value = "";
      if (control.name === "launch") named("answers").value = "";
      refresh();
      changed({});
    };
    control.after(h("p", { class: "file wide" },
      h("span", {}, `${control.dataset.file}: `, h("b", {}, control.value), !files && " (drop it again)", others && `, with ${others}`),
      h("button", { type: "button", class: "plain", onclick: remove, "aria-label": `Remove ${control.value}` }, "×")));
  }
}

function showParts() {
  const view = form.elements.view.value, load = loadNow();
  for (const part of form.querySelectorAll("[data-view], [data-load]")) {
    part.hidden = part.disabled = part.dataset.load ? part.dataset.load !== load : !part.dataset.view.split(" ").includes(view);
  }
  for (const label of form.querySelectorAll("[data-if], [data-unless]")) {
    const { if: needed, unless } = label.dataset, other = named(needed ?? unless, partOf(label));
    label.hidden = Boolean(needed) !== Boolean(other.value.trim() && !other.closest("[data-view][hidden]"));
    if (label.control) label.control.disabled = label.hidden;
  }
  for (const details of form.querySelectorAll("details")) { // a closed section must not hide that it has an effect
    const set = [...details.querySelectorAll("[name]:enabled")].filter((each) => !each.options || each.selectedIndex > 0);
    const count = set.flatMap((each) => each.value.split("\n")).filter((line) => line.trim()).length;
    if (count) details.firstElementChild.dataset.count = `${count} set`;
    else delete details.firstElementChild.dataset.count;
  }
}
