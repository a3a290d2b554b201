// One answer in the chat: its reasoning, its text, and the token behind each piece of them.

import { byId, element } from "./dom.js";
import { count, number } from "./format.js";
import { flash, hold } from "./lights.js";

const tokens = new WeakMap(); // by their spans

export class Reply {
  #thoughts = element("div", "reasoning");
  #details = element("details", "", element("summary", "", "Reasoning"), this.#thoughts);
  #answer = element("div", "answer");
  #tokens = 0;
  #first = 0;
  #last = 0;
  root = element("div", "assistant", this.#details, this.#answer);

  constructor() {
    this.#details.open = this.#details.hidden = true;
    this.root.setAttribute("aria-busy", "true");
  }

  get text() {
    return this.#answer.textContent;
  }

  /** Takes a streamed choice, of a chat or of a text completion. */
  add({ delta, text: completed, experts }) {
    const route = experts?.at(-1);
    const [reasoning, text] = [delta?.reasoning ?? "", delta?.content ?? completed ?? ""];
    for (const [piece, parent] of [[reasoning, this.#thoughts], [text, this.#answer]]) {
      if (!piece) continue;
      const span = parent.appendChild(element("span", "token", piece));
      if (route) tokens.set(span, { text: piece, route });
    }
    if (reasoning) this.#details.hidden = false;
    if (!route) return;
    flash({ text: reasoning + text, route });
    this.#tokens += experts.length;
    this.#last = performance.now();
    this.#first ||= this.#last;
  }

  fail(message) {
    this.root.append(element("p", "error", message));
  }

  end(remark) {
    const seconds = (this.#last - this.#first) / 1000;
    const notes = [
      this.#tokens && count(this.#tokens, "token"),
      seconds > 0.2 && `${number((this.#tokens - 1) / seconds)} tokens/s`,
      remark,
    ];
    this.root.append(element("p", "quiet", notes.filter(Boolean).join(" · ")));
    this.root.setAttribute("aria-busy", "false");
  }
}

byId("turns").addEventListener("pointerover", (event) => hold(tokens.get(event.target) ?? null));
byId("turns").addEventListener("pointerleave", (event) => event.pointerType === "touch" || hold(null));
