// The conversation: sending a turn, stopping it, and starting anew. The model sees every question on screen.

import { Refusal, stream, Unreachable } from "./api.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";
import { loadChat, saveChat } from "./saved.js";
import { forgetRemovedTokens } from "./tokens.js";

const CONTINUED_TOKENS = 256; // a model without a chat template seldom ends by itself
const FULL = "This chat has outgrown the model's context, so it cannot go on.";
const [log, prompt] = [byId("turns"), byId("prompt")];
let turns = []; // each has its `question` and its `reply`, and all but a running one have an answer
let model = null; // the one whose experts the tokens name
let running = null;
let following = false;

async function answer(messages, reply, signal) {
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
    return { full: (await read("v1/chat/completions", { messages })) === "length" };
  } catch (error) {
    if (!(error instanceof Refusal && error.message.includes("has no chat template"))) throw error;
    await read("v1/completions", { prompt: messages.at(-1).content, max_tokens: CONTINUED_TOKENS });
    return { remark: "no chat template, so this continues your text" };
  }
}

async function send(question) {
  const messages = turns.flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.reply.text },
  ]);
  const [reply, controller] = [new Reply(), new AbortController()];
  for (const past of log.querySelectorAll(".unanswered, .problem")) past.remove();
  forgetRemovedTokens();
  const bubble = show({ question, reply });
  setRunning(controller);
  const { remark, full, error } = await answer(
    [...messages, { role: "user", content: question }],
    reply,
    controller.signal,
  ).catch((error) => (controller.signal.aborted ? { remark: "stopped" } : { error }));
  if (running !== controller) return; // a new chat has begun
  setRunning(null);
  follow();
  reply.end(error && reply.text ? "cut short" : remark);
  // Many templates refuse a question without an answer, so it goes back into the box.
  if (!reply.text) {
    turns.pop();
    bubble.remove();
    prompt.value = withDraft(question);
    reply.root.classList.add("unanswered");
  }
  if (error) explain(error, reply);
  else if (full) reply.fail(FULL, newChatButton());
  else if (!reply.text && !controller.signal.aborted) reply.fail("The model ended without an answer.");
  else if (!reply.pieces.length) reply.root.remove();
  save();
}

function explain(error, reply) {
  if (error instanceof Unreachable) {
    reply.fail(reply.pieces.length ? "The connection to the server was lost." : error.message);
  } else if (!(error instanceof Refusal && error.tooLong)) reply.fail(error.message);
  else if (turns.length) reply.fail(FULL, newChatButton());
  else reply.fail("This message is longer than the model's context. Shorten it, and send it again.");
}

function newChatButton() {
  const button = element("button", "", "Start a new chat");
  button.addEventListener("click", newChat);
  return button;
}

function newChat() {
  running?.abort();
  setRunning(null);
  turns = [];
  log.replaceChildren();
  forgetRemovedTokens();
  prompt.focus();
  save();
}

/** Adds a turn, and returns its question's element. */
function show(turn) {
  const bubble = element("div", "user", turn.question);
  turns.push(turn);
  log.append(bubble, turn.reply.root);
  log.scrollTop = log.scrollHeight;
  return bubble;
}

const withDraft = (...questions) => [...questions, prompt.value].filter(Boolean).join("\n\n");

function save() {
  const waiting = turns.filter(({ reply }) => !reply.text).map(({ question }) => question);
  saveChat({ model, draft: withDraft(...waiting), turns: turns.filter(({ reply }) => reply.text) });
}

/** Call before adding text: keeps the end in view, unless the reader has scrolled away from it. */
function follow() {
  if (following) return;
  following = true;
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  requestAnimationFrame(() => {
    following = false;
    if (atEnd) log.scrollTop = log.scrollHeight;
  });
}

/** Stop appears beside Send, not in its place, where the second half of a double click would hit it. */
function setRunning(controller) {
  running = controller;
  if (!running && document.activeElement === byId("stop")) prompt.focus();
  byId("send").setAttribute("aria-disabled", Boolean(running));
  byId("stop").hidden = !running;
}

/** A chat outlives a change of model, but its tokens' routes then name experts that are not on the map. */
export function setChatModel(id) {
  if (model && model !== id) {
    for (const piece of turns.flatMap(({ reply }) => reply.pieces)) delete piece.route;
    forgetRemovedTokens();
  }
  model = id;
}

export function startChat() {
  const saved = loadChat();
  model = saved.model;
  prompt.value ||= saved.draft;
  saved.turns.forEach(show);
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", save); // a phone may drop a hidden tab without a pagehide

  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    const question = prompt.value;
    prompt.focus();
    if (running || !question.trim()) return;
    prompt.value = "";
    send(question);
  });
  // A refused question is back in the box at once, where a second click or a held key would send it again.
  byId("send").addEventListener("click", (event) => {
    if (event.detail < 2) return;
    event.preventDefault();
    prompt.focus();
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) byId("ask").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", newChat);
}
