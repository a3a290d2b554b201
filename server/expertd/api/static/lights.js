// Lights up a token's experts over the map. A token is its `text` and its `route`: [layer] -> experts, best first.

import { blend, darkness, themedStops } from "./colours.js";
import { byId } from "./dom.js";
import { Grid } from "./grid.js";
import { shape } from "./map.js";

const LINGER_MS = 1500;
const FRAME_MS = 100; // a fast model would otherwise strobe, and take cores from itself
let [newest, held] = [null, null];
let [expiry, frame] = [0, 0];

/** For a token that has just arrived. */
export function flash(token) {
  newest = token;
  clearTimeout(expiry);
  if (token) expiry = setTimeout(flash, LINGER_MS, null);
  redraw();
}

/** Shows this token, whatever arrives, until it is given null. */
export function hold(token) {
  held = token;
  redraw();
}

function redraw() {
  frame ||= setTimeout(() => requestAnimationFrame(draw), FRAME_MS);
}

function draw() {
  frame = 0;
  const [token, grid, stops] = [held ?? newest, new Grid(byId("lights"), shape), themedStops("ranks")];
  byId("grid").classList.toggle("lit", Boolean(token));
  byId("lit").hidden = !token;
  if (!token) return;
  byId("lit").querySelector("code").textContent = JSON.stringify(token.text);
  token.route.forEach((experts, layer) =>
    experts.forEach((expert, rank) => grid.fill(layer, expert, [blend(stops, rank / experts.length)])),
  );
}

// A pinned token stays lit while a phone is turned, or its theme changes.
darkness.addEventListener("change", redraw);
new ResizeObserver(redraw).observe(byId("grid"));
