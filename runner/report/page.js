"use strict";
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("runs").textContent);
const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b"];
const colourOf = (row) => COLOURS[row % COLOURS.length];
// By default Plotly offers a button that uploads the chart's data to its cloud.
const PLOT = { responsive: true, displaylogo: false, showSendToCloud: false, plotlyServerURL: "" };
const MARGIN = { l: 60, r: 10, t: 30, b: 45 };

// Plotly reads tags in its labels.
const asLabel = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function fillTable(table, heading, rows) {
  const line = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  table.replaceChildren(line("th", heading), ...rows.map((cells) => line("td", cells)));
}

function fillChoice(select, texts) {
  const chosen = select.value;
  select.replaceChildren(...texts.map((text) => new Option(text, text)));
  if (texts.includes(chosen)) select.value = chosen;
}

function sortBy(header) {
  const body = byId("table").tBodies[0];
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const order = (one, other) => {
    const [a, b] = [one, other].map((row) => row.cells[header.cellIndex].dataset.key);
    if (a === "-" || b === "-") return (a === "-") - (b === "-");
    return sign * (Number.isNaN(a - b) ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  };
  body.append(...[...body.rows].sort(order));
}

function drawCurves() {
  const name = byId("curve").value;
  const shown = runs.filter((run) => name in run.curves);
  const longest = Math.max(...shown.map((run) => run.curves[name].seconds.at(-1)));
  const [unit, length] = longest > 7200 ? ["hours", 3600] : longest > 180 ? ["minutes", 60] : ["seconds", 1];
  const draw = (id, title, positions) => {
    const traces = shown.map((run) => ({
      x: positions(run.curves[name]),
      y: run.curves[name].value,
      mode: run.curves[name].value.length < 30 ? "lines+markers" : "lines",
      line: { color: colourOf(run.row), width: 1.5 },
      marker: { size: 5 },
      name: asLabel(run.name),
      text: asLabel(run.label),
      hoverlabel: { namelength: -1 },
    }));
    const yaxis = { title: { text: asLabel(name) }, type: byId("log").checked ? "log" : "linear", automargin: true };
    Plotly.react(id, traces, { xaxis: { title: { text: title } }, yaxis, margin: MARGIN, showlegend: false }, PLOT);
  };
  draw("by-step", "steps", (curve) => curve.step);
  draw("by-time", unit, (curve) => curve.seconds.map((seconds) => seconds / length));
}

const chosenPair = () => ["left", "right"].map((id) => runs[byId(id).selectedIndex]);

// The names of the input series that hold the same examples in both. Equal names do not prove that.
function sharedInputs(left, right) {
  const digests = new Map(right?.digests);
  return left.digests.filter(([series, digest]) => digests.get(series) === digest).map(([series]) => series);
}

function showPair() {
  const pair = chosenPair();
  const [left, right] = pair.map((run) => new Map(run.settings));
  const keys = [...new Set([...left.keys(), ...right.keys()])].filter((key) => left.get(key) !== right.get(key));
  const rows = keys.map((key) => [key, left.get(key) ?? "not set", right.get(key) ?? "not set"]);
  fillTable(byId("differences"), ["setting", ...pair.map((run) => run.name)], rows);
  const datasets = Object.keys(pair[0].datasets).filter((name) => sharedInputs(pair[0].datasets[name], pair[1].datasets[name]).length);
  fillChoice(byId("dataset"), datasets);
  byId("no-outputs").hidden = datasets.length > 0;
  byId("with-outputs").hidden = datasets.length === 0;
  if (datasets.length) showOutputs();
}

// Marks the words that the other run's output lacks, or has fewer times.
function marked(text, other) {
  const left = new Map();
  const count = (word, change) => left.set(word, (left.get(word) ?? 0) + change).get(word);
  for (const word of (other ?? text).split(" ")) count(word, 1);
  return element("span", ...text.split(/( )/).map((word) => (word === " " || count(word, -1) >= 0 ? word : element("mark", word))));
}

function showOutputs() {
  const pair = chosenPair();
  const kept = pair.map((run) => run.datasets[byId("dataset").value]);
  const outputs = kept.map((each) => new Map(each.outputs));
  const columns = kept.flatMap((each, side) => each.outputs.map(([series, lines]) => ({ side, series, lines })));
  // An input that differs between the runs is shown once for each, under that run's name.
  const shared = sharedInputs(...kept);
  const inputs = kept.flatMap((each, side) =>
    each.inputs
      .filter(([series]) => side === 0 || !shared.includes(series))
      .map(([series, lines]) => ({ title: shared.includes(series) ? series : `${pair[side].name} read: ${series}`, lines })),
  );
  const count = Math.min(...columns.map((column) => column.lines.length), 1000);
  const rows = [];
  for (let index = 0; columns.length && index < count; index++) {
    const rival = ({ side, series }) => outputs[1 - side].get(series)?.[index];
    if (byId("different").checked && columns.every((column) => column.lines[index] === rival(column))) continue;
    rows.push([String(index + 1), ...inputs.map(({ lines }) => lines[index]), ...columns.map((column) => marked(column.lines[index], rival(column)))]);
  }
  const names = columns.map(({ side, series }) => `${pair[side].name}: ${series}`);
  fillTable(byId("outputs"), ["", ...inputs.map(({ title }) => title), ...names], rows);
  const maps = Math.max(0, ...kept.flatMap((each) => each.maps.map(([, list]) => list.length)));
  fillChoice(byId("example"), Array.from({ length: maps }, (_, index) => String(index + 1)));
  byId("attention").hidden = maps === 0;
  drawMaps();
}

function drawMaps() {
  for (const plot of byId("maps").children) Plotly.purge(plot);
  byId("maps").replaceChildren();
  const maps = chosenPair().flatMap((run) =>
    run.datasets[byId("dataset").value].maps.map(([series, list]) => [`${run.name}: ${series}`, list[byId("example").selectedIndex]]),
  ).filter(([, map]) => map);
  // All take their places first, since a plot measures its own.
  const plots = maps.map(() => byId("maps").appendChild(element("div")));
  const axis = (tokens) => ({ tickvals: tokens.map((_, index) => index), ticktext: tokens.map(asLabel), automargin: true, showgrid: false, zeroline: false });
  maps.forEach(([title, map], number) => {
    const trace = { type: "heatmap", z: map.weights, zmin: 0, zmax: 1, colorscale: [[0, "#ffffff"], [1, COLOURS[0]]], hoverinfo: "z" };
    const layout = { title: { text: asLabel(title), font: { size: 14 } }, margin: MARGIN, xaxis: axis(map.target), yaxis: { ...axis(map.source), autorange: "reversed" } };
    Plotly.newPlot(plots[number], [trace], layout, PLOT);
  });
}

for (const header of byId("table").tHead.rows[0].cells) header.onclick = () => sortBy(header);
for (const row of byId("table").tBodies[0].rows) row.style.setProperty("--colour", colourOf(row.dataset.row));

const curves = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
fillChoice(byId("curve"), curves);
byId("curve").value = curves.find((name) => name.endsWith(`: ${runs[0].metric}`)) ?? curves.find((name) => name === "train: loss") ?? curves[0];
byId("curve").onchange = byId("log").onchange = drawCurves;
byId("learning").hidden = curves.length === 0;
if (curves.length) drawCurves();

for (const id of ["left", "right"]) {
  byId(id).append(...runs.map((run) => new Option(run.label ? `${run.name} (${run.label})` : run.name)));
  byId(id).onchange = showPair;
}
const rival = runs.findIndex((run) => run.row !== runs[0].row);
byId("right").selectedIndex = rival >= 0 ? rival : Math.min(1, runs.length - 1);
byId("dataset").onchange = byId("different").onchange = showOutputs;
byId("example").onchange = drawMaps;
byId("pair").hidden = runs.length === 0;
if (runs.length) showPair();
