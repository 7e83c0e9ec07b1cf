// Keeps the page's state over a reload. It is for this tab only, so that an API key does not outlive the visit.

// Change the number when a state in the old shape can no longer be read.
const NAME = "kvkeep-playground-1";

export function loadState() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME)) ?? {};
  } catch {
    return {};
  }
}

/** Returns false if the browser's storage is full or turned off. */
export function saveState(state) {
  try {
    sessionStorage.setItem(NAME, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}
