// The API client. The session is sent as a header and never as a cookie, so no other site can use it.

const SESSION_STORAGE_KEY = "cachewarden.session";
const REQUEST_TIMEOUT_MS = 15_000;

/** An error whose message is shown to the user. It starts in lower case and has no final period, like the API's. */
export class UserError extends Error {}

export class ApiError extends UserError {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** The daemon's clock minus the browser's clock, in milliseconds. */
let clockSkewMs = 0;

/** The number of requests that may have changed the daemon's state. Each invalidates the cached responses. */
let mutationCount = 0;

let isSessionRejected = false;

/** Whether the daemon has rejected the stored session since the last sign-in. */
export const hasSessionEnded = () => isSessionRejected;

/** The daemon's time, in milliseconds. */
export const getDaemonTime = () => Date.now() + clockSkewMs;

export const isSignedIn = () => localStorage.getItem(SESSION_STORAGE_KEY) != null;

const clearSession = () => localStorage.removeItem(SESSION_STORAGE_KEY);

/** Clears the stored session even if the request to revoke it fails. */
export async function revokeSession() {
  const session = localStorage.getItem(SESSION_STORAGE_KEY);
  clearSession();
  await sendRequest("DELETE", "sessions/current", undefined, session);
}

/** Stores only the new session. @param {string} credential The API token, or the pass from a sign-in link. */
export async function signIn(credential) {
  localStorage.setItem(SESSION_STORAGE_KEY, (await sendRequest("POST", "sessions", undefined, credential)).pass);
  isSessionRejected = false;
}

/** @param {string} path @param {Record<string, string | number | boolean>} [query] */
export function fetchJson(path, query = {}) {
  const queryString = new URLSearchParams(
    Object.entries(query).map(([name, value]) => [name, String(value)]),
  ).toString();
  return sendRequest("GET", queryString ? `${path}?${queryString}` : path);
}

/**
 * Returns a JSON response parsed, and any other as text. A 401 for the stored session signs the user out.
 * @param {string} method
 * @param {string} path
 * @param {unknown} [body] A string is sent as it is, and any other value as JSON.
 * @returns {Promise<any>}
 */
export async function sendRequest(method, path, body, credential = localStorage.getItem(SESSION_STORAGE_KEY)) {
  const { response, text } = await fetchText(`api/v1/${path}`, {
    method,
    headers: { Authorization: `Bearer ${credential}` },
    body: typeof body === "string" ? body : JSON.stringify(body),
  });
  if (method !== "GET") mutationCount++;
  // The Date header has a resolution of one second and includes latency, so differences up to 3 s are ignored.
  const difference = Date.parse(response.headers.get("Date") ?? "") - Date.now();
  clockSkewMs = Math.abs(difference) > 3000 ? difference : 0;
  if (response.status === 401 && credential === localStorage.getItem(SESSION_STORAGE_KEY)) {
    clearSession();
    isSessionRejected = true;
  }
  const responseBody = response.headers.get("Content-Type")?.includes("json") ? JSON.parse(text) : text;
  if (response.ok) return responseBody;
  const message = response.status === 401 ? "your session has ended" : responseBody?.error;
  throw new ApiError(response.status, message || `the daemon returned HTTP ${response.status}`);
}

/** @param {string} url @param {RequestInit} options */
async function fetchText(url, options) {
  try {
    const response = await fetch(url, {
      ...options,
      cache: "no-store",
      signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
    });
    return { response, text: await response.text() };
  } catch {
    throw new UserError("the daemon is not responding");
  }
}

/** Caches one response until it is `maxAgeSeconds` old, `key` changes, or an action runs. @template T */
export function createResponseCache() {
  /** @type {{ key: string, fetchedAt: number, value: T } | undefined} */
  let entry;
  return async (
    /** @type {string} */ key,
    /** @type {number} */ maxAgeSeconds,
    /** @type {() => Promise<T>} */ fetchValue,
  ) => {
    const versionedKey = `${mutationCount} ${key}`;
    if (entry?.key === versionedKey && performance.now() - entry.fetchedAt < maxAgeSeconds * 1000) return entry.value;
    entry = { key: versionedKey, fetchedAt: performance.now(), value: await fetchValue() };
    return entry.value;
  };
}

/** @param {unknown} error */
export function formatError(error) {
  if (!(error instanceof UserError)) return `The web UI failed: ${error}.`;
  return `${error.message[0].toUpperCase()}${error.message.slice(1)}.`;
}
