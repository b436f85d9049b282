// The chosen asset: its trends, its sensors, its lab values and its correction.
import { callAsset } from "./api.js";
import { byId, html, show, table } from "./dom.js";
import { showDrift } from "./drift.js";
import { formatNumber, labelled, dateTime, rangeText } from "./format.js";
import { showLabForm } from "./lab-form.js";
import { showLabValues } from "./lab-values.js";
import { showTrends } from "./trend.js";

let asset = null;
let pendingDrift = null;

function showSensors({ model, record, current, drift, errors }) {
  if (!current) {
    const message = record ? `No prediction has been logged since ${dateTime(record.time)}.` : "The prediction log has no readings for this asset.";
    show("sensors", html("p", {}, errors.record ? "The prediction log cannot be read." : message));
    return;
  }
  const rows = model.inputs.map((input) => {
    const value = current.features[input.name];
    const flag = current.flags.find((entry) => entry.input === input.name)?.code.replaceAll("_", " ");
    const sound = drift?.sensor_change?.sensors.includes(input.name) ? ["uncertain", "lasting change"] : ["good", "no flag"];
    const unflagged = current.version ? sound : ["faint", "not checked"];
    const [kind, text] = flag || value == null ? ["bad", flag ?? "missing"] : unflagged;
    return [labelled(input), formatNumber(value, 6), html("span", { class: kind }, text), rangeText(input) ?? "–"];
  });
  show("sensors", table(["Input", "Reading", "State", "Training range"], rows), model.sensor_checks ? ""
    : html("p", {}, html("small", {}, "This model has no limits for frozen, spiking or inconsistent sensors.")));
}

// Unless it is `urgent`, it gives way to a request that is under way.
async function refreshDrift(owner, urgent) {
  if (pendingDrift && !urgent) return;
  const request = (pendingDrift = callAsset(owner, "drift"));
  const [result] = await Promise.allSettled([request]);
  if (pendingDrift !== request) return;
  pendingDrift = null;
  showDrift(owner, result, refresh);
}

function refresh(urgent = true) {
  if (!asset) return;
  showTrends(asset, urgent);
  showLabValues(asset, refresh, urgent);
  refreshDrift(asset, urgent);
}

export function showAsset(chosen) {
  const isNew = chosen?.key !== asset?.key;
  asset = chosen;
  for (const card of document.querySelectorAll(".of-asset")) card.hidden = !asset;
  if (!asset) return;
  if (isNew) {
    show("control-problem");
    showDrift(asset, {}, refresh);
  }
  for (const label of ["asset-name", "sensors-of", "form-of", "lab-of", "correction-of"]) show(label, asset.name, html("small", {}, ` ${asset.model.name}`));
  byId("asset-unknown").hidden = Boolean(asset.record || asset.drift || asset.errors.record || asset.errors.drift);
  showSensors(asset);
  showLabForm(asset, refresh);
  refresh(isNew);
}
