// The map of layers by experts: its cells, axes, legend and the details of the cell that is picked.

import { colourings, darkness, tierName } from "./colours.js";
import { byId, element, setText, styled } from "./dom.js";
import { Explorer } from "./explorer.js";
import { count, number } from "./format.js";
import { Grid } from "./grid.js";

const GAP = 8; // between a cell and its details, in pixels
const area = byId("grid");
let experts = [];
let layers = []; // the same, as [layer][expert]; single layers may differ in their widths
let singledOut = null;
let picked = null;
const places = new Map(); // one object for each cell, which outlives a census

export const shape = { layers: 0, experts: 0 };

export function showExperts(census) {
  experts = census;
  layers = [];
  for (const one of experts) (layers[one.layer] ??= [])[one.expert] = one;
  shape.layers = layers.length;
  shape.experts = layers.reduce((most, layer) => Math.max(most, layer.length), 0);
  for (const name in shape) byId("chart").style.setProperty(`--${name}`, shape[name]);
  const size = `${count(shape.layers, "layer")} × ${count(shape.experts, "expert")}`;
  setText(byId("shape"), experts.length ? size : "none placed yet");
  draw();
  explorer.forget((place) => !expertAt(place));
  showDetail();
}

/** Fades the experts of every other worker; null ends that. */
export function singleOut(worker) {
  singledOut = worker;
  draw();
}

function draw() {
  const grid = new Grid(byId("cells"), shape);
  const colouring = colourings[byId("colouring").querySelector(":checked").value](experts);
  for (const one of experts) {
    grid.context.globalAlpha = singledOut === null || one.workers.includes(singledOut) ? 1 : 0.12;
    grid.fill(one.layer, one.expert, colouring.of(one));
  }
  byId("legend").replaceChildren(...colouring.legend);
  byId("layer-axis").replaceChildren(...ticks(shape.layers, area.clientHeight / 24, "top"));
  byId("expert-axis").replaceChildren(...ticks(shape.experts, area.clientWidth / 44, "left"));
}

function ticks(cells, room, side) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(cells / room)));
  return Array.from({ length: Math.ceil(cells / step) }, (_, index) =>
    styled(element("span", "", index * step), { [side]: `${((index * step + 0.5) / cells) * 100}%` }),
  );
}

const expertAt = ({ layer, expert }) => layers[layer]?.[expert];

function placeOf(layer, expert) {
  const name = `${layer} ${expert}`;
  if (!expertAt({ layer, expert })) return null;
  if (!places.has(name)) places.set(name, { layer, expert });
  return places.get(name);
}

function under({ clientX, clientY }) {
  const box = area.getBoundingClientRect();
  const layer = Math.floor(((clientY - box.top) / box.height) * shape.layers);
  return placeOf(layer, Math.floor(((clientX - box.left) / box.width) * shape.experts));
}

function step(place, key) {
  if (!key) return place ?? (experts.length ? placeOf(experts[0].layer, experts[0].expert) : null);
  const filled = Object.keys(layers).map(Number);
  const layer = filled[filled.indexOf(place.layer) + ({ ArrowUp: -1, ArrowDown: 1 }[key] ?? 0)] ?? place.layer;
  const across = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[key] ?? 0;
  return placeOf(layer, Math.max(0, Math.min(place.expert + across, layers[layer].length - 1)));
}

const facts = (one) => [
  `Layer ${one.layer}, expert ${one.expert}`,
  `${number(one.load)} rows/s · ${count(one.rows, "row")} in all`,
  `${one.workers.join(", ")} · ${tierName(one.tier)}`,
];

function showDetail() {
  const [one, detail, cursor] = [picked && expertAt(picked), byId("detail"), byId("cursor")];
  detail.hidden = cursor.hidden = !one;
  if (!one) return;
  styled(cursor, {
    left: `${(one.expert / shape.experts) * 100}%`,
    top: `${(one.layer / shape.layers) * 100}%`,
    width: `${100 / shape.experts}%`,
    height: `${100 / shape.layers}%`,
  });
  const [name, load, where] = facts(one);
  detail.replaceChildren(element("b", "", name), element("div", "", load), element("div", "quiet", where));
  styled(detail, { left: "0", top: "0" }); // so that the window's edge does not squeeze it while it is measured
  // It goes above the cell, where no finger covers it, and scrolls away with the cell.
  const cell = cursor.getBoundingClientRect();
  const above = cell.top - GAP - detail.offsetHeight;
  const centred = cell.left + (cell.width - detail.offsetWidth) / 2;
  const rightmost = document.documentElement.clientWidth - GAP - detail.offsetWidth;
  styled(detail, {
    left: `${Math.max(GAP, Math.min(centred, rightmost))}px`,
    top: `${above >= 0 || cell.bottom < 0 ? above : cell.bottom + GAP}px`,
  });
}

const explorer = new Explorer(area, {
  at: under,
  step,
  show(place) {
    picked = place;
    showDetail();
    return place && byId("cursor");
  },
  describe: (place) => facts(expertAt(place)).join(". "),
});
addEventListener("scroll", showDetail, { capture: true, passive: true });
addEventListener("resize", showDetail);
byId("colouring").addEventListener("change", draw);
darkness.addEventListener("change", draw);
new ResizeObserver(draw).observe(area);
