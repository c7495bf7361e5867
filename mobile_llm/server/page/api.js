// Requests to the server, with its key.

export class Locked extends Error {}

export const pathOf = (id) => `chats/${encodeURIComponent(id)}`;

// Takes a key, or a whole link with one. A key is kept only if the server accepts it, so a good one is never lost.
export async function keepKey(text) {
  const key = new URLSearchParams(text.trim().split("#")[1]).get("key") ?? text.trim();
  try {
    await request("GET", "health", undefined, undefined, key);
  } catch (error) {
    if (error instanceof Locked) return false;
    throw error;
  }
  localStorage.setItem("key", key);
  return true;
}

// The link's fragment is never sent anywhere. It is taken out of the address so that sharing the page shares no key.
// Returns whether it had a key that the server refused.
export async function takeKeyFromLink() {
  if (!new URLSearchParams(location.hash.slice(1)).get("key")) return false;
  const accepted = await keepKey(location.hash);
  history.replaceState(null, "", location.pathname);
  return !accepted;
}

async function request(method, path, body, signal, key = localStorage.getItem("key") ?? "") {
  if (!/^[!-~]+$/.test(key)) throw new Locked();
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.status === 401) throw new Locked();
  if (!response.ok) throw Object.assign(new Error(), (await response.json()).error);
  return response;
}

export async function call(method, path, body, signal) {
  return (await request(method, path, body, signal)).json();
}

// Yields a chat's events, as many at a time as have arrived. The last one is the chat at rest.
export async function* chatEvents(method, path, body, signal) {
  const response = await request(method, path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new TypeError("The server broke off."); // as fetch reports a lost connection
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    const events = lines.map((line) => JSON.parse(line));
    yield events;
    if (events.at(-1)?.chat?.writing === false) return;
  }
}
