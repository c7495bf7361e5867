// The files that wait beside the draft, until the server has taken them with a question.

import { element } from "./markdown.js";

const MAX_BYTES = 32e6;
let waiting = [];

function show() {
  const chips = waiting.map((file) => {
    const chip = element("button", { onclick: () => dropFiles([file]) }, [`${file.name} ×`]);
    chip.ariaLabel = `Remove ${file.name}`;
    return element("li", {}, [chip]);
  });
  document.getElementById("attached").replaceChildren(...chips);
}

export function waitingFiles() {
  return waiting;
}

export function addFiles(files) {
  if ([...waiting, ...files].reduce((sum, file) => sum + file.size, 0) > MAX_BYTES) {
    throw new Error("A message takes 32 MB of files. Attach fewer, or use /file in mobile-llm chat.");
  }
  waiting = [...waiting, ...files];
  show();
}

export function dropFiles(files) {
  waiting = waiting.filter((file) => !files.includes(file));
  show();
}

export function encoded(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, data: reader.result.split(";base64,")[1] ?? "" });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
}
