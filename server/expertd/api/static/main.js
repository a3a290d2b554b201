// Polls the server, one request at a time, and hands each answer to the part that shows it.

import { getJson, getText, Refusal } from "./api.js";
import { setChatModel, startChat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { blankFigures, chooseFigures, showFigures } from "./figures.js";
import { showExperts } from "./map.js";
import { showWorkers, showWorkersUnknown } from "./workers.js";

const POLL_MS = 1500;
const IDLE_CENSUS_MS = 10_000;
const BYTES_PER_MS = 100; // what one route may cost the server, on average

/** A route whose answer grows with the model. The larger it is, the less often it is fetched. */
class Rationed {
  #at = -Infinity;
  #size = 0;

  constructor(path, show) {
    Object.assign(this, { path, show });
  }

  async fetch() {
    const text = await getText(this.path);
    [this.#at, this.#size] = [performance.now(), text.length];
    this.show(text);
  }

  async fetchIfDue(leastMs = 0) {
    const due = performance.now() - this.#at >= Math.max(leastMs, this.#size / BYTES_PER_MS);
    if (due) await this.fetch();
    return due;
  }
}

const metrics = new Rationed("metrics", showFigures);
const census = new Rationed("v1/experts", (text) => showExperts(JSON.parse(text).experts));
const shown = { routers: null, placement: null, work: null };

const digest = (rows, ...fields) => JSON.stringify(rows.map((row) => fields.map((field) => row[field])));

function showState(state, notice = "") {
  setText(byId("state"), state);
  byId("state").dataset.state = state;
  setText(byId("notice"), notice);
  byId("notice").hidden = !notice;
}

function showModel(model) {
  setText(byId("model"), model?.id ?? "single layers");
  document.title = model ? `expertd · ${model.id}` : "expertd";
  byId("chat").hidden = !model;
  if (model) setChatModel(model.id);
  chooseFigures(Boolean(model));
}

async function poll() {
  const { ready, detail, routers, workers } = await getJson("v1/cluster").catch((error) => {
    showWorkersUnknown();
    blankFigures();
    throw error;
  });
  const now = {
    routers: digest(routers, "id"),
    placement: digest(workers, "id", "pid", "state", "experts") + digest(routers, "placements"),
    work: digest(workers, "rows", "resident_experts"),
  };
  showState(ready ? "ready" : "not ready", ready ? "" : `The server cannot take requests now: ${detail}.`);
  showWorkers(workers);
  if (now.routers !== shown.routers) showModel((await getJson("v1/models")).data[0]);
  shown.routers = now.routers;
  await metrics.fetchIfDue();
  if (!ready) return;
  if (now.placement !== shown.placement) await census.fetch();
  else if (!(await census.fetchIfDue(now.work === shown.work ? IDLE_CENSUS_MS : 0))) return;
  Object.assign(shown, now);
}

async function pollForever() {
  for (;;) {
    while (document.hidden) {
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    try {
      await poll();
      byId("board").classList.remove("stale");
    } catch (error) {
      if (error instanceof Refusal) showState("not ready", error.message);
      else showState("unreachable", `${error.message} This page keeps trying.`);
      byId("board").classList.add("stale");
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

chooseFigures(true);
startChat();
pollForever();
