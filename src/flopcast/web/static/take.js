// What to take away: the command, the job file, the chosen plan, or that plan as a tool's launch configuration.
import { byId, copy, fill, h, save } from "./dom.js";
import { latestOnly } from "./server.js";
import { notice, warnings, wordsOf } from "./words.js";

const askExport = latestOnly(), target = byId("target");
const kindNow = () => document.querySelector("[name=take]:checked").value;
let targets, view, choice, row, shown;

export function setUp(start) {
  ({ targets } = start);
  byId("take").onchange = refresh;
  byId("to-take").onclick = () => {
    byId("take").scrollIntoView();
    byId("take").querySelector(":checked").focus({ preventScroll: true });
  };
  byId("copy").onclick = (event) => copy(shown.text, event.target);
  byId("save").onclick = () => save(shown.text.trimEnd() + "\n", shown.file_name);
}

/** While a question is open, what shows is the answer to an older one. */
export function withdraw() {
  askExport.withdraw();
  view = null;
  show({}, "Waiting for the answer…");
}

export function showTake(newView, newChoice, rowName) {
  [view, choice, row] = [newView, newChoice, rowName];
  byId("take").querySelector("label:has([value=launch])").hidden = Boolean(choice?.job.rl); // no RL tool's file is written
  if (choice?.job.rl && kindNow() === "launch") byId("take").querySelector("[value=command]").checked = true;
  const names = targets[choice?.job.serve ? "serve" : "train"];
  const software = String(choice?.job.software?.base ?? choice?.job.software).split(/[-@]/)[0];
  if (target.dataset.software !== software) { // the tool that was forecast, until the user picks another
    target.dataset.software = software;
    fill(target, names.map((name) => h("option", { selected: name === software }, name)));
  }
  refresh();
}

async function refresh() {
  if (!view) return;
  const kind = kindNow();
  target.hidden = kind !== "launch";
  askExport.withdraw();
  if (kind === "command") {
    const note = view.command.includes("job.yaml") ? " Save the job file beside it first." : "";
    return show({ text: view.command, file_name: "flopcast.sh" }, `The same question on the command line.${note}`);
  }
  if (kind === "job") return show({ text: view.job_file, file_name: "job.yaml" }, "The question, as you put it.");
  if (!choice) return show({ error: "There is no plan to show." }, "");
  show({}, "Writing it…");
  const { job } = choice, to = target.value, isPlan = kind === "plan";
  const written = await (isPlan ? askExport("page/plan", { job }) : askExport("page/export", { job, to }));
  if (written) show(written, isPlan ? `${row} in full, for flopcast run plan.yaml.` : `${row}, for ${to}.`);
}

function show(content, note) {
  shown = content;
  byId("take-note").textContent = note;
  fill(byId("take-text"), content.text);
  byId("take-text").hidden = Boolean(content.error);
  byId("copy").disabled = byId("save").disabled = !content.text;
  fill(byId("take-warnings"), content.error && notice(wordsOf(content), "bad"), warnings(content.warnings ?? []));
}
