// One way to pick a token, a cell or a worker: by mouse, by touch or from the keyboard.

import { byId, setText } from "./dom.js";

const KEYS = new Set(["ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown", "Home", "End"]);

/**
 * An area that is one stop for Tab. A mouse picks what it is over, and the arrows move a cursor. A tap or Enter
 * pins an item, until the next tap or Escape. `items` has:
 *   at(event)        the item under a pointer
 *   step(item, key)  the item that a key leads to; without a key, `item` if it is still there, or else a first one
 *   show(item)       shows an item, or none for null, and returns the element that marks it
 *   describe(item)   the words for a screen reader
 */
export class Explorer {
  #items;
  #shown = null;
  #cursor = null;
  #pinned = null;

  constructor(area, items) {
    this.#items = items;
    const at = (event) => (area.contains(event.target) && items.at(event)) || null;
    area.tabIndex = 0;
    area.addEventListener("pointermove", (event) => event.pointerType === "touch" || this.#show(at(event)));
    area.addEventListener("pointerleave", (event) => event.pointerType === "touch" || this.#show(null));
    area.addEventListener("focus", () => area.matches(":focus-visible") && this.#move());
    area.addEventListener("blur", () => this.#shown === this.#cursor && this.#show(null));
    area.addEventListener("keydown", (event) => event.target === area && this.#press(event));
    // A finger that scrolls ends with pointercancel, so only a tap or a click comes here.
    document.addEventListener("pointerup", (event) => {
      const item = at(event);
      const byMouse = event.pointerType === "mouse";
      this.#cursor = item ?? this.#cursor;
      this.#pinned = byMouse || item === this.#pinned ? null : item;
      this.#show(byMouse ? item : null);
    });
    document.addEventListener("keydown", (event) => event.key === "Escape" && this.clear());
  }

  clear() {
    this.#pinned = null;
    this.#show(null);
  }

  /** Call when items have been removed. */
  forget(isGone) {
    if (this.#cursor && isGone(this.#cursor)) this.#cursor = null;
    if (this.#pinned && isGone(this.#pinned)) this.#pinned = null;
    if (this.#shown && isGone(this.#shown)) this.#show(null);
  }

  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (KEYS.has(event.key)) this.#move(event.key);
    else if (event.key === "Enter") {
      this.#move();
      this.#pinned = this.#pinned === this.#cursor ? null : this.#cursor;
      if (this.#pinned) setText(byId("spoken"), "Pinned, until Escape.");
    } else return;
    event.preventDefault();
  }

  #move(key) {
    const from = this.#items.step(this.#cursor);
    this.#cursor = (from && key && from === this.#cursor && this.#items.step(from, key)) || from || null;
    this.#shown = this.#cursor ?? this.#pinned;
    this.#items.show(this.#shown)?.scrollIntoView({ block: "nearest", inline: "nearest" });
    if (this.#cursor) setText(byId("spoken"), this.#items.describe(this.#cursor));
  }

  #show(item) {
    item ??= this.#pinned;
    if (item !== this.#shown) this.#items.show((this.#shown = item));
  }
}

/** Where a key leads among elements that flow in rows, as text does. */
export function stepInRows(elements, current, key) {
  const index = elements.indexOf(current);
  if (key === "Home" || key === "End") return elements.at(key === "Home" ? 0 : -1);
  const way = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  if (key === "ArrowLeft" || key === "ArrowRight") return elements[index + way];
  const box = (one) => [...one.getClientRects()].at(-1) ?? one.getBoundingClientRect();
  const sameRow = (a, b) => Math.abs(box(a).top - box(b).top) < box(a).height / 2;
  const distance = (one) => Math.abs(box(one).left - box(current).left);
  let nearest;
  for (let at = index + way; elements[at]; at += way) {
    if (sameRow(current, elements[at])) continue;
    if (nearest && !sameRow(nearest, elements[at])) break;
    if (!nearest || distance(elements[at]) < distance(nearest)) nearest = elements[at];
  }
  return nearest;
}

/** Gives `target` alone, of the elements in `area`, the look of one that is picked. */
export function markPicked(area, target) {
  area.querySelector(".picked")?.classList.remove("picked");
  target?.classList.add("picked");
  return target;
}
