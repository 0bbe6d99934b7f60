// Routes the URL to a view, refreshes its data while the tab is visible, and renders the application layout.

import { UserError, formatError, getDaemonTime, isSignedIn } from "./api.js";
import { closeDialog } from "./dialog.js";
import { h, render } from "./dom.js";
import { renderButton, renderEmptyState } from "./components.js";
import { loadCacheView } from "./views/cache.js";
import { loadFleetView } from "./views/fleet.js";
import { loadIncidentView } from "./views/incident.js";
import { loadIncidentsView } from "./views/incidents.js";
import { loadProtectionView } from "./views/protection.js";
import { renderSignInForm, signInFromLink, signOut } from "./views/sign-in.js";
import { formatTimestamp } from "./format.js";
import { hideToast } from "./toast.js";

/**
 * A view fetches its data, and returns a title and a render function.
 * @typedef {{ title: string, render: () => import("./dom.js").Child }} LoadedView
 * @typedef {(query: URLSearchParams, name: string) => Promise<LoadedView>} View
 */

const REFRESH_INTERVAL_MS = 1000;
/** Longer than a refresh that waits for the store's timeout. */
const MAX_DATA_AGE_MS = 7000;
const THEME_STORAGE_KEY = "cachewarden.theme";

/** @type {[RegExp, section: string, View][]} */
const ROUTES = [
  [/^\/?$/, "Fleet", loadFleetView],
  [/^\/caches\/(.+)$/, "Fleet", loadCacheView],
  [/^\/incidents$/, "Incidents", loadIncidentsView],
  [/^\/incidents\/(.+)$/, "Incidents", loadIncidentView],
  [/^\/protection$/, "Protection", loadProtectionView],
];
const SECTIONS = { Fleet: "#/", Incidents: "#/incidents", Protection: "#/protection" };

const root = /** @type {HTMLElement} */ (document.getElementById("app"));

/** @type {{ path?: string, section?: string, loadedView?: LoadedView, fetchedAt?: number, errorMessage?: string }} */
let state = {};
/** Whether no request has completed for `MAX_DATA_AGE_MS`. */
let isOverdue = false;
let latestRefreshId = 0;
let refreshTimer = 0;
let overdueTimer = 0;

async function refreshView() {
  const refreshId = ++latestRefreshId;
  clearTimeout(refreshTimer);
  await signInFromLink();
  const nextState = isSignedIn() ? await loadState() : {};
  // A later refresh has superseded this one.
  if (refreshId !== latestRefreshId) return;
  if (!isSignedIn()) {
    state = {};
    closeDialog();
    hideToast();
    return renderApp();
  }
  if (!document.hidden) refreshTimer = setTimeout(refreshView, REFRESH_INTERVAL_MS);
  const hasNavigated = state.path != null && state.path !== nextState.path;
  state = nextState;
  restartOverdueTimer();
  renderApp();
  if (hasNavigated) {
    scrollTo(0, 0);
    root.querySelector("main")?.focus({ preventScroll: true });
  }
}

/** On an error, keeps the previous data of the same path. @returns {Promise<typeof state>} */
async function loadState() {
  const [path, query] = location.hash.slice(1).split(/\?(.*)/);
  const [pattern, section, loadView] = ROUTES.find(([pattern]) => pattern.test(path)) ?? [];
  try {
    if (!pattern || !loadView) throw new UserError("there is no such page");
    const loadedView = await loadView(new URLSearchParams(query), decodeURIComponent(pattern.exec(path)?.[1] ?? ""));
    return { path, section, loadedView, fetchedAt: getDaemonTime() };
  } catch (error) {
    const errorMessage = error instanceof URIError ? "There is no such page." : formatError(error);
    return { ...(state.path === path ? state : { path, section }), errorMessage };
  }
}

/** The timer is independent of `refreshView`, so the data is marked as stale for whatever reason it is not refreshed. */
function restartOverdueTimer() {
  isOverdue = false;
  clearTimeout(overdueTimer);
  overdueTimer = setTimeout(() => {
    isOverdue = true;
    renderApp();
  }, MAX_DATA_AGE_MS);
}

function renderApp() {
  if (!isSignedIn()) {
    document.title = "Sign in · cachewarden";
    return render(root, renderSignInForm());
  }
  try {
    renderLayout();
  } catch (error) {
    reportError(error);
    state = { path: state.path, section: state.section, errorMessage: formatError(error) };
    // The DOM may be partly updated.
    root.replaceChildren();
    renderLayout();
  }
}

function renderLayout() {
  const { path, loadedView, fetchedAt } = state;
  const errorMessage = state.errorMessage ?? (isOverdue && "Waiting for the daemon.");
  document.title = loadedView ? `${loadedView.title} · cachewarden` : "cachewarden";
  const staleWarning =
    errorMessage && fetchedAt != null && `${errorMessage} This data is from ${formatTimestamp(fetchedAt)}.`;
  const content = loadedView ? loadedView.render() : errorMessage && renderEmptyState(errorMessage);
  render(root, [
    renderHeader(loadedView != null && !errorMessage),
    staleWarning && h("p.stale", { role: "alert" }, staleWarning),
    h(staleWarning ? "main.dimmed" : "main", { key: path, tabindex: -1 }, content),
  ]);
}

/** @param {boolean} isLive */
function renderHeader(isLive) {
  const links = Object.entries(SECTIONS).map(([name, href]) =>
    h("a", { href, "aria-current": name === state.section && "page" }, name),
  );
  return h(
    "header.top",
    null,
    h("a.brand", { href: "#/" }, h("img", { src: "page/icon.svg", alt: "" }), "cachewarden"),
    h("nav", { "aria-label": "Sections" }, links),
    h(isLive ? "span.live" : "span.live.disconnected", null, isLive ? "Live" : "Not live"),
    h("button.theme", { type: "button", "aria-label": "Switch between light and dark", onclick: toggleTheme }),
    renderButton("Sign out", signOut),
  );
}

/** Toggles between the system's color scheme and an override with the opposite scheme. */
function toggleTheme() {
  if (localStorage.getItem(THEME_STORAGE_KEY)) localStorage.removeItem(THEME_STORAGE_KEY);
  else localStorage.setItem(THEME_STORAGE_KEY, matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark");
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME_STORAGE_KEY) ?? "";
}

addEventListener("keydown", (event) => {
  const search = root.querySelector("input.search");
  if (event.key !== "/" || event.target instanceof HTMLInputElement || !(search instanceof HTMLElement)) return;
  event.preventDefault();
  search.focus();
});
addEventListener("redraw", renderApp);
for (const event of ["refresh", "hashchange", "storage"]) addEventListener(event, refreshView);
document.addEventListener("visibilitychange", () => document.hidden || refreshView());
applyTheme();
restartOverdueTimer();
refreshView();
