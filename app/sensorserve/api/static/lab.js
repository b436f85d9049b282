// The form that adds a lab value to the chosen asset, and the list of its latest ones.
import { call, serviceTime } from "./api.js";
import { byId, html, show, table } from "./dom.js";
import { formatNumber, labelled, dateTime } from "./format.js";

const LISTED = 6;
const form = byId("lab");
let asset = null;
let layout = null;
let refresh = null;
let attempt = null; // Its id and time, so that sending it again after a failure cannot store it twice.

const showReceipt = (kind, text) => show("receipt", html("p", { class: kind }, text));

export function startLab(chosen, onChange) {
  [asset, refresh] = [chosen, onChange];
  if (layout === (layout = JSON.stringify([asset.key, asset.model.outputs.map(labelled)]))) return;
  attempt = null;
  form.reset();
  show("receipt");
  byId("lab-fields").replaceChildren(...asset.model.outputs.map((output) =>
    html("label", {}, labelled(output), html("input", { type: "number", step: "any", "data-output": output.name }))));
}

export function showLab({ value, reason }) {
  const rows = value?.observations.slice(0, LISTED).map((observation) => {
    const reasons = Object.values(observation.not_applied);
    return [dateTime(observation.time),
      html("div", {}, ...Object.entries(observation.measured).map(([name, number]) => html("div", {}, `${name} ${formatNumber(number, 7)}`))),
      html("span", { class: reasons.length ? "uncertain" : "good", title: reasons.join(" ") }, reasons.length ? "not applied" : "applied"),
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
  const filled = [...form.querySelectorAll("[data-output]")].filter((input) => input.value !== "");
  if (!filled.length) return showReceipt("notice", "Give at least one value.");
  attempt ??= {
    id: `page-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`,
    time: new Date(form.time.value || serviceTime()).toISOString(),
  };
  const measured = Object.fromEntries(filled.map((input) => [input.dataset.output, input.valueAsNumber]));
  const body = JSON.stringify({ ...attempt, asset: asset.name, measured });
  try {
    const receipt = await call(`models/${asset.model.name}/observations`, { method: "POST", body });
    form.reset();
    attempt = null;
    showReceipt(receipt.applied ? "good" : "notice", receipt.applied ? "Stored and applied." : `Stored, but not applied. ${receipt.reason}`);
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
