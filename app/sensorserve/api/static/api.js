// Calls the service, with the key that this tab was given.

export class Refused extends Error {
  constructor(status, body) {
    const detail = body.detail;
    super(Array.isArray(detail) ? detail[0].msg : (detail ?? `Status ${status}`));
    this.status = status;
  }
}

export const savedKey = () => sessionStorage.getItem("key");

// A header carries bytes, so a key beyond ASCII goes as its UTF-8.
export function keepKey(key) {
  sessionStorage.setItem("key", String.fromCharCode(...new TextEncoder().encode(key)));
}

export async function call(route, options = {}) {
  const key = savedKey();
  const response = await fetch(route, { ...options, headers: key ? { "X-API-Key": key } : {} });
  if (!response.headers.get("content-type")?.includes("json")) {
    if (!response.ok) throw new Refused(response.status, {});
    return response.text();
  }
  const body = await response.json();
  // A failed report comes with 503, and is still a report.
  if (!response.ok && !body.status) throw new Refused(response.status, body);
  return body;
}
