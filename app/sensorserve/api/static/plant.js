// The operator's overview: every alarm on every model, and each asset's current values.
import { call, serviceTime } from "./api.js";
import { showAsset } from "./asset.js";
import { byId, html, show, table } from "./dom.js";
import { timeOfDay, flagText, dateTime, percent, withInterval } from "./format.js";

const GRACE_SECONDS = 5;
const RETIRED_SECONDS = 7 * 86400; // An asset that has been silent for longer raises no alarm for its silence.
let assets = [];
let chosenKey = null;

// Returns a model's assets, each with its latest record and its drift, and what could not be read.
async function fetchAssets(model) {
  const routes = ["drift", "predictions?latest=true"].map((route) => call(`models/${model.name}/${route}`));
  const [drift, latest] = await Promise.allSettled(routes);
  const drifts = new Map(Object.entries(drift.value?.assets ?? {}));
  const records = new Map(latest.value?.records.map((record) => [record.asset, record]));
  const errors = { drift: drift.reason?.message ?? drift.value.note, record: latest.reason?.message };
  const modelAssets = [...new Set([...records.keys(), ...drifts.keys()])].sort().map((name) => {
    const record = records.get(name);
    const age = record ? (serviceTime() - Date.parse(record.time)) / 1000 : Infinity;
    const current = age <= 2 * record?.period + GRACE_SECONDS ? record : null;
    return { key: JSON.stringify([model.name, name]), model, name, record, age, current, drift: drifts.get(name), errors };
  });
  const problems = [
    errors.drift && `${model.name}: the state of its lab values is unknown. ${errors.drift}`,
    errors.record && `${model.name}: its prediction log cannot be read. ${errors.record}`,
  ];
  return { assets: modelAssets, problems: problems.filter(Boolean) };
}

function alarmsOf({ model, name, record, age, current, drift }) {
  const alarms = [];
  if (!current && age < RETIRED_SECONDS) alarms.push(`no prediction since ${dateTime(record.time)}.`);
  if (current?.running && current.quality === "bad") alarms.push(`no usable prediction. ${current.reason ?? ""}`);
  else if (current?.running) {
    if (current.flags.length) alarms.push(`${current.flags.map(flagText).join("; ")}.`);
    if (current.reason) alarms.push(current.reason);
  }
  for (const [output, status] of Object.entries(drift?.outputs ?? {})) {
    if (status.alarm) alarms.push(`${output}: ${status.reason}`);
    if (status.limited) alarms.push(`${output}: the correction is at its limit.`);
  }
  return alarms.map((text) => `${model.name}, ${name}: ${text}`);
}

function state({ record, current, errors }) {
  if (!current) return record ? ["bad", "no recent data"] : ["faint", errors.record ? "unknown" : "not streamed"];
  return current.running ? [current.quality, current.quality] : ["faint", "stopped"];
}

function labState({ drift, errors }) {
  const outputs = Object.values(drift?.outputs ?? {});
  if (outputs.some((output) => output.alarm)) return ["bad", "alarm"];
  if (errors.drift) return ["faint", "unknown"];
  if (drift?.controls.frozen) return ["uncertain", "frozen"];
  const names = Object.keys(drift?.outputs ?? {}).filter((name) => drift.outputs[name].applied);
  const judged = Object.entries(drift?.outputs ?? {}).filter(([, output]) => output.compared);
  if (!names.length && judged.length) return ["faint", judged.map(([name, output]) => `${name} ${percent(output.share_right)} right`).join(", ")];
  if (!names.length) return ["faint", "none applied"];
  return ["good", names.length < outputs.length ? `no alarm for ${names.join(", ")}` : "no alarm"];
}

function values({ model, current }) {
  return model.outputs.filter(({ name }) => current?.predictions[name] != null).map(({ name, unit }) => {
    const [value, interval] = withInterval(current.predictions[name], current.lower[name], current.upper[name]);
    return html("div", {}, `${name} `, html("strong", {}, value), ` ${unit ?? ""} `,
      html("small", {}, interval === "–" ? "" : interval));
  });
}

function showAssets(isComplete) {
  const chosen = assets.find((asset) => asset.key === chosenKey) ?? assets.find((asset) => alarmsOf(asset).length) ?? assets[0];
  chosenKey = chosen?.key ?? chosenKey;
  const badge = ([kind, text]) => html("span", { class: kind }, text);
  const rows = assets.map((asset) => [
    html("div", {}, html("button", { class: "link", "data-key": asset.key, "aria-pressed": asset === chosen }, asset.name),
      html("small", {}, ` ${asset.model.name}`)),
    html("div", {}, ...values(asset)),
    html("div", {}, badge(state(asset)), asset.current ? html("small", {}, ` ${timeOfDay(asset.current.time)}`) : ""),
    badge(labState(asset))]);
  const none = isComplete
    ? "None yet. An asset appears once sensorserve stream logs a prediction for it, or it has a lab value."
    : "The assets cannot be read just now.";
  show("assets", rows.length ? table(["Asset", "Now", "Quality", "Lab values"], rows, "tall") : html("p", {}, none));
  return showAsset(chosen);
}

// Returns how many alarms there are.
export async function showPlant(listing) {
  const models = await Promise.all(listing.models.map(fetchAssets));
  const problems = models.flatMap((model) => model.problems);
  assets = models.flatMap((model) => model.assets);
  const liveFirst = assets.toSorted((a, b) => !a.current - !b.current);
  const alarms = [...problems, ...listing.problems, ...liveFirst.flatMap(alarmsOf)];
  show("alarms", ...(alarms.length ? alarms.map((text) => html("p", { class: "notice" }, text)) : [html("p", {}, "None.")]));
  showAssets(!problems.length); // One asset's details must not hold the alarms up.
  return alarms.length;
}

byId("assets").addEventListener("click", ({ target }) => {
  if (!target.dataset.key) return;
  chosenKey = target.dataset.key;
  showAssets(true);
});
