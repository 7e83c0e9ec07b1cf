// The settings dialog, with the API key.

import { access } from "./api.js";

const byId = (id) => document.getElementById(id);
const STORED_KEY = "kvkeep-api-key";

/** What a turn is sent with. Both sides get one seed, so that only their policies differ. */
export function turnSettings() {
  return {
    system: byId("system").value.trim(),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    seed: crypto.getRandomValues(new Uint32Array(1))[0],
  };
}

export function setUpSettings(onClose) {
  const dialog = byId("settings");
  // For this tab only: a key should not outlive the visit on a shared computer.
  access.key = byId("key").value = sessionStorage.getItem(STORED_KEY) ?? "";
  access.onRefused = () => {
    byId("key-needed").hidden = false;
    if (!dialog.open) dialog.showModal();
  };
  byId("open-settings").addEventListener("click", () => dialog.showModal());
  dialog.addEventListener("close", () => {
    // Escape closes a dialog whatever its fields hold.
    for (const input of dialog.querySelectorAll("input:invalid")) input.value = input.defaultValue;
    access.key = byId("key").value.trim();
    sessionStorage.setItem(STORED_KEY, access.key);
    byId("key-needed").hidden = true;
    onClose(dialog.returnValue === "done");
    dialog.returnValue = "";
  });
}
