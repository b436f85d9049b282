// Writes numbers and times.

// A whole number keeps all its digits: what matters of 101,340 may be in the last two.
export function figure(value, digits = 4) {
  if (value == null) return "–";
  const whole = Math.abs(value) < 1e15 ? Math.abs(value).toFixed(0).length : 1;
  return value.toLocaleString("en", { maximumSignificantDigits: Math.max(digits, whole) });
}

// Gives two digits of `width`, and at least three of the value.
export function toWithin(value, width) {
  if (value == null || !(width > 0)) return figure(value, 7);
  const places = (size, digits) => digits - 1 - Math.floor(Math.log10(size));
  const wanted = Math.max(places(width, 2), places(Math.max(Math.abs(value), width), 3));
  const decimals = Math.max(0, Math.min(20, wanted));
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

// Returns the value, and its interval.
export function withInterval(value, lower, upper) {
  const [shown, low, high] = [value, lower, upper].map((each) => toWithin(each, (upper - lower) / 2));
  return [shown, lower == null || upper == null ? "–" : `${low} to ${high}`];
}

export const labelled = (column) => (column.unit ? `${column.name} (${column.unit})` : column.name);

export const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);

export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });

export const clock = (time) => new Date(time).toLocaleTimeString();

export const flagText = ({ input, code }) =>
  (input == null ? "too little history" : `${input} ${code === "spike" ? "has a" : "is"} ${code.replaceAll("_", " ")}`);
