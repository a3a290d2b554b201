// A model's text as it streams in. Fenced code gets a block of its own; nothing else is interpreted.

import { element, setText } from "./dom.js";
import { forgetRemovedTokens, tokenSpan } from "./tokens.js";

const OPENING = /^([ \t]*)(`{3,}(?!.*`)|~{3,})\s*(\S*)/;
const CLOSING = /^([ \t]*)(`{3,}|~{3,})\s*$/;
const COPIED_MS = 2000;

export class Prose {
  #line = []; // the spans of the unfinished line
  #block = null; // the open code block

  constructor(className) {
    this.root = element("div", className);
  }

  add(token) {
    for (const part of token.text.split(/(?<=\n)/)) {
      this.#line.push((this.#block?.code ?? this.root).appendChild(tokenSpan(part, token)));
      if (part.endsWith("\n")) this.endLine();
    }
  }

  /** Only a whole line can be told to be a fence. */
  endLine() {
    const spans = this.#line.splice(0);
    const line = spans.map((span) => span.textContent).join("");
    const [found, indent, fence, language] = line.match(this.#block ? CLOSING : OPENING) ?? [];
    if (found && !this.#block) {
      this.#block = new CodeBlock(indent.length, fence, language);
      this.root.append(this.#block.root);
    } else if (found && this.#block.isClosedBy(indent.length, fence)) this.#block = null;
    else return this.#block?.outdent(spans, line);
    for (const span of spans) span.remove();
    forgetRemovedTokens();
  }
}

class CodeBlock {
  code = element("code");
  #button = element("button", "", "Copy");

  constructor(indent, fence, language) {
    Object.assign(this, { indent, fence });
    const bar = element("div", "bar quiet", element("span", "", language), this.#button);
    this.root = element("div", "code", bar, element("pre", "", this.code));
    this.#button.addEventListener("click", () => this.#copy());
  }

  isClosedBy(indent, fence) {
    return fence.startsWith(this.fence) && indent < this.indent + 4;
  }

  /** A block within a list is indented as a whole, which is no part of the code. */
  outdent(spans, line) {
    let left = Math.min(this.indent, line.search(/[^ \t]|$/));
    for (const span of spans) {
      if (left <= 0) break;
      const text = span.textContent;
      if (text.length > left) span.textContent = text.slice(left);
      else span.remove();
      left -= text.length;
    }
  }

  async #copy() {
    let copied = true;
    try {
      // Without its last newline, a command that is pasted into a shell does not run at once.
      await navigator.clipboard.writeText(this.code.textContent.replace(/\r?\n$/, ""));
    } catch {
      // Plain HTTP from another host has no clipboard API.
      getSelection().selectAllChildren(this.code);
      copied = document.execCommand("copy");
    }
    setText(this.#button, copied ? "Copied" : "Selected");
    setTimeout(setText, COPIED_MS, this.#button, "Copy");
  }
}
