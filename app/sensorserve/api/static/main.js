// Asks the service for its state every two seconds.
import { call, keepKey, savedKey } from "./api.js";
import { byId, show } from "./dom.js";
import { showDrift } from "./drift.js";
import { showModels } from "./models.js";
import { showBuild, showOps } from "./ops.js";
import { showTraffic } from "./traffic.js";

let report = null;

function showStatus(status, reason) {
  show("status", status);
  byId("status").className = `badge ${status}`;
  show("reason", reason ?? "");
  byId("reason").hidden = !reason;
}

async function update() {
  try {
    const [health, listing, metrics] = await Promise.all(["health", "models", "metrics"].map((r) => call(r)));
    showStatus(health.status, health.reason);
    showModels(listing);
    showTraffic(metrics);
    if (!health.checked_at) show("checked", "The first checks are running.");
    else if (health.checked_at !== report?.checked_at) showOps((report = await call("health/ops")));
    showBuild(health, report);
    await showDrift(listing);
    byId("login").hidden = true;
    document.querySelector("main").hidden = false;
  } catch (error) {
    const locked = error.status === 401;
    byId("login").hidden = !locked;
    if (locked) showStatus("locked", savedKey() && "That key is wrong.");
    else showStatus("unreachable", `The service does not answer: ${error.message}`);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(event.target.key.value);
  update();
});

byId("rerun").addEventListener("click", async ({ target }) => {
  target.disabled = true;
  show("checked", "The checks are running.");
  try {
    showOps((report = await call("health/ops", { method: "POST" })));
  } catch (error) {
    show("checked", error.message);
  }
  target.disabled = false;
});

for (;;) {
  await update();
  await new Promise((resolve) => setTimeout(resolve, 2000));
}
