// Requests to the server. Paths are relative, so that a proxy may serve the page under a prefix.

import { askForKey, keyHeaders } from "./key.js";

const TIMEOUT_MS = 15_000;

/** The server answered, and said no. */
export class Refusal extends Error {
  constructor({ message, code }, status) {
    super(message);
    this.tooLong = code === "context_length_exceeded" || status === 413;
  }
}

/** No answer came, or only a proxy's, or it broke off. Browsers have no plain words for these. */
export class Unreachable extends Error {
  message = "The server does not answer. It may have stopped, or the network may be down.";
}

function unreachable() {
  throw new Unreachable();
}

async function request(path, { headers, signal, ...options } = {}) {
  for (;;) {
    const response = await fetch(path, {
      ...options,
      headers: { ...headers, ...keyHeaders() },
      signal: signal ?? AbortSignal.timeout(TIMEOUT_MS),
      cache: "no-store",
    }).catch(unreachable);
    if (response.ok) return response;
    const error = (await response.json().catch(() => null))?.error;
    if (response.status === 401) await askForKey();
    else if (error?.message) throw new Refusal(error, response.status);
    else if (response.status >= 500) unreachable();
    else throw new Refusal({ message: `The request was refused, with status ${response.status}.` }, response.status);
  }
}

export const getText = async (path) => (await request(path)).text().catch(unreachable);

export const getJson = async (path) => (await request(path)).json().catch(unreachable);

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
  for (let part; !(part = await reader.read().catch(unreachable)).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") whole = true;
      else if (line.startsWith("data: ")) {
        const event = JSON.parse(line.slice("data: ".length));
        if (event.error) throw new Refusal(event.error);
        yield event.choices[0];
      }
    }
  }
  if (!whole) unreachable();
}
