// The settings dialog, with the API key.

import { access } from "./api.js";
import { keyProblem } from "./errors.js";

const byId = (id) => document.getElementById(id);
const dialog = byId("settings");
const fields = [...dialog.querySelectorAll("input, textarea")];
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

/** The system message, and a reply's fields. Both sides get one seed, so that only their policies differ. */
export function turnSettings() {
  const thinking = byId("thinking").hidden ? undefined : byId("thinking-tokens").valueAsNumber;
  const fields = {
    max_tokens: byId("max-tokens").valueAsNumber + (thinking ?? 0),
    temperature: byId("temperature").valueAsNumber,
    seed: crypto.getRandomValues(new Uint32Array(1))[0],
    chat_template_kwargs: thinking === 0 ? { enable_thinking: false } : undefined,
  };
  return { system: byId("system").value.trim(), fields };
}

/** Every field's value, by its id. `setUpSettings` takes them back after a reload. */
export const settingsToSave = () => Object.fromEntries(fields.map((field) => [field.id, field[property(field)]]));

export function setUpSettings(saved, onDone) {
  for (const field of fields) field[property(field)] = saved[field.id] ?? field[property(field)];
  apply();
  byId("key").addEventListener("input", () => (byId("key-needed").hidden = true));
  access.onRefused = () => {
    // The refusal is not about a key that is still being typed.
    if (byId("key").value.trim() !== access.key) return;
    Object.assign(byId("key-needed"), { textContent: keyProblem(), hidden: false });
    if (!dialog.open) dialog.showModal();
  };
  byId("open-settings").addEventListener("click", () => dialog.showModal());
  dialog.addEventListener("close", () => {
    const { key } = access;
    apply();
    byId("key-needed").hidden = true;
    // Escape with the same key must not try it again, or the refusal would open the dialog for ever.
    if (dialog.returnValue === "done" || access.key !== key) onDone();
    dialog.returnValue = "";
  });
}

function apply() {
  // Escape closes a dialog whatever its fields hold, and so does a reload.
  for (const input of dialog.querySelectorAll("input:invalid")) input.value = input.defaultValue;
  access.key = byId("key").value.trim();
}
