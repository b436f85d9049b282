// Formats numbers, times and flags.

// Making a formatter takes a hundred times as long as using one.
const formatters = new Map();
function formatted(value, options) {
  const key = JSON.stringify(options);
  if (!formatters.has(key)) formatters.set(key, new Intl.NumberFormat("en", options));
  return formatters.get(key).format(value);
}

// A whole number keeps all its digits: in 101,340, the last two may be the ones that change.
export function formatNumber(value, digits = 4) {
  if (value == null) return "–";
  if (typeof value === "string") return value; // A category's label.
  const whole = Math.abs(value) < 1e16 ? Math.abs(value).toFixed(0).length : 1;
  return formatted(value, { maximumSignificantDigits: Math.max(digits, whole) });
}

// Uses enough decimals for two significant digits of `width`, and at least three of the value.
export function formatToPrecision(value, width) {
  if (typeof value !== "number" || !(width > 0)) return formatNumber(value, 7);
  const places = (size, digits) => digits - 1 - Math.floor(Math.log10(size));
  const wanted = Math.max(places(width, 2), places(Math.max(Math.abs(value), width), 3));
  const decimals = Math.max(0, Math.min(20, wanted));
  return formatted(value, { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

// Returns the value and its interval as text, with the same decimals.
export function withInterval(value, lower, upper) {
  const [shown, low, high] = [value, lower, upper].map((number) => formatToPrecision(number, (upper - lower) / 2));
  return [shown, lower == null || upper == null ? "–" : `${low} to ${high}`];
}

// A category or a whole number is never corrected, and has no interval.
export const isDiscrete = (column) => column.type !== "number";

export const labelled = (column) => (column.unit ? `${column.name} (${column.unit})` : column.name);

// Returns an input's range as text, or null if it has none. It may be open at one end.
export function rangeText({ min, max, labels }, digits = 4) {
  if (labels || (min ?? max) == null) return null;
  const [low, high] = [formatNumber(min, digits), formatNumber(max, digits)];
  return min == null ? `at most ${high}` : max == null ? `at least ${low}` : `${low} to ${high}`;
}

export const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);

export const signed = (value) => `${value > 0 ? "+" : ""}${formatNumber(value, 3)}`;

export const count = (number, noun) => `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;

// As a person counts: unit-2 comes before unit-10.
export const naturalOrder = new Intl.Collator("en", { numeric: true }).compare;

function timeFormat(options) {
  const formatter = new Intl.DateTimeFormat([], options);
  return (time) => formatter.format(new Date(time));
}

// Every time is shown in the browser's zone. A month in words cannot be taken for the day.
const CLOCK = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
const DATE = { year: "numeric", month: "short", day: "numeric" };
export const timeOfDay = timeFormat(CLOCK);
export const dateTime = timeFormat({ ...DATE, ...CLOCK });
export const zonedTime = timeFormat({ ...DATE, ...CLOCK, timeZoneName: "short" });
export const ZONE = new Intl.DateTimeFormat().resolvedOptions().timeZone;

const VERBS = { spike: "has a", unknown_category: "has an", not_running: "shows that the unit is" };
const ROW_FLAGS = {
  short_history: "too little history",
  uncorrected: "uncorrected: its correction could not be loaded",
  drift: "drift: its lab values disagree with its predictions",
};

export function flagText({ input, code }) {
  const words = code.replaceAll("_", " ");
  return input == null ? ROW_FLAGS[code] ?? words : `${input} ${VERBS[code] ?? "is"} ${words}`;
}
