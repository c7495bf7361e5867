// The chat page: one open chat, and its reply as it streams.
// The server stores every turn. Only the draft is kept here.

import { call, chatEvents, keepKey, pathOf, takeKeyFromLink } from "./api.js";
import { $, guarded, report, say } from "./dom.js";
import { setUpDrawer } from "./drawer.js";
import { addFiles, dropFiles, encoded, waitingFiles } from "./files.js";
import { element } from "./markdown.js";
import { fill, messageView } from "./messages.js";
import { setUpSettings } from "./settings.js";

const BUSY_POLL_MS = 1500;
const IDLE_POLL_MS = 30000;
const UNSAVED_POLL_MS = 3000;
const ANSWER_MS = 4000; // after which the server counts as frozen or gone
const DOUBLE_TAP_MS = 350; // Send and Stop take each other's place, so a second tap would hit the other
const LAID_OUT = 40; // messages at the end of a chat; earlier ones are laid out only as they come into sight
const NO_CHAT = { id: "", messages: [], writing: false };
const draftKey = (id) => `draft:${id}`;

let chat = NO_CHAT;
let picked = null; // the model that the user has chosen, which goes before the chat's own
let changes = {}; // to the settings of a chat that the server does not have yet
let connection = null; // the AbortController of the request that is bringing the chat's events
let sending = false; // the server has not taken the question yet
let atEnd = true; // the reader has not scrolled up
let lastTop = 0;
let tapped = -Infinity;
let poll, unsavedPoll;

const actions = {
  retry: () => takeTurn({ retry: true }),
  edit: (at, question) => takeTurn({ question, at, was: chat.messages[at].content }),
  version: (at, step) => watch("PATCH", pathOf(chat.id), { at, step }),
};

function keepDraft() {
  if ($("draft").value) localStorage.setItem(draftKey(chat.id), $("draft").value);
  else localStorage.removeItem(draftKey(chat.id));
}

function pollIn(delay) {
  clearTimeout(poll);
  poll = setTimeout(guarded(showHealth), delay);
}

async function showHealth() {
  if (document.hidden) return;
  pollIn(connection || !$("offline").hidden ? BUSY_POLL_MS + ANSWER_MS : IDLE_POLL_MS);
  const wanted = () => picked ?? chat.model ?? "";
  const query = new URLSearchParams({ model: wanted() });
  const health = await call("GET", `health?${query}`, undefined, AbortSignal.timeout(ANSWER_MS));
  if (query.get("model") !== wanted()) return pollIn(0); // another chat or model came while the server answered
  pollIn(connection ? BUSY_POLL_MS : IDLE_POLL_MS);
  const parts = [
    health.paused ? "paused to cool" : health.device?.name ?? "not loaded",
    health.tokens_per_second !== null && `${health.tokens_per_second.toFixed(1)} tok/s`,
    health.temperature !== null && `${health.temperature.toFixed(0)}°C`,
    health.battery !== null && `${health.battery.toFixed(0)}%${health.plugged ? " charging" : ""}`,
  ].filter(Boolean);
  $("model").textContent = document.title = health.model ?? "No model";
  $("status").replaceChildren(...parts.map((part) => element("span", {}, [part])));
  if ($("offline").hidden) return;
  say("", "offline");
  await refresh();
}

function showTiles(done, total) {
  $("looking").hidden = done === total;
  Object.assign($("looking").lastElementChild, { max: total || 1, value: done });
}

function showButtons() {
  $("send").hidden = chat.writing || sending;
  $("stop").hidden = !$("send").hidden;
  $("messages").classList.toggle("busy", $("send").hidden);
}

// The messages that have not changed stay, as in fill(). A question that has no reply gets an empty one.
function show(next) {
  const list = $("messages");
  const { id, messages: shown } = chat;
  chat = next;
  if (id !== chat.id) {
    localStorage.removeItem(draftKey(id)); // the draft moves with a chat that got a new id
    keepDraft();
  }
  sessionStorage.setItem("chat", chat.id);
  const messages = [...chat.messages];
  if (messages.at(-1)?.role === "user") messages.push({ role: "assistant", content: "", finish_reason: "cancelled" });
  let same = 0;
  while (same < shown.length && JSON.stringify(shown[same]) === JSON.stringify(messages[same])) same++;
  while (list.children.length > same) list.lastChild.remove();
  list.append(...messages.slice(same).map((message, index) => messageView(message, same + index, actions)));
  for (const view of [...list.children].slice(same, -LAID_OUT)) view.classList.add("far");
  list.lastChild?.classList.toggle("writing", chat.writing);
  follow();
  if (!chat.writing) showTiles(0, 0);
  showButtons();
  say(chat.unsaved ? `${chat.unsaved} The server keeps trying while it runs.` : "", "unsaved");
  clearTimeout(unsavedPoll);
  if (chat.unsaved && !chat.writing) unsavedPoll = setTimeout(guarded(refresh), UNSAVED_POLL_MS);
  pollIn(0);
}

// Keeps the end of the chat in sight as it grows, and as the keyboard takes its room.
function follow() {
  if (!atEnd) return;
  $("messages").scrollTop = $("messages").scrollHeight;
  lastTop = $("messages").scrollTop;
}

// Shows a chat, and the reply that is being written in it. `accepted` is called once the server has taken the request.
async function watch(method, path, body, accepted) {
  connection?.abort();
  const own = (connection = new AbortController());
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  try {
    for await (const events of chatEvents(method, path, body, own.signal)) {
      for (const event of events) {
        reply.content += event.text ?? "";
        reply.reasoning_content += event.thinking ?? "";
        if (event.tiles) showTiles(...event.tiles);
        if (event.chat) {
          sending = false;
          show(event.chat);
          accepted?.();
          accepted = null;
        }
        if (event.notice) say(event.notice);
      }
      if (chat.writing) fill($("messages").lastChild, reply);
      follow();
    }
  } catch (error) {
    if (connection !== own) return;
    const cut = { ...reply, finish_reason: "cancelled" };
    if (chat.writing) show({ ...chat, writing: false, messages: [...chat.messages, cut] });
    if (error.code === "chat_deleted") leaveLostChat();
    if (!own.signal.aborted) throw error;
  } finally {
    if (connection === own) [connection, sending] = [null, false];
    showButtons();
  }
}

// What is typed goes to a new chat, after the draft that is waiting there.
function leaveLostChat() {
  $("draft").value = [localStorage.getItem(draftKey("")), $("draft").value].filter(Boolean).join("\n");
  show(NO_CHAT);
}

async function refresh() {
  if (chat.id && !connection) await watch("GET", pathOf(chat.id));
}

async function takeTurn(turn, accepted) {
  if (chat.writing || sending) return;
  say(turn.files?.length ? "Reading the files…" : "");
  sending = true;
  showButtons();
  pollIn(BUSY_POLL_MS);
  await watch("POST", "chats", { id: chat.id || null, model: picked, changes, ...turn }, () => {
    say("");
    [changes, atEnd] = [{}, true];
    accepted?.();
    follow();
  });
}

// A frozen server finds the request when it wakes. The page does not wait for that.
async function stopWriting() {
  const stopped = connection;
  if (!chat.writing) return sending && stopped?.abort();
  const giveUp = setTimeout(() => stopped?.abort(), $("offline").hidden ? ANSWER_MS : 0);
  call("POST", `${pathOf(chat.id)}/stop`).then(() => clearTimeout(giveUp), report);
}

async function open(id) {
  await stopWriting();
  connection?.abort();
  [connection, sending, changes, atEnd] = [null, false, {}, true];
  if (id) picked = null;
  $("drawer").close();
  $("messages").replaceChildren();
  say("");
  chat = { ...NO_CHAT, id };
  $("draft").value = localStorage.getItem(draftKey(id)) ?? "";
  show(chat);
  try {
    await refresh();
  } catch (error) {
    if (error.code === "chat_unreadable") leaveLostChat();
    throw error;
  }
}

async function change(model, changed) {
  if (model && model !== $("model").textContent) picked = model;
  if (Object.keys(changed).length) {
    if (chat.writing) throw new Error("A reply is being written. Wait for it, or stop it.");
    if (chat.id) await watch("PATCH", pathOf(chat.id), { changes: changed });
    else changes = { ...changes, ...changed };
  }
  pollIn(0);
}

async function start() {
  const refused = await takeKeyFromLink();
  await showHealth();
  $("locked").close();
  await (chat.messages.length || connection ? refresh() : open(chat.id));
  if (refused) say("That link has an old key. The one from before still works.");
}

function isSecondTap(event) {
  const second = event.timeStamp - tapped < DOUBLE_TAP_MS;
  if (!second) tapped = event.timeStamp;
  return second;
}

$("composer").onsubmit = guarded(async (event) => {
  event.preventDefault();
  const typed = $("draft").value;
  if (!typed.trim() || isSecondTap(event)) return;
  const attached = waitingFiles();
  const files = await Promise.all(attached.map(encoded));
  // The draft stays until the server has the question. Its first line keeps its indentation.
  await takeTurn({ question: typed.replace(/^\s*\n/, "").trimEnd(), files }, () => {
    dropFiles(attached);
    if ($("draft").value.startsWith(typed)) $("draft").value = $("draft").value.slice(typed.length);
    keepDraft();
  });
});
$("stop").onclick = guarded((event) => isSecondTap(event) || stopWriting());
$("attach").onclick = () => $("picker").click();
$("photo").onclick = () => $("camera").click();
$("picker").onchange = $("camera").onchange = guarded(({ target }) => {
  const chosen = [...target.files];
  target.value = "";
  addFiles(chosen);
});
$("draft").oninput = guarded(() => {
  tapped = -Infinity;
  keepDraft();
});
$("draft").onkeydown = (event) => {
  // On a touch keyboard, Enter is the only way to a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("new-chat").onclick = guarded(() => open(""));
$("unlock").onsubmit = guarded(async (event) => {
  event.preventDefault();
  const accepted = await keepKey($("key").value);
  say(accepted ? "" : "That is not this server's key. Copy the link that it printed last.", "wrong-key");
  if (!accepted) return;
  $("key").value = "";
  await start();
});
$("messages").onscroll = ({ target }) => {
  // The event for our own scrolling can come after the keyboard has taken the end out of sight.
  atEnd = (atEnd && target.scrollTop >= lastTop) || target.scrollHeight - target.scrollTop - target.clientHeight < 60;
  lastTop = target.scrollTop;
};
new ResizeObserver(follow).observe($("messages"));
document.addEventListener("offline-server", () => pollIn(BUSY_POLL_MS));
document.onvisibilitychange = () => {
  if (!document.hidden) guarded(refresh)(); // the terminal may have gone on with the chat
  pollIn(0);
};
window.onhashchange = guarded(start);

setUpSettings({ change, chat: () => (chat.id ? chat : { title: changes.title, system: changes.system, settings: changes }) });
setUpDrawer({
  open,
  currentId: () => chat.id,
  async deleted(id) {
    if (id === chat.id) await open("");
    localStorage.removeItem(draftKey(id));
  },
});
chat = { ...NO_CHAT, id: sessionStorage.getItem("chat") ?? "" };
$("draft").value = localStorage.getItem(draftKey(chat.id)) ?? "";
guarded(start)();
