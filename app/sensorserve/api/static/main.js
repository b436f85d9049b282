// Polls the service's state every two seconds.
import { call, saveKey, savedKey } from "./api.js";
import { byId, show } from "./dom.js";
import { timeOfDay, ZONE } from "./format.js";
import { showModels } from "./models.js";
import { showBuild, showOps } from "./ops.js";
import { showPlant } from "./plant.js";
import { forgetTraffic, showTraffic } from "./traffic.js";

const main = document.querySelector("main");
let report = null;
let updated = null;

function showStatus(kind, text, reason) {
  show("status", text);
  byId("status").className = `badge ${kind}`;
  document.title = kind === "ok" ? "sensorserve" : `${text}: sensorserve`;
  show("reason", reason ?? "");
  byId("reason").hidden = !reason;
}

function showTab() {
  const tabs = [...main.children];
  const shown = tabs.find((tab) => `#${tab.dataset.tab}` === location.hash) ?? tabs[0];
  for (const tab of tabs) {
    tab.hidden = tab !== shown;
    document.querySelector(`nav [href="#${tab.dataset.tab}"]`).ariaCurrent = tab.hidden ? null : "page";
  }
  show("metrics-text");
  if (shown.dataset.tab === "metrics" && updated) readMetrics();
}

// A link could not send the API key. They are read once, so that they can be searched and copied.
function showMetrics(text) {
  show("metrics-time", `Metrics at ${timeOfDay(Date.now())}`);
  show("metrics-text", text);
}

const readMetrics = () => call("metrics").then(showMetrics, (error) => show("metrics-text", error.message));

async function showDiagnostics(health) {
  if (!health.checked_at) {
    report = null;
    show("checked", "The first checks are running.");
    show("ops");
  } else if (health.checked_at !== report?.checked_at) showOps((report = await call("health/ops")));
  showBuild(health, report);
}

async function update() {
  try {
    const [health, listing, metrics] = await Promise.all(["health", "models", "metrics"].map((r) => call(r)));
    main.hidden = false; // Trends are read only while they can be seen.
    showModels(listing);
    showTraffic(metrics);
    if (location.hash === "#metrics" && !byId("metrics-text").textContent) showMetrics(metrics);
    const [count] = await Promise.all([showPlant(listing), showDiagnostics(health)]);
    const alarms = count ? [`${count} alarm${count > 1 ? "s" : ""}`] : [];
    const words = health.status === "ok" && count ? alarms : [health.status, ...alarms];
    showStatus(count && health.status === "ok" ? "degraded" : health.status, words.join(", "), health.reason);
    [byId("login").hidden, main.className, updated] = [true, "", new Date()];
  } catch (error) {
    const locked = error.status === 401;
    const staleNote = updated ? ` What follows is from ${timeOfDay(updated)}.` : "";
    [byId("login").hidden, main.className] = [!locked, "old"];
    main.hidden ||= locked;
    forgetTraffic();
    if (locked) showStatus("locked", "locked", savedKey() && "That key is wrong.");
    else showStatus("unreachable", "unreachable", `The service does not answer. ${error.message.replace(/\.?$/, ".")}${staleNote}`);
  }
}

for (const label of document.querySelectorAll(".zone")) label.textContent = ZONE;
byId("metrics-again").addEventListener("click", readMetrics);
addEventListener("hashchange", showTab);
showTab();

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  saveKey(event.target.key.value);
  update();
});

byId("rerun").addEventListener("click", async ({ target }) => {
  target.disabled = true;
  show("checked", "The checks are running.");
  try {
    showOps((report = await call("health/ops", { method: "POST", seconds: 660 })));
  } catch (error) {
    show("checked", error.message);
  }
  target.disabled = false;
});

// A browser slows a hidden page's timers, so it polls at once when it is shown again.
for (;;) {
  const shownAgain = new Promise((resolve) => (document.onvisibilitychange = resolve));
  await update();
  await Promise.race([shownAgain, new Promise((resolve) => setTimeout(resolve, 2000))]);
}
