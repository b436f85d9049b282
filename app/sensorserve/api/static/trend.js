// One output's logged predictions over time, with their intervals and the lab's values.
import { html, plotWidth, svg } from "./dom.js";
import { labelled, formatToPrecision } from "./format.js";

const [LEFT, TOP, BOTTOM] = [62, 8, 150];

// No line is drawn across a gap, or through a time with no value.
function segmentsOf(records, name, step) {
  const segments = [];
  let last = null;
  for (const record of records) {
    const time = Date.parse(record.time);
    const point = { time, value: record.predictions[name], low: record.lower[name], high: record.upper[name], record };
    const follows = last?.value != null && time - last.time < 2500 * Math.max(step, last.record.period);
    if (point.value != null) follows ? segments.at(-1).push(point) : segments.push([point]);
    last = point;
  }
  return segments;
}

export function trend(output, records, observations, start, end, step) {
  const right = plotWidth("trends") - 6;
  const segments = segmentsOf(records, output.name, step);
  const labs = observations
    .map((lab) => ({ time: Date.parse(lab.time), value: lab.measured[output.name], refused: output.name in lab.not_applied }))
    .filter((lab) => lab.value != null && lab.time >= start);
  const heading = html("h3", {}, labelled(output));
  if (!segments.length && !labs.length) return html("div", {}, heading, html("p", {}, "Nothing in this period."));
  // A value that was not applied may be far off the scale, so it is drawn at the edge.
  const scaled = [...segments.flat().flatMap((p) => [p.low ?? p.value, p.high ?? p.value]),
    ...labs.filter((lab) => !lab.refused || !segments.length).map((lab) => lab.value)];
  const [low, high] = [Math.min(...scaled), Math.max(...scaled)];
  const x = (time) => Math.min(right, LEFT + (right - LEFT) * (time - start) / (end - start)).toFixed(1);
  const y = (value) => Math.max(TOP, Math.min(BOTTOM, BOTTOM - (BOTTOM - TOP) * (high > low ? (value - low) / (high - low) : 0.5))).toFixed(1);
  const line = (points, key) => points.map((p) => `${x(p.time)},${y(p[key] ?? p.value)}`).join(" ");
  const timeFormat = end - start >= 86400e3 ? { dateStyle: "short", timeStyle: "short" } : { timeStyle: "short" };
  const timeLabel = (time, at) => svg("text", { y: 168, ...at }, new Date(time).toLocaleString([], timeFormat));
  const doubtful = segments.flat().filter((p) => p.record.quality !== "good");
  const plot = svg("svg", { class: "plot full", viewBox: `0 0 ${right + 6} 172`, role: "img" },
    svg("title", {}, `${output.name}: predictions and lab values over time`),
    ...[...new Set([low, (low + high) / 2, high])].flatMap((value) => [
      svg("line", { class: "grid", x1: LEFT, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: LEFT - 6, y: Number(y(value)) + 4, "text-anchor": "end" }, formatToPrecision(value, high - low))]),
    timeLabel(start, { x: LEFT }), timeLabel(end, { x: right, "text-anchor": "end" }),
    ...segments.map((segment) => svg("polygon", { class: "band", points: `${line(segment, "high")} ${line(segment.toReversed(), "low")}` })),
    ...segments.map((segment) => svg("polyline", { class: "line", points: line([segment[0], ...segment], "value") })),
    ...doubtful.map((p) => svg("circle", { class: "doubtful", cx: x(p.time), cy: y(p.value), r: 1.8 })),
    ...labs.map((lab) => svg("circle", { class: lab.refused ? "refused" : "lab", cx: x(lab.time), cy: y(lab.value), r: 3.2 })));
  const legend = "Band: 90% interval. Amber: uncertain. Dots: lab values. Rings: not applied.";
  return html("div", {}, heading, plot, html("p", {}, html("small", {}, legend)));
}
