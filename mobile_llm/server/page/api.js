// Requests to the server, with its key.

export class Locked extends Error {}

export function keepKey(key) {
  localStorage.setItem("key", key);
}

// The link's fragment is never sent anywhere. It is taken out of the address so that sharing the page shares no key.
export function takeKeyFromLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  keepKey(key);
  history.replaceState(null, "", location.pathname);
}

async function request(method, path, body, signal) {
  const key = localStorage.getItem("key") ?? "";
  if (!/^[!-~]+$/.test(key)) throw new Locked();
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.status === 401) throw new Locked();
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export async function call(method, path, body) {
  return (await request(method, path, body)).json();
}

// Yields the chunks of a streamed reply, as many at a time as have arrived.
export async function* streamReply(messages, signal) {
  const body = { messages, stream: true, stream_options: { include_usage: true }, drop_old_turns: true };
  const response = await request("POST", "v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The server broke off the reply.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    const data = events.map((event) => event.slice("data: ".length));
    const chunks = data.filter((each) => each !== "[DONE]").map((each) => JSON.parse(each));
    yield chunks.filter((chunk) => !chunk.error);
    if (chunks.at(-1)?.error) throw new Error(chunks.at(-1).error.message);
    if (data.includes("[DONE]")) return;
  }
}
