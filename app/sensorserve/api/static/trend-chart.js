// One output's chart: each bucket's range, interval and worst quality, and the lab's values.
import { chart, colour, dots, line, padded, rings } from "./chart.js";
import { count, dateTime, formatNumber, formatToPrecision, isDiscrete, labelled } from "./format.js";

const [LANES, LANE_CHARACTERS] = [9, 14];
const FIELDS = ["highest", "lowest", "upper", "lower"];

export function trendChart(output, onZoom) {
  const shared = { title: labelled(output), whole: isDiscrete(output), onZoom };
  if (output.labels) return chart({ ...shared, series: [...Array.from({ length: LANES }, () => line("blue", 5)), dots, rings] });
  const bands = [{ series: [3, 4], fill: colour("blue", 0.2) }, { series: [1, 2], fill: colour("blue", 0.55) }];
  const edge = { stroke: "transparent", points: { show: false } };
  return chart({ ...shared, bands, series: [line("blue"), line("blue"), edge, edge, dots, rings] });
}

// Each scale gives a bucket's height in each series, a lab value's height, and the axis.
function numberScale(ranges, labs) {
  const served = ranges.flatMap((range) => FIELDS.map((field) => range?.[field] ?? [])).flat();
  const trusted = [...served, ...labs.filter((lab) => !lab.refusal).map((lab) => lab.value)];
  const [least, most] = padded(trusted);
  const isNear = (value) => !trusted.length || Math.max(least - value, value - most) < 2 * (most - least);
  const [low, high] = padded([...trusted, ...labs.map((lab) => lab.value).filter(isNear)]);
  const inset = 0.02 * (high - low);
  return {
    axis: { y: [low, high] },
    heights: (range) => FIELDS.map((field) => range?.[field] ?? null),
    // A value that was not applied may be far off the scale, so it is drawn at the edge.
    height: (value) => Math.max(low + inset, Math.min(high - inset, value)),
  };
}

// Each label has a lane of its own. If there are too many, the rarest share the last.
function labelScale(ranges, labs) {
  const seen = [...ranges.flatMap((range) => range?.labels ?? []), ...labs.map((lab) => lab.value)];
  const counts = [...Map.groupBy(seen, (label) => label)].sort((a, b) => b[1].length - a[1].length);
  const own = counts.slice(0, counts.length > LANES ? LANES - 1 : LANES).map(([label]) => label).sort();
  const short = (label) => (label.length > LANE_CHARACTERS ? `${label.slice(0, LANE_CHARACTERS - 1)}…` : label);
  const lanes = [...own.map(short), ...(own.length < counts.length ? ["(others)"] : [])];
  const height = (label) => (own.includes(label) ? own.indexOf(label) : own.length);
  return {
    axis: { y: [-0.5, Math.max(1, lanes.length) - 0.5], lanes },
    heights: (range) => Array.from({ length: LANES }, (_, lane) => (range?.labels?.map(height).includes(lane) ? lane : null)),
    height,
  };
}

// Returns [time, heights] for the lines. None crosses a gap or a stop, and a discrete value holds until the next.
function linePoints(output, buckets, scale) {
  const nothing = scale.heights(null);
  const joins = (a, b) => a?.outputs[output.name] && b?.outputs[output.name] && !b.gap && !b.stopped && b.quality !== "bad";
  return buckets.flatMap((bucket, i) => {
    const heights = scale.heights(bucket.outputs[output.name]);
    const [follows, continues] = [joins(buckets[i - 1], bucket), joins(bucket, buckets[i + 1])];
    if (follows && continues && !isDiscrete(output)) return [[(bucket.first + bucket.last) / 2, heights]];
    const end = continues && !isDiscrete(output) ? bucket.last : bucket.end;
    return [...(follows ? [] : [[bucket.first, nothing]]), [bucket.first, heights], [end, heights], ...(continues ? [] : [[end, nothing]])];
  });
}

function describeBucket(output, bucket) {
  const { lowest, highest, lower, upper, labels } = bucket.outputs[output.name] ?? {};
  const number = (value) => formatToPrecision(value, (upper - lower) / 2);
  const served = [...(labels ?? []), ...(lowest == null ? [] : [[...new Set([lowest, highest].map(number))].join(" to ")])];
  const state = [bucket.quality && (bucket.records > 1 ? `worst quality ${bucket.quality}` : bucket.quality),
    bucket.stopped && (bucket.quality ? "partly stopped" : "stopped"), bucket.records > 1 && count(bucket.records, "prediction")];
  const interval = lower == null || upper == null ? "" : ` (interval ${number(lower)} to ${number(upper)})`;
  const when = [...new Set([bucket.first, bucket.last].map(dateTime))].join(" to ");
  return `${when}: ${served.join(", ") || "no value"}${interval}; ${state.filter(Boolean).join(", ")}`;
}

// The buckets and the observations come oldest first, with times in milliseconds.
export function trendView(output, { start, end, width }, loaded, observations) {
  // A bucket lasts until its next record is due, and long enough to be seen.
  const buckets = loaded.map((bucket, i) =>
    ({ ...bucket, end: Math.min(Math.max(bucket.last + 1000 * bucket.period, bucket.first + width), loaded[i + 1]?.first ?? Infinity) }));
  // Another version may have stored a number for this category, or text for this number.
  const labs = observations.filter(({ measured }) => typeof measured[output.name] === (output.labels ? "string" : "number"))
    .map(({ time, measured, not_applied }) => ({ time, value: measured[output.name], refusal: !isDiscrete(output) && not_applied[output.name] }));
  const scale = (output.labels ? labelScale : numberScale)(buckets.map((bucket) => bucket.outputs[output.name]), labs);

  // At a lab value's time a line is undefined, which uPlot draws across, unless it is in a gap: null.
  let before = scale.heights(null);
  const rows = [...linePoints(output, buckets, scale), ...labs.map((lab) => [lab.time, null, lab])].sort((a, b) => a[0] - b[0])
    .map(([time, heights, lab]) => {
      if (heights) return [time, ...(before = heights), null, null];
      const height = scale.height(lab.value);
      return [time, ...before.map((value) => (value === null ? null : undefined)), ...(lab.refusal ? [null, height] : [height, null])];
    });
  const spans = (test) => buckets.filter(test).map((bucket) => [bucket.first, bucket.end]);
  const predictions = buckets.reduce((total, bucket) => total + (bucket.outputs[output.name] ? bucket.records : 0), 0);
  return {
    ...scale.axis,
    x: [start, end],
    data: Array.from({ length: before.length + 3 }, (_, column) => rows.map((row) => row[column])),
    shades: { faint: spans((b) => b.stopped), amber: spans((b) => b.quality === "uncertain"), bad: spans((b) => b.quality === "bad") },
    caption: `${predictions ? "" : "No predictions and "}${count(labs.length, "lab value")} in this period.`,
    describe(time, nearby) {
      const distance = (from, to) => Math.max(from - time, time - to, 0);
      const near = buckets.filter((b) => distance(b.first, b.end) <= nearby).sort((a, b) => distance(a.first, a.end) - distance(b.first, b.end));
      // One doubtful bucket is too narrow to point at exactly.
      const bucket = near.find((b) => b.quality && b.quality !== "good") ?? near[0];
      const [lab] = labs.filter((l) => distance(l.time, l.time) <= nearby).sort((a, b) => distance(a.time, a.time) - distance(b.time, b.time));
      return [bucket ? describeBucket(output, bucket) : `${dateTime(time)}: nothing is logged`,
        ...(lab ? [`${dateTime(lab.time)}: lab value ${formatNumber(lab.value, 7)}${lab.refusal ? ", not applied" : ""}`] : [])];
    },
  };
}
