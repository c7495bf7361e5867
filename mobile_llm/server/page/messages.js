// How a message looks. `actions` are what its buttons do: retry(), edit(index, text) and version(index, step).

import { call } from "./api.js";
import { button, copy, report } from "./dom.js";
import { element, markdown } from "./markdown.js";

const ENDINGS = {
  length: "Cut at the token limit",
  context: "Cut: the context is full",
  battery: "Cut: the battery is low",
  cancelled: "Stopped before its end",
  error: "Stopped by an error",
};

export function messageView(message, index, actions) {
  if (message.role === "assistant") return replyView(message, index, actions);
  const text = element("div", { className: "said", dir: "auto" }, [message.content]);
  const bubble = element("div", { className: "bubble" }, [...(message.pictures ?? []).map(pictureView), text]);
  const view = element("article", { className: message.role }, [bubble]);
  if (message.role !== "user") return view;
  const edit = button("edit", [], () => view.append(editor(message.content, (changed) => actions.edit(index, changed))), "Edit");
  view.append(element("footer", {}, [...versions(message, index, actions), edit]));
  return view;
}

function replyView(message, index, actions) {
  const copyAll = button("copy", [], () => copy(message.content, copyAll), "Copy");
  copyAll.hidden = !message.content;
  const view = element("article", { className: "assistant" }, [
    element("details", {}, [element("summary", {}, ["Thinking"]), element("p", { dir: "auto" })]),
    element("div", { className: "text" }),
    element("ul", { className: "sources" }, [message.sources ?? []].flat().map((each) => element("li", {}, [`${each}`]))),
    element("footer", {}, [
      element("span", { className: "ending" }, [ENDINGS[message.finish_reason] ?? ""]),
      copyAll,
      button("retry", "Try again", actions.retry),
      ...versions(message, index, actions),
    ]),
  ]);
  fill(view, message);
  return view;
}

export function fill(view, message) {
  const [thinking, text] = view.children;
  thinking.hidden = !message.reasoning_content;
  thinking.lastChild.textContent = message.reasoning_content ?? "";
  // Blocks that have not changed stay, and with them the selection and their layout.
  const blocks = [...withButtons(element("div", {}, markdown(message.content))).children];
  let same = 0;
  while (same < blocks.length && blocks[same].isEqualNode(text.children[same] ?? null)) same++;
  while (text.children.length > same) text.lastChild.remove();
  text.append(...blocks.slice(same));
}

// Each block takes its direction from its own first letters, and each block of code gets a button.
function withButtons(root) {
  for (const block of root.children) block.dir = "auto";
  for (const code of root.querySelectorAll("pre")) {
    const own = button("copy", [], () => copy(code.textContent, own), "Copy the code");
    const frame = element("div", { className: "code", dir: "ltr" }, [own]);
    code.replaceWith(frame);
    frame.append(Object.assign(code, { dir: "ltr" }));
  }
  return root;
}

function pictureView(name) {
  const view = element("img", { alt: "Picture" });
  call("GET", `pictures/${name}`).then(({ url }) => (view.src = url), report);
  return view;
}

function versions(message, index, actions) {
  if (!message.versions) return [];
  return [
    button("earlier", "‹", () => actions.version(index, -1), "The version before"),
    element("span", { className: "versions" }, [`${message.versions} versions`]),
    button("later", "›", () => actions.version(index, 1), "The next version"),
  ];
}

// It stays until the server has taken the new question, which replaces this view.
function editor(value, send) {
  const text = element("textarea", { value, dir: "auto", ariaLabel: "The question" });
  const form = element("div", { className: "editor" }, [
    text,
    button("cancel", "Cancel", () => form.remove()),
    button("confirm", "Send", async () => {
      if (text.value.trim()) await send(text.value.trimEnd());
      if (text.value === value) form.remove();
    }),
  ]);
  queueMicrotask(() => text.focus());
  return form;
}
