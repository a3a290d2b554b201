// A canvas divided into layers (rows) by experts (columns), with every edge on a device pixel.

export class Grid {
  /** Clears the canvas, and fits it to its place on the screen. */
  constructor(canvas, { layers, experts }) {
    const box = canvas.getBoundingClientRect();
    const [width, height] = [box.width, box.height].map((side) => Math.round(side * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    this.context = canvas.getContext("2d");
    this.context.clearRect(0, 0, width, height);
    this.width = width / experts;
    this.height = height / layers;
    const gap = (side) => (side >= 14 * devicePixelRatio ? Math.round(1.5 * devicePixelRatio) : +(side >= 6));
    this.gapY = gap(Math.min(this.height, this.width * 3));
    this.gapX = Math.min(gap(this.width), this.gapY);
    if (this.gapX) this.gapY = this.gapX;
    this.radius = this.gapX > 1 ? 2.5 * devicePixelRatio : 0;
  }

  /** Several colours share the cell, side by side. */
  fill(layer, expert, colours) {
    const { context } = this;
    const [left, top] = [Math.round(expert * this.width), Math.round(layer * this.height)];
    const width = Math.round((expert + 1) * this.width) - left - this.gapX;
    const height = Math.round((layer + 1) * this.height) - top - this.gapY;
    colours.forEach((colour, index) => {
      const start = Math.round((width * index) / colours.length);
      const box = [left + start, top, width - start, height];
      context.fillStyle = colour;
      if (!this.radius) return context.fillRect(...box);
      context.beginPath();
      context.roundRect(...box, index ? [0, this.radius, this.radius, 0] : this.radius);
      context.fill();
    });
  }
}
