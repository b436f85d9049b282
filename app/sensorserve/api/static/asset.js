// The chosen asset: its trends, its sensors, its lab values and its correction.
import { call, serviceTime } from "./api.js";
import { byId, html, show, table } from "./dom.js";
import { showDrift } from "./drift.js";
import { formatNumber, labelled, dateTime, rangeText } from "./format.js";
import { showLab, startLab } from "./lab.js";
import { trend } from "./trend.js";

const POINTS = 200;
let asset = null;
let lastRequested = 0;
let lastShown = 0;

function showSensors({ model, record, current, errors }) {
  if (!current) {
    const message = record ? `No prediction has been logged since ${dateTime(record.time)}.` : "The prediction log has no readings for this asset.";
    show("sensors", html("p", {}, errors.record ? "The prediction log cannot be read." : message));
    return;
  }
  const rows = model.inputs.map((input) => {
    const value = current.features[input.name];
    const flag = current.flags.find((entry) => entry.input === input.name)?.code.replaceAll("_", " ");
    const unflagged = current.version ? ["good", "no flag"] : ["faint", "not checked"];
    const [kind, text] = flag || value == null ? ["bad", flag ?? "missing"] : unflagged;
    return [labelled(input), formatNumber(value, 6), html("span", { class: kind }, text), rangeText(input) ?? "–"];
  });
  show("sensors", table(["Input", "Reading", "State", "Training range"], rows), model.sensor_checks ? ""
    : html("p", {}, html("small", {}, "This model has no limits for frozen, spiking or inconsistent sensors.")));
}

async function showDetails() {
  const { model, name, key } = asset;
  const [sequence, end, seconds] = [++lastRequested, serviceTime(), Number(byId("span").value)];
  const start = end - 1000 * seconds;
  const get = (route, more) => call(`models/${model.name}/${route}?${new URLSearchParams({ asset: name, ...more })}`);
  const from = new Date(start).toISOString();
  const [records, labs, drift] = await Promise.allSettled([
    get("predictions", { from, every: `${seconds / POINTS}s`, limit: POINTS + 2 }),
    get("observations", { limit: 200 }),
    get("drift"),
  ]);
  if (sequence < lastShown || key !== asset?.key) return;
  lastShown = sequence;
  const failure = records.reason ?? labs.reason;
  show("trends", ...(failure ? [html("p", { class: "notice" }, failure.message)] : model.outputs.map((output) =>
    trend(output, records.value.records.toReversed(), labs.value.observations, start, end, seconds / POINTS))));
  showLab(labs);
  showDrift(asset, drift, showDetails);
}

export function showAsset(chosen) {
  const isNew = chosen?.key !== asset?.key;
  asset = chosen;
  for (const card of document.querySelectorAll(".of-asset")) card.hidden = !asset;
  if (!asset) return;
  if (isNew) for (const id of ["trends", "lab-values", "drift", "drift-plots", "controls", "control-problem"]) show(id);
  show("asset-name", asset.name, html("small", {}, ` ${asset.model.name}`));
  showSensors(asset);
  startLab(asset, showDetails);
  if (isNew || lastRequested === lastShown) showDetails();
}

byId("span").addEventListener("change", showDetails);
