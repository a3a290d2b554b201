// Requests to the server. Paths are relative, so that a proxy may serve the page under a prefix.

import { askForKey, keyHeaders } from "./key.js";

const PATIENCE_MS = 15_000;

/** The server answered, and said no. */
export class Refusal extends Error {}

async function request(path, { headers, signal, ...options } = {}) {
  for (;;) {
    const response = await fetch(path, {
      ...options,
      headers: { ...headers, ...keyHeaders() },
      signal: signal ?? AbortSignal.timeout(PATIENCE_MS),
      cache: "no-store",
    });
    if (response.ok) return response;
    const message = (await response.json().catch(() => null))?.error?.message;
    if (response.status === 401) await askForKey();
    else throw message ? new Refusal(message) : new Error(`HTTP ${response.status}`);
  }
}

export const getText = async (path) => (await request(path)).text();

export const getJson = async (path) => (await request(path)).json();

/** The first choice of each event of a streamed answer. */
export async function* stream(path, body, signal) {
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, whole] = ["", false];
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") whole = true;
      else if (line.startsWith("data: ")) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new Refusal(event.error.message);
        yield event.choices[0];
      }
    }
  }
  if (!whole) throw new Error("the stream ended early");
}
