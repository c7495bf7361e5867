// The dialog for a chat's model, title, system message and sampling.

import { call } from "./api.js";
import { $, guarded, say } from "./dom.js";
import { element } from "./markdown.js";

const NUMBERS = ["temperature", "top_p", "max_tokens", "seed"];

// `page` has chat() and change(model, changes). Only the fields that the user has changed are sent.
export function setUpSettings(page) {
  const fields = $("options").elements;
  let before;

  function values() {
    const number = (name) => (fields[name].value === "" ? null : fields[name].valueAsNumber);
    const settings = Object.fromEntries(NUMBERS.map((name) => [name, number(name)]));
    return { title: fields.title.value, system: fields.system.value, ...settings, think: JSON.parse(fields.think.value) };
  }

  $("show-settings").onclick = guarded(async () => {
    const { data } = await call("GET", "v1/models");
    const chat = page.chat();
    const names = data.filter((model) => model.kind === "language").map((model) => model.id);
    fields.model.replaceChildren(...names.map((name) => element("option", { selected: name === $("model").textContent }, [name])));
    fields.title.value = chat.title ?? "";
    fields.system.value = chat.system ?? "";
    fields.think.value = JSON.stringify(chat.settings?.think ?? null);
    for (const name of NUMBERS) fields[name].value = chat.settings?.[name] ?? "";
    before = values();
    say("", "refused-option");
    $("settings").showModal();
  });
  $("close-settings").onclick = () => $("settings").close();
  $("options").onsubmit = async (event) => {
    event.preventDefault();
    const changed = Object.entries(values()).filter(([name, value]) => value !== before[name]);
    try {
      await page.change(fields.model.value, Object.fromEntries(changed));
      $("settings").close();
    } catch (error) {
      say(error instanceof TypeError ? "The server does not answer." : error.message, "refused-option");
    }
  };
}
