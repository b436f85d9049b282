// A chart over time, drawn by uPlot, with a line of text that says what is under the pointer.
import { html } from "./dom.js";
import { formatNumber } from "./format.js";
import uPlot from "./uplot-1.6.32/uPlot.esm.js";

const FONT = "12px system-ui, sans-serif";
const [SECOND, MINUTE, HOUR, DAY] = [1e3, 60e3, 3600e3, 86400e3];

// A canvas needs a plain colour, where the style sheet has one for light and one for dark.
export const colour = (name, opacity = 1) => () => {
  const probe = document.body.appendChild(html("i"));
  probe.style.color = `rgb(from var(--${name}) r g b / ${opacity})`;
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
};

export const line = (name, width = 1.25) => ({ stroke: colour(name), width, points: { show: false } });
export const dots = { paths: () => null, points: { show: true, size: 7, width: 1, stroke: colour("card"), fill: colour("text") } };
export const rings = { paths: () => null, points: { show: true, size: 8, width: 1.5, stroke: colour("bad"), fill: colour("card", 0.6) } };

// Gives the date at the first tick, and wherever it changes.
function timeTicks(plot, times, axis, space, step) {
  const day = (time) => new Date(time).toLocaleDateString([], { month: "short", day: "numeric" });
  const year = (time) => new Date(time).toLocaleDateString([], { year: "numeric" });
  const seconds = step < MINUTE ? { second: "2-digit", fractionalSecondDigits: step < SECOND ? 1 : undefined } : {};
  const clock = (time) => new Date(time).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23", ...seconds });
  const [fine, coarse] = step < 23 * HOUR ? [clock, day] : [day, year];
  return times.map((time, i) => fine(time) + (i && coarse(time) === coarse(times[i - 1]) ? "" : `\n${coarse(time)}`));
}

// The least and the most, with a margin.
export function padded(values) {
  const [low, high] = values.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, -Infinity]);
  if (low > high) return [0, 1];
  const margin = Math.max(0.06 * (high - low) || 1, 1e-12 * Math.abs(high));
  return [low - margin, high + margin];
}

// Returns a <figure> with `draw(view)`. A view has uPlot's `data`, the ranges `x` and `y`, a `caption`,
// and perhaps `describe(time, nearby)` for the pointer, `lanes` (labels for 0, 1, …), and `shades`.
export function chart({ title, series, bands = [], height = 200, whole = false, onZoom }) {
  const [area, caption] = [html("div", { role: "img", "aria-label": title }), html("figcaption")];
  const figure = html("figure", {}, html("h3", {}, title), area, caption);
  let view = { x: [0, DAY], y: [0, 1], caption: "" };
  const axis = { font: FONT, stroke: colour("faint"), grid: { stroke: colour("line"), width: 1 }, ticks: { show: false } };

  function showCaption({ cursor: { left } }) {
    const at = (x) => plot.posToVal(x, "x");
    const lines = left >= 0 && view.describe?.(at(left), at(5) - at(0));
    caption.className = lines ? "pointed" : "";
    caption.textContent = lines ? lines.join("\n") : view.caption;
  }

  function shade({ ctx, bbox }) {
    const strip = 5 * uPlot.pxRatio;
    for (const [name, spans] of Object.entries(view.shades ?? {})) {
      const edges = spans.map((span) => span.map((time) => plot.valToPos(Math.min(Math.max(time, view.x[0]), view.x[1]), "x", true)));
      for (const [opacity, tall] of [[0.16, bbox.height], [1, strip]]) {
        ctx.save();
        ctx.fillStyle = colour(name, opacity)();
        ctx.beginPath();
        for (const [left, right] of edges) ctx.rect(left, bbox.top + bbox.height - tall, Math.max(right - left, 2 * uPlot.pxRatio), tall);
        ctx.fill();
        ctx.restore();
      }
    }
  }

  function zoom({ select: { left, width } }) {
    if (width > 3) onZoom(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
  }

  const plot = new uPlot({
    width: 300, height, ms: 1, bands, padding: [8, 20, 0, 0], legend: { show: false },
    series: [{}, ...series.map((one) => ({ ...one, points: { ...one.points } }))],
    cursor: { y: false, points: { show: false }, drag: { x: Boolean(onZoom), setScale: false }, bind: { dblclick: () => null } },
    scales: { x: { range: () => view.x }, y: { range: () => view.y } },
    axes: [{ ...axis, space: 64, size: 40, values: timeTicks }, {
      ...axis,
      ...(whole ? { incrs: Array.from({ length: 16 }, (_, i) => [1, 2, 5].map((n) => n * 10 ** i)).flat() } : {}),
      space: series.length > 9 ? 12 : 30,
      values: (_, ticks) => ticks.map((tick) => (view.lanes ? view.lanes[tick] ?? "" : formatNumber(tick, whole ? 16 : 12))),
      size: (_, texts) => Math.max(48, ...(texts ?? []).map((text) => 12 + 7.5 * text.length)),
    }],
    hooks: { drawClear: [shade], setCursor: [showCaption], setSelect: [zoom] },
  }, [], area);
  new ResizeObserver(() => area.clientWidth && plot.setSize({ width: area.clientWidth, height })).observe(area);
  return Object.assign(figure, {
    plot,
    draw(next) {
      view = next;
      // Crowded dots are smaller, so that they do not hide the line.
      plot.series.forEach(({ points }, i) => {
        if (series[i - 1] !== dots) return;
        const isCrowded = 8 * view.data[i].filter((value) => value != null).length > area.clientWidth;
        Object.assign(points, isCrowded ? { size: 4, width: 0 } : { size: 7, width: 1 });
      });
      plot.setData(view.data);
      showCaption(plot);
    },
  });
}

// Returns the element's charts, one for each of these. They are made anew only if the list changes.
export function chartsIn(parent, items, make) {
  const layout = JSON.stringify(items);
  if (parent.layout !== layout) {
    for (const figure of parent.children) figure.plot.destroy();
    parent.replaceChildren(...items.map(make));
    parent.layout = layout;
  }
  return [...parent.children];
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const figure of document.querySelectorAll("figure")) figure.plot.redraw();
});
