// One answer in the chat: its reasoning, its text, and the token behind each piece of them.

import { element } from "./dom.js";
import { count, number } from "./format.js";
import { flash } from "./lights.js";
import { Prose } from "./prose.js";

export class Reply {
  #parts = { reasoning: new Prose("reasoning"), answer: new Prose("answer") };
  #details = element("details", "", element("summary", "", "Reasoning"), this.#parts.reasoning.root);
  #tokens = 0;
  #first = 0;
  #last = 0;
  pieces = []; // each has its `part`, its `text`, and the `route` of its token
  note = "";
  root = element("div", "assistant", this.#details, this.#parts.answer.root);

  constructor() {
    this.#details.open = this.#details.hidden = true;
    this.root.setAttribute("aria-busy", "true");
  }

  static restored({ pieces, note }) {
    const reply = new Reply();
    for (const piece of pieces) reply.#append(piece);
    reply.end(note);
    return reply;
  }

  /** The answer as the model wrote it, with its fences. */
  get text() {
    return this.pieces.map(({ part, text }) => (part === "answer" ? text : "")).join("");
  }

  /** Takes a streamed choice, of a chat or of a text completion. */
  add({ delta, text: completed, experts }) {
    const route = experts?.at(-1);
    const [reasoning, text] = [delta?.reasoning ?? "", delta?.content ?? completed ?? ""];
    if (reasoning) this.#append({ part: "reasoning", text: reasoning, route });
    if (text) this.#append({ part: "answer", text, route });
    if (!route) return;
    flash({ text: reasoning + text, route });
    this.#tokens += experts.length;
    this.#last = performance.now();
    this.#first ||= this.#last;
  }

  #append(piece) {
    this.pieces.push(piece);
    this.#parts[piece.part].add(piece);
    if (piece.part === "reasoning") this.#details.hidden = false;
  }

  end(remark) {
    const seconds = (this.#last - this.#first) / 1000;
    const notes = [
      this.#tokens && count(this.#tokens, "token"),
      seconds > 0.2 && `${number((this.#tokens - 1) / seconds)} tokens/s`,
      remark,
    ];
    this.note = notes.filter(Boolean).join(" · ");
    for (const part of Object.values(this.#parts)) part.endLine();
    this.root.append(element("p", "quiet", this.note));
    this.root.setAttribute("aria-busy", "false");
  }

  /** Says what went wrong, with any buttons that help, and brings that into view. */
  fail(message, ...remedies) {
    const problem = element("div", "problem", element("p", "error", message), ...remedies);
    problem.setAttribute("role", "alert");
    this.root.appendChild(problem).scrollIntoView({ block: "center" });
  }
}
