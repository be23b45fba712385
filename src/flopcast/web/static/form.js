// The form. Its whole state is a flat table of texts, which is also what a link holds and what the server reads.
import { byId, fill, h } from "./dom.js";

const form = byId("form");
const active = () => [...form.elements].filter((each) => each.name && !each.matches(":disabled"));
const named = (name) => active().find((each) => each.name === name);
const option = ([value, label]) => h("option", { value }, label);
let flags;

export const loadOf = (values) => ((values.view === "compare" ? values.load : values.view) === "serve" ? "serve" : "train");
export const values = () => Object.fromEntries([...new FormData(form)].filter(([, text]) => text.trim()));

export function setUp(start, changed) {
  ({ flags } = start);
  const options = (choices) => choices.map(([name, inner]) =>
    Array.isArray(inner) ? h("optgroup", { label: name }, inner.map(option)) : option([name, inner]));
  for (const select of form.querySelectorAll("select[name]")) {
    const load = select.closest("[data-load]")?.dataset.load;
    fill(select, options(start.choices[`${load} ${select.name}`] ?? start.choices[select.name]));
  }
  fill(byId("add-offer"), option(["", "Add a GPU…"]), options(start.choices.gpu));
  form.elements.model.value = "llama-3.1-70b";
  form.elements.gpu.value = "h100-sxm";

  document.addEventListener("input", ({ target }) => {
    if (target.form !== form || target.type === "file") return;
    if (target.dataset.insteadOf && target.value) named(target.dataset.insteadOf).value = "";
    if (target.name === "model") form.elements.config.value = target.selectedOptions[0].dataset.config ?? "";
    if (target.name === "view" && target.value !== "compare") form.elements.load.value = target.value;
    if (target.id === "add-offer") setOffers([...offers(), [target.value, ""]]);
    showParts();
    changed({ isTyping: target.type === "text" || target.type === "textarea", name: target.name });
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("keydown", ({ key, target }) => key === "Enter" && target.type === "text" && changed({}));
  byId("add-offer").addEventListener("keydown", (event) => { // on a closed list, each arrow key would add a GPU
    if (!/^(Arrow\w+|\w)$/.test(event.key) || event.ctrlKey || event.metaKey || !event.target.showPicker) return;
    event.preventDefault();
    event.target.showPicker();
  });
  byId("offers").addEventListener("click", ({ target }) => {
    if (!target.dataset.remove) return;
    setOffers(offers().filter(([name]) => name !== target.dataset.remove));
    byId("add-offer").focus();
    changed({});
  });
  setOffers(offers());
  showParts();
}

/** Puts the form into this state. A control that the state leaves out is empty. */
export function write(state) {
  form.elements.view.value = ["serve", "compare"].includes(state.view) ? state.view : "train";
  form.elements.load.value = loadOf(state);
  showParts();
  for (const control of active().filter((each) => each.type !== "radio")) {
    const value = state[control.name] ?? "";
    if (control.tagName === "SELECT") choose(control, value);
    else control.value = value;
    if (value && control.closest("details")) control.closest("details").open = true;
  }
  if (state.config) setModel(state);
  setOffers(offers());
  showParts();
}

function choose(select, value) {
  if (value && ![...select.options].some((each) => each.value === value)) select.append(option([value, value]));
  select.value = value;
  if (select.selectedIndex < 0) select.selectedIndex = 0;
}

/** A preset's name, or the keys of a config. */
export function setModel({ model, config }) {
  const select = form.elements.model;
  form.elements.config.value = config ?? "";
  if (!config) return choose(select, model);
  let name = "Your model";
  try { name = String(JSON.parse(config)._name_or_path ?? name); } catch { /* the server says what is wrong */ }
  [...select.options].find((each) => each.dataset.config === config)?.remove();
  select.prepend(h("option", { value: "", "data-config": config }, name));
  select.selectedIndex = 0;
}

/** The state that gives a job's dotted fields. Those without a control of their own become lines of `set`. */
export function stateOf(load, fields) {
  const state = { view: load }, lines = [];
  const has = (name) => form.querySelector(`:is([data-load="${load}"], [data-view~="${load}"]) [name="${name}"]`);
  for (const [field, text] of Object.entries(fields)) {
    const name = flags[load][field];
    if (name && has(name) && !text.startsWith("{")) state[name] = text;
    else lines.push(`${field}=${text}`);
  }
  return lines.length ? { ...state, set: lines.join("\n") } : state;
}

function showParts() {
  const view = form.elements.view.value, load = loadOf({ view, load: form.elements.load.value });
  for (const part of form.querySelectorAll("[data-view], [data-load]")) {
    part.hidden = part.disabled = part.dataset.load ? part.dataset.load !== load : !part.dataset.view.includes(view);
  }
  for (const details of form.querySelectorAll("details")) { // a closed section must not hide that it has an effect
    const lines = [...details.querySelectorAll("[name]")].flatMap((each) => each.value.split("\n"));
    const count = lines.filter((line) => line.trim()).length;
    if (count) details.firstElementChild.dataset.count = `${count} set`;
    else delete details.firstElementChild.dataset.count;
  }
}

const offers = () => form.elements.offers.value.split(",").filter(Boolean).map((each) => each.split("="));

function setOffers(pairs) {
  const prices = new Map(pairs.filter(([name]) => name).map(([name, price]) => [name, price ?? ""]));
  const store = () => (form.elements.offers.value = [...prices].map((pair) => pair.filter(Boolean).join("=")).join(","));
  const row = ([name, value]) => h("div", { class: "offer" },
    h("b", {}, name),
    h("span", { class: "hint" }, "$"),
    h("input", {
      value, inputmode: "decimal", "aria-label": `Dollars an hour for ${name}`,
      oninput: ({ target }) => { prices.set(name, target.value.trim().replaceAll(",", "%2C")); store(); },
    }),
    h("span", { class: "hint" }, "/h"),
    h("button", { type: "button", class: "plain", "data-remove": name, "aria-label": `Remove ${name}` }, "×"));
  fill(byId("offers"), form.elements.offers, [...prices].map(row));
  store();
  byId("add-offer").value = "";
  for (const each of byId("add-offer").options) each.disabled = prices.has(each.value);
}

/** Shows an error beside the control that it is about, and returns that control. With no error, clears the last. */
export function showError({ error, field = "" } = {}) {
  byId("field-error")?.remove();
  for (const each of form.querySelectorAll("[aria-invalid]")) {
    each.removeAttribute("aria-invalid");
    each.removeAttribute("aria-describedby");
  }
  const control = error && controlOf(field, error);
  if (!control) return null;
  if (control.closest("details")) control.closest("details").open = true;
  control.ariaInvalid = "true";
  control.setAttribute("aria-describedby", "field-error");
  const text = control.name === "set" ? error : error.replace(`${field}: `, "");
  control.closest("label, .offer").after(h("p", { id: "field-error", class: "error" }, text));
  return control;
}

function controlOf(field, error) {
  const state = values(), own = flags[loadOf(state)], [root, index] = field.split(/[.[\]]/);
  const settings = (state.set ?? "").split("\n").map((line) => line.split("=")[0].trim());
  if (error.startsWith("--set") || (state.set && (settings.includes(field) || error.includes("unknown key")))) return named("set");
  if (root === "model") return form.elements.model;
  if (state.view === "compare" && /^(gpus|system\.gpu$|system\.usd)/.test(field)) {
    return byId("offers").querySelectorAll(".offer input")[index] ?? byId("add-offer");
  }
  const control = named(own[field]);
  if (control) return state[control.dataset.insteadOf] ? named(control.dataset.insteadOf) : control;
  // An error about a whole section, such as the plan, goes to the first of its fields that the user has given.
  const given = Object.keys(own).filter((each) => each.startsWith(`${field}.`) && state[own[each]]);
  return given.length ? named(own[given.find((each) => error.includes(own[each])) ?? given[0]]) : null;
}
