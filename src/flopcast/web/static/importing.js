// Files that are dropped, chosen or pasted. The server tells a model's config from a job or a launch configuration.
import { byId, fill, h } from "./dom.js";
import { ask } from "./server.js";

const MOST_BYTES = 700_000; // in base64, this is just under the server's limit on a request
const PASTED = "the pasted text";
const dialog = byId("import"), area = byId("import-text"), missing = byId("import-missing");
const dropped = () => [...document.querySelectorAll("option[data-config]")];
let name = PASTED, opened;

export function setUp(start, onOpened) {
  opened = onOpened;
  const suggestions = (id, groups) =>
    h("datalist", { id }, groups.flatMap(([, each]) => each).map(([value]) => h("option", { value })));
  dialog.append(suggestions("for-model", start.choices.model), suggestions("for-system.gpu", start.choices.gpu));
  byId("import-open").onclick = () => dialog.showModal();
  byId("import-close").onclick = () => dialog.close();
  byId("choose").onclick = byId("import-choose").onclick = () => byId("file").click();
  byId("file").onchange = ({ target }) => openFile(target.files[0]).then(() => (target.value = ""));
  area.oninput = () => { name = PASTED; askFor({}); };
  byId("import-form").onsubmit = (event) => {
    event.preventDefault();
    send(new Blob([area.value]), Object.fromEntries(new FormData(event.target)));
  };

  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  const dragging = (isOn) => document.body.classList.toggle("dragging", isOn);
  document.addEventListener("dragover", (event) => hasFiles(event) && (event.preventDefault(), dragging(true)));
  document.addEventListener("dragleave", () => dragging(false));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    dragging(false);
    openFile(event.dataTransfer.files[0]);
  });
}

async function openFile(file) {
  if (!file) return;
  name = file.name;
  area.value = "";
  askFor({});
  await send(file, {});
}

async function send(blob, fields) {
  const answer = await read(blob).then((content) => ask("page/open", { name, content, fields: withConfig(fields) }), (error) => ({ error }));
  byId("import-problem").textContent = answer.error ?? "";
  if (!answer.error && !answer.missing) {
    dialog.close();
    return opened(answer, name);
  }
  area.value = answer.text ?? area.value;
  if (!dialog.open) dialog.showModal();
  if (answer.missing) askFor(answer.missing, fields);
}

/** A model that was dropped earlier can be named like a preset. */
const withConfig = (fields) => {
  const config = dropped().find((each) => each.text === fields.model)?.dataset.config;
  return config ? { ...fields, model: JSON.parse(config) } : fields;
};

const read = (blob) => new Promise((resolve, reject) => {
  if (blob.size > MOST_BYTES) return reject(`${name}: larger than the limit of ${MOST_BYTES / 1000} kB.`);
  const reader = new FileReader();
  reader.onload = () => resolve(reader.result.split(",")[1] ?? "");
  reader.onerror = () => reject(`${name} could not be read; if it is a folder, drop its config.json.`);
  reader.readAsDataURL(blob);
});

/** What the file cannot say is asked for by name, and never guessed. */
function askFor(hints, given = {}) {
  const fields = Object.keys({ ...given, ...hints });
  const input = (field) => h("input", { name: field, value: given[field], required: true, list: `for-${field}` });
  const label = (field) =>
    h("label", {}, h("span", {}, h("b", {}, field), hints[field] && ` (${hints[field]})`), input(field));
  const suggested = byId("for-model");
  for (const { text } of dropped()) {
    if (![...suggested.options].some((each) => each.value === text)) suggested.prepend(h("option", { value: text }));
  }
  fill(missing, h("legend", {}, "The file does not say"), fields.map(label)).hidden = !fields.length;
  [...missing.elements].find((each) => !each.value)?.focus();
}
