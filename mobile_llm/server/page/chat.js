// The chat page: one open chat, its reply as it streams, and the list of saved ones.

import { Locked, call, keepKey, streamReply, takeKeyFromLink } from "./api.js";
import { element, markdown } from "./markdown.js";

const BUSY_POLL_MS = 1500;
const IDLE_POLL_MS = 30000;
const $ = (id) => document.getElementById(id);

let chat = { messages: [] };
let writing = null; // { stop, keep, done } while a reply streams
let saving = Promise.resolve();
let poll;

function say(text) {
  $("notice").textContent = text;
  $("notice").hidden = !text;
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
  poll = setTimeout(() => showHealth().catch(() => {}), writing ? BUSY_POLL_MS : IDLE_POLL_MS);
  const health = await call("GET", "health");
  const parts = [
    health.paused ? "paused to cool" : health.device.name,
    health.tokens_per_second !== null && `${health.tokens_per_second.toFixed(1)} tok/s`,
    health.temperature !== null && `${health.temperature.toFixed(0)}°C`,
    health.battery !== null && `${health.battery.toFixed(0)}%${health.plugged ? " charging" : ""}`,
  ].filter(Boolean);
  $("model").textContent = document.title = health.model;
  $("status").replaceChildren(...parts.map((part) => element("span", {}, [part])));
}

function messageView(message) {
  if (message.role !== "assistant") return element("article", { className: message.role }, [message.content]);
  const copy = button("copy", ["Copy"], async () => {
    await navigator.clipboard.writeText(message.content);
    copy.textContent = "Copied";
  });
  copy.hidden = !navigator.clipboard;
  const view = element("article", { className: "assistant" }, [
    element("details", {}, [element("summary", {}, ["Thinking"]), element("p")]),
    element("div", { className: "text" }),
    element("footer", {}, [copy, button("retry", ["Try again"], () => answer(chat.messages.slice(0, -1)))]),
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

function show(messages) {
  $("messages").replaceChildren(...messages.map(messageView));
  $("messages").scrollTop = $("messages").scrollHeight;
}

// Applies a change, and follows the end of the chat unless the reader has scrolled up.
function following(change) {
  const list = $("messages");
  const atEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 60;
  change();
  if (atEnd) list.scrollTop = list.scrollHeight;
}

// One at a time: each save names the revision that the last one made.
function save(messages) {
  chat.messages = messages;
  const write = async () => {
    const { id, revision } = await call("POST", "chats", chat);
    if (chat.id && chat.id !== id) say("This chat was changed elsewhere, so it goes on as a copy.");
    Object.assign(chat, { id, revision });
    sessionStorage.setItem("chat", id);
  };
  saving = saving.then(write).catch(report);
  return saving;
}

async function stream(messages, reply, stop) {
  const view = $("messages").lastChild;
  view.classList.add("writing");
  try {
    for await (const chunks of streamReply(messages, stop.signal)) {
      for (const { choices, dropped_messages: dropped } of chunks) {
        const { delta, finish_reason: reason } = choices[0] ?? {};
        reply.content += delta?.content ?? "";
        if (delta?.reasoning_content) reply.reasoning_content = (reply.reasoning_content ?? "") + delta.reasoning_content;
        if (reason === "length") say("The reply was cut short by its length limit or the battery.");
        if (dropped) say(`The oldest ${dropped} messages no longer fit, so the model did not read them.`);
      }
      following(() => fill(view, reply));
    }
  } catch (error) {
    if (!stop.signal.aborted) report(error);
  }
  following(() => view.classList.remove("writing"));
}

// Writes and saves the reply to `messages`. If none comes, the chat stays as it was, and the result is false.
async function answer(messages) {
  if (writing) return false;
  const reply = { role: "assistant", content: "" };
  const stop = new AbortController();
  const keep = async () => {
    const answered = Boolean(reply.content || reply.reasoning_content);
    if (answered) await save([...messages, reply]);
    return answered;
  };
  const run = async () => {
    await stream(messages, reply, stop);
    const answered = await keep();
    if (!answered) show(chat.messages);
    setWriting(null);
    return answered;
  };
  say("");
  show([...messages, reply]);
  setWriting({ stop, keep, done: run() });
  return writing.done;
}

function setWriting(value) {
  writing = value;
  $("send").hidden = Boolean(writing);
  $("stop").hidden = !writing;
  showHealth().catch(() => {});
}

async function stopWriting() {
  writing?.stop.abort();
  await writing?.done;
}

async function open(id) {
  await stopWriting();
  $("drawer").close();
  sessionStorage.removeItem("chat");
  chat = id ? await call("GET", `chats/${encodeURIComponent(id)}`) : { messages: [] };
  if (id) sessionStorage.setItem("chat", id);
  say("");
  show(chat.messages);
}

function chatRow({ id, title, updated, error }) {
  const when = new Date(updated * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const label = [element("span", {}, [error ? "Cannot be opened" : title || id]), element("small", {}, [when])];
  const remove = button("icon", ["×"], async () => {
    if (!confirm(`Delete “${title || id}”?`)) return;
    if (id === chat.id) await open(null);
    await call("DELETE", `chats/${encodeURIComponent(id)}`);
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
  if (!chat.messages.length && !writing) await open(sessionStorage.getItem("chat"));
}

$("composer").onsubmit = guarded(async (event) => {
  event.preventDefault();
  const content = $("draft").value.trim();
  if (!content || writing) return;
  $("draft").value = "";
  const answered = await answer([...chat.messages, { role: "user", content }]);
  if (!answered) $("draft").value = `${content}\n${$("draft").value}`.trim();
});
$("draft").onkeydown = (event) => {
  // On a touch keyboard, Enter is the only way to a new line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = guarded(stopWriting);
$("new-chat").onclick = guarded(() => open(null));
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
  if (document.hidden) writing?.keep(); // Android may end a hidden page without warning
  showHealth().catch(() => {});
};
window.onhashchange = guarded(start);
window.onbeforeunload = (event) => {
  if (writing) event.preventDefault();
};

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
guarded(start)();
