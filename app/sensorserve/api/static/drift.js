// One model's offsets and alarms for each asset, and one asset's residuals over time.
import { call } from "./api.js";
import { byId, figure, html, show, svg, table } from "./dom.js";

let listing = null;

// Returns the choice. The options are replaced only if they differ, so an open list stays open.
function choose(id, names, preferred) {
  const select = byId(id);
  if (JSON.stringify([...select.options].map((option) => option.value)) !== JSON.stringify(names)) {
    const choice = [select.value, preferred, names[0]].find((name) => names.includes(name));
    show(id, ...names.map((name) => html("option", { value: name }, name)));
    select.value = choice ?? "";
  }
  return select.value;
}

function plot(output, points) {
  const times = points.map((point) => Date.parse(point.time));
  const kept = points.filter((point) => point.applied).map((point) => point.residual);
  const [low, high] = [Math.min(0, ...kept), Math.max(0, ...kept)];
  const x = (i) => 48 + 426 * (times[i] - times[0]) / (times.at(-1) - times[0] || 1);
  // A refused value may be far off the scale, so it is drawn at the edge.
  const y = (value) => Math.max(22, Math.min(138, 132 - 104 * (value - low) / (high - low || 1)));
  const label = (text, at) => svg("text", at, text);
  const day = (time) => new Date(time).toLocaleDateString();
  return svg("svg", { class: "plot", viewBox: "0 0 480 156", role: "img" },
    svg("title", {}, `${output}: residuals over time`),
    label(`${output}: lab minus raw prediction. Line: the offset. Rings: not applied.`, { y: 11 }),
    ...[...new Set([low, high])].map((v) => label(figure(v, 3), { x: 42, y: y(v) + 4, "text-anchor": "end" })),
    label(day(times[0]), { x: 48, y: 153 }),
    label(day(times.at(-1)), { x: 474, y: 153, "text-anchor": "end" }),
    svg("line", { class: "axis", x1: 48, x2: 474, y1: y(0), y2: y(0) }),
    svg("polyline", { class: "offset", points: points.map((p, i) => `${x(i)},${y(p.offset)}`).join(" ") }),
    ...points.map((p, i) => svg("circle", { cx: x(i), cy: y(p.residual), r: 2.5, class: p.applied ? "" : "refused" })));
}

export async function showDrift(models) {
  listing = models;
  const name = choose("drift-model", listing.models.map((model) => model.name), listing.default);
  const assets = Object.entries((await call(`models/${name}/drift`)).assets);
  const outputs = assets.flatMap(([asset, each]) => Object.entries(each.outputs).map((o) => [asset, ...o]));
  const rows = outputs.map(([asset, output, d]) => [asset, output,
    html("span", { class: d.alarm ? "failed" : "good" }, d.alarm ? "alarm" : "quiet"),
    figure(d.offset, 3), figure(d.mae, 3), figure(d.raw_mae, 3),
    d.coverage == null ? "–" : `${Math.round(100 * d.coverage)}%`]);
  const alarms = outputs.filter(([, , drift]) => drift.alarm).slice(0, 10)
    .map(([asset, output, drift]) => html("p", { class: "notice" }, `${asset}, ${output}: ${drift.reason}`));
  const headers = ["Asset", "Output", "State", "Offset", "Recent error", "Uncorrected", "Coverage"];
  const none = html("p", {}, `None yet. Post them to /models/${name}/observations.`);
  show("drift", ...alarms, rows.length ? table(headers, rows) : none);

  const asset = choose("drift-asset", assets.map(([key]) => key), assets.find(([, a]) => a.alarm)?.[0]);
  byId("drift-choice").hidden = !asset;
  const one = asset ? await call(`models/${name}/drift?asset=${encodeURIComponent(asset)}`) : null;
  const residuals = Object.entries(one?.assets[asset]?.residuals ?? {});
  show("drift-plots", ...residuals.filter(([, points]) => points.length).map((each) => plot(...each)));
}

// The next update reports a failure.
for (const id of ["drift-model", "drift-asset"]) {
  byId(id).addEventListener("change", () => showDrift(listing).catch(() => {}));
}
