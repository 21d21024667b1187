// Who is signed in. The token lasts as long as a tab that has it, and a new tab gets it from one that is open.

import { redraw } from "./dom.js";

const tabs = new BroadcastChannel("killcord");

export const token = () => sessionStorage.getItem("token");
export const operator = () => localStorage.getItem("operator");
export const setOperator = (name) => localStorage.setItem("operator", name);

/** Why the last token was dropped, if the sidecar refused it. */
export let refusal = null;

export function signIn(given) {
  refusal = null;
  sessionStorage.setItem("token", given);
  redraw();
}

export function forgetToken(why = null) {
  refusal = why;
  sessionStorage.removeItem("token");
  redraw();
}

export function signOut() {
  tabs.postMessage({ signOut: true });
  forgetToken();
}

/** Takes the token of a sign-in link out of the address bar. */
export function takeTokenFromLink() {
  if (!location.hash.startsWith("#token=")) return;
  const given = new URLSearchParams(location.hash.replaceAll("+", "%2B").slice(1)).get("token");
  history.replaceState(null, "", "#/");
  signIn(given);
}

tabs.onmessage = ({ data }) => {
  if (data.signOut) forgetToken();
  else if (data.token && !token()) signIn(data.token);
  else if (data.wanted && token()) tabs.postMessage({ token: token() });
};
takeTokenFromLink();
if (!token()) tabs.postMessage({ wanted: true });
