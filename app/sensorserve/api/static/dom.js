// Builds elements. Text only ever becomes text nodes, so a model's names cannot become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

export const show = (id, ...children) => byId(id).replaceChildren(...children);

export const figure = (value, digits = 4) =>
  value == null ? "–" : value.toLocaleString("en", { maximumSignificantDigits: digits });

export const terms = (pairs) =>
  Object.entries(pairs).flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);

export function table(headers, rows) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const body = rows.map((cells) => row("td", cells));
  return html("div", { class: "scroll" }, html("table", {}, row("th", headers), ...body));
}
