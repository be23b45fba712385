// The GPUs to compare, each with its price. A hidden control holds them as the command line takes them: h100=2.5,b200.
import { byId, fill, h } from "./dom.js";

const stored = byId("form").elements.offers, list = byId("offers"), adder = byId("add-offer");
const pairs = () => stored.value.split(",").filter(Boolean).map((each) => each.split("="));

export function setUp(gpuOptions, onRemoved) {
  fill(adder, h("option", { value: "" }, "Add a GPU…"), gpuOptions);
  adder.oninput = () => show([...pairs(), [adder.value]]);
  adder.onkeydown = (event) => { // on a closed list, each arrow key would add a GPU
    if (!/^(Arrow\w+|\w)$/.test(event.key) || event.ctrlKey || event.metaKey || !adder.showPicker) return;
    event.preventDefault();
    adder.showPicker();
  };
  list.onclick = ({ target }) => {
    if (!target.dataset.remove) return;
    show(pairs().filter(([name]) => name !== target.dataset.remove));
    adder.focus();
    onRemoved();
  };
}

/** The price of the GPU at this place, or else the list that adds one. */
export const controlAt = (index) => list.querySelectorAll(".offer input")[index] ?? adder;

export function show(offers = pairs()) {
  const prices = new Map(offers.filter(([name]) => name).map(([name, price]) => [name, price ?? ""]));
  const store = () => (stored.value = [...prices].map((pair) => pair.filter(Boolean).join("=")).join(","));
  const row = ([name, value]) => h("div", { class: "offer" },
    h("b", {}, name),
    h("span", { class: "hint" }, "$"),
    h("input", {
      value, inputmode: "decimal", "aria-label": `Dollars an hour for ${name}`,
      oninput: ({ target }) => { prices.set(name, target.value.trim().replaceAll(",", "%2C")); store(); },
    }),
    h("span", { class: "hint" }, "/h"),
    h("button", { type: "button", class: "plain", "data-remove": name, "aria-label": `Remove ${name}` }, "×"));
  fill(list, stored, [...prices].map(row));
  store();
  adder.value = "";
  for (const each of adder.options) each.disabled = prices.has(each.value);
}
