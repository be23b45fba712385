// Messages, which the server sends as texts and as the fields that they name: `["Give ", {field, name}, "."]`.
import { h } from "./dom.js";
import { goTo } from "./form.js";

/** Those of a refusal, whether the server made it or the page. */
export const wordsOf = ({ error, words }) => words ?? (error ? [error] : []);

export const textOf = (words) => words.map((each) => each.name ?? each).join("");

/** Each field is a link to where one sets it. */
export const linked = (words) => words.map((each) =>
  (each.field ? h("button", { type: "button", class: "link", onclick: () => goTo(each.field) }, each.name) : each));

/** A plan's parts, of which those that `other` lacks stand out. */
export function planned(plan, other = plan) {
  const partsOf = (text) => text.split(/(?<=[,;]) /), bare = (part) => part.replace(/[,;]$/, "");
  const others = partsOf(other).map(bare);
  return partsOf(plan).map((part) => part && [h(others.includes(bare(part)) ? "span" : "b", { class: "flag" }, part), " "]);
}

export const notice = (words, kind) => h("p", { class: `notice ${kind}` }, linked(words));
export const warnings = (messages) => messages.map((each) => notice(each, "warning"));
