// The files that were dropped, in base64. They last as long as the browser's tab, and no link holds them.

const MOST_BYTES = 6_000_000; // in base64, this is just under the server's limit on a request
const held = new Map(); // by a file's name: its content and those of the files that it names, by name
try { Object.entries(sessionStorage).forEach(([name, files]) => held.set(name, JSON.parse(files))); } catch { /* storage is switched off */ }

export const heldAs = (name) => held.get(name);

/** Those that a request names. */
export const namedIn = (json) => Object.assign({}, ...[...held.keys()].filter((name) => json.includes(JSON.stringify(name))).map(heldAs));

export function hold(name, files) {
  held.set(name, files);
  try {
    sessionStorage.removeItem(name); // so that a reload cannot bring back an older file of this name
    sessionStorage.setItem(name, JSON.stringify(files));
  } catch { /* it is too large to outlast a reload */ }
}

/** Resolves to `{name, content}` or to `{name, error}`. */
export const loaded = (blob, name) => new Promise((resolve) => {
  if (blob.size > MOST_BYTES) return resolve({ name, error: `${name}: larger than the limit of ${MOST_BYTES / 1e6} MB; use the command line.` });
  const reader = new FileReader();
  reader.onload = () => resolve({ name, content: reader.result.split(",")[1] ?? "" });
  reader.onerror = () => resolve({ name, error: `${name} could not be read; if it is a folder, drop its config.json.` });
  reader.readAsDataURL(blob);
});
