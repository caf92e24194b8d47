// Lays the report's data out as charts, and keeps what the reader has hidden, chosen and zoomed.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const hidden = new Set(), plots = [];
const parts = { backbone: "Backbone", mtp: "MTP" };
const presentParts = Object.keys(parts).filter((name) => data.charts[0].series.some((curves) => curves[name]));
let part = presentParts[0];

function countingAxis(first, last, label) {
  const full = [first - 0.5, last + 0.5];
  const ticks = ([low, high], width) => linearTicks(low, high, width / 70, 1).map((tick) => [tick, whole(tick)]);
  return { full, view: full, label, ticks };
}

const { routers } = data.profiles;
const steps = countingAxis(...data.window, (step) => `step ${whole(step)}`);
const experts = countingAxis(0, Math.max(...data.maps.map((map) => map.experts)) - 1, (i) => `expert ${i}`);
const layers = countingAxis(0, routers.length - 1, (i) => routers[i]);
layers.ticks = ([low, high], width) => {
  const every = Math.ceil((high - low) / (width / 46));
  return routers
    .map((name, i) => [i, name.replace("layer ", "")])
    .filter(([i]) => i >= low && i <= high && (routers.length - 1 - i) % every === 0);
};
const axes = [steps, experts, layers];

function redraw() {
  for (const plot of plots) plot.card.hidden = hidden.has(plot.setting);
  for (const plot of plots) if (!plot.card.hidden) plot.draw();
  byId("reset").disabled = axes.every((axis) => axis.view === axis.full);
}

function zoom(axis, view) {
  axis.view = view;
  redraw();
}

function linesOf(chart) {
  const shown = data.settings.map((setting, i) => ({ ...setting, i })).filter(({ i }) => !hidden.has(i));
  const lines = shown.map((line) => ({ ...line, curve: chart.series[line.i].model ?? chart.series[line.i][part] }));
  // Settings with the same batch size share a floor.
  const floors = new Map(shown.map(({ i }) => [data.floors[i].y.at(-1), data.floors[i]]));
  for (const { x, y } of chart.floor ? floors.values() : []) {
    lines.push({ name: "sampling floor", colour: GREY, curve: { x, y }, dashed: true });
  }
  return lines.filter((line) => line.curve);
}

for (const chart of data.charts) {
  plots.push(new LineChart(byId(chart.section), chart, steps, () => linesOf(chart), zoom));
}
for (const chart of data.profiles.charts) {
  plots.push(new LineChart(byId("profiles"), chart, layers, () => linesOf(chart), zoom));
}

// A heat map's cell is 0 for zero, and otherwise a level on a log scale.
const bytes = (text) => Uint8Array.from(atob(text), (char) => char.charCodeAt(0));
const valueOf = (level) => (level ? 2 ** ((level - 128) / data.levelsAnOctave) : 0);

function colourScale(id, stops, low, high, describe, pick = (levels) => Math.max(0, ...levels)) {
  const rgb = stops.map((stop) => [1, 3, 5].map((at) => parseInt(stop.slice(at, at + 2), 16)));
  const colours = Array.from({ length: 256 }, (_, level) => {
    const place = clamp((level - low) / Math.max(1, high - low), 0, 1) * (stops.length - 1);
    const [below, above] = [rgb[Math.floor(place)], rgb[Math.ceil(place)]];
    return below.map((value, i) => value + (above[i] - value) * (place % 1));
  });
  const bar = element("span", { style: `background: linear-gradient(to right, ${stops})` });
  byId(id).append(number(valueOf(low), 3), bar, number(valueOf(high), 3));
  return { colours, describe, pick };
}

const maps = data.maps.map((map) => ({ ...map, maxvio: bytes(map.maxvio) }));
const levels = [...new Set(maps.flatMap((map) => [...new Set(map.maxvio)]))].filter(Boolean);
const maxvioScale = colourScale(
  "maxvio-scale",
  ["#fdfbe6", "#fbd77a", "#f08a3c", "#c2303f", "#3b0f4f"],
  levels.length ? Math.min(...levels) : 128,
  levels.length ? Math.max(...levels) : 128,
  (level) => `MaxVio about ${number(valueOf(level), 2)}`,
);
const loadScale = colourScale(
  "load-scale",
  ["#123f7a", "#6aa9d4", "#f7f7f7", "#ee8a62", "#8c0d25"],
  128 - 3 * data.levelsAnOctave,
  128 + 3 * data.levelsAnOctave,
  (level) => (level ? `about ${number(valueOf(level), 2)} times the mean load` : "no token"),
  (levels) => {
    const [idlest, busiest] = [Math.min(255, ...levels), Math.max(0, ...levels)];
    return busiest - 128 >= Math.min(128 - idlest, 3 * data.levelsAnOctave) ? busiest : idlest;
  },
);
const frame = byId("frame");
frame.max = Math.max(0, ...maps.map((map) => map.loads.length - 1));
frame.value = frame.max;
frame.oninput = redraw;

function addMap(parent, map, axis, grid, scale) {
  const plot = new HeatMap(byId(parent), map.name, axis, grid, scale, zoom);
  plot.heading.prepend(swatch(data.settings[map.setting].colour));
  plots.push(Object.assign(plot, { setting: map.setting }));
  return plot;
}

for (const map of maps) {
  addMap("maxvio-maps", map, steps, () => ({ rows: map.routers, edges: map.edges, cells: map.maxvio }), maxvioScale);
  if (!map.loads.length) continue;
  const loads = map.loads.map(({ step, cells }) => ({ step, cells: bytes(cells) }));
  const edges = Array.from({ length: map.experts + 1 }, (_, i) => i), hint = element("small");
  const grid = () => {
    const { step, cells } = loads[Math.round((frame.value / frame.max || 0) * (loads.length - 1))];
    hint.textContent = steps.label(step);
    return { rows: map.routers, edges, cells };
  };
  addMap("load-maps", map, experts, grid, loadScale).hint.replaceWith(hint);
}

data.settings.forEach(({ name, colour, seeds }, i) => {
  const label = seeds > 1 ? `${name} (${seeds} seeds)` : name;
  const button = element("button", { ariaPressed: "true" }, swatch(colour), label);
  button.onclick = () => {
    if (!hidden.delete(i)) hidden.add(i);
    button.ariaPressed = String(!hidden.has(i));
    redraw();
  };
  byId("legend").append(button);
});
for (const name of presentParts.length > 1 ? presentParts : []) {
  const button = element("button", { ariaPressed: String(name === part) }, parts[name]);
  button.onclick = () => {
    part = name;
    for (const other of byId("parts").children) other.ariaPressed = String(other === button);
    redraw();
  };
  byId("parts").append(button);
}
byId("reset").onclick = () => {
  for (const axis of axes) axis.view = axis.full;
  redraw();
};
byId("thinned").hidden = !data.charts.some(({ series }) => series.flatMap(Object.values).some(({ trend }) => trend));
for (const section of document.querySelectorAll("section")) section.hidden = !section.querySelector(".card");
window.onresize = redraw;
redraw();
