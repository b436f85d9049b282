// The operator's overview: every alarm on every model, and each asset's current values.
import { call, serviceTime } from "./api.js";
import { showAsset } from "./asset.js";
import { byId, html, show, table } from "./dom.js";
import { clock, flagText, moment, withInterval } from "./format.js";

const GRACE_SECONDS = 5;
const RETIRED_SECONDS = 7 * 86400; // An asset that has been silent for longer raises no alarm for it.
let assets = [];
let chosenKey = null;

// Returns a model's assets, each with its latest record and its drift, and what could not be read.
async function read(model) {
  const routes = ["drift", "predictions?latest=true"].map((route) => call(`models/${model.name}/${route}`));
  const [drift, latest] = await Promise.allSettled(routes);
  const drifts = new Map(Object.entries(drift.value?.assets ?? {}));
  const records = new Map(latest.value?.records.map((record) => [record.asset, record]));
  const unknown = { drift: drift.reason?.message ?? drift.value.note, record: latest.reason?.message };
  const found = [...new Set([...records.keys(), ...drifts.keys()])].sort().map((name) => {
    const record = records.get(name);
    const age = record ? (serviceTime() - Date.parse(record.time)) / 1000 : Infinity;
    const current = age <= 2 * record?.period + GRACE_SECONDS ? record : null;
    return { key: JSON.stringify([model.name, name]), model, name, record, age, current, drift: drifts.get(name), unknown };
  });
  const problems = [
    unknown.drift && `${model.name}: its lab values are not known. ${unknown.drift}`,
    unknown.record && `${model.name}: its record cannot be read. ${unknown.record}`,
  ];
  return { found, problems: problems.filter(Boolean) };
}

function alarmsOf({ model, name, record, age, current, drift }) {
  const found = [];
  if (!current && age < RETIRED_SECONDS) found.push(`no prediction since ${moment(record.time)}.`);
  if (current?.running && current.quality === "bad") found.push(`no usable prediction. ${current.reason ?? ""}`);
  else if (current?.running) {
    if (current.flags.length) found.push(`${current.flags.map(flagText).join("; ")}.`);
    if (current.reason) found.push(current.reason);
  }
  for (const [output, own] of Object.entries(drift?.outputs ?? {})) {
    if (own.alarm) found.push(`${output}: ${own.reason}`);
    if (own.limited) found.push(`${output}: the correction is at its limit.`);
  }
  return found.map((text) => `${model.name}, ${name}: ${text}`);
}

function state({ record, current, unknown }) {
  if (!current) return record ? ["bad", "silent"] : ["faint", unknown.record ? "not known" : "not streamed"];
  return current.running ? [current.quality, current.quality] : ["faint", "stopped"];
}

function labState({ drift, unknown }) {
  const outputs = Object.values(drift?.outputs ?? {});
  if (outputs.some((each) => each.alarm)) return ["bad", "alarm"];
  if (unknown.drift) return ["faint", "not known"];
  if (drift?.controls.frozen) return ["uncertain", "frozen"];
  const names = Object.keys(drift?.outputs ?? {}).filter((name) => drift.outputs[name].applied);
  if (!names.length) return ["faint", "none applied"];
  return ["good", names.length < outputs.length ? `quiet for ${names.join(", ")}` : "quiet"];
}

function values({ model, current }) {
  return model.outputs.filter(({ name }) => current?.predictions[name] != null).map(({ name, unit }) => {
    const [value, interval] = withInterval(current.predictions[name], current.lower[name], current.upper[name]);
    return html("div", {}, `${name} `, html("strong", {}, value), ` ${unit ?? ""} `,
      html("small", {}, interval === "–" ? "" : interval));
  });
}

function showAssets(isComplete) {
  const chosen = assets.find((each) => each.key === chosenKey) ?? assets.find((each) => alarmsOf(each).length) ?? assets[0];
  chosenKey = chosen?.key ?? chosenKey;
  const word = ([kind, text]) => html("span", { class: kind }, text);
  const rows = assets.map((asset) => [
    html("div", {}, html("button", { class: "link", "data-key": asset.key, "aria-pressed": asset === chosen }, asset.name),
      html("small", {}, ` ${asset.model.name}`)),
    html("div", {}, ...values(asset)),
    html("div", {}, word(state(asset)), asset.current ? html("small", {}, ` ${clock(asset.current.time)}`) : ""),
    word(labState(asset))]);
  const none = isComplete
    ? "None yet. An asset appears once sensorserve stream records it, or it has a lab value."
    : "They cannot be read just now.";
  show("assets", rows.length ? table(["Asset", "Now", "Quality", "Lab values"], rows, "tall") : html("p", {}, none));
  return showAsset(chosen);
}

// Returns how many alarms there are.
export async function showPlant(listing) {
  const models = await Promise.all(listing.models.map(read));
  const unread = models.flatMap((each) => each.problems);
  assets = models.flatMap((each) => each.found);
  const liveFirst = assets.toSorted((a, b) => !a.current - !b.current);
  const alarms = [...unread, ...listing.problems, ...liveFirst.flatMap(alarmsOf)];
  show("alarms", ...(alarms.length ? alarms.map((text) => html("p", { class: "notice" }, text)) : [html("p", {}, "None.")]));
  showAssets(!unread.length); // One asset's details must not hold the alarms up.
  return alarms.length;
}

byId("assets").addEventListener("click", ({ target }) => {
  if (!target.dataset.key) return;
  chosenKey = target.dataset.key;
  showAssets(true);
});
