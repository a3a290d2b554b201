// The map of layers by experts: its cells, axes, legend and the detail under the pointer.

import { colourings, darkness, tierName } from "./colours.js";
import { byId, element, setText, styled } from "./dom.js";
import { count, number } from "./format.js";
import { Grid } from "./grid.js";

const area = byId("grid");
let experts = [];
let layers = []; // the same, as [layer][expert]; single layers may differ in their widths
let singledOut = null;
let pointer = null;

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

function under({ clientX, clientY }) {
  const box = area.getBoundingClientRect();
  const layer = Math.floor(((clientY - box.top) / box.height) * shape.layers);
  return layers[layer]?.[Math.floor(((clientX - box.left) / box.width) * shape.experts)];
}

function showDetail() {
  const [one, detail] = [pointer && under(pointer), byId("detail")];
  detail.hidden = byId("cursor").hidden = !one;
  if (!one) return;
  styled(byId("cursor"), {
    left: `${(one.expert / shape.experts) * 100}%`,
    top: `${(one.layer / shape.layers) * 100}%`,
    width: `${100 / shape.experts}%`,
    height: `${100 / shape.layers}%`,
  });
  detail.replaceChildren(
    element("b", "", `Layer ${one.layer}, expert ${one.expert}`),
    element("div", "", `${number(one.load)} rows/s · ${count(one.rows, "row")} in all`),
    element("div", "quiet", `${one.workers.join(", ")} · ${tierName(one.tier)}`),
  );
  const beside = (at, size, room) => `${at + 16 + size < room ? at + 16 : Math.max(0, at - 16 - size)}px`;
  styled(detail, { left: "0", top: "0" }); // so that the window's edge does not squeeze it while it is measured
  styled(detail, {
    left: beside(pointer.clientX, detail.offsetWidth, innerWidth),
    top: beside(pointer.clientY, detail.offsetHeight, innerHeight),
  });
}

for (const type of ["pointerdown", "pointermove", "pointerleave"]) {
  area.addEventListener(type, (event) => {
    pointer = type === "pointerleave" ? null : event;
    showDetail();
  });
}
byId("colouring").addEventListener("change", draw);
darkness.addEventListener("change", draw);
new ResizeObserver(draw).observe(area);
