// The page: one pane or two, and the controls that act on all of them.

import * as api from "./api.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { Deletions } from "./deletions.js";
import { explain } from "./errors.js";
import { Pane } from "./pane.js";
import { ignoreRepeatedPresses, onPress } from "./presses.js";
import { settingsToSave, setUpSettings, turnSettings } from "./settings.js";
import { loadState, saveState } from "./storage.js";
import { claim, deleteUnclaimed } from "./tabs.js";
import { RETRY_MS, Work } from "./work.js";

const byId = (id) => document.getElementById(id);
const forkButtons = [byId("fork"), byId("tour-fork")];
const saved = loadState();
const composer = new Composer(byId("composer"), saved.unsent ?? "");
const work = new Work(update);
const deletions = new Deletions(byId("undeleted"), saved.deletions, save);
const panes = [];
let catalog;
let nextConnect;

async function connect() {
  clearTimeout(nextConnect);
  try {
    catalog = await api.policies();
    if (!panes.length) {
      for (const { chat, spec, showsHeads } of saved.panes ?? [{}]) addPane(new Chat(chat), spec, showsHeads);
    }
    const stale = panes.filter(({ chat }) => chat.isStale);
    if (!work.isRunning) work.run(stale);
    const { model, thinks } = await api.health();
    byId("model").textContent = model;
    byId("thinking").hidden = !thinks;
    byId("error").hidden = true;
  } catch (error) {
    Object.assign(byId("error"), { textContent: explain(error), hidden: false });
    if (error.isTemporary) nextConnect = setTimeout(connect, RETRY_MS);
  }
}

function addPane(chat, spec, showsHeads) {
  const pane = new Pane(chat, catalog, spec, showsHeads);
  const act = (label, action) => work.run([pane], () => work.step([pane], label, (_, signal) => action(signal)));
  onPress(pane.find(".rebuild"), () => act("Rebuilding…", (signal) => pane.chat.rebuild(pane.picker.spec, signal)));
  pane.transcript.onPin = (message) => {
    if (!work.isRunning) act("Changing the pin…", (signal) => pane.chat.togglePin(message, pane.picker.spec, signal));
  };
  onPress(pane.find(".again"), () => {
    const onFirstToken = () => pane.progress.stop();
    pane.transcript.follow();
    act("Waiting for the reply…", async (signal) => {
      const { chat, picker } = pane;
      byId("spoken").textContent = await chat.replyAgain(picker.spec, turnSettings().fields, onFirstToken, signal);
    });
  });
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
  if (pane.chat.mayExist) deletions.add(pane.chat);
}

/** The message counts as sent once a reply has begun. If none does, no side keeps it, and typed text comes back. */
async function send(text) {
  const settings = turnSettings();
  const replies = [];
  const refresh = ({ chat }, signal) => chat.refresh(signal);
  const read = ({ chat, picker }, signal) => chat.read(text, picker.spec, settings, signal);
  const reply = async (pane, signal) => {
    const onFirstToken = () => {
      pane.progress.stop();
      for (const { chat } of panes) chat.confirm();
      composer.markSent();
      save();
    };
    replies[panes.indexOf(pane)] = await pane.chat.reply(settings.fields, onFirstToken, signal);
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
    const copy = await chat.fork((unused) => deletions.add(unused), signal);
    pane = addPane(copy, picker.contrast(chat.snapshot.cache.policy), source.find(".heads").open);
  };
  await work.run([source], () => work.step([source], "Forking…", addCopy));
  pane?.reveal();
}

/** Updates the controls and saves the state. It uses aria-disabled, since a disabled button would lose the focus. */
function update() {
  const off = work.isRunning || !panes.length;
  for (const button of document.querySelectorAll("#tour button, #reset, .close, .again")) button.ariaDisabled = off;
  for (const pane of panes) pane.find(".rebuild").ariaDisabled = off || !pane.chat.position;
  for (const button of forkButtons) button.ariaDisabled = off || panes.length > 1;
  byId("send").ariaDisabled = !panes.length;
  byId("send").textContent = work.isRunning ? "Stop" : "Send";
  byId("panes").ariaBusy = work.isRunning;
  save();
}

function save() {
  // There are no panes until the server has answered, and the saved ones must outlast that wait.
  const chats = panes.length ? panes.map(({ chat }) => chat) : (saved.panes ?? []).map(({ chat }) => new Chat(chat));
  claim([...chats.filter(({ mayExist }) => mayExist), ...deletions.toJSON()]);
  const settings = settingsToSave();
  return saveState({ panes: panes.length ? panes : saved.panes, unsent: composer.unsent, settings, deletions });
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

const reachServer = () => Promise.all([connect(), deletions.tryAll(), deleteUnclaimed()]);
setUpSettings(saved.settings ?? {}, reachServer);
update();
reachServer();
