// Cards of charts. A chart is drawn when it comes near the screen, and again when its data or its width changes.
import { h } from "./dom.js";

const WIDE_PX = 900; // a chart that asks for this much gets a row to itself
const NARROW_PX = 400; // below this, a bar has no room beside its label
const RESIZE_PAUSE_MS = 120;
const OFF_SCREEN_PAUSE_MS = 100; // in which those on the screen are painted

let runtime; // Vega is most of the page's weight, so the form and the figures do not wait for it
const loaded = () => (runtime ??= new Promise((onload, onerror) => {
  document.head.append(h("script", { src: "page/charts.js", onload, onerror }));
}));

const due = new Set(); // drawn one at a time, with a pause between them in which the browser paints and takes keys
const pause = (ms) => new Promise((resume) => setTimeout(resume, ms));
let isDrawing = false;

function isOnScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

function draw(element) {
  if (!element.isNear || !element.clientWidth) return;
  const key = `${element.clientWidth} ${JSON.stringify(element.spec)}`;
  if (key === element.drawnAs) return;
  element.drawnAs = key;
  due.add(element);
  if (!isDrawing) drawDue();
}

async function drawDue() {
  isDrawing = true;
  while (due.size) {
    await pause(0);
    if (![...due].some(isOnScreen)) await pause(OFF_SCREEN_PAUSE_MS);
    const element = [...due].find(isOnScreen) ?? [...due][0];
    due.delete(element);
    await loaded().then(() => drawNow(element)).catch(console.error);
  }
  isDrawing = false;
}

async function drawNow(element) {
  if (!element.drawnAs || !element.isConnected) return; // its data changed once it was far from the screen
  const { spec } = element;
  element.style.minHeight = `${element.offsetHeight || spec.height}px`; // the page must not jump meanwhile
  await flopcastDraw(element, fitted(element, element.clientWidth));
  element.style.minHeight = "";
  if (element.drawnAs && !due.has(element)) element.classList.remove("stale");
}

function eachPart(spec, visit) {
  if (!spec || typeof spec !== "object") return;
  visit(spec);
  Object.values(spec).forEach((part) => eachPart(part, visit));
}

/** The layout for this width. On a phone, legends take two columns at most. */
function fitted({ spec, phone_spec }, width) {
  if (width >= NARROW_PX) return structuredClone(spec);
  const copy = structuredClone(phone_spec || spec);
  eachPart(copy, (part) => part.legend?.columns > 2 && (part.legend.columns = 2));
  return copy;
}

const nearness = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) draw(Object.assign(target, { isNear: isIntersecting }));
}, { rootMargin: "300px" });

const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    clearTimeout(target.pause);
    target.pause = setTimeout(() => draw(target), RESIZE_PAUSE_MS);
  }
});

/** Shows these charts, by name, followed by `last`. A card that is there already stays, so nothing flickers. */
export function showCharts(holder, charts, last = []) {
  const old = new Map([...holder.querySelectorAll("figure")].map((card) => [card.dataset.name, card]));
  const cards = Object.entries(charts).map(([name, { title, note, spec, phone_spec }]) => {
    const card = old.get(name) ?? newCard(name), element = card.lastChild;
    old.delete(name);
    card.classList.toggle("full", spec.width >= WIDE_PX);
    card.firstChild.replaceChildren(h("h3", {}, title), h("p", { class: "hint" }, note));
    if (JSON.stringify(spec) !== JSON.stringify(element.spec)) {
      element.classList.add("stale");
      element.drawnAs = null;
    }
    Object.assign(element, { spec, phone_spec });
    return card;
  });
  for (const { lastChild: element } of old.values()) {
    nearness.unobserve(element);
    sizes.unobserve(element);
    element.flopcastChart?.finalize();
  }
  const narrow = cards.filter((card) => !card.classList.contains("full"));
  if (narrow.length % 2) narrow.at(-1).classList.add("full");
  const wanted = [...cards, ...last]; // moving only what must move keeps the reader's place
  for (const child of [...holder.children]) if (!wanted.includes(child)) child.remove();
  wanted.forEach((each, index) => holder.children[index] === each || holder.insertBefore(each, holder.children[index] ?? null));
  cards.forEach((card) => draw(card.lastChild));
}

/** Bar charts on one scale, so that their lengths can be compared. */
export function onOneScale(charts) {
  const copies = structuredClone(charts), domains = [];
  eachPart(copies, (part) => part.x?.scale?.domain && domains.push(part.x.scale.domain));
  const end = Math.max(...domains.map(([, high]) => high));
  domains.forEach((domain) => (domain[1] = end));
  return copies;
}

function newCard(name) {
  const element = h("div", { class: "chart" });
  nearness.observe(element);
  sizes.observe(element);
  return h("figure", { class: "card", tabindex: "-1", "data-name": name }, h("figcaption", {}), element);
}
