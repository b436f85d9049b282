// Shows the API's schema in Swagger UI, or at /redoc in Redoc. The schema may need the key.
import { call, keepKey, savedKey } from "./api.js";
import { byId, show } from "./dom.js";

// Every address is relative to this page, so it works under any prefix.
const here = new URL(".", location).href;

function load(src) {
  return new Promise((onload, onerror) => {
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
}

async function view(spec) {
  if (location.pathname.endsWith("/redoc")) {
    await load("static/redoc.standalone.js");
    return Redoc.init(spec, {}, byId("viewer"));
  }
  await load("static/swagger-ui-bundle.js");
  const swagger = SwaggerUIBundle({
    spec,
    domNode: byId("viewer"),
    deepLinking: true,
    oauth2RedirectUrl: `${here}docs/oauth2-redirect`,
    onComplete: () => savedKey() && swagger.preauthorizeApiKey("header", savedKey()),
  });
}

async function open() {
  try {
    const schema = await call("openapi.json");
    byId("login").hidden = true;
    show("reason", "");
    await view({ ...schema, servers: [{ url: here.slice(0, -1) }] });
  } catch (error) {
    const locked = error.status === 401;
    byId("login").hidden = !locked;
    if (locked) show("reason", savedKey() ? "That key is wrong." : "");
    else show("reason", `The schema did not load: ${error.message}`);
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(event.target.key.value);
  open();
});
open();
