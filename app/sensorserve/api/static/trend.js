// The chosen asset's trends: their period, the zoom, and the loading of buckets and lab values.
import { choice, choose } from "./address.js";
import { callAsset, serviceTime } from "./api.js";
import { chartsIn } from "./chart.js";
import { byId, notice, show } from "./dom.js";
import { dateTime } from "./format.js";
import { trendChart, trendView } from "./trend-chart.js";

const BUCKET_PIXELS = 2.5;
const [SHORTEST, LONGEST] = [5e3, 3650 * 86400e3];
const REST = 30; // After a whole period is read, only its end is read for this many times as long.
const SPANS = [...byId("span").options].map((option) => option.value).filter(Boolean);
let shown = null; // What is loaded for one asset, period and bucket width.

function period() {
  const [from, to] = ["from", "to"].map((name) => Date.parse(choice(name)));
  const span = SPANS.includes(choice("span")) ? choice("span") : "86400";
  const isZoomed = to - from >= SHORTEST && to - from <= LONGEST;
  const end = isZoomed ? to : Math.round(serviceTime());
  const start = isZoomed ? from : end - 1000 * span;
  const pixels = Math.max(200, document.body.clientWidth - 130);
  return { start, end, span, isZoomed, width: Math.ceil((end - start) * BUCKET_PIXELS / pixels) };
}

function zoomTo(from, to) {
  const length = Math.max(SHORTEST, Math.min(LONGEST, Math.round(to - from)));
  const end = Math.round(Math.min((from + to + length) / 2, serviceTime()));
  choose({ from: new Date(end - length).toISOString(), to: new Date(end).toISOString() });
}

function draw({ model }, { buckets, labs }, status) {
  const view = period();
  chartsIn(byId("trends"), model.outputs, (output) => trendChart(output, zoomTo))
    .forEach((figure, i) => figure.draw(trendView(model.outputs[i], view, buckets, labs)));
  byId("trends").ariaBusy = Boolean(status);
  show("trend-status", status ?? (view.isZoomed ? `Zoomed: ${dateTime(view.start)} to ${dateTime(view.end)}.` : ""));
}

// Reads every page from `from` on, and puts that in place of what `state` has for that time.
async function load(asset, state, from, { start, end, width, isZoomed }) {
  const iso = (time) => new Date(time).toISOString();
  const range = { from: iso(from), ...(isZoomed ? { to: iso(end) } : {}) };
  const [buckets, labs] = [[], []];
  let page = {};
  do {
    page = await callAsset(asset, "observations", { ...range, limit: 1000, ...(page.next && { after: page.next }) });
    labs.push(...page.observations.map(({ time, measured, not_applied }) => ({ time: Date.parse(time), measured, not_applied })));
  } while (page.next && state === shown);
  page = {};
  do {
    page = await callAsset(asset, "trend", { ...range, every: `${width / 1000}s`, ...(page.next && { to: page.next }) });
    buckets.push(...page.buckets.map((b) => ({ ...b, start: Date.parse(b.start), first: Date.parse(b.first), last: Date.parse(b.last) })));
    if (page.next && state === shown && !state.isLoaded) {
      draw(asset, { buckets: buckets.toReversed(), labs: labs.toReversed() }, `Still reading the time before ${dateTime(page.next)}…`);
    }
  } while (page.next && state === shown);
  state.buckets = [...state.buckets.filter((b) => b.last < from && b.last >= start), ...buckets.reverse()];
  state.labs = [...state.labs.filter((lab) => lab.time < from && lab.time >= start), ...labs.reverse()];
  state.isLoaded = true;
}

// With `whole`, it reads all of the period again: a lab value may have changed anywhere in it.
export async function showTrends(asset, whole) {
  const view = period();
  const key = JSON.stringify([asset.key, view.width, view.isZoomed && [view.start, view.end]]);
  if (key !== shown?.key) {
    shown = { key, buckets: [], labs: [], due: 0 };
    [byId("span").value, byId("trend-now").hidden] = [view.isZoomed ? "" : view.span, !view.isZoomed];
    draw(asset, shown, "Reading…");
  } else if (whole) shown = { ...shown, due: 0, isBusy: false };
  const [state, began] = [shown, performance.now()];
  const isDue = began >= state.due;
  if (state.isBusy || !byId("trends").checkVisibility() || (view.isZoomed && !isDue)) return;
  state.isBusy = true;
  try {
    await load(asset, state, isDue ? view.start : Math.max(view.start, state.buckets.at(-1)?.start ?? view.start), view);
    if (isDue) state.due = began + REST * (performance.now() - began);
    if (state === shown) draw(asset, state);
  } catch (error) {
    if (state === shown) draw(asset, state, notice(`The trend is incomplete or out of date. ${error.message}`));
  }
  state.isBusy = false;
}

const MOVES = { earlier: [-0.5, 0.5], later: [0.5, 1.5], in: [0.25, 0.75], out: [-0.5, 1.5] };
for (const [name, edges] of Object.entries(MOVES)) {
  byId(`trend-${name}`).addEventListener("click", () => {
    const { start, end } = period();
    zoomTo(...edges.map((share) => start + share * (end - start)));
  });
}
byId("trend-now").addEventListener("click", () => choose({ from: null, to: null }));
byId("trends").addEventListener("dblclick", () => choose({ from: null, to: null }));
byId("span").addEventListener("change", ({ target }) => choose({ span: target.value, from: null, to: null }));
