// Line charts and heat maps on a canvas, with hover and zoom. Text only ever enters as text nodes.
"use strict";

const GREY = "#5b6472";
const tooltip = document.getElementById("tooltip");

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const swatch = (colour) => element("i", { style: `background: ${colour}` });
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const whole = (value) => Math.round(value).toLocaleString("en-US", { signDisplay: "negative" });

function number(value, digits = 5) {
  const rounded = Number(value.toPrecision(digits));
  return rounded !== 0 && Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

function linearTicks(low, high, count, smallest = 0) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(smallest, [1, 2, 5, 10].find((factor) => factor * power >= rough) * power);
  const ticks = [];
  for (let i = Math.ceil(low / gap); i * gap <= high; i++) ticks.push(i * gap);
  return ticks;
}

function logTicks(low, high) {
  const decades = Math.log10(high / low), ticks = [];
  if (decades < 1) return linearTicks(low, high, 5);
  const factors = decades < 2 ? [1, 2, 5] : decades < 4 ? [1, 3] : [1];
  for (let power = Math.floor(Math.log10(low)); 10 ** power <= high; power += Math.ceil(decades / 7)) {
    ticks.push(...factors.map((factor) => factor * 10 ** power));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

// The index of the first of the rising `values` that is at least `x`.
function bisect(values, x) {
  let low = 0, high = values.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearest(values, x) {
  const i = Math.min(bisect(values, x), values.length - 1);
  return i > 0 && x - values[i - 1] < values[i] - x ? i - 1 : i;
}

// A card with a canvas. Plots that share an `axis`, {full, view, label, ticks}, zoom together.
class Plot {
  constructor(parent, title, hint, axis, onZoom) {
    this.axis = axis;
    this.canvas = element("canvas", { role: "img", ariaLabel: title });
    this.cursor = element("div", { className: "cursor", hidden: true });
    this.area = element("div", { className: "plot" }, this.canvas, this.cursor);
    this.heading = element("h3", {}, title);
    this.hint = element("small", {}, hint);
    this.card = element("div", { className: "card" }, this.heading, this.hint, this.area);
    parent.append(this.card);

    let start = null;
    const offset = (event) => {
      const corner = this.area.getBoundingClientRect();
      return [clamp(event.clientX - corner.left, this.left, this.right), event.clientY - corner.top];
    };
    this.area.onpointerdown = (event) => {
      if (event.button !== 0) return;
      [start] = offset(event);
      this.area.setPointerCapture(event.pointerId);
    };
    this.area.onpointermove = (event) => {
      const [x, y] = offset(event), from = start ?? x;
      this.cursor.hidden = false;
      Object.assign(this.cursor.style, { left: `${Math.min(from, x)}px`, width: `${Math.abs(x - from)}px` });
      showTooltip(event, this.describe(this.valueAt(x), y));
    };
    this.area.onpointerup = (event) => {
      const [end] = offset(event), from = start ?? end;
      const view = [Math.min(from, end), Math.max(from, end)].map((x) => this.valueAt(x));
      start = null;
      this.cursor.hidden = true;
      if (Math.abs(end - from) > 5 && view[1] - view[0] >= 1) onZoom(axis, view);
    };
    this.area.onpointerleave = this.area.onpointercancel = () => {
      start = null;
      this.cursor.hidden = tooltip.hidden = true;
    };
    this.area.ondblclick = () => onZoom(axis, axis.full);
  }

  valueAt(x) {
    const [low, high] = this.axis.view;
    return low + ((x - this.left) / (this.right - this.left)) * (high - low);
  }

  x(value) {
    const [low, high] = this.axis.view;
    return this.left + ((value - low) / (high - low)) * (this.right - this.left);
  }

  // Clears the canvas, draws the x axis, and returns the context, set up for the y axis's labels.
  begin(left) {
    const { clientWidth: width, clientHeight: height } = this.area, ratio = window.devicePixelRatio;
    Object.assign(this.canvas, { width: width * ratio, height: height * ratio });
    Object.assign(this, { left, right: width - 14, top: 8, bottom: height - 24 });
    const pen = this.canvas.getContext("2d");
    pen.scale(ratio, ratio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", fillStyle: GREY, lineJoin: "round" });
    Object.assign(pen, { textAlign: "center", textBaseline: "middle" });
    for (const [value, label] of this.axis.ticks(this.axis.view, width)) {
      pen.fillRect(Math.round(this.x(value)), this.bottom, 1, 4);
      pen.fillText(label, Math.min(this.x(value), width - pen.measureText(label).width / 2), this.bottom + 14);
    }
    pen.textAlign = "right";
    return pen;
  }
}

// `lines()` gives [{name, colour, curve, dashed}]; a curve is {x, y} and may have low, high and trend.
class LineChart extends Plot {
  constructor(parent, { title, hint = "", log }, axis, lines, onZoom) {
    super(parent, title, hint, axis, onZoom);
    Object.assign(this, { log, lines });
  }

  draw() {
    const pen = this.begin(46), lines = this.lines(), extent = this.extent(lines);
    if (!extent) {
      pen.textAlign = "center";
      pen.fillText("No values", (this.left + this.right) / 2, this.bottom / 2);
      return;
    }
    const warp = this.log ? Math.log : (value) => value, [low, high] = extent;
    const share = (value) => (warp(this.log ? value || low : value) - warp(low)) / (warp(high) - warp(low));
    const y = (value) => this.bottom - share(value) * (this.bottom - this.top);
    for (const tick of this.log ? logTicks(low, high) : linearTicks(low, high, 6)) {
      pen.fillStyle = "#eceff3";
      pen.fillRect(this.left, Math.round(y(tick)), this.right - this.left, 1);
      pen.fillStyle = GREY;
      pen.fillText(number(tick), this.left - 6, y(tick));
    }
    pen.fillStyle = "#c5cbd4";
    pen.fillRect(this.left, this.bottom, this.right - this.left, 1);
    pen.rect(this.left, 0, this.right - this.left, this.bottom + 1);
    pen.clip();

    const trace = (xs, ys) => xs.forEach((x, i) => pen.lineTo(this.x(x), y(ys[i])));
    const stroke = ({ x, y: values }, lineWidth, globalAlpha) => {
      Object.assign(pen, { lineWidth, globalAlpha }).beginPath();
      trace(x, values);
      pen.stroke();
    };
    for (const { curve, colour, dashed } of lines) {
      pen.fillStyle = pen.strokeStyle = colour;
      if (curve.low) {
        Object.assign(pen, { globalAlpha: 0.16 }).beginPath();
        trace(curve.x, curve.high);
        trace(curve.x.toReversed(), curve.low.toReversed());
        pen.fill();
        stroke({ x: curve.x, y: curve.high }, 0.8, 0.4); // or a short peak would be too thin to see
      }
      if (curve.trend && !dashed) stroke(curve, 0.8, 0.55);
    }
    for (const { curve, colour, dashed } of lines) {
      pen.fillStyle = pen.strokeStyle = colour;
      pen.setLineDash(dashed ? [5, 4] : []);
      stroke(dashed ? curve : (curve.trend ?? curve), dashed ? 1 : 1.8, 1);
      if (dashed) pen.fillText("sampling floor", this.right - 4, y(curve.y.at(-1)) + 9);
      if (dashed || curve.x.length > 32) continue;
      curve.x.forEach((x, i) => {
        pen.beginPath();
        pen.arc(this.x(x), y(curve.y[i]), 2.5, 0, 2 * Math.PI);
        pen.fill();
      });
    }
  }

  // The y axis fits what is in view.
  extent(lines) {
    let low = Infinity, high = -Infinity;
    for (const { curve } of lines) {
      let [from, to] = this.axis.view.map((x) => bisect(curve.x, x));
      if (to - from < 2) [from, to] = [Math.max(0, from - 1), to + 1];
      for (const value of [curve.y, curve.low, curve.high].flatMap((values) => values?.slice(from, to) ?? [])) {
        if (value > 0 || !this.log) [low, high] = [Math.min(low, value), Math.max(high, value)];
      }
    }
    if (low > high) return null;
    if (this.log) {
      const margin = high > low ? (high / low) ** 0.04 : 1.5;
      return [low / margin ** 2, high * margin];
    }
    const margin = (high - low || Math.abs(high) || 1) * 0.05;
    return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
  }

  describe(x) {
    const points = this.lines().map((line) => ({ ...line, i: nearest(line.curve.x, x) }));
    if (!points.length) return null;
    const places = points.map(({ curve, i }) => curve.x[i]).sort((a, b) => a - b);
    const place = places[nearest(places, x)];
    points.sort((a, b) => b.curve.y[b.i] - a.curve.y[a.i]);
    const rows = points.map(({ name, colour, curve, i, dashed }) => [
      [swatch(colour), name],
      [number(curve.y[i])],
      [curve.low ? `${number(curve.low[i])} to ${number(curve.high[i])}` : ""],
      [curve.x[i] === place || dashed ? "" : `at ${this.axis.label(curve.x[i])}`],
      [curve.trend && !dashed ? `mean ${number(curve.trend.y[nearest(curve.trend.x, x)])}` : ""],
    ]);
    return { title: this.axis.label(place), rows };
  }
}

// `grid()` gives {rows: names, edges: each column's first x and the end, cells: bytes, row by row}.
class HeatMap extends Plot {
  constructor(parent, title, axis, grid, scale, onZoom) {
    super(parent, title, "", axis, onZoom);
    Object.assign(this, { grid, scale });
    this.area.style.height = `${32 + clamp(grid().rows.length * 16, 80, 220)}px`;
  }

  column(edges, x) {
    return bisect(edges, Math.floor(x + 0.5) + 0.5) - 1;
  }

  draw() {
    const pen = this.begin(58), { rows, edges, cells } = this.grid(), columns = edges.length - 1;
    const width = Math.max(1, Math.round(this.right - this.left)), image = new ImageData(width, rows.length);
    for (let pixel = 0; pixel < width; pixel++) {
      // Where a pixel covers several cells, it shows the one that stands out most.
      const [from, to] = [0, 0.999].map((side) => this.column(edges, this.valueAt(this.left + pixel + side)));
      if (from >= columns) break;
      rows.forEach((_, row) => {
        const covered = cells.subarray(row * columns + Math.max(0, from), row * columns + Math.min(to + 1, columns));
        image.data.set([...this.scale.colours[this.scale.pick(covered)], 255], 4 * (row * width + pixel));
      });
    }
    const sheet = element("canvas", { width, height: rows.length });
    sheet.getContext("2d").putImageData(image, 0, 0);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(sheet, this.left, this.top, width, this.bottom - this.top);
    const height = (this.bottom - this.top) / rows.length, every = Math.ceil(14 / height);
    rows.forEach((name, row) => {
      if ((rows.length - 1 - row) % every === 0) pen.fillText(name, this.left - 6, this.top + (row + 0.5) * height);
    });
  }

  describe(x, y) {
    const { rows, edges, cells } = this.grid(), columns = edges.length - 1;
    const row = clamp(Math.floor(((y - this.top) / (this.bottom - this.top)) * rows.length), 0, rows.length - 1);
    const column = clamp(this.column(edges, x), 0, columns - 1), [from, to] = [edges[column], edges[column + 1] - 1];
    const title = `${rows[row]}, ${this.axis.label(from)}${to > from ? ` to ${whole(to)}` : ""}`;
    return { title, rows: [[[this.scale.describe(cells[row * columns + column])]]] };
  }
}

function showTooltip(event, content) {
  tooltip.hidden = !content;
  if (!content) return;
  const rows = content.rows.map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, ...cell))));
  tooltip.replaceChildren(element("b", {}, content.title), element("table", {}, ...rows));
  tooltip.style.left = "0";
  const { offsetWidth: width, offsetHeight: height } = tooltip, { clientX: x, clientY: y } = event;
  tooltip.style.left = `${Math.max(0, x + width + 40 > window.innerWidth ? x - width - 16 : x + 16)}px`;
  tooltip.style.top = `${clamp(y + 16, 0, window.innerHeight - height - 8)}px`;
}
