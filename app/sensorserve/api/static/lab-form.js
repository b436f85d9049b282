// The form that adds a lab value to the chosen asset.
import { call, serviceTime } from "./api.js";
import { byId, html, show } from "./dom.js";
import { field, fieldValues, layoutOf } from "./fields.js";
import { count, zonedTime } from "./format.js";
import { describe, stateOf } from "./lab-values.js";

const form = byId("lab");
const MINUTE = 60e3;
let asset = null;
let layout = null;
let refresh = null;
let attempt = null; // Its id and time, so that sending it again after a failure cannot store it twice.

const showReceipt = (kind, text) => show("receipt", html("p", { class: kind }, text));

export function showLabForm(chosen, onChange) {
  [asset, refresh] = [chosen, onChange];
  const { inputs, outputs, window, average } = asset.model;
  if (layout === (layout = JSON.stringify([asset.key, layoutOf([...outputs, ...inputs]), window, average]))) return;
  show("receipt");
  show("lab-add", `Add to ${asset.name}`);
  show("readings-hint", average ? `Give their means over the ${count(average / 60, "minute")} that this model averages.` : "");
  show("steady-text", `They were steady for the ${count(window, "row")} that this model looks back over`);
  byId("steady").hidden = window === 1 || Boolean(average);
  byId("lab-fields").replaceChildren(...outputs.map((output) => field(output)));
  byId("lab-inputs").replaceChildren(...inputs.map((input) => field(input)));
  clear(!asset.record && !asset.errors.record);
}

function clear(withReadings) {
  attempt = null;
  form.reset();
  form.readings.checked = withReadings;
  showParts();
}

// Returns the moments at which the clocks showed this time: none or two around a change of the clocks.
function momentsOf(text) {
  const [clock, near] = [Date.parse(`${text}Z`), new Date(text).getTime()];
  const offsetAt = (time) => new Date(time).getTimezoneOffset() * MINUTE;
  const moments = new Set([-1, 1].map((days) => clock + offsetAt(near + days * 1440 * MINUTE)));
  return [...moments].filter((time) => time - offsetAt(time) === clock);
}

function showParts() {
  byId("lab-readings").hidden = byId("lab-readings").disabled = !form.readings.checked;
  const moments = form.time.value ? momentsOf(form.time.value) : [];
  form.time.setCustomValidity(form.time.value && !moments.length ? "The clocks went forward, so there was no such time." : "");
  byId("twice").hidden = form.moment.disabled = moments.length < 2;
  show("moments", html("option"), ...moments.map((time) => html("option", { value: time, "data-key": time }, zonedTime(time))));
}

function sampleTime() {
  if (!form.time.value) return serviceTime();
  return form.moment.disabled ? momentsOf(form.time.value)[0] : Number(form.moment.value);
}

form.addEventListener("input", () => {
  attempt = null;
  show("receipt");
  showParts();
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const target = asset;
  const [filled, readings] = ["lab-fields", "lab-inputs"].map((id) => fieldValues(byId(id)));
  const measured = Object.fromEntries(filled.filter(([, value]) => value !== null));
  if (!Object.keys(measured).length) return showReceipt("notice", "Give at least one value.");
  const features = form.readings.checked ? readings.map(([, value]) => value) : undefined;
  if (features?.every((value) => value === null)) return showReceipt("notice", "Give the readings at the time of the sample.");
  const history = features && form.steady.checked ? Array(target.model.window - 1).fill(features) : undefined;
  const sent = (attempt ??= { id: `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`, time: new Date(sampleTime()).toISOString() });
  try {
    const body = JSON.stringify({ ...sent, asset: target.name, measured, features, history });
    const receipt = await call(`models/${target.model.name}/observations`, { method: "POST", body });
    if (attempt === sent) clear(form.readings.checked); // Unless the next one is being typed.
    const [kind, state] = stateOf(target.model, receipt);
    const words = { applied: "Stored and applied", stored: "Stored", "not applied": "Stored, but not applied" }[state];
    showReceipt(kind === "good" ? kind : "notice", `${words}: ${describe(target, receipt)}. ${receipt.reason ?? ""}`.trim());
    refresh();
  } catch (error) {
    if (error.type === "not_recorded" && attempt === sent) {
      form.readings.checked = true;
      showParts();
      return showReceipt("notice", `Not stored for ${target.title}: no readings are logged for ${zonedTime(sent.time)}. Check the time, or give the readings.`);
    }
    const words = error.status < 500 ? `Not stored for ${target.title}.` : `It may or may not have been stored for ${target.title}. Adding it again is safe.`;
    showReceipt("notice", `${words} ${error.message}`);
  }
});
