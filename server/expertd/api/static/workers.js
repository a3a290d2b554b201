// A card for each worker. One that has gone stays for a while, marked as lost.

import { byName, workerColour } from "./colours.js";
import { byId, element, setText, styled, swatch } from "./dom.js";
import { Explorer, markPicked, stepInRows } from "./explorer.js";
import { bytes, count, percent } from "./format.js";
import { singleOut } from "./map.js";

const REMEMBERED_MS = 300_000;
const list = byId("workers");
const cards = new Map();

class Card {
  constructor(id) {
    this.id = id;
    this.swatch = swatch("");
    this.state = element("span", "state");
    this.where = element("div", "where quiet");
    this.bar = element("i");
    this.memory = element("span");
    this.hits = element("span");
    this.root = element(
      "li",
      "worker",
      element("div", "row", this.swatch, element("b", "", id), this.state),
      this.where,
      element("div", "bar", this.bar),
      element("div", "row quiet", this.memory, this.hits),
    );
  }

  show(worker) {
    const { resident_bytes: used, budget_bytes: budget, hits, misses } = worker;
    const background = workerColour(worker.id);
    this.seen = performance.now();
    this.mark(worker.state);
    this.process = `process ${worker.pid} on ${worker.host}`;
    styled(this.swatch, { background });
    styled(this.bar, { background, width: percent(budget ? Math.min(used / budget, 1) : 0) });
    setText(this.where, `${worker.device} · ${worker.link} · ${count(worker.experts, "expert")}`);
    setText(this.memory, budget ? `${bytes(used)} of ${bytes(budget)}` : bytes(used));
    setText(this.hits, hits + misses ? `${percent(hits / (hits + misses))} hits` : "no calls");
  }

  mark(state) {
    setText(this.state, state);
    this.root.dataset.state = this.state.dataset.state = state;
  }
}

const cardOf = (target) => [...cards.values()].find((card) => card.root.contains(target));

const explorer = new Explorer(list, {
  at: ({ target }) => cardOf(target),
  step(card, key) {
    const isReady = (root) => root.dataset.state === "ready";
    const roots = [...list.children].sort((a, b) => isReady(a) - isReady(b)); // as the style sheet orders them
    return key ? cardOf(stepInRows(roots, card.root, key) ?? null) : (card ?? cardOf(roots[0] ?? null));
  },
  show(card) {
    singleOut(card?.id ?? null);
    setText(byId("worker-process"), card?.process ?? "");
    return markPicked(list, card?.root);
  },
  describe: (card) => `${card.root.innerText}. ${card.process}`,
});

/** For when the server does not say how they are. */
export function showWorkersUnknown() {
  for (const card of cards.values()) card.mark("unknown");
  setText(byId("worker-count"), "state unknown");
}

export function showWorkers(workers) {
  const present = new Set(workers.map((worker) => worker.id));
  for (const worker of workers.toSorted((a, b) => byName(a.id, b.id))) {
    if (!cards.has(worker.id)) add(worker.id);
    cards.get(worker.id).show(worker);
  }
  for (const [id, card] of cards) {
    if (present.has(id)) continue;
    card.mark("lost");
    if (performance.now() - card.seen > REMEMBERED_MS) {
      card.root.remove();
      cards.delete(id);
      explorer.forget((one) => one === card);
    }
  }
  const ready = workers.filter((worker) => worker.state === "ready").length;
  setText(byId("worker-count"), cards.size ? `${ready} of ${cards.size} ready` : "none has joined");
}

function add(id) {
  const next = [...cards.keys()].sort(byName).find((other) => byName(other, id) > 0);
  cards.set(id, new Card(id));
  list.insertBefore(cards.get(id).root, cards.get(next)?.root ?? null);
}
