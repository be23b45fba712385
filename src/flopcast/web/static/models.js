// The model's field: a list of the built-in and the dropped models, which narrows as one types.
import { byId, fill, h } from "./dom.js";

const { model: input, config: hidden } = byId("form").elements, list = byId("models");
const dropped = new Map(); // each config, by a name that no other model has
const HUB_EXTRAS = /^[\w.-]+\/|[\s-](instruct|chat|it|base|hf)\b/gi; // parts of a hub id that do not change the shapes
const piecesOf = (text) => text.toLowerCase().match(/[a-z]+|\d+/g) ?? [];
const hasWord = (name, word) => piecesOf(name).some((_, at, all) => all.slice(at).join("").startsWith(piecesOf(word).join("")));
let sizes, chosen = input.value, at = 0;

export const names = () => [...dropped.keys(), ...Object.keys(sizes)];
export const configOf = (name) => dropped.get(name);

export function setUp(start) {
  sizes = start.models;
  input.onclick = () => { if (list.hidden) { input.select(); open(""); } };
  input.oninput = (event) => {
    if (!event.inputType) return; // it is the event of a choice
    event.stopPropagation();
    open(input.value);
  };
  const chooseMarked = () => choose(list.children[at]?.dataset.name ?? input.value);
  input.onblur = () => (input.value.trim() && input.value !== chosen ? chooseMarked() : close());
  input.onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) list.hidden ? open("") : mark(at + step);
    else if (event.key === "Escape") close();
    else if (event.key === "Enter" && !list.hidden) chooseMarked();
    else return;
    event.preventDefault();
  };
  list.onmousedown = (event) => event.preventDefault(); // the field keeps the focus
}

/** A preset's name, or the keys of a config. */
export function set({ model, config }) {
  input.value = chosen = config ? add(config) : model ?? "";
  hidden.value = config ?? "";
}

function keysOf(config) {
  try { return JSON.parse(config) ?? {}; } catch { return {}; } // the server says what is wrong
}

/** Lists a config, and returns its name. */
export function add(config) {
  const own = String(keysOf(config)._name_or_path ?? "Your model");
  for (let count = 1; ; count++) {
    const name = count > 1 ? `${own} (${count})` : own;
    if (!Object.hasOwn(sizes, name) && (dropped.get(name) ?? config) === config) return dropped.set(name, config) && name;
  }
}

function open(typed) {
  const words = typed.replace(HUB_EXTRAS, "").split(/[\s/]+/).filter(Boolean);
  const found = names().filter((name) => name === typed || words.every((word) => hasWord(name, word)));
  const item = (name, index) => h("li", { role: "option", id: `model-${index}`, "data-name": name, onclick: () => choose(name) },
    name, h("span", { class: "hint" }, dropped.has(name) ? `your ${keysOf(dropped.get(name)).model_type}` : sizes[name]));
  fill(list, found.length ? found.map(item) : h("li", { class: "hint" }, "None has this name. Press Enter to try it as it is, or drop its config.json."));
  list.hidden = false;
  input.ariaExpanded = "true";
  mark(Math.max(0, found.indexOf(typed || chosen)));
}

function mark(index) {
  at = (index + list.children.length) % list.children.length;
  [...list.children].forEach((item, own) => (item.ariaSelected = String(own === at)));
  list.scrollTop = list.children[at].offsetTop - list.clientHeight / 2;
  input.setAttribute("aria-activedescendant", list.children[at].id);
}

function close() {
  input.value = chosen;
  list.hidden = true;
  input.ariaExpanded = "false";
}

function choose(name) {
  const isNew = name !== chosen;
  chosen = name;
  hidden.value = dropped.get(name) ?? "";
  close();
  if (isNew) input.dispatchEvent(new Event("input", { bubbles: true }));
}
