// The diagnostics: the build, and each op's checks and speed.
import { html, show, svg, table, terms } from "./dom.js";
import { dateTime, formatNumber } from "./format.js";

export function showBuild(health, report) {
  const extension = report?.extension;
  show("build", ...terms({
    Device: health.device,
    Host: report ? report.host.gpu ?? report.host.cpu : "–",
    Kernels: extension ? `${health.backend}, ${extension.source}` : health.backend,
    Workers: `${health.workers}, with up to ${health.threads} compute threads each`,
    Compiler: extension?.compiler ?? "–",
    PyTorch: extension?.torch ?? "–",
    "Source hash": extension?.source_hash.slice(0, 16) ?? "–",
  }));
}

// A bar from the line of equal speed: right is faster than PyTorch, left slower, on a log2 scale.
function speed(ratio) {
  if (ratio == null) return "not timed";
  const length = 26 * Math.max(-2, Math.min(5, Math.log2(ratio)));
  const box = { viewBox: "0 0 184 14", width: 184, height: 14, preserveAspectRatio: "none" };
  const bar = svg("svg", { ...box, "aria-hidden": true },
    svg("rect", { x: 53 + Math.min(0, length), y: 2, width: Math.abs(length), height: 10 }),
    svg("line", { class: "axis", x1: 53, x2: 53, y1: 0, y2: 14 }));
  return html("span", { class: ratio >= 1 ? "good" : "degraded" }, bar, ` ${formatNumber(ratio, 2)}×`);
}

function checks(op) {
  const failed = ["forward", "gradcheck"].filter((name) => op[name] && !op[name].passed);
  const text = failed.length ? `${failed.join(" and ")} failed` : "passed";
  return html("span", { class: failed.length ? "failed" : "good" }, text);
}

export function showOps(report) {
  show("checked", `Checked against float64 at ${dateTime(report.checked_at)}.`,
    " Speed is eager PyTorch's time divided by this op's, in float32.");
  const error = (check) => check?.max_error?.toExponential(1) ?? "–";
  const rows = Object.entries(report.ops).map(([name, op]) => {
    const [custom, eager] = ["custom", "torch"].map((run) => op.benchmark.runs[run]?.backward);
    const backward = custom && eager ? eager.median_us / custom.median_us : null;
    return [name, checks(op), speed(op.benchmark.speedup), speed(backward),
      error(op.forward), error(op.gradcheck)];
  });
  const headers = ["Op", "Checks", "Forward speed", "Backward speed", "Error", "Gradient error"];
  show("ops", table(headers, rows));
}
