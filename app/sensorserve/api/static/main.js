// Polls the service's state every two seconds.
import { call, saveKey, savedKey } from "./api.js";
import { byId, show } from "./dom.js";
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
}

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
    showModels(listing);
    showTraffic(metrics);
    const [count] = await Promise.all([showPlant(listing), showDiagnostics(health)]);
    const alarms = count ? [`${count} alarm${count > 1 ? "s" : ""}`] : [];
    const words = health.status === "ok" && count ? alarms : [health.status, ...alarms];
    showStatus(count && health.status === "ok" ? "degraded" : health.status, words.join(", "), health.reason);
    [byId("login").hidden, main.hidden, main.className, updated] = [true, false, "", new Date()];
  } catch (error) {
    const locked = error.status === 401;
    const staleNote = updated ? ` What follows is from ${updated.toLocaleTimeString()}.` : "";
    [byId("login").hidden, main.className] = [!locked, "old"];
    main.hidden ||= locked;
    forgetTraffic();
    if (locked) showStatus("locked", "locked", savedKey() && "That key is wrong.");
    else showStatus("unreachable", "unreachable", `The service does not answer. ${error.message.replace(/\.?$/, ".")}${staleNote}`);
  }
}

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

for (;;) {
  await update();
  await new Promise((resolve) => setTimeout(resolve, 2000));
}
