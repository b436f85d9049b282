// The chosen asset: its trends, its sensors, its lab values and its correction.
import { call, serviceTime } from "./api.js";
import { byId, html, show, table } from "./dom.js";
import { showDrift } from "./drift.js";
import { figure, labelled, moment } from "./format.js";
import { showLab, startLab } from "./lab.js";
import { trend } from "./trend.js";

const POINTS = 200;
let asset = null;
let asked = 0;
let answered = 0;

function showSensors({ model, record, current, unknown }) {
  if (!current) {
    const why = record ? `Nothing has been recorded since ${moment(record.time)}.` : "No readings are recorded.";
    show("sensors", html("p", {}, unknown.record ? "The record cannot be read." : why));
    return;
  }
  const rows = model.inputs.map((input) => {
    const value = current.features[input.name];
    const flag = current.flags.find((each) => each.input === input.name)?.code.replaceAll("_", " ");
    const unflagged = current.version ? ["good", "no flag"] : ["faint", "not checked"];
    const [kind, text] = flag || value == null ? ["bad", flag ?? "missing"] : unflagged;
    const range = input.min == null ? "–" : `${figure(input.min)} to ${figure(input.max)}`;
    return [labelled(input), figure(value, 6), html("span", { class: kind }, text), range];
  });
  show("sensors", table(["Input", "Reading", "State", "Training range"], rows), model.sensor_checks ? ""
    : html("p", {}, html("small", {}, "This model has no limits for frozen, spiking or inconsistent sensors.")));
}

async function showDetails() {
  const { model, name, key } = asset;
  const [turn, end, seconds] = [++asked, serviceTime(), Number(byId("span").value)];
  const start = end - 1000 * seconds;
  const get = (route, more) => call(`models/${model.name}/${route}?${new URLSearchParams({ asset: name, ...more })}`);
  const from = new Date(start).toISOString();
  const [records, labs, drift] = await Promise.allSettled([
    get("predictions", { from, every: `${seconds / POINTS}s`, limit: POINTS + 2 }),
    get("observations", { limit: 200 }),
    get("drift"),
  ]);
  if (turn < answered || key !== asset?.key) return;
  answered = turn;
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
  if (isNew || asked === answered) showDetails();
}

byId("span").addEventListener("change", showDetails);
