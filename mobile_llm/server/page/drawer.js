// The list of saved chats, and the search in them.

import { call, pathOf } from "./api.js";
import { $, button, guarded } from "./dom.js";
import { element } from "./markdown.js";

const SEARCH_DELAY_MS = 200;
let latest = 0; // the number of the last request: the answers to earlier ones are dropped
let typing;

// `page` has currentId(), open(id) and deleted(id).
export function setUpDrawer(page) {
  function row({ id, title, updated, error }) {
    const when = new Date(updated * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
    const name = element("span", { dir: "auto" }, [error ? "Cannot be opened" : title || id]);
    const remove = async () => {
      if (!confirm(`Delete “${title || id}”?`)) return;
      await call("DELETE", pathOf(id));
      await page.deleted(id);
      view.remove();
    };
    const view = element("li", { className: id === page.currentId() ? "current" : "" }, [
      button("open", [name, element("small", {}, [when])], () => page.open(id)),
      button("icon", "×", remove, "Delete"),
    ]);
    return view;
  }

  async function list(kept) {
    const own = ++latest;
    const { chats, more } = await call("GET", `chats?${new URLSearchParams({ offset: kept.length, words: $("search").value })}`);
    if (own !== latest) return;
    $("chats").replaceChildren(...kept, ...chats.map(row));
    $("older").hidden = !more;
  }

  $("older").onclick = guarded(() => list([...$("chats").children]));
  $("search").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(guarded(() => list([])), SEARCH_DELAY_MS);
  };
  $("show-chats").onclick = guarded(async () => {
    $("search").value = "";
    await list([]);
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
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
}
