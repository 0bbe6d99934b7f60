// Signing in, with the token or with the link that `cachewarden page` prints, and signing out.

import { ApiError, formatError, hasSessionEnded, revokeSession, signIn } from "../api.js";
import { renderNotice } from "../components.js";
import { h, requestUpdate } from "../dom.js";

let errorMessage = "";

/** @param {string} credential @param {string} unauthorizedMessage */
async function trySignIn(credential, unauthorizedMessage) {
  try {
    await signIn(credential);
    errorMessage = "";
  } catch (error) {
    errorMessage = error instanceof ApiError && error.status === 401 ? unauthorizedMessage : formatError(error);
  }
}

/** If the URL is a sign-in link, removes the pass from the URL and signs in with it. */
export async function signInFromLink() {
  const pass = /^#\/sign-in\/(.*)$/.exec(location.hash)?.[1];
  if (pass == null) return;
  history.replaceState(null, "", "#/");
  await trySignIn(pass, "That link has been used, has expired, or is another daemon’s.");
}

export async function signOut() {
  errorMessage = "";
  try {
    await revokeSession();
  } catch (error) {
    // 401 means that the session had already expired or been revoked.
    if (!(error instanceof ApiError && error.status === 401)) {
      errorMessage = `Signed out of this browser, but a copy of the session may still be valid. ${formatError(error)}`;
    }
  }
  requestUpdate("refresh");
}

/** Leaves the URL unchanged, so that a link from a notification opens its incident after sign-in. */
export function renderSignInForm() {
  const onsubmit = async (/** @type {SubmitEvent & { target: HTMLFormElement }} */ event) => {
    event.preventDefault();
    await trySignIn(String(new FormData(event.target).get("token")).trim(), "That is not this daemon’s token.");
    requestUpdate("refresh");
  };
  const tokenProps = { name: "token", type: "password", autocomplete: "current-password", pattern: "[ -~]+" };
  const form = h(
    "form.card",
    { onsubmit },
    h("img", { src: "page/icon.svg", alt: "" }),
    h("h1", null, "Sign in to cachewarden"),
    // Password managers need a username to store the token under.
    h("input", { hidden: true, autocomplete: "username", value: "cachewarden" }),
    h("label", null, "API token", h("input", { ...tokenProps, required: true, autofocus: true })),
    hasSessionEnded() && !errorMessage && renderNotice("Your session has ended. Sign in again to continue."),
    errorMessage && h("p.error-message", { role: "alert" }, errorMessage),
    h("button.primary", null, "Sign in"),
    h("p.muted", null, "Or run ", h("code", null, "cachewarden page"), " on the daemon’s host, and open its link."),
  );
  return h("main.sign-in", null, form);
}
