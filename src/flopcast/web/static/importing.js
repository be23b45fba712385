// Files that are dropped, chosen or pasted. The server tells what each is.
import { byId, fill, h } from "./dom.js";
import { heldAs, hold, loaded } from "./files.js";
import * as form from "./form.js";
import * as models from "./models.js";
import { ask } from "./server.js";
import { textOf, wordsOf } from "./words.js";

const PASTED = "pasted-text";
const MOST_NAMED_CHARS = 1_000_000; // of base64: a larger file is data, and none that a launch file names
const dialog = byId("import"), area = byId("import-text"), missing = byId("import-missing");
const given = () => Object.fromEntries(new FormData(byId("import-form")));
let name = PASTED, named = {}, asked = {}, opened; // of the text in the dialog: its name, the files that it names, and the fields asked for

export function setUp(start, onOpened) {
  opened = onOpened;
  const gpus = start.choices.gpu.flatMap(([, each]) => each).map(([value]) => h("option", { value }));
  dialog.append(h("datalist", { id: "for-model" }), h("datalist", { id: "for-system.gpu" }, gpus));
  byId("import-open").onclick = () => dialog.showModal();
  byId("import-close").onclick = () => dialog.close();
  byId("choose").onclick = byId("import-choose").onclick = () => byId("file").click();
  byId("file").onchange = ({ target }) => openFiles([...target.files]).then(() => (target.value = ""));
  area.oninput = () => {
    if (area.value) return; // an edit keeps the name and the answers, which a new text does not
    forget();
  };
  byId("import-form").onsubmit = async (event) => {
    event.preventDefault();
    const blanks = [...missing.elements].filter((each) => !each.value.trim()), answer = await read(...await inDialog());
    take(answer);
    const lacking = blanks.map((each) => answer.missing?.[each.name]?.name).filter(Boolean);
    if (lacking.length && !answer.error) showProblem({ error: `It still needs: ${lacking.join(", ")}.` });
  };

  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  const dragging = (isOn) => document.body.classList.toggle("dragging", isOn);
  document.addEventListener("dragover", (event) => hasFiles(event) && (event.preventDefault(), dragging(true)));
  document.addEventListener("dragleave", () => dragging(false));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    dragging(false);
    openFiles([...event.dataTransfer.files]);
  });
}

/** What the server makes of a file, with `files`: its content, and those of the files `beside` it that it names. */
async function read({ name, content, error }, answers, beside) {
  if (error) return { name, error };
  const all = { ...beside, [name]: content }, answer = await ask("page/open", { name, answers, files: all });
  return { ...answer, name, answers, files: Object.fromEntries([name, ...answer.named ?? []].map((each) => [each, all[each]])) };
}

/** The arguments of `read` for the text in the dialog. */
async function inDialog() {
  const answers = Object.fromEntries(Object.entries(given()).filter(([, text]) => text.trim())), config = models.configOf(answers.model);
  return [await loaded(new Blob([area.value]), name), config ? { ...answers, model: JSON.parse(config) } : answers, named];
}

/** Likewise for the launch file that the form holds, if it has one. */
function inForm() {
  const { launch, answers = "{}" } = form.values(), files = heldAs(launch);
  return files && [{ name: launch, content: files[launch] }, JSON.parse(answers), files];
}

/** A file that another names, among these or in an earlier import, is read as part of that one. */
async function openFiles(blobs) {
  const files = await Promise.all(blobs.map((blob) => loaded(blob, blob.name)));
  const contentsOf = (some) => Object.fromEntries(some.filter(({ content }) => content?.length < MOST_NAMED_CHARS).map((each) => [each.name, each.content]));
  const unnamed = (some, by) => some.filter((each) => !by.some((other) => other.named?.includes(each.name)));
  const all = await Promise.all(files.map((file) => read(file, {}, contentsOf(files))));
  let answers = unnamed(all, all).length ? unnamed(all, all) : all; // two files may name each other

  const [earlier, itsAnswers, itsFiles] = (dialog.open && area.value ? await inDialog() : inForm()) ?? [];
  const spare = contentsOf(unnamed(files, all));
  const again = earlier && !(earlier.name in spare) && Object.keys(spare).length && await read(earlier, itsAnswers, { ...itsFiles, ...spare });
  if (again && again.named?.some((each) => each in spare)) {
    take(again);
    answers = unnamed(answers, [again]);
  }

  const isJob = (answer) => Boolean(answer.fields || answer.missing); // these go first, since the others add to them
  for (const answer of answers.sort((one, other) => isJob(other) - isJob(one))) {
    const isAsking = dialog.open && !missing.hidden, config = !answer.fields && answer.config;
    if (isAsking && config) askFor({ model: { name: "Model" } }, { ...given(), model: models.add(config) });
    else if (isAsking && answer.error && !Object.keys(answer.missing ?? {}).length) showProblem(answer);
    else if (isAsking && answer.attach && !answer.fields) accept(answer);
    else take(answer, {});
  }
}

function take(answer, kept = given()) {
  showProblem(answer);
  if (answer.error || answer.missing) {
    ({ name, files: named = {} } = answer);
    area.value = answer.text ?? (answer.files ? area.value : "");
    if (!dialog.open) dialog.showModal();
    return askFor(answer.missing ?? {}, kept);
  }
  dialog.close();
  forget();
  accept(answer);
}

function forget() {
  [name, named, area.value] = [PASTED, {}, ""];
  askFor({}, {});
}

function accept(answer) {
  if (answer.attach) hold(answer.name, answer.files);
  opened(answer);
}

const showProblem = (answer) => (byId("import-problem").textContent = textOf(wordsOf(answer)));

/** What the file cannot say is asked for by name, and never guessed. Only the GPU starts as the form has it. */
function askFor(needed, answers) {
  asked = { ...asked, ...needed };
  const label = (field) => {
    const load = field.startsWith("serve.") ? "serve" : field.startsWith("rl.") ? "rl" : "train";
    const example = form.controlOf(field, load)?.value, { name, hint } = asked[field];
    const value = answers[field] ?? (field === "system.gpu" && example);
    return h("label", {}, h("span", {}, h("b", {}, name), hint && ` (${hint})`),
      h("input", { name: field, value, list: `for-${field}`, placeholder: example && `such as ${example}` }));
  };
  const fields = Object.keys({ ...answers, ...needed });
  fill(byId("for-model"), models.names().map((value) => h("option", { value })));
  fill(missing, h("legend", {}, "The file does not say"), fields.map(label)).hidden = !fields.length;
  const first = [...missing.elements].find((each) => !each.value) ?? missing.elements[0];
  first?.focus();
  first?.select();
}
