// The conversation: sending a turn, stopping it, and starting anew.

import { Refusal, stream } from "./api.js";
import { byId, element } from "./dom.js";
import { hold } from "./lights.js";
import { Reply } from "./reply.js";

const CONTINUED_TOKENS = 256; // a model without a chat template seldom ends by itself
const [turns, prompt] = [byId("turns"), byId("prompt")];
let messages = [];
let running = null;
let following = false;

async function answer(asked, reply, signal) {
  const read = async (path, body) => {
    let reason;
    for await (const choice of stream(path, { ...body, return_experts: true }, signal)) {
      follow();
      reply.add(choice);
      reason = choice.finish_reason;
    }
    return reason;
  };
  try {
    return (await read("v1/chat/completions", { messages: asked })) === "length" ? "the context is full" : "";
  } catch (error) {
    if (!(error instanceof Refusal && error.message.includes("has no chat template"))) throw error;
    await read("v1/completions", { prompt: asked.at(-1).content, max_tokens: CONTINUED_TOKENS });
    return "no chat template, so this continues your text";
  }
}

async function send(content) {
  const [history, asked, reply] = [messages, { role: "user", content }, new Reply()];
  turns.append(element("div", "user", content), reply.root);
  turns.scrollTop = turns.scrollHeight;
  setRunning(new AbortController());
  let remark = "";
  try {
    remark = await answer([...history, asked], reply, running.signal);
  } catch (error) {
    if (running.signal.aborted) remark = "stopped";
    else {
      reply.fail(error instanceof Refusal ? error.message : `The server could not be reached (${error.message}).`);
      prompt.value ||= content;
    }
  }
  follow();
  reply.end(remark);
  // Many templates insist that the roles alternate, so a question without an answer is left out.
  if (reply.text) history.push(asked, { role: "assistant", content: reply.text });
  setRunning(null);
}

/** Call before adding text: keeps the end in view, unless the reader has scrolled away from it. */
function follow() {
  if (following) return;
  following = true;
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  requestAnimationFrame(() => {
    following = false;
    if (atEnd) turns.scrollTop = turns.scrollHeight;
  });
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

export function startChat() {
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    const content = prompt.value;
    if (running || !content.trim()) return;
    prompt.value = "";
    prompt.focus();
    send(content);
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", () => {
    running?.abort();
    messages = [];
    turns.replaceChildren();
    hold(null);
    prompt.focus();
  });
}
