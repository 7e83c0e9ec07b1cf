// The settings dialog, with the API key.

import { access } from "./api.js";
import { keyProblem } from "./errors.js";

const byId = (id) => document.getElementById(id);
const dialog = byId("settings");
const fields = [...dialog.querySelectorAll("input, textarea")];
const property = (field) => (field.type === "checkbox" ? "checked" : "value");

/** What a turn is sent with. Both sides get one seed, so that only their policies differ. */
export function turnSettings() {
  return {
    system: byId("system").value.trim(),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    seed: crypto.getRandomValues(new Uint32Array(1))[0],
  };
}

/** Every field's value, by its id. `setUpSettings` takes them back after a reload. */
export const settingsToSave = () => Object.fromEntries(fields.map((field) => [field.id, field[property(field)]]));

export function setUpSettings(saved, onDone) {
  for (const field of fields) field[property(field)] = saved[field.id] ?? field[property(field)];
  apply();
  access.onRefused = () => {
    Object.assign(byId("key-needed"), { textContent: keyProblem(), hidden: false });
    if (!dialog.open) dialog.showModal();
  };
  byId("open-settings").addEventListener("click", () => dialog.showModal());
  dialog.addEventListener("close", () => {
    apply();
    byId("key-needed").hidden = true;
    if (dialog.returnValue === "done") onDone();
    dialog.returnValue = "";
  });
}

function apply() {
  // Escape closes a dialog whatever its fields hold, and so does a reload.
  for (const input of dialog.querySelectorAll("input:invalid")) input.value = input.defaultValue;
  access.key = byId("key").value.trim();
}
