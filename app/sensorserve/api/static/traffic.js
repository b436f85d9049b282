// Live traffic, from the change in /metrics between two polls.
import { chart, line } from "./chart.js";
import { byId, show, terms } from "./dom.js";
import { formatNumber, timeOfDay } from "./format.js";

const POINTS = 60;
const PREDICTIONS = /route="[^"]*\/(predict|infer)"/;
const figure = byId("traffic-chart").appendChild(chart({ title: "Requests a second", height: 130, series: [line("blue", 2)] }));
const rates = []; // Each with its time.
let last = null;

function parseMetrics(text) {
  const samples = [...text.matchAll(/^sensorserve_(\w+)(\{.*\})? (\S+)$/gm)];
  const sum = (name, ...patterns) => samples
    .filter(([, metric, labels]) => metric === name && patterns.every((p) => p.test(labels)))
    .reduce((total, sample) => total + Number(sample[3]), 0);
  return {
    time: performance.now() / 1000,
    requests: sum("requests_total", PREDICTIONS),
    failed: sum("requests_total", PREDICTIONS, /status="[45]/),
    seconds: sum("request_seconds_sum", PREDICTIONS),
    rows: ["good", "uncertain", "bad"].map((q) => sum("rows_total", RegExp(`quality="${q}"`))),
    queued: sum("queued_rows"),
  };
}

// Call it when the service does not answer: nothing is known of that time.
export function forgetTraffic() {
  [last, rates.length] = [null, 0];
}

export function showTraffic(text) {
  const now = parseMetrics(text);
  if (now.requests < last?.requests) forgetTraffic(); // It has restarted.
  const before = last ?? now;
  const requests = now.requests - before.requests;
  if (last) rates.push([Date.now(), requests / (now.time - before.time)]);
  rates.splice(0, rates.length - POINTS);
  last = now;
  const [good, uncertain, bad] = now.rows.map((count) => count.toLocaleString("en"));
  const latency = requests ? `, ${formatNumber((now.seconds - before.seconds) / requests * 1e3, 2)} ms each` : "";
  show("traffic", ...terms({
    Now: rates.length ? `${formatNumber(rates.at(-1)[1], 3)} requests a second${latency}` : "measuring",
    Requests: `${now.requests.toLocaleString("en")}, of which ${now.failed.toLocaleString("en")} failed`,
    Rows: `${good} good, ${uncertain} uncertain, ${bad} bad`,
    Queue: `${now.queued.toLocaleString("en")} rows`,
  }));
  const data = [0, 1].map((column) => rates.map((point) => point[column]));
  const peak = Math.max(0, ...data[1]);
  figure.draw({
    data,
    x: [Math.min(Date.now() - 2000 * POINTS, ...data[0]), Date.now()],
    y: [0, 1.1 * peak || 1],
    caption: peak ? `Peak ${formatNumber(peak, 3)} a second in this chart` : rates.length ? "No requests in this chart" : "",
    describe: (time) => rates.filter(([end]) => end >= time).slice(0, 1).map(([end, rate]) => `${timeOfDay(end)}: ${formatNumber(rate, 3)} a second`),
  });
}
