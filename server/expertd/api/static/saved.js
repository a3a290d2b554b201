// The chat as it is kept for this tab, so that a reload loses nothing.

import { Reply } from "./reply.js";
import { keep, recall } from "./storage.js";

const ITEM = "chat";

/** Routes take far more room than text, so when room runs out the older turns lose theirs. */
export function saveChat({ model, draft, turns }) {
  for (let routed = turns.length; ; routed >>= 1) {
    const records = turns.map(({ question, reply }, index) => ({
      question,
      note: reply.note || "cut short by a reload",
      pieces: index < turns.length - routed ? reply.pieces.map(withoutRoute) : reply.pieces,
    }));
    if (keep(ITEM, JSON.stringify({ model, draft, turns: records })) || !routed) return;
  }
}

export function loadChat() {
  try {
    const { model, draft, turns } = JSON.parse(recall(ITEM));
    const restored = turns.map((turn) => ({ question: String(turn.question), reply: Reply.restored(turn) }));
    return { model, draft: draft ?? "", turns: restored };
  } catch {
    return { model: null, draft: "", turns: [] }; // nothing was kept, or another version of the page kept it
  }
}

const withoutRoute = ({ part, text }) => ({ part, text });
