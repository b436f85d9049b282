// One output's logged predictions over time, with their intervals and the lab's values.
import { html, plotWidth, svg } from "./dom.js";
import { labelled, formatNumber, formatToPrecision, isDiscrete } from "./format.js";

const [TOP, BOTTOM] = [8, 150];
const [MAX_LANES, LANE_CHARACTERS] = [9, 18];

// Each scale gives a value's height from 0 to 1, and the values to mark, with their text.
function numberScale(output, values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const middle = isDiscrete(output) ? Math.round((low + high) / 2) : (low + high) / 2;
  const text = (value) => (isDiscrete(output) ? formatNumber(value) : formatToPrecision(value, high - low));
  return {
    height: (value) => (high > low ? (value - low) / (high - low) : 0.5),
    ticks: [...new Set([low, middle, high])].map((value) => [value, text(value)]),
  };
}

// Each label has a lane of its own. If there are too many, the rarest share the last.
function labelScale(values) {
  const counts = [...Map.groupBy(values, (value) => value)].sort((a, b) => b[1].length - a[1].length);
  const own = counts.slice(0, counts.length > MAX_LANES ? MAX_LANES - 1 : MAX_LANES).map(([label]) => label).sort();
  const short = (label) => (label.length > LANE_CHARACTERS ? `${label.slice(0, LANE_CHARACTERS - 1)}…` : label);
  const ticks = [...own.map((label) => [label, short(label)]), ...(own.length < counts.length ? [[null, "(others)"]] : [])];
  return { height: (label) => 1 - ((own.includes(label) ? own.indexOf(label) : own.length) + 0.5) / ticks.length, ticks };
}

// Another version may have logged a number for this category, or text for this number.
const valueOf = (output, values) => (typeof values[output.name] === (output.labels ? "string" : "number") ? values[output.name] : null);

// No line is drawn across a gap, or through a time with no value, or from one discrete value to another.
function segmentsOf(records, output, step) {
  const { name } = output;
  const segments = [];
  let last = null;
  for (const record of records) {
    const time = Date.parse(record.time);
    const point = { time, value: valueOf(output, record.predictions), record, ...(isDiscrete(output) ? {} : { low: record.lower[name], high: record.upper[name] }) };
    const joins = isDiscrete(output) ? last?.value === point.value : last?.value != null;
    const follows = joins && time - last.time < 2500 * Math.max(step, last.record.period);
    if (point.value != null) follows ? segments.at(-1).push(point) : segments.push([point]);
    last = point;
  }
  return segments;
}

export function trend(output, records, observations, start, end, step) {
  const right = plotWidth("trends") - 6;
  const segments = segmentsOf(records, output, step);
  const labs = observations
    .map((lab) => ({ time: Date.parse(lab.time), value: valueOf(output, lab.measured), refused: !isDiscrete(output) && output.name in lab.not_applied }))
    .filter((lab) => lab.value != null && lab.time >= start);
  const heading = html("h3", {}, labelled(output));
  if (!segments.length && !labs.length) return html("div", {}, heading, html("p", {}, "Nothing in this period."));
  // A value that was not applied may be far off the scale, so it is drawn at the edge.
  const scaled = [...segments.flat().flatMap((p) => [p.low ?? p.value, p.high ?? p.value]),
    ...labs.filter((lab) => !lab.refused || !segments.length).map((lab) => lab.value)];
  const { height, ticks } = output.labels ? labelScale(scaled) : numberScale(output, scaled);
  const left = Math.max(62, ...ticks.map(([, text]) => 8 + 6.5 * text.length));
  const x = (time) => Math.min(right, left + (right - left) * (time - start) / (end - start)).toFixed(1);
  const y = (value) => Math.max(TOP, Math.min(BOTTOM, BOTTOM - (BOTTOM - TOP) * height(value))).toFixed(1);
  const line = (points, key) => points.map((p) => `${x(p.time)},${y(p[key] ?? p.value)}`).join(" ");
  const timeFormat = end - start >= 86400e3 ? { dateStyle: "short", timeStyle: "short" } : { timeStyle: "short" };
  const timeLabel = (time, at) => svg("text", { y: 168, ...at }, new Date(time).toLocaleString([], timeFormat));
  const doubtful = segments.flat().filter((p) => p.record.quality !== "good");
  const plot = svg("svg", { class: "plot full", viewBox: `0 0 ${right + 6} 172`, role: "img" },
    svg("title", {}, `${output.name}: predictions and lab values over time`),
    ...ticks.flatMap(([value, text]) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
      svg("text", { x: left - 6, y: Number(y(value)) + 4, "text-anchor": "end" }, text)]),
    timeLabel(start, { x: left }), timeLabel(end, { x: right, "text-anchor": "end" }),
    ...(isDiscrete(output) ? [] : segments).map((segment) => svg("polygon", { class: "band", points: `${line(segment, "high")} ${line(segment.toReversed(), "low")}` })),
    ...segments.map((segment) => svg("polyline", { class: isDiscrete(output) ? "line discrete" : "line", points: line([segment[0], ...segment], "value") })),
    ...doubtful.map((p) => svg("circle", { class: "doubtful", cx: x(p.time), cy: y(p.value), r: 1.8 })),
    ...labs.map((lab) => svg("circle", { class: lab.refused ? "refused" : "lab", cx: x(lab.time), cy: y(lab.value), r: 3.2 })));
  const legend = isDiscrete(output) ? "Blue: served. Amber: uncertain. Dots: lab values."
    : "Band: 90% interval. Amber: uncertain. Dots: lab values. Rings: not applied.";
  return html("div", {}, heading, plot, html("p", {}, html("small", {}, legend)));
}
