// The ways to colour the map. Each gives an expert's colours, one for each replica, and a legend.

import { element, styled, swatch } from "./dom.js";
import { number } from "./format.js";

const TIERS = { gpu: "GPU", ram: "RAM", pinned: "pinned RAM", disk: "disk" };
const SHADES = 64;
const GOLDEN_ANGLE = 137.5;
const LIGHTNESSES = [0.69, 0.52, 0.84]; // one for each eight workers, since more hues than that look alike
const MOST_NAMED = 6;
const places = new Map(); // a worker keeps its colour when others come and go

export const darkness = matchMedia("(prefers-color-scheme: dark)");

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

export const tierName = (tier) => TIERS[tier] ?? tier;

export const byName = new Intl.Collator("en", { numeric: true }).compare;

export function workerColour(id) {
  if (!places.has(id)) places.set(id, places.size);
  const place = places.get(id);
  const lightness = LIGHTNESSES[Math.floor(place / 8) % LIGHTNESSES.length];
  return `oklch(${lightness} 0.125 ${(250 + place * GOLDEN_ANGLE) % 360})`;
}

export const themedStops = (name) => themed(name).split(/\s+/);

/** `part` of the way along `stops`, which are written as #rrggbb. */
export function blend(stops, part) {
  const position = part * (stops.length - 1);
  const low = Math.min(Math.floor(position), stops.length - 2);
  const channels = [1, 3, 5].map((at) => {
    const [from, to] = [low, low + 1].map((stop) => parseInt(stops[stop].slice(at, at + 2), 16));
    return Math.round(from + (to - from) * (position - low));
  });
  return `rgb(${channels.join(" ")})`;
}

const entry = (colour, label) => element("span", "", swatch(colour), label);

function load(experts) {
  const stops = themedStops("ramp");
  const shades = Array.from({ length: SHADES + 1 }, (_, shade) => blend(stops, shade / SHADES));
  // The scale ends at the 99th percentile, or a few very busy experts would leave the rest one colour.
  const loads = Float64Array.from(experts, (one) => one.load).filter((value) => value >= 0.005).sort();
  const top = loads[Math.floor(loads.length * 0.99)];
  const ramp = styled(element("i", "ramp"), { background: `linear-gradient(to right, ${stops})` });
  return {
    of: (one) => [shades[top ? Math.round(Math.min(one.load / top, 1) * SHADES) : 0]],
    legend: top ? ["0", ramp, `${number(top)}+ rows/s`] : [entry(shades[0], "idle")],
  };
}

function worker(experts) {
  const ids = [...new Set(experts.flatMap((one) => one.workers))].sort(byName);
  const colours = new Map(ids.map((id) => [id, workerColour(id)]));
  return {
    of: (one) => one.workers.map((id) => colours.get(id)),
    legend:
      ids.length > MOST_NAMED
        ? [`${ids.length} workers. Pick a worker's card to see its experts.`]
        : ids.map((id) => entry(colours.get(id), id)),
  };
}

function tier(experts) {
  const colours = Object.fromEntries(Object.keys(TIERS).map((name) => [name, themed(name)]));
  const counts = {};
  for (const one of experts) counts[one.tier] = (counts[one.tier] ?? 0) + 1;
  return {
    of: (one) => [colours[one.tier] ?? colours.disk],
    legend: Object.keys(TIERS)
      .filter((name) => counts[name])
      .map((name) => entry(colours[name], `${TIERS[name]} · ${counts[name].toLocaleString("en")}`)),
  };
}

export const colourings = { load, worker, tier };
