// The models, and the form that tries one.
import { choice, remember } from "./address.js";
import { call } from "./api.js";
import { byId, html, notice, show, showOptions, table } from "./dom.js";
import { field, fieldValues, layoutOf } from "./fields.js";
import { count, formatNumber, flagText, labelled, percent, withInterval } from "./format.js";

let models = [];
let shown = null;

const chosen = () => models.find((model) => model.name === byId("model").value);

function describe(model, isDefault) {
  const error = (errors, name) => formatNumber(errors?.[name]?.mae, 3);
  const rows = model.outputs.map((output) => [labelled(output),
    error(model.accuracy?.outputs, output.name), error(model.accuracy?.baselines.linear, output.name)]);
  const versions = ` version ${model.version} of ${model.versions.join(", ")}`;
  return [
    html("h3", {}, model.name, html("small", {}, versions, isDefault ? "; the default" : "")),
    html("p", {}, html("small", {}, model.description)),
    model.verified ? "" : notice("Its weights were imported without --verify."),
    table(["Output", "Validation MAE", "Linear baseline MAE"], rows),
    ...(model.release ? describeRelease(model.release) : []),
  ];
}

function describeRelease({ live, candidates, shadow }) {
  const waiting = candidates.length ? ` Candidates: ${candidates.join(", ")}.` : "";
  const state = html("p", {}, live ? `Version ${live} is live.` : "No version is live.", waiting);
  if (!shadow) return [state];
  const difference = ({ mean_absolute, share_different }) =>
    (share_different == null ? `differs by ${formatNumber(mean_absolute, 3)} on average` : `differs in ${percent(share_different)} of the rows`);
  const outputs = Object.keys({ ...shadow.disagreement, ...shadow.lab }).flatMap((name) => {
    const lab = shadow.lab[name];
    const apart = shadow.disagreement[name] ? `On live traffic, it ${difference(shadow.disagreement[name])}.` : "";
    if (!lab) return html("p", {}, html("strong", {}, `${name}: `), "No lab values judge it. ", apart);
    const errors = [["Raw", lab.live_raw_mae, lab.shadow_raw_mae], ["Corrected", lab.live_mae, lab.shadow_mae]];
    return [html("p", { class: ["worse", "mixed"].includes(lab.verdict) ? "notice" : "" }, html("strong", {}, `${name}: `), lab.summary, " ", apart),
      table([`MAE on ${count(lab.values, "lab value")}`, `Live: ${live}`, `Shadow: ${shadow.version}`],
        errors.map(([kind, ...values]) => [kind, ...values.map((value) => formatNumber(value, 3))]))];
  });
  return [state, html("p", {}, `Version ${shadow.version} shadows it, and has scored ${count(shadow.rows.scored, "row")}.`), ...outputs];
}

function describeLoading({ name, version, seconds, waits_for }) {
  return html("p", {}, html("strong", {}, name), ` version ${version} has been loading for ${seconds} s`,
    waits_for ? `, and waits for ${waits_for}.` : ".");
}

export function showModels(listing) {
  const text = JSON.stringify(listing);
  if (text === shown) return;
  const before = chosen();
  [shown, models] = [text, listing.models];
  show("model-list", ...listing.problems.map((problem) => notice(problem)), ...listing.loading.map(describeLoading),
    ...models.flatMap((model) => describe(model, model.name === listing.default)));
  const names = models.map((model) => model.name);
  showOptions("model", names);
  byId("model").value = [choice("try"), before?.name, listing.default, names[0]].find((n) => names.includes(n));
  // What has been typed stays, unless the inputs have changed.
  const inputs = (model) => JSON.stringify([model?.name, layoutOf(model?.inputs ?? [])]);
  if (inputs(before) !== inputs(chosen())) showForm();
  else if (before.version !== chosen().version) show("answer");
}

function showForm() {
  const model = chosen();
  show("answer");
  byId("readings").replaceChildren(...model.inputs.map((input) => field(input, model.example.features[0][input.name])));
}

async function predict(event) {
  event.preventDefault();
  const model = chosen();
  const typed = () => fieldValues(byId("readings")).map(([, value]) => value);
  const features = typed();
  try {
    const history = Array(model.window - 1).fill(features); // As if the readings had been constant.
    const body = JSON.stringify({ features, history, intervals: model.intervals });
    const route = `models/${model.name}/versions/${model.version}/predict`;
    const result = await call(route, { method: "POST", body });
    if (JSON.stringify([chosen().name, typed()]) !== JSON.stringify([model.name, features])) return; // It answers another form.
    const rows = model.outputs.map((output, i) => [labelled(output),
      ...withInterval(result.predictions[0][i], result.lower?.[0][i], result.upper?.[0][i])]);
    const flags = result.flags.map((flag) => `; ${flagText(flag)}`);
    show("answer", table(["Output", "Prediction", "90% interval"], rows),
      history.length ? html("p", {}, `With these readings in all ${model.window} rows of its window.`) : "",
      result.raw ? html("p", {}, "Corrected by the default asset's lab values. ", result.note ?? "") : "",
      html("p", { class: result.quality[0] }, `Quality: ${result.quality[0]}`, ...flags));
  } catch (error) {
    show("answer", notice(error.message));
  }
}

byId("model").addEventListener("change", ({ target }) => {
  remember({ try: target.value });
  showForm();
});
byId("try").addEventListener("submit", predict);
byId("try").addEventListener("input", () => show("answer"));
