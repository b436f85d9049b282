// The chosen asset's correction: its state, its residuals over time, and the operator's controls.
import { call } from "./api.js";
import { byId, html, plotWidth, show, svg, table } from "./dom.js";
import { timeOfDay, formatNumber, dateTime, percent } from "./format.js";

const ACTIONS = {
  Freeze: { frozen: true },
  Unfreeze: { frozen: false },
  Reset: { reset: true },
  "Undo reset": { reset: null },
};
let asset = null;
let refresh = null;

function plot(output, points) {
  const right = plotWidth("drift-plots") - 6;
  const times = points.map((point) => Date.parse(point.time));
  const applied = points.filter((point) => point.applied).map((point) => point.residual);
  const [low, high] = [Math.min(0, ...applied), Math.max(0, ...applied)];
  const x = (i) => 48 + (right - 48) * (times[i] - times[0]) / (times.at(-1) - times[0] || 1);
  // A value that was not applied may be far off the scale, so it is drawn at the edge.
  const y = (value) => Math.max(22, Math.min(138, 132 - 104 * (value - low) / (high - low || 1)));
  const label = (text, at) => svg("text", at, text);
  const day = (time) => (times.at(-1) - times[0] < 86400e3 ? timeOfDay(time) : new Date(time).toLocaleDateString());
  return svg("svg", { class: "plot full", viewBox: `0 0 ${right + 6} 156`, role: "img" },
    svg("title", {}, `${output}: residuals over time`),
    label(`${output}: lab minus uncorrected. Line: correction.`, { y: 11 }),
    ...[...new Set([low, high])].map((v) => label(formatNumber(v, 3), { x: 42, y: y(v) + 4, "text-anchor": "end" })),
    label(day(times[0]), { x: 48, y: 153 }),
    label(day(times.at(-1)), { x: right, y: 153, "text-anchor": "end" }),
    svg("line", { class: "axis", x1: 48, x2: right, y1: y(0), y2: y(0) }),
    svg("polyline", { class: "offset", points: points.map((p, i) => `${x(i)},${y(p.offset)}`).join(" ") }),
    ...points.map((p, i) => svg("circle", { cx: x(i), cy: y(p.residual), r: 2.5, class: p.applied ? "" : "refused" })));
}

function stateOf(drift, isKnown) {
  if (drift.alarm) return html("span", { class: "bad" }, drift.stale ? "stale" : "alarm");
  if (isKnown && drift.compared != null) {
    return html("span", { class: "faint" }, drift.compared ? `right in ${percent(drift.share_right)} of ${drift.compared}` : "none compared");
  }
  if (!isKnown || !drift.applied) return html("span", { class: "faint" }, isKnown ? "none applied" : "unknown");
  return html("span", { class: "good" }, "no alarm");
}

export function showDrift(chosen, { value, reason }, onChange) {
  [asset, refresh] = [chosen, onChange];
  const state = value && Object.hasOwn(value.assets, asset.name) ? value.assets[asset.name] : null;
  const { frozen, reset, limits = {} } = state?.controls ?? {};
  const rows = Object.entries(state?.outputs ?? {}).map(([output, d]) => [output, stateOf(d, !value.note),
    d.applied ? formatNumber(d.offset, 3) : "–", formatNumber(limits[output]), formatNumber(d.mae, 3), formatNumber(d.raw_mae, 3), percent(d.coverage)]);
  const notes = [reason?.message, value?.note, frozen && `Frozen since ${dateTime(frozen)}.`,
    reset && `Reset: samples from before ${dateTime(reset)} do not count.`];
  const headers = ["Output", "State", "Correction", "Limit", "Recent MAE", "Uncorrected MAE", "Coverage"];
  show("drift", ...notes.filter(Boolean).map((text) => html("p", {}, text)), rows.length ? table(headers, rows) : "");
  const actions = state ? [frozen ? "Unfreeze" : "Freeze", "Reset", ...(reset ? ["Undo reset"] : [])] : [];
  show("controls", ...actions.map((name) => html("button", { type: "button" }, name)));
  const residuals = Object.entries(state?.residuals ?? {}).filter(([, points]) => points.length);
  show("drift-plots", ...residuals.map(([output, points]) => plot(output, points)));
}

byId("controls").addEventListener("click", async ({ target }) => {
  const [action, { model, name }] = [target.textContent, asset];
  if (target.tagName !== "BUTTON" || !confirm(`${action} the correction of ${name}?`)) return;
  try {
    await call(`models/${model.name}/correction`, { method: "PATCH", body: JSON.stringify({ asset: name, ...ACTIONS[action] }) });
    show("control-problem");
    refresh();
  } catch (error) {
    show("control-problem", html("p", { class: "notice" }, error.message));
  }
});
