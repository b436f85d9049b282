// The chosen asset's lab values, a page at a time, with the buttons that withdraw and restore them.
import { call, callAsset } from "./api.js";
import { button, byId, html, notice, show, table } from "./dom.js";
import { dateTime, formatNumber, isDiscrete, zonedTime } from "./format.js";

const LISTED = 10;
let asset = null;
let refresh = null;
let pages = []; // Where each page after the first begins, as far as the one that is shown.
let pending = null;

const valuesOf = ({ measured }) => Object.entries(measured).map(([name, value]) => `${name} ${formatNumber(value, 15)}`);

export const describe = ({ title }, observation) => `${valuesOf(observation).join(", ")} for ${title}, sampled ${zonedTime(observation.time)}`;

// Returns the class and the text of a lab value's state. A discrete output's value is only stored.
export function stateOf(model, { measured, not_applied, withdrawn }) {
  if (withdrawn) return ["faint", "withdrawn"];
  const discrete = new Set(model.outputs.filter(isDiscrete).map((output) => output.name));
  if (Object.keys(not_applied).some((name) => !discrete.has(name))) return ["uncertain", "not applied"];
  return ["good", Object.keys(measured).every((name) => discrete.has(name)) ? "stored" : "applied"];
}

const keyOf = ({ key }, { id, time, measured, withdrawn }) => JSON.stringify([key, id, time, measured, withdrawn?.time]);

async function change(owner, observation, failure, request) {
  try {
    show("lab-change", html("p", { class: "good" }, ...await request(`models/${owner.model.name}/observations`)));
  } catch (error) {
    show("lab-change", notice(`${error.status < 500 ? "Not" : "It may or may not have been"} ${failure}: ${describe(owner, observation)}. ${error.message}`));
  }
  refresh();
}

function withdraw(owner, observation) {
  const reason = prompt(`Withdraw ${describe(owner, observation)}?\n\nIt can be restored. Why is it withdrawn?`);
  if (reason == null) return;
  change(owner, observation, "withdrawn", async (route) => {
    const withdrawn = await call(`${route}/${encodeURIComponent(observation.id)}?${new URLSearchParams({ reason })}`, { method: "DELETE" });
    return [`Withdrawn: ${describe(owner, withdrawn)}. `, control(owner, withdrawn)];
  });
}

function restore(owner, observation) {
  if (!confirm(`Restore ${describe(owner, observation)}?\n\nIt will count as if it had never been withdrawn.`)) return;
  change(owner, observation, "restored", async (route) => {
    await call(`${route}/restore`, { method: "POST", body: JSON.stringify({ id: observation.id, withdrawn: observation.withdrawn.time }) });
    return [`Restored: ${describe(owner, observation)}.`];
  });
}

function control(owner, observation) {
  const [text, action] = observation.withdrawn ? ["Restore", restore] : ["Withdraw", withdraw];
  return button(text, keyOf(owner, observation), () => action(owner, observation), "link");
}

function showPage(owner, { observations, next }) {
  const rows = observations.map((observation) => {
    const [kind, state] = stateOf(owner.model, observation);
    const { withdrawn, not_applied } = observation;
    const refusals = kind === "good" ? [] : Object.entries(not_applied).map(([output, reason]) => `${output}: ${reason}`);
    const why = withdrawn ? `Withdrawn ${dateTime(withdrawn.time)}. ${withdrawn.reason ?? ""}` : refusals.join(" ");
    return [dateTime(observation.time), html("div", {}, ...valuesOf(observation).map((text) => html("div", {}, text))),
      html("span", { class: kind }, state), control(owner, observation), html("small", {}, why)];
  });
  const keys = observations.map((observation) => keyOf(owner, observation));
  show("lab-values", rows.length ? table(["Sampled", "Values", "State", "", ""], rows, { keys }) : html("p", {}, "None."));
  const turn = (text, to) => button(text, owner.key, () => turnTo(to));
  show("lab-pages", ...(pages.length > 1 ? [turn("Newest", [])] : []), ...(pages.length ? [turn("Newer", pages.slice(0, -1))] : []),
    ...(next ? [turn("Older", [...pages, next])] : []));
}

function turnTo(wanted) {
  pages = wanted;
  showLabValues(asset, refresh, true);
}

// Unless it is `urgent`, it gives way to a request that is under way.
export async function showLabValues(owner, onChange, urgent) {
  if (owner.key !== asset?.key) {
    [pages, byId("lab-kind").value, byId("lab-until").value] = [[], "false", ""];
    for (const id of ["lab-change", "lab-values", "lab-pages"]) show(id);
  }
  [asset, refresh] = [owner, onChange];
  if (pending && !urgent) return;
  const until = new Date(`${byId("lab-until").value}T24:00`);
  const query = { limit: LISTED, withdrawn: byId("lab-kind").value, ...(pages.length && { after: pages.at(-1) }), ...(until.getTime() && { to: until.toISOString() }) };
  const request = (pending = callAsset(owner, "observations", query));
  const [{ value, reason }] = await Promise.allSettled([request]);
  if (pending !== request) return;
  pending = null;
  if (reason) show("lab-values", notice(`The lab values cannot be read. ${reason.message}`));
  else showPage(owner, value);
}

for (const id of ["lab-kind", "lab-until"]) byId(id).addEventListener("change", () => turnTo([]));
