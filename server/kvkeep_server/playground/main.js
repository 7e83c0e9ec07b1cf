// The page: one pane or two, and the controls that act on all of them.

import * as api from "./api.js";
import { Chat } from "./chat.js";
import { Pane } from "./pane.js";
import { setUpSettings, turnSettings } from "./settings.js";

const byId = (id) => document.getElementById(id);
const forkButtons = [byId("fork"), byId("tour-fork")];
const panes = [];
let policies;
let running = null; // stops the work in progress

async function connect() {
  try {
    policies = await api.policies();
    if (!panes.length) addPane(new Chat(), { name: "sink" });
    byId("model").textContent = (await api.health()).model;
    byId("error").hidden = true;
  } catch (error) {
    const text = error.status === 401 ? "This server needs an API key. Enter it under Settings." : error.message;
    Object.assign(byId("error"), { textContent: text, hidden: false });
  }
  updateControls();
}

function addPane(chat, spec) {
  const pane = new Pane(chat, policies, spec);
  pane.find(".picker").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running && pane.chat.position) work([pane], (_, signal) => pane.chat.rebuild(pane.picker.spec, signal));
  });
  pane.transcript.onPin = (message) => running || work([pane], ({ chat }, signal) => chat.togglePin(message, signal));
  pane.find(".close").addEventListener("click", () => {
    if (running) return;
    pane.chat.forget();
    pane.element.remove();
    panes.splice(panes.indexOf(pane), 1);
    updateControls();
    byId("fork").focus();
  });
  panes.push(pane);
  byId("panes").append(pane.element);
  return pane;
}

/** Runs `task` for each of `some` panes at once. A fault shows in its pane, and does not stop the other. */
async function work(some, task) {
  running = new AbortController();
  updateControls();
  const attempt = async (pane) => {
    pane.complain("");
    try {
      return await task(pane, running.signal);
    } catch (error) {
      if (error.name !== "AbortError") pane.complain(explain(error));
    }
  };
  const results = await Promise.all(some.map(attempt));
  running = null;
  for (const pane of panes) pane.draw();
  updateControls();
  return results;
}

function explain({ status, param, message }) {
  const lost = status === 404 || param === "expect_position";
  return lost ? "This chat has changed or is gone on the server. Start a new one." : message;
}

/** Whether any side took the message. */
async function send(text) {
  const settings = turnSettings();
  const before = panes.map(({ chat }) => chat.position);
  for (const pane of panes) pane.transcript.follow();
  const replies = await work(panes, ({ chat, picker }, signal) => chat.say(text, picker.spec, settings, signal));
  byId("spoken").textContent = replies.filter(Boolean).join(" The other side: ");
  return panes.some(({ chat }, side) => chat.position !== before[side]);
}

async function fork() {
  const [source] = panes;
  const [chat] = await work([source], () => source.chat.fork());
  if (!chat) return;
  const pane = addPane(chat, contrast(source.picker.spec));
  pane.find(".heads").open = source.find(".heads").open;
  updateControls();
  pane.find("select").focus();
  pane.element.scrollIntoView({ block: "nearest", inline: "center" });
}

/** The change that shows most in a short chat: recall turned on, or off. */
function contrast(spec) {
  // Under fade, recall is limited by the budget and not by the window.
  const window = spec.name === "fade" ? spec.budget / 2 : (spec.window ?? spec.budget / 2);
  return window > 1 ? { ...spec, recall: spec.recall ? 0 : Math.floor(window / 2) } : spec;
}

/** aria-disabled, since a disabled button would lose the keyboard's focus. */
function updateControls() {
  const off = Boolean(running) || !panes.length;
  for (const button of document.querySelectorAll("#tour button, #reset, .close")) button.ariaDisabled = off;
  for (const pane of panes) pane.find(".rebuild").ariaDisabled = off || !pane.chat.position;
  for (const button of forkButtons) button.ariaDisabled = off || panes.length > 1;
  byId("send").ariaDisabled = !panes.length;
  byId("send").textContent = running ? "Stop" : "Send";
  byId("panes").ariaBusy = Boolean(running);
}

function onPress(button, action) {
  button.addEventListener("click", () => button.ariaDisabled === "true" || action());
}

for (const button of forkButtons) onPress(button, fork);
onPress(byId("reset"), () => {
  for (const pane of panes) {
    pane.chat.forget();
    pane.show(new Chat());
  }
  updateControls();
});
for (const step of document.querySelectorAll("[data-message]")) onPress(step, () => send(step.dataset.message));

byId("composer").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const box = byId("message");
  const typed = box.value;
  if (!typed.trim() || !panes.length) return;
  box.value = "";
  // Chat templates trim a message, while a model without one goes on from exactly what was typed.
  const taken = await send(panes[0].chat.hasTemplate ? typed.trim() : typed);
  if (!taken) box.value = typed + box.value;
});
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("composer").requestSubmit();
});
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !byId("settings").open) running?.abort();
});
addEventListener("pagehide", ({ persisted }) => {
  if (!persisted) for (const { chat } of panes) chat.forget();
});

setUpSettings((confirmed) => confirmed && connect());
updateControls();
connect();
