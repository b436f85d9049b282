// A form's field for one of a model's columns: a number, a whole number or a category.
import { html } from "./dom.js";
import { labelled, rangeText } from "./format.js";

const MAX_OPTIONS = 200; // More labels get a text box that suggests them.
let lists = 0;

function controls(column) {
  if (!column.labels) {
    const range = rangeText(column, 7);
    const title = range ? `Trained on ${range}` : "";
    return [html("input", { type: "number", title, step: column.type === "integer" ? 1 : "any" })];
  }
  const isShort = column.labels.length <= MAX_OPTIONS;
  const list = isShort ? html("select", {}, html("option")) : html("datalist", { id: `labels-${++lists}` });
  // Without its own value, an option would lose the spaces around its label.
  for (const label of column.labels) list.append(html("option", { value: label }, label));
  return isShort ? [list] : [html("input", { type: "text", list: list.id, autocomplete: "off" }), list];
}

export function field(column, value = "") {
  const [control, ...rest] = controls(column);
  control.value = value;
  control.dataset.column = column.name;
  control.ariaLabel = labelled(column);
  return html("label", {}, labelled(column), control, ...rest);
}

// Returns each field's column and value, in order. An empty one is null.
export const fieldValues = (parent) => [...parent.querySelectorAll("[data-column]")].map(({ dataset, type, value }) =>
  [dataset.column, value === "" ? null : type === "number" ? Number(value) : value]);

// Changes whenever these columns need other fields.
export const layoutOf = (columns) => JSON.stringify(columns.map((column) => [labelled(column), column.type, column.labels]));
