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

// Changes only what differs, so that scrolling, focus and selected text stay as they are.
function update(parent, wanted) {
  const present = [...parent.childNodes];
  for (const extra of present.slice(wanted.length)) extra.remove();
  wanted.forEach((node, i) => {
    const old = present[i];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!node.attributes) old.data === node.data || (old.data = node.data);
    else if (!old.isEqualNode(node)) {
      for (const name of old.getAttributeNames()) node.hasAttribute(name) || old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      update(old, [...node.childNodes]);
    }
  });
}

export const show = (id, ...children) => update(byId(id), [...html("div", {}, ...children).childNodes]);

// A plot is drawn at its real size, so that its text is as large on any screen.
export const plotWidth = (id) => byId(id).clientWidth || 480;

export const terms = (pairs) =>
  Object.entries(pairs).flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]);

export function table(headers, rows, kind = "") {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const body = rows.map((cells) => row("td", cells));
  return html("div", { class: `scroll ${kind}` }, html("table", {}, row("th", headers), ...body));
}
