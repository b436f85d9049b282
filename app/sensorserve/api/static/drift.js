// The chosen asset's correction: its state, its residuals over time, and the operator's controls.
import { call, callAsset } from "./api.js";
import { chart, chartsIn, dots, line, padded, rings } from "./chart.js";
import { button, byId, html, notice, show, table } from "./dom.js";
import { count, dateTime, formatNumber, percent, signed } from "./format.js";

const stateIn = (drift, name) => (drift && Object.hasOwn(drift.assets, name) ? drift.assets[name] : null);

const stepText = ({ output, values, measured, start, end }) =>
  `${count(values, "lab value")} of ${output}, from ${dateTime(start)} to ${dateTime(end)}, agree on ${formatNumber(measured)}.`;

function effectOf(step, offset, { limits, frozen }) {
  const limit = limits[step.output];
  const target = Math.abs(step.offset) > limit
    ? `its limit of ${signed(Math.sign(step.offset) * limit)}, short of the ${signed(step.offset)} that they ask for`
    : `about ${signed(step.offset)}, which moves its predictions to their level`;
  const delay = frozen ? " The correction is frozen, so values that came since then wait until you unfreeze it." : "";
  return `Confirming applies them: the correction of ${step.output} goes from ${signed(offset)} to ${target}.${delay}`;
}

// Returns what the operator can do in this state: each button's text, its change, and its question.
function actionsIn({ title }, state) {
  if (!state) return [];
  const { frozen, reset, earlier_resets: earlier } = state.controls;
  const steps = Object.values(state.outputs).filter((drift) => drift.waiting_step).map(({ waiting_step: step, offset }) =>
    ({ text: "Confirm", step, change: { confirm_step: step.output },
      question: `Confirm the step of ${title}?\n\n${stepText(step)} ${effectOf(step, offset, state.controls)}\n\nIf the values are wrong, cancel and withdraw them.` }));
  return [...steps,
    frozen ? { text: "Unfreeze", change: { frozen: false }, question: `Unfreeze the correction of ${title}?\n\nThe lab values that came since ${dateTime(frozen)} will be applied.` }
      : { text: "Freeze", change: { frozen: true }, question: `Freeze the correction of ${title}?\n\nNew lab values will be stored, but not applied.` },
    { text: "Reset", change: { reset: true }, question: `Reset the correction of ${title}?\n\nIt goes back to zero, and samples from before now stop counting.` },
    ...(reset ? [{ text: "Undo reset", change: { undo_reset: true }, question: `Undo the reset of ${title} at ${dateTime(reset)}?\n\n`
      + (earlier.length ? `The reset at ${dateTime(earlier.at(-1))} stays.` : "All its samples will count again.") }] : [])];
}

async function act(asset, { change, question }, onChange) {
  if (!confirm(question)) return;
  try {
    // The question may have been open for long, and must still say what will happen.
    const state = stateIn(await callAsset(asset, "drift"), asset.name);
    if (!actionsIn(asset, state).some((action) => action.question === question)) throw new Error("Its state changed meanwhile, so nothing was done. Look again.");
    await call(`models/${asset.model.name}/correction`, { method: "PATCH", body: JSON.stringify({ asset: asset.name, ...change }) });
    show("control-problem");
  } catch (error) {
    show("control-problem", notice(`${asset.title}: ${error.message}`));
  }
  onChange();
}

function residualView(residuals) {
  const points = residuals.map((point) => ({ ...point, time: Date.parse(point.time) }));
  const [low, high] = padded([0, ...points.flatMap((point) => (point.applied ? [point.offset, point.residual] : point.offset))]);
  // A value that was not applied may be far off the scale, so it is drawn at the edge.
  const inside = (value) => Math.max(low + 0.02 * (high - low), Math.min(high - 0.02 * (high - low), value));
  const [first, last] = [points[0].time, points.at(-1).time];
  const margin = Math.max(0.02 * (last - first), 60e3);
  return {
    x: [first - margin, last + margin],
    y: [low, high],
    data: [(p) => p.time, (p) => p.offset, (p) => (p.applied ? p.residual : null), (p) => (p.applied ? null : inside(p.residual))].map((of) => points.map(of)),
    caption: "Line: the correction. Dots: applied. Rings: not applied, and at the edge if off the scale.",
    describe(time) {
      const [point] = points.toSorted((a, b) => Math.abs(a.time - time) - Math.abs(b.time - time));
      return [`${dateTime(point.time)}: ${signed(point.residual)}${point.applied ? "" : ", not applied"}; correction ${signed(point.offset)}`];
    },
  };
}

function stateOf(drift, isKnown) {
  if (drift.waiting_step) return html("span", { class: "bad" }, "step waiting");
  if (drift.alarm) return html("span", { class: "bad" }, drift.stale ? "stale" : "alarm");
  if (isKnown && drift.compared != null) {
    return html("span", { class: "faint" }, drift.compared ? `right in ${percent(drift.share_right)} of ${drift.compared}` : "none compared");
  }
  if (!isKnown || !drift.applied) return html("span", { class: "faint" }, isKnown ? "none applied" : "unknown");
  return html("span", { class: "good" }, "no alarm");
}

function limitOf(drift, given) {
  const notes = [given == null && drift.limit != null && "default", drift.limited && "reached"].filter(Boolean);
  return drift.limit == null ? "–" : `±${formatNumber(drift.limit, 3)}${notes.length ? ` (${notes.join(", ")})` : ""}`;
}

export function showDrift(asset, { value, reason }, onChange) {
  const state = stateIn(value, asset.name);
  const { frozen, reset, limits } = state?.controls ?? {};
  const outputs = Object.entries(state?.outputs ?? {});
  const rows = outputs.map(([output, d]) => [output, stateOf(d, !value.note), d.applied ? signed(d.offset) : "–",
    limitOf(d, limits[output]), formatNumber(d.mae, 3), formatNumber(d.raw_mae, 3), percent(d.coverage)]);
  const notes = [reason?.message, value?.note, frozen && `Frozen since ${dateTime(frozen)}.`,
    reset && `Reset: samples from before ${dateTime(reset)} do not count.`];
  const alarms = outputs.flatMap(([output, d]) => Object.entries(d.alarms).filter(([kind]) => kind !== "step").map(([, text]) => notice(`${output}: ${text}`)));
  const headers = ["Output", "State", "Correction", "Limit", "Recent MAE", "Raw MAE", "Coverage"];
  show("drift", ...alarms, ...notes.filter(Boolean).map((text) => html("p", {}, text)), rows.length ? table(headers, rows) : "");

  const actions = actionsIn(asset, state);
  const control = (action) => button(action.text, [asset.key, action.change], () => act(asset, action, onChange));
  show("controls", ...actions.filter((action) => !action.step).map(control));
  const change = state?.sensor_change;
  show("asset-notices",
    ...actions.filter((action) => action.step).map((action) => html("p", { class: "notice", "data-key": action.step.output },
      html("strong", {}, "A step is waiting. "), stepText(action.step),
      ` That takes a correction of ${signed(action.step.offset)}, which is not applied until you confirm it. If the values are wrong, withdraw them. `, control(action))),
    change ? notice(html("strong", {}, `Lasting change in ${change.sensors.join(", ")} since ${dateTime(change.since)}. `),
      "The checks and the correction allow for it. Check the instruments, and if they are sound, train again.") : "");

  const residuals = Object.entries(state?.residuals ?? {}).filter(([, points]) => points.length);
  const make = (output) => chart({ title: `${output}: lab value minus uncorrected prediction`, height: 170, series: [line("amber", 2), dots, rings] });
  chartsIn(byId("drift-plots"), residuals.map(([output]) => output), make).forEach((figure, i) => figure.draw(residualView(residuals[i][1])));
}
