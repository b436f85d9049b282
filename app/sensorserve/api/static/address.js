// The user's choices live in the address, so that a reload, a bookmark and Back all keep them.
import { html } from "./dom.js";

export const choice = (name) => new URLSearchParams(location.search).get(name);

function addressWith(changes) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    if (value == null) url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  return url.search + url.hash;
}

// Notes a choice that the page has made, or has already shown.
export const remember = (changes) => history.replaceState(null, "", addressWith(changes));

// Makes a choice. Those who listen for `popstate` show it.
export function choose(changes) {
  history.pushState(null, "", addressWith(changes));
  dispatchEvent(new PopStateEvent("popstate"));
}

export function chooseAsset(model, asset) {
  choose({ model, asset, from: null, to: null });
  document.getElementById("asset-name").scrollIntoView({ block: "start" });
}

export function assetLink({ model, name, key }, text = name, attributes = {}) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // It opens in another tab.
    event.preventDefault();
    chooseAsset(model.name, name);
  };
  return html("a", { href: `?${new URLSearchParams({ model: model.name, asset: name })}`, "data-key": key, onclick, ...attributes }, text);
}
