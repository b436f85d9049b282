// Formats numbers, times and flags.

// A whole number keeps all its digits: in 101,340, the last two may be the ones that change.
export function formatNumber(value, digits = 4) {
  if (value == null) return "–";
  if (typeof value === "string") return value; // A category's label.
  const whole = Math.abs(value) < 1e16 ? Math.abs(value).toFixed(0).length : 1;
  return value.toLocaleString("en", { maximumSignificantDigits: Math.max(digits, whole) });
}

// Uses enough decimals for two significant digits of `width`, and at least three of the value.
export function formatToPrecision(value, width) {
  if (typeof value !== "number" || !(width > 0)) return formatNumber(value, 7);
  const places = (size, digits) => digits - 1 - Math.floor(Math.log10(size));
  const wanted = Math.max(places(width, 2), places(Math.max(Math.abs(value), width), 3));
  const decimals = Math.max(0, Math.min(20, wanted));
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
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

export const dateTime = (time) => new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });

export const timeOfDay = (time) => new Date(time).toLocaleTimeString();

const VERBS = { spike: "has a", unknown_category: "has an", not_running: "shows that the unit is" };

export const flagText = ({ input, code }) =>
  (input == null ? "too little history" : `${input} ${VERBS[code] ?? "is"} ${code.replaceAll("_", " ")}`);
