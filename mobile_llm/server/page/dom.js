// Small helpers for the page's elements, and the one way in which failures reach the user.

import { Locked } from "./api.js";
import { element } from "./markdown.js";

export const $ = (id) => document.getElementById(id);

export function say(text, where = "notice") {
  $(where).textContent = text;
  $(where).hidden = !text;
}

// A lost server has a notice of its own, which the next answer clears.
export function report(error) {
  if (error instanceof Locked) $("locked").showModal();
  else if (error instanceof TypeError || error.name === "TimeoutError") {
    say("The server does not answer. Open Termux, or start mobile-llm serve again.", "offline");
    document.dispatchEvent(new Event("offline-server"));
  } else say(error.message);
}

// An event handler whose failures reach the user.
export function guarded(action) {
  return async (event) => {
    try {
      await action(event);
    } catch (error) {
      report(error);
    }
  };
}

export function button(className, label, action, ariaLabel = null) {
  return element("button", { className, ariaLabel, type: "button", onclick: guarded(action) }, [label].flat());
}

// A page that came over plain HTTP from another device has no navigator.clipboard.
export async function copy(text, source) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    const holder = element("textarea", { value: text, readOnly: true, className: "unseen" });
    document.body.append(holder);
    holder.select();
    const copied = document.execCommand("copy");
    holder.remove();
    if (!copied) throw new Error("This browser does not let the page copy. Select the text instead.");
  }
  source.classList.add("copied");
  setTimeout(() => source.classList.remove("copied"), 1500);
}
