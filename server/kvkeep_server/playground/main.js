// The page: one pane or two, and the controls that act on all of them.

import * as api from "./api.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { explain } from "./errors.js";
import { Pane } from "./pane.js";
import { ignoreRepeatedPresses, onPress } from "./presses.js";
import { settingsToSave, setUpSettings, turnSettings } from "./settings.js";
import { loadState, saveState } from "./storage.js";
import { RETRY_MS, Work } from "./work.js";

const byId = (id) => document.getElementById(id);
const forkButtons = [byId("fork"), byId("tour-fork")];
const saved = loadState();
const composer = new Composer(byId("composer"), saved.unsent ?? "");
const work = new Work(update);
const panes = [];
let policies;
let nextConnect;

async function connect() {
  clearTimeout(nextConnect);
  try {
    policies = await api.policies();
    if (!panes.length) {
      for (const { chat, spec, showsHeads } of saved.panes ?? [{}]) addPane(new Chat(chat), spec, showsHeads);
    }
    const stale = panes.filter(({ chat }) => chat.isStale);
    if (!work.isRunning) work.run(stale);
    byId("model").textContent = (await api.health()).model;
    byId("error").hidden = true;
  } catch (error) {
    Object.assign(byId("error"), { textContent: explain(error), hidden: false });
    if (error.isTemporary) nextConnect = setTimeout(connect, RETRY_MS);
  }
}

function addPane(chat, spec, showsHeads) {
  const pane = new Pane(chat, policies, spec, showsHeads);
  const act = (label, action) => work.run([pane], () => work.step([pane], label, (_, signal) => action(signal)));
  onPress(pane.find(".rebuild"), () => act("Rebuilding…", (signal) => pane.chat.rebuild(pane.picker.spec, signal)));
  pane.transcript.onPin = (message) => {
    if (!work.isRunning) act("Changing the pin…", (signal) => pane.chat.togglePin(message, signal));
  };
  onPress(pane.find(".close"), () => {
    deleteChat(pane);
    pane.element.remove();
    panes.splice(panes.indexOf(pane), 1);
    update();
    byId("fork").focus();
  });
  panes.push(pane);
  byId("panes").append(pane.element);
  return pane;
}

function deleteChat(pane) {
  work.stopRetrying(pane);
  pane.chat.forget();
}

/** The message counts as sent once a reply has begun. If none does, no side keeps it, and typed text comes back. */
async function send(text) {
  const { system, ...sampling } = turnSettings();
  const replies = [];
  const refresh = ({ chat }, signal) => chat.refresh(signal);
  const read = ({ chat, picker }, signal) => chat.read(text, picker.spec, system, signal);
  const reply = async (pane, signal) => {
    const onFirstToken = () => {
      pane.progress.stop();
      for (const { chat } of panes) chat.confirm();
      composer.markSent();
      save();
    };
    replies[panes.indexOf(pane)] = await pane.chat.reply(sampling, onFirstToken, signal);
  };

  for (const pane of panes) pane.transcript.follow();
  await work.run(panes, async () => {
    const isReady = await work.step(panes, "Waiting for the server…", refresh, { allOrNone: true });
    const isRead = isReady && (await work.step(panes, "Reading your message…", read, { allOrNone: true }));
    if (isRead) await work.step(panes, "Waiting for the reply…", reply);
    // Neither does anything if a reply has begun.
    for (const { chat } of panes) chat.withdraw();
    composer.giveBack();
  });
  byId("spoken").textContent = replies.filter(Boolean).join(" The other side: ");
}

async function fork() {
  const [source] = panes;
  let pane;
  const addCopy = async ({ chat, picker }, signal) => {
    pane = addPane(await chat.fork(signal), contrast(picker.spec), source.find(".heads").open);
  };
  await work.run([source], () => work.step([source], "Forking…", addCopy));
  pane?.find("select").focus();
  pane?.reveal();
}

/** The change that shows most in a short chat: recall turned on, or off. */
function contrast(spec) {
  // Under fade, recall is limited by the budget and not by the window.
  const window = spec.name === "fade" ? spec.budget / 2 : (spec.window ?? spec.budget / 2);
  return window > 1 ? { ...spec, recall: spec.recall ? 0 : Math.floor(window / 2) } : spec;
}

/** Updates the controls and saves the state. It uses aria-disabled, since a disabled button would lose the focus. */
function update() {
  const off = work.isRunning || !panes.length;
  for (const button of document.querySelectorAll("#tour button, #reset, .close")) button.ariaDisabled = off;
  for (const pane of panes) pane.find(".rebuild").ariaDisabled = off || !pane.chat.position;
  for (const button of forkButtons) button.ariaDisabled = off || panes.length > 1;
  byId("send").ariaDisabled = !panes.length;
  byId("send").textContent = work.isRunning ? "Stop" : "Send";
  byId("panes").ariaBusy = work.isRunning;
  save();
}

function save() {
  // There are no panes until the server has answered, and the saved ones must outlast that wait.
  return saveState({ panes: panes.length ? panes : saved.panes, unsent: composer.unsent, settings: settingsToSave() });
}

ignoreRepeatedPresses();
for (const button of forkButtons) onPress(button, fork);
for (const step of document.querySelectorAll("[data-message]")) onPress(step, () => send(step.dataset.message));
onPress(byId("reset"), () => {
  for (const pane of panes) {
    deleteChat(pane);
    pane.show(new Chat());
  }
  update();
});
onPress(byId("send"), () => (work.isRunning ? work.stop() : byId("composer").requestSubmit()));
byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (work.isRunning || !panes.length || !composer.unsent.trim()) return;
  const typed = composer.take();
  // Chat templates trim a message, while a model without one goes on from exactly what was typed.
  send(panes[0].chat.hasTemplate ? typed.trim() : typed);
});
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !byId("settings").open) work.stop();
});

for (const type of ["input", "pagehide"]) addEventListener(type, save);
// If the text cannot be saved, the browser asks before it leaves the page.
addEventListener("beforeunload", (event) => {
  if (!save() && composer.unsent) event.preventDefault();
});

setUpSettings(saved.settings ?? {}, connect);
update();
connect();
