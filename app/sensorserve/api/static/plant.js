// The operator's overview: every alarm on every model, and each asset's current values.
import { assetLink, choice, chooseAsset, remember } from "./address.js";
import { call, serviceTime } from "./api.js";
import { showAsset } from "./asset.js";
import { byId, html, notice, show, showOptions, table } from "./dom.js";
import { timeOfDay, flagText, formatNumber, dateTime, naturalOrder, percent, withInterval } from "./format.js";

const GRACE_SECONDS = 5;
const RETIRED_SECONDS = 7 * 86400; // An asset that has been silent for longer raises no alarm for its silence.
let plant = null; // For each model: its assets, its problems, and a function that gives any asset by name.

// Returns a model's assets, each with its latest record and its drift, and what could not be read.
async function fetchAssets(model) {
  const routes = ["drift", "predictions?latest=true"].map((route) => call(`models/${model.name}/${route}`));
  const [drift, latest] = await Promise.allSettled(routes);
  const drifts = new Map(Object.entries(drift.value?.assets ?? {}));
  const records = new Map(latest.value?.records.map((record) => [record.asset, record]));
  const errors = { drift: drift.reason?.message ?? drift.value.note, record: latest.reason?.message };
  const named = (name) => {
    const record = records.get(name);
    const age = record ? (serviceTime() - Date.parse(record.time)) / 1000 : Infinity;
    const current = age <= 2 * record?.period + GRACE_SECONDS ? record : null;
    return { key: JSON.stringify([model.name, name]), title: `${name} (${model.name})`, model, name, record, age, current, drift: drifts.get(name), errors };
  };
  const assets = [...new Set([...records.keys(), ...drifts.keys()])].sort(naturalOrder).map(named);
  const problems = [
    errors.drift && `${model.name}: the state of its lab values is unknown. ${errors.drift}`,
    errors.record && `${model.name}: its prediction log cannot be read. ${errors.record}`,
  ];
  return { model, assets, named, problems: problems.filter(Boolean) };
}

function alarmsOf({ record, age, current, drift }) {
  const alarms = [];
  if (!current && age < RETIRED_SECONDS) alarms.push(`no prediction since ${dateTime(record.time)}.`);
  if (current?.running && current.quality === "bad") alarms.push(`no usable prediction. ${current.reason ?? ""}`);
  else if (current?.running) {
    const flags = current.flags.filter(({ code }) => code !== "drift" || !drift?.alarm); // Its cause has an alarm of its own.
    if (flags.length) alarms.push(`${flags.map(flagText).join("; ")}.`);
    if (current.unsure) alarms.push("its source is silent, so the values that it holds may be out of date.");
    if (current.reason) alarms.push(current.reason);
  }
  const change = drift?.sensor_change;
  if (change) alarms.push(`lasting change in ${change.sensors.join(", ")} since ${dateTime(change.since)}.`);
  for (const [output, status] of Object.entries(drift?.outputs ?? {})) {
    alarms.push(...Object.values(status.alarms).map((text) => `${output}: ${text}`));
    if (status.limited && !status.alarms.limit) alarms.push(`${output}: the correction is at its limit.`);
  }
  return alarms;
}

function state({ record, current, errors }) {
  if (!current) return record ? ["bad", "no recent data"] : ["faint", errors.record ? "unknown" : "not streamed"];
  return current.running ? [current.quality, current.quality] : ["faint", "stopped"];
}

function labState({ drift, errors }) {
  const outputs = Object.values(drift?.outputs ?? {});
  if (outputs.some((output) => output.waiting_step)) return ["bad", "step waiting"];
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

// Returns the asset that the address names, even one with no data. Another never takes its place.
function chosenAsset(assets) {
  if (!choice("asset")) {
    const ofModel = assets.filter(({ model }) => model.name === (choice("model") ?? model.name));
    const first = ofModel.find((asset) => alarmsOf(asset).length) ?? ofModel[0];
    if (!first) return null;
    remember({ model: first.model.name, asset: first.name });
  }
  const name = choice("model") ?? (plant.length === 1 ? plant[0].model.name : null);
  return plant.find(({ model }) => model.name === name)?.named(choice("asset"));
}

// Returns the chosen one.
function showAssets() {
  const assets = plant.flatMap((model) => model.assets);
  const chosen = chosenAsset(assets);
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const found = assets.filter(({ title }) => words.every((word) => title.toLowerCase().includes(word)));
  const badge = ([kind, text]) => html("span", { class: kind }, text);
  const rows = found.map((asset) => [
    html("div", {}, assetLink(asset, asset.name, { "aria-current": asset.key === chosen?.key }), html("small", {}, ` ${asset.model.name}`)),
    html("div", {}, ...values(asset)),
    html("div", {}, badge(state(asset)), asset.current ? html("small", {}, ` ${timeOfDay(asset.current.time)}`) : ""),
    badge(labState(asset))]);
  const none = plant.some((model) => model.problems.length) ? "The assets cannot be read just now."
    : "None yet. An asset appears once sensorserve stream logs a prediction for it, or it has a lab value.";
  show("asset-count", (found.length < assets.length ? `${formatNumber(found.length)} of ` : "") + formatNumber(assets.length));
  show("assets", rows.length ? table(["Asset", "Now", "Quality", "Lab values"], rows, { kind: "tall", keys: found.map((asset) => asset.key) })
    : html("p", {}, assets.length ? "No asset's name has these words." : none));
  show("asset-problem", !chosen && choice("asset") ? notice("The address names no model that is served. Choose an asset.") : "");
  return chosen;
}

function showChoice() {
  if (plant) showAsset(showAssets());
}

// Returns how many alarms there are.
export async function showPlant(listing) {
  plant = await Promise.all(listing.models.toSorted((a, b) => naturalOrder(a.name, b.name)).map(fetchAssets));
  const liveFirst = plant.flatMap((model) => model.assets).sort((a, b) => !a.current - !b.current);
  const alarms = [...[...plant.flatMap((model) => model.problems), ...listing.problems].map((text) => notice(text)),
    ...liveFirst.flatMap((asset) => alarmsOf(asset).map((text, i) =>
      html("p", { class: "notice", "data-key": asset.key + i }, assetLink(asset, `${asset.model.name}, ${asset.name}`), `: ${text}`)))];
  show("alarms", ...(alarms.length ? alarms : [html("p", {}, "None.")]));
  showOptions("new-model", plant.map(({ model }) => model.name));
  showChoice(); // One asset's details must not hold the alarms up.
  return alarms.length;
}

addEventListener("popstate", showChoice);
byId("search").addEventListener("input", () => plant && showAssets());
byId("new-asset").addEventListener("submit", (event) => {
  event.preventDefault();
  chooseAsset(event.target.model.value, event.target.asset.value.trim());
  event.target.closest("details").open = false;
});
