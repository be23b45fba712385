// The answer, its tables, and the verdict on a log.
import { byId, fill, h, list } from "./dom.js";
import { linked, notice, planned, warnings, wordsOf } from "./words.js";

const LONG_CELL = 30; // characters; a column with a longer cell wraps

/** `page` is the words of a report. */
export function showAnswer(page, lead, action) {
  byId("title").textContent = page.title;
  byId("subtitle").textContent = page.subtitle;
  document.title = `${page.title} · flopcast`;
  const figure = ({ label, value, note, is_bad }) =>
    h("div", { class: is_bad && "bad" }, h("dt", {}, label), h("dd", { class: "value" }, value), h("dd", { class: "hint" }, note));
  const line = (label, content) => [content].flat().some(Boolean) && [h("dt", {}, label), h("dd", {}, content)];
  byId("answer").classList.toggle("bad", page.is_bad);
  fill(byId("answer"),
    h("p", { class: "verdict" }, h("span", {}, lead, page.verdict), action),
    page.figures.length > 0 && h("dl", { class: "figures" }, page.figures.map(figure)),
    h("dl", { class: "lines" }, line("Plan", planned(page.plan)), line("Limit", page.limit)));
  fill(byId("warnings"), warnings(page.warnings));
  fill(byId("assumed"), page.assumed.length > 0 && [
    h("summary", {}, `What this assumes (${page.assumed.length})`), list(page.assumed.map(linked)),
  ]);
}

/** `control` gives what starts a row. On a phone, each cell shows its heading. */
function table({ title, header, rows, align, note }, control) {
  const classOf = (column) => (rows.some((row) => row[column].length > LONG_CELL) ? "long" : align[column] === ">" && "right");
  const cells = (tag, row) => row.map((cell, column) => h(tag, { class: classOf(column), "data-heading": header[column] }, cell));
  const onclick = ({ currentTarget, target }) => !target.matches("input, button") && currentTarget.querySelector("input, button")?.click();
  return [
    h("h2", {}, title),
    h("div", { class: "scroll", tabindex: !control && "0" }, h("table", { class: header.length > 3 && "stacks" },
      h("thead", {}, h("tr", {}, control && h("td", {}), cells("th", header))),
      h("tbody", {}, rows.map((row, index) => h("tr", { onclick }, control && h("td", { class: "control" }, control(index)), cells("td", row)))))),
    note && h("p", { class: "hint" }, note),
  ];
}

/** The rows of the first table are radio buttons, which arrow keys walk through. Those of the last may be changes. */
export function showRanking({ page, choices, changes, settings }, rank, picked, applied) {
  const radio = (index) => h("input", {
    type: "radio", name: "rank", checked: index + 1 === rank, disabled: !choices[index],
    "aria-label": `Show row ${index + 1}`, onchange: () => picked(index + 1),
  });
  const apply = (index) => h("button", { onclick: () => applied(changes[index]) }, "Apply");
  const controlOf = (at) => (at === 0 && choices.length ? radio : at === page.tables.length - 1 && changes.length ? apply : null);
  fill(byId("ranking"), page.tables.map((each, at) => table(each, controlOf(at))));
  fill(byId("settings"), settings.map((each) => table(each)));
}

/** `page` is a diagnosis or an error, and `against` says which forecast the log was set beside. */
export function showDiagnosis(name, page, against) {
  fill(byId("diagnosis"), h("h2", {}, `Your run, from ${name}`),
    page.error ? notice(wordsOf(page), "bad") : [
      h("p", { class: page.is_bad ? "verdict bad" : "verdict" }, page.verdict),
      page.tables.map((each) => table(each)),
      warnings(page.warnings),
    ],
    h("p", { class: "hint" }, against)).hidden = false;
}
