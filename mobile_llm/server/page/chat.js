// The chat page: one open chat, its reply as it streams, and the list of saved ones.
// The server stores every turn. Only the draft is kept here.

import { Locked, call, chatEvents, keepKey, takeKeyFromLink } from "./api.js";
import { addFiles, dropFiles, encoded, waitingFiles } from "./files.js";
import { element, markdown } from "./markdown.js";

const BUSY_POLL_MS = 1500;
const IDLE_POLL_MS = 30000;
const UNSAVED_POLL_MS = 3000;
const NO_CHAT = { id: "", messages: [], writing: false };
const ENDINGS = {
  length: "Cut at the token limit",
  context: "Cut: the context is full",
  battery: "Cut: the battery is low",
  cancelled: "Stopped before its end",
  error: "Stopped by an error",
};
const $ = (id) => document.getElementById(id);
const pathOf = (id) => `chats/${encodeURIComponent(id)}`;
const draftKey = (id) => `draft:${id}`;

let chat = NO_CHAT;
let connection = null; // the AbortController of the request that is bringing the chat's events
let poll, unsavedPoll;

function say(text, where = "notice") {
  $(where).textContent = text;
  $(where).hidden = !text;
}

function keepDraft() {
  if ($("draft").value) localStorage.setItem(draftKey(chat.id), $("draft").value);
  else localStorage.removeItem(draftKey(chat.id));
}

function report(error) {
  if (error instanceof Locked) $("locked").showModal();
  else say(error instanceof TypeError ? "The server does not answer. Start mobile-llm serve again." : error.message);
}

// An event handler whose failures reach the user.
function guarded(action) {
  return async (event) => {
    try {
      await action(event);
    } catch (error) {
      report(error);
    }
  };
}

function button(className, children, action) {
  return element("button", { className, onclick: guarded(action) }, children);
}

async function showHealth() {
  clearTimeout(poll);
  if (document.hidden) return;
  poll = setTimeout(() => showHealth().catch(() => {}), chat.writing ? BUSY_POLL_MS : IDLE_POLL_MS);
  const health = await call("GET", "health");
  const parts = [
    health.paused ? "paused to cool" : health.device?.name ?? "not loaded",
    health.tokens_per_second !== null && `${health.tokens_per_second.toFixed(1)} tok/s`,
    health.temperature !== null && `${health.temperature.toFixed(0)}°C`,
    health.battery !== null && `${health.battery.toFixed(0)}%${health.plugged ? " charging" : ""}`,
  ].filter(Boolean);
  $("model").textContent = document.title = health.model ?? "No model";
  $("status").replaceChildren(...parts.map((part) => element("span", {}, [part])));
}

function pictureView(name) {
  const view = element("img", { alt: "Picture" });
  call("GET", `pictures/${name}`).then(({ url }) => (view.src = url), report);
  return view;
}

function showTiles(done, total) {
  $("looking").hidden = done === total;
  Object.assign($("looking").lastElementChild, { max: total || 1, value: done });
}

function messageView(message) {
  const pictures = (message.pictures ?? []).map(pictureView);
  if (message.role !== "assistant") return element("article", { className: message.role }, [...pictures, message.content]);
  const copy = button("copy", ["Copy"], async () => {
    await navigator.clipboard.writeText(message.content);
    copy.textContent = "Copied";
  });
  copy.hidden = !navigator.clipboard || !message.content;
  const view = element("article", { className: "assistant" }, [
    element("details", {}, [element("summary", {}, ["Thinking"]), element("p")]),
    element("div", { className: "text" }),
    element("ul", { className: "sources" }, [message.sources ?? []].flat().map((each) => element("li", {}, [`${each}`]))),
    element("footer", {}, [
      element("span", { className: "ending" }, [ENDINGS[message.finish_reason] ?? ""]),
      copy,
      button("retry", ["Try again"], () => takeTurn({ retry: true })),
    ]),
  ]);
  fill(view, message);
  return view;
}

function fill(view, message) {
  const [thinking, text] = view.children;
  thinking.hidden = !message.reasoning_content;
  thinking.lastChild.textContent = message.reasoning_content ?? "";
  // Blocks that have not changed stay, and with them the selection and their layout.
  const blocks = markdown(message.content);
  let same = 0;
  while (same < blocks.length && blocks[same].isEqualNode(text.children[same] ?? null)) same++;
  while (text.children.length > same) text.lastChild.remove();
  text.append(...blocks.slice(same));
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
  following(() => {
    while (list.children.length > same) list.lastChild.remove();
    list.append(...messages.slice(same).map(messageView));
    list.lastChild?.classList.toggle("writing", chat.writing);
  });
  if (!chat.writing) showTiles(0, 0);
  $("send").hidden = chat.writing;
  $("stop").hidden = !chat.writing;
  say(chat.unsaved ? `${chat.unsaved} The server keeps trying while it runs.` : "", "unsaved");
  clearTimeout(unsavedPoll);
  if (chat.unsaved && !chat.writing) unsavedPoll = setTimeout(guarded(refresh), UNSAVED_POLL_MS);
  showHealth().catch(() => {});
}

// Applies a change, and follows the end of the chat unless the reader has scrolled up.
function following(change) {
  const list = $("messages");
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  change();
  if (atEnd) list.scrollTop = list.scrollHeight;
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
        if (event.notice) say(event.notice);
        if (event.tiles) showTiles(...event.tiles);
        if (!event.chat) continue;
        show(event.chat);
        accepted?.();
        accepted = null;
      }
      if (chat.writing) following(() => fill($("messages").lastChild, reply));
    }
  } catch (error) {
    if (own.signal.aborted) return;
    const cut = { ...reply, finish_reason: "cancelled" };
    if (chat.writing) show({ ...chat, writing: false, messages: [...chat.messages, cut] });
    throw error;
  } finally {
    if (connection === own) connection = null;
  }
}

async function refresh() {
  if (chat.id && !connection) await watch("GET", pathOf(chat.id));
}

async function takeTurn(turn, accepted) {
  if (connection) return;
  say(turn.files?.length ? "Reading the files…" : "");
  await watch("POST", "chats", { id: chat.id || null, ...turn }, () => {
    say("");
    accepted?.();
    $("messages").scrollTop = $("messages").scrollHeight;
  });
}

async function stopWriting() {
  if (chat.writing) await call("POST", `${pathOf(chat.id)}/stop`);
}

async function open(id) {
  await stopWriting();
  connection?.abort();
  connection = null;
  $("drawer").close();
  $("messages").replaceChildren();
  say("");
  chat = { ...NO_CHAT, id };
  $("draft").value = localStorage.getItem(draftKey(id)) ?? "";
  show(chat);
  try {
    await refresh();
  } catch (error) {
    if (error.code !== "chat_unreadable") throw error;
    // What is typed goes to a new chat, after the draft that is waiting there.
    $("draft").value = [localStorage.getItem(draftKey("")), $("draft").value].filter(Boolean).join("\n");
    show(NO_CHAT);
    throw error;
  }
}

function chatRow({ id, title, updated, error }) {
  const when = new Date(updated * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const label = [element("span", {}, [error ? "Cannot be opened" : title || id]), element("small", {}, [when])];
  const remove = button("icon", ["×"], async () => {
    if (!confirm(`Delete “${title || id}”?`)) return;
    await call("DELETE", pathOf(id));
    if (id === chat.id) await open("");
    localStorage.removeItem(draftKey(id));
    row.remove();
  });
  remove.ariaLabel = "Delete";
  const row = element("li", { className: id === chat.id ? "current" : "" }, [button("open", label, () => open(id)), remove]);
  return row;
}

async function listMoreChats() {
  const { chats, more } = await call("GET", `chats?offset=${$("chats").children.length}`);
  $("chats").append(...chats.map(chatRow));
  $("older").hidden = !more;
}

async function start() {
  takeKeyFromLink();
  await showHealth();
  $("locked").close();
  await (chat.messages.length || connection ? refresh() : open(chat.id));
}

$("composer").onsubmit = guarded(async (event) => {
  event.preventDefault();
  const typed = $("draft").value;
  if (!typed.trim()) return;
  const attached = waitingFiles();
  const files = await Promise.all(attached.map(encoded));
  // The draft stays until the server has the question. Its first line keeps its indentation.
  await takeTurn({ question: typed.replace(/^\s*\n/, "").trimEnd(), files }, () => {
    dropFiles(attached);
    if ($("draft").value.startsWith(typed)) $("draft").value = $("draft").value.slice(typed.length);
    keepDraft();
  });
});
$("attach").onclick = () => $("picker").click();
$("photo").onclick = () => $("camera").click();
$("picker").onchange = $("camera").onchange = guarded(({ target }) => {
  const picked = [...target.files];
  target.value = "";
  addFiles(picked);
});
$("draft").oninput = guarded(keepDraft);
$("draft").onkeydown = (event) => {
  // On a touch keyboard, Enter is the only way to a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = guarded(stopWriting);
$("new-chat").onclick = guarded(() => open(""));
$("older").onclick = guarded(listMoreChats);
$("show-chats").onclick = guarded(async () => {
  $("chats").replaceChildren();
  await listMoreChats();
  $("drawer").showModal();
});
$("drawer").onclick = (event) => {
  if (event.target === $("drawer")) $("drawer").close();
};
$("theme").onclick = () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", (document.documentElement.dataset.theme = theme === system ? "" : theme));
};
$("unlock").onsubmit = guarded(() => {
  keepKey($("key").value.trim());
  $("key").value = "";
  return start();
});
document.onvisibilitychange = () => {
  if (!document.hidden) guarded(refresh)(); // the terminal may have gone on with the chat
  showHealth().catch(() => {});
};
window.onhashchange = guarded(start);

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
chat = { ...NO_CHAT, id: sessionStorage.getItem("chat") ?? "" };
$("draft").value = localStorage.getItem(draftKey(chat.id)) ?? "";
guarded(start)();
