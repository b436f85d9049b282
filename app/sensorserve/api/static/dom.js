// Builds elements. Text only ever becomes text nodes, so a model's names cannot become markup.

function fill(node, { onclick = null, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.onclick = onclick;
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

// Its key says all that it does. A refresh may remove it, but never turns it into another button.
export const button = (text, subject, onclick, kind = "") =>
  html("button", { type: "button", class: kind, "data-key": JSON.stringify([text, subject]), onclick }, text);

export const notice = (...children) => html("p", { class: "notice" }, ...children);

// Changes only what differs, so that scrolling, focus and selected text stay as they are. A node
// with a `data-key` stands only for that key, wherever it moves. The others are matched in order.
function update(parent, wanted) {
  const identity = (node) => node.dataset?.key ?? node.nodeName;
  const unmatched = Map.groupBy([...parent.childNodes], identity);
  const matches = wanted.map((node) => unmatched.get(identity(node))?.shift());
  for (const extra of [...unmatched.values()].flat()) extra.remove();
  let next = parent.firstChild;
  wanted.forEach((node, i) => {
    const old = matches[i];
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? node, next);
    if (old) copy(node, old);
  });
}

function copy(node, old) {
  if (!node.attributes) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = node.onclick;
  update(old, [...node.childNodes]);
}

export const show = (id, ...children) => update(byId(id), [...html("div", {}, ...children).childNodes]);

export const showOptions = (id, values) => show(id, ...values.map((value) => html("option", { value, "data-key": value }, value)));

export const terms = (pairs) =>
  Object.entries(pairs).flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);

// Rows that hold a control need `keys`, so that it stays with its row.
export function table(headers, rows, { kind = "", keys = [] } = {}) {
  const row = (tag, cells, key) => html("tr", key ? { "data-key": key } : {}, ...cells.map((cell) => html(tag, {}, cell)));
  const body = rows.map((cells, i) => row("td", cells, keys[i]));
  return html("div", { class: `scroll ${kind}` }, html("table", {}, row("th", headers), ...body));
}
