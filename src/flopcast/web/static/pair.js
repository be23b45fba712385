// Two forecasts side by side.
import { onOneScale, showCharts } from "./charts.js";
import { byId, fill, h } from "./dom.js";
import { ask } from "./server.js";
import { planned, textOf, wordsOf } from "./words.js";

let turn;

export function hidePair() {
  turn = null;
  byId("pair").hidden = true;
}

/** Each side has a `name` and may have a `choice`. `forms` are the values behind them, if those differ. */
export async function showPair(sides, { note, forms, actions = {} }) {
  const own = (turn = {}), choices = sides.map((side) => side.choice), isWhole = choices.every(Boolean);
  const answer = isWhole ? await ask("page/pair", { jobs: choices.map((each) => each.job), forms }) : {};
  if (own !== turn) return;
  const { facts = [] } = answer, hint = textOf(wordsOf(answer)) || note;
  const button = ([label, onclick]) => h("button", { onclick }, label);
  fill(byId("pair-facts"),
    h("div", { class: "heading" }, h("h2", {}, "Side by side"), h("div", { class: "actions" }, Object.entries(actions).map(button))),
    facts.length > 0 && h("div", { class: "scroll" }, h("table", {},
      h("thead", {}, h("tr", {}, ["", ...sides.map((side) => side.name), "Change"].map((text) => h("th", {}, text)))),
      h("tbody", {}, facts.map(row)))),
    hint && h("p", { class: "hint" }, hint));
  byId("pair").hidden = false;

  const differ = isWhole && JSON.stringify(choices[0].job) !== JSON.stringify(choices[1].job);
  const charted = differ && choices.every((each) => each.paired_chart.length) ? choices : [];
  byId("pair-charts").classList.add("stale");
  const answers = await Promise.all(charted.map(({ job, paired_chart }) => ask("page/charts", { job, names: paired_chart })));
  if (own !== turn) return;
  const titled = (answer, side) => Object.values(answer.error ? {} : answer)
    .map((chart) => [side, { ...chart, note: sides[side].name }]);
  showCharts(byId("pair-charts"), onOneScale(Object.fromEntries(answers.flatMap(titled))));
  byId("pair-charts").classList.remove("stale");
}

function row({ label, texts, ranges = [], change, verdict }) {
  const written = (text, side) => (label === "Plan" ? planned(text, texts[1 - side]) : text || "–");
  const cell = (text, side) => h("td", {}, written(text, side), ranges[side] && h("small", {}, ranges[side]));
  return h("tr", { class: texts[0] === texts[1] && "same" },
    h("th", { scope: "row" }, label), texts.map(cell), h("td", { class: verdict?.split(" ")[0] }, change, verdict && h("small", {}, verdict)));
}
