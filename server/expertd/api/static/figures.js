// Throughput and latency, from the change in /metrics between two polls.

import { byId, element, setText } from "./dom.js";
import { number } from "./format.js";

const POINTS = 60;

// A measure takes the growth of a series and its present value, and gives NaN when it has nothing to say.
const rate = (name) => (grown) => grown(`${name}_total`) / grown("clock");
const mean = (name) => (grown) => (1000 * grown(`${name}_seconds_sum`)) / grown(`${name}_seconds_count`);
const level = (name) => (_, now) => now[name] ?? 0;

const LANGUAGE = [
  ["Generated", "tokens/s", rate("generated_tokens")],
  ["Prompts", "tokens/s", rate("prompt_tokens")],
  ["First token", "ms", mean("first_token")],
  ["Between tokens", "ms", mean("inter_token")],
  ["Requests", "running", level("router_running")],
];
const LAYERS = [
  ["Answered", "requests/s", rate("requests")],
  ["Computed", "rows/s", rate("worker_rows")],
  [
    "Round trip",
    "ms",
    (grown) => (1000 * grown("worker_round_trip_seconds_total")) / grown("worker_round_trips_total"),
  ],
  ["Requests", "running", level("router_running")],
];

let [chosen, tiles, before] = [null, [], null];

function svg(tag, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  made.append(...children);
  return made;
}

class Tile {
  constructor([title, unit, measure]) {
    Object.assign(this, { measure, history: [], value: element("b", "", "–") });
    [this.area, this.line] = [svg("polygon"), svg("polyline")];
    const sparkline = svg("svg", this.area, this.line);
    sparkline.setAttribute("viewBox", `0 0 ${POINTS - 1} 1`);
    sparkline.setAttribute("preserveAspectRatio", "none");
    const reading = element("div", "", this.value, element("span", "quiet", unit));
    this.root = element("div", "card figure", element("div", "quiet", title), reading, sparkline);
  }

  add(value) {
    if (!Number.isFinite(value)) return;
    this.history = [...this.history, value].slice(-POINTS);
    setText(this.value, value < 1000 ? number(value) : Math.round(value).toLocaleString("en"));
    const shown = this.history.length > 1 ? this.history : [value, value];
    const [top, step] = [Math.max(...shown) || 1, (POINTS - 1) / (shown.length - 1)];
    const points = shown.map((one, index) => `${index * step},${0.95 - (0.85 * one) / top}`).join(" ");
    this.line.setAttribute("points", points);
    this.area.setAttribute("points", `0,1 ${points} ${POINTS - 1},1`);
  }
}

/** Each series without its prefix, summed over its labels. */
function totals(text) {
  const sums = { clock: performance.now() / 1000 };
  for (const [, name, value] of text.matchAll(/^expertd_(\w+)(?:\{.*\})? (\S+)$/gm)) {
    sums[name] = (sums[name] ?? 0) + Number(value);
  }
  return sums;
}

export function chooseFigures(language) {
  const wanted = language ? LANGUAGE : LAYERS;
  if (wanted === chosen) return;
  [chosen, tiles] = [wanted, wanted.map((figure) => new Tile(figure))];
  byId("figures").replaceChildren(...tiles.map((tile) => tile.root));
}

/** For when the last readings can no longer be taken for the present. */
export function blankFigures() {
  for (const tile of tiles) setText(tile.value, "–");
  before = null;
}

export function showFigures(text) {
  const now = totals(text);
  const grown = (name) => {
    const growth = (now[name] ?? 0) - (before[name] ?? 0);
    return growth < 0 ? NaN : growth; // its process has been restarted
  };
  if (before) for (const tile of tiles) tile.add(tile.measure(grown, now));
  before = now;
}
