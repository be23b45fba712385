// The answer, the ranking and the two results side by side.
import { byId, fill, h, list, warnings } from "./dom.js";

/** Text that breaks between its flags. Those that `other` lacks stand out. */
function flagged(text = "–", other = text) {
  const [own, others] = [text, other].map((each) => each.split(/ (?=--)/));
  if (!text.startsWith("--")) return text;
  return own.map((flag) => [h(others.includes(flag) ? "span" : "b", { class: "flag" }, flag), " "]);
}

/** `page` is the words of a report. */
export function showAnswer(page, lead, action) {
  byId("title").textContent = page.title;
  byId("subtitle").textContent = page.subtitle;
  document.title = `${page.title} · flopcast`;
  const figure = ({ label, value, note }) =>
    h("div", {}, h("dt", {}, label), h("dd", { class: "value" }, value), h("dd", { class: "hint" }, note));
  const line = (label, content) => [content].flat().some(Boolean) && [h("dt", {}, label), h("dd", {}, content)];
  byId("answer").classList.toggle("bad", page.is_bad);
  fill(byId("answer"),
    h("p", { class: "verdict" }, h("span", {}, lead, page.verdict), action),
    page.figures.length > 0 && h("dl", { class: "figures" }, page.figures.map(figure)),
    h("dl", { class: "lines" }, line("Plan", flagged(page.plan)), line("Limit", page.limit)));
  fill(byId("warnings"), warnings([...new Set(page.warnings)]));
  fill(byId("assumed"), page.assumed.length > 0 && [h("h2", {}, "Assumed"), list(page.assumed)]);
}

/** The rows of the first table are the choices, as radio buttons: arrow keys walk through them. */
export function showRanking({ page, choices }, rank, picked) {
  const radio = (index) => h("td", {}, h("input", {
    type: "radio", name: "rank", checked: index + 1 === rank, disabled: !choices[index],
    "aria-label": `Show row ${index + 1}`, onchange: () => picked(index + 1),
  }));
  const table = ({ title, header, rows, align, note }, position) => {
    const cells = (tag, row) => row.map((text, column) => h(tag, { class: align[column] === ">" && "right" }, text));
    const isChoice = position === 0 && rows.length === choices.length;
    const onclick = ({ currentTarget, target }) => target.type !== "radio" && currentTarget.querySelector("input")?.click();
    return [
      h("h2", {}, title),
      h("div", { class: "scroll", tabindex: !isChoice && "0" }, h("table", {},
        h("thead", {}, h("tr", {}, isChoice && h("td", {}), cells("th", header))),
        h("tbody", {}, rows.map((row, index) => h("tr", { onclick }, isChoice && radio(index), cells("td", row)))))),
      note && h("p", { class: "hint" }, note),
    ];
  };
  fill(byId("ranking"), page.tables.map(table));
}

/** Each side has a `name` and `facts`. */
export function showPair(pinned, current, note, actions) {
  const labels = Object.keys(pinned.facts);
  Object.keys(current.facts).forEach((label, index, all) => { // one that only this side has follows its neighbour
    if (!labels.includes(label)) labels.splice(labels.indexOf(all[index - 1]) + 1, 0, label);
  });
  const row = (label) => {
    const [left, right] = [pinned.facts[label], current.facts[label]];
    return h("tr", { class: left?.text === right?.text && "same" },
      h("th", { scope: "row" }, label),
      h("td", {}, flagged(left?.text, right?.text)), h("td", {}, flagged(right?.text, left?.text)), change(left, right));
  };
  const button = ([label, onclick]) => h("button", { onclick }, label);
  fill(byId("pair-facts"),
    h("div", { class: "heading" }, h("h2", {}, "Side by side"), h("div", { class: "actions" }, Object.entries(actions).map(button))),
    labels.length > 0 && h("div", { class: "scroll" }, h("table", {},
      h("thead", {}, h("tr", {}, ["", pinned.name, current.name, "Change"].map((text) => h("th", {}, text)))),
      h("tbody", {}, labels.map(row)))),
    note && h("p", { class: "hint" }, note));
}

function change(left, right) {
  if (!left?.value || !right?.value || left.text === right.text) return h("td", {});
  const ratio = right.value / left.value, percent = Math.abs(100 * (ratio - 1));
  const text = ratio >= 2 ? `${ratio.toFixed(1)}×` : `${ratio > 1 ? "+" : "−"}${percent.toFixed(percent < 10 ? 1 : 0)}%`;
  const verdict = left.better && (ratio > 1 === (left.better === "higher") ? "better" : "worse");
  return h("td", { class: verdict }, text, verdict && h("span", { class: "unseen" }, `, ${verdict}`));
}
