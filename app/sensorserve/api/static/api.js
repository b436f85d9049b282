// Calls the service, with the API key that is saved for this tab.

export class HttpError extends Error {
  constructor(status, body) {
    const detail = body.detail;
    super(Array.isArray(detail) ? detail[0].msg : (detail ?? `Status ${status}`));
    this.status = status;
    this.type = detail?.[0]?.type;
  }
}

export const savedKey = () => sessionStorage.getItem("key");

// A header carries bytes, so a key beyond ASCII goes as its UTF-8.
export function saveKey(key) {
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(key)));
}

let clockSkew = 0; // How far the service's clock is ahead of this one, if by over 10 seconds.
export const serviceTime = () => Date.now() + clockSkew;

export async function call(route, { seconds = 8, ...options } = {}) {
  const [key, signal] = [savedKey(), AbortSignal.timeout(1000 * seconds)];
  const response = await fetch(route, { ...options, signal, headers: key ? { "X-API-Key": key } : {} })
    .catch((error) => {
      throw signal.aborted ? new Error(`There was no response within ${seconds} seconds.`) : error;
    });
  const ahead = Date.parse(response.headers.get("date")) - Date.now();
  clockSkew = Math.abs(ahead) > 10_000 ? ahead : 0;
  if (!response.headers.get("content-type")?.includes("json")) {
    if (!response.ok) throw new HttpError(response.status, {});
    return response.text();
  }
  const body = await response.json();
  // A failed report comes with 503, and is still a report.
  if (!response.ok && !body.status) throw new HttpError(response.status, body);
  return body;
}

export const callAsset = ({ model, name }, route, query = {}) =>
  call(`models/${model.name}/${route}?${new URLSearchParams({ asset: name, ...query })}`, { seconds: 15 });
