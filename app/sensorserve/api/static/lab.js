// The form that adds a lab value to the chosen asset, and the list of its latest ones.
import { call, serviceTime } from "./api.js";
import { byId, html, show, table } from "./dom.js";
import { field, fieldValues, layoutOf } from "./fields.js";
import { formatNumber, isDiscrete, dateTime } from "./format.js";

const LISTED = 6;
const form = byId("lab");
let asset = null;
let layout = null;
let refresh = null;
let attempt = null; // Its id and time, so that sending it again after a failure cannot store it twice.

const showReceipt = (kind, text) => show("receipt", html("p", { class: kind }, text));

export function startLab(chosen, onChange) {
  [asset, refresh] = [chosen, onChange];
  if (layout === (layout = JSON.stringify([asset.key, layoutOf(asset.model.outputs)]))) return;
  attempt = null;
  form.reset();
  show("receipt");
  byId("lab-fields").replaceChildren(...asset.model.outputs.map((output) => field(output)));
}

// Returns the class and the text of a lab value's state. A discrete output's value is only stored.
function stateOf({ measured, not_applied }) {
  const discrete = new Set(asset.model.outputs.filter(isDiscrete).map((output) => output.name));
  if (Object.keys(not_applied).some((name) => !discrete.has(name))) return ["uncertain", "not applied"];
  return ["good", Object.keys(measured).every((name) => discrete.has(name)) ? "stored" : "applied"];
}

export function showLab({ value, reason }) {
  const rows = value?.observations.slice(0, LISTED).map((observation) => {
    const [kind, state] = stateOf(observation);
    return [dateTime(observation.time),
      html("div", {}, ...Object.entries(observation.measured).map(([name, measured]) => html("div", {}, `${name} ${formatNumber(measured, 7)}`))),
      html("span", { class: kind, title: Object.values(observation.not_applied).join(" ") }, state),
      html("button", { class: "link", type: "button", "data-id": observation.id }, "Withdraw")];
  });
  if (reason) show("lab-values", html("p", { class: "notice" }, `The lab values cannot be read. ${reason.message}`));
  else show("lab-values", rows.length ? table(["Sampled", "Values", "State", ""], rows) : html("p", {}, "None yet."));
}

form.addEventListener("input", () => {
  attempt = null;
  show("receipt");
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const filled = fieldValues(form).filter(([, value]) => value !== null);
  if (!filled.length) return showReceipt("notice", "Give at least one value.");
  attempt ??= {
    id: `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`,
    time: new Date(form.time.value || serviceTime()).toISOString(),
  };
  const measured = Object.fromEntries(filled);
  const body = JSON.stringify({ ...attempt, asset: asset.name, measured });
  try {
    const receipt = await call(`models/${asset.model.name}/observations`, { method: "POST", body });
    form.reset();
    attempt = null;
    const [kind, state] = stateOf(receipt);
    const words = { applied: "Stored and applied.", stored: "Stored.", "not applied": "Stored, but not applied." }[state];
    showReceipt(kind === "good" ? kind : "notice", `${words} ${receipt.reason ?? ""}`.trim());
    refresh();
  } catch (error) {
    showReceipt("notice", `${error.status < 500 ? "Not stored." : "It may or may not have been stored. Adding it again is safe."} ${error.message}`);
  }
});

byId("lab-values").addEventListener("click", async ({ target }) => {
  const [id, model] = [target.dataset.id, asset.model.name];
  const reason = id && prompt("Why is it withdrawn?");
  if (reason == null) return;
  try {
    await call(`models/${model}/observations/${encodeURIComponent(id)}?${new URLSearchParams({ reason })}`, { method: "DELETE" });
    showReceipt("good", "Withdrawn.");
    refresh();
  } catch (error) {
    showReceipt("notice", error.message);
  }
});
