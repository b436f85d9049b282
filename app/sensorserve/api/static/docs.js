// Shows the API's schema in Swagger UI, or at /redoc in Redoc. The schema may need the key.
import { call, saveKey, savedKey } from "./api.js";
import { byId, show } from "./dom.js";

// Every address is relative to this page, so it works under any prefix.
const baseUrl = new URL(".", location).href;

function loadScript(src) {
  return new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
}

async function showViewer(spec) {
  if (location.pathname.endsWith("/redoc")) {
    await loadScript("static/redoc.standalone.js");
    return Redoc.init(spec, {}, byId("viewer"));
  }
  await loadScript("static/swagger-ui-bundle.js");
  const swagger = SwaggerUIBundle({
    spec,
    domNode: byId("viewer"),
    deepLinking: true,
    oauth2RedirectUrl: `${baseUrl}docs/oauth2-redirect`,
    onComplete: () => savedKey() && swagger.preauthorizeApiKey("header", savedKey()),
  });
}

async function open() {
  try {
    const schema = await call("openapi.json");
    byId("login").hidden = true;
    show("reason", "");
    await showViewer({ ...schema, servers: [{ url: baseUrl.slice(0, -1) }] });
  } catch (error) {
    const locked = error.status === 401;
    byId("login").hidden = !locked;
    if (locked) show("reason", savedKey() ? "That key is wrong." : "");
    else show("reason", `The schema did not load: ${error.message}`);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  saveKey(event.target.key.value);
  open();
});
open();
