// A refusal, shown above the results and beside the control that it is about.
import { byId, fill, h } from "./dom.js";
import * as form from "./form.js";
import * as offers from "./offers.js";
import { linked, textOf, wordsOf } from "./words.js";

/** An answer that is no refusal clears the last one. */
export function showProblem(answer) {
  byId("field-error")?.remove();
  for (const each of document.querySelectorAll("[aria-invalid]")) {
    each.removeAttribute("aria-invalid");
    each.removeAttribute("aria-describedby");
  }
  const suspect = answer.error && blamed(answer), control = suspect?.matches(":enabled:not([type=hidden])") && suspect;
  const words = control?.name === "set" ? [answer.error] : wordsOf(answer); // under More settings, keys are what one types
  const mend = control && h("button", { class: "plain", onclick: () => control.focus() }, "Go to the field");
  fill(byId("problem"), linked(words), " ", mend).hidden = !answer.error;
  if (!control) return;
  control.closest("details")?.setAttribute("open", "");
  control.ariaInvalid = "true";
  control.setAttribute("aria-describedby", "field-error");
  control.closest("label, .offer").after(h("p", { id: "field-error", class: "error" }, textOf(words).replace(`${words[0].name}: `, "")));
}

function blamed({ error, field = "" }) {
  const state = form.values(), [root, index] = field.split(/[.[\]]/);
  const settings = (state.set ?? "").split("\n").map((line) => line.split("=")[0].trim());
  if (error.startsWith("--set") || (state.set && (settings.includes(field) || error.includes("unknown key")))) return form.named("set");
  if (root === "model") return form.named("model");
  if (state.view === "compare" && /^(gpus|system\.gpu$|system\.usd)/.test(field)) return offers.controlAt(index);
  const control = (!state[field] && form.controlOf(`${field}.mean`)) || form.controlOf(field);
  if (control) return state[control.dataset.insteadOf] ? form.named(control.dataset.insteadOf) : control;
  // An error about a whole section, such as the plan, goes to the first of its fields that the user has given.
  const given = form.givenIn(field).map((each) => form.controlOf(each));
  return given.find((each) => error.includes(each.name)) ?? given[0];
}
