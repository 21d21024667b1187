// What the pages of "Needs a person" share: their tabs, and a list beside the details of one entry.

import { use } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { compact, count, moment } from "../../lib/format.js";
import { code, dotted, empty, heading, icon, loaded, pager, part } from "../../lib/parts.js";
import { current, here, link, runLink } from "../../lib/route.js";

const TABS = [
  ["dead-letters", "Dead letters", "dead_letters"],
  ["unknowns", "Unknown outcomes", "unknowns"],
  ["approvals", "Approvals", "approvals"],
  ["freezes", "Freezes"],
  ["decided", "Decided"],
];

export function frame(now, tools, body) {
  const tab = ([page, label, gauge]) =>
    h(
      "a",
      { href: link(page), "aria-current": page === current().page && "page" },
      label,
      now?.[gauge] > 0 && h("span.count", compact(now[gauge])),
    );
  return [
    heading("Needs a person", "What the agents could not finish, could not confirm, or may not do alone", tools),
    h("nav.tabs", { "aria-label": "Queues" }, TABS.map(tab)),
    h("div.stack", body),
  ];
}

/**
 * `page` is the resource of the list's page at `after`, or of its first page if nothing is left there. `keep(id)` gives
 * the first id that it got at this address, so that what is being read stays on show whatever becomes of the list.
 */
export function paged(path, params, after, seconds) {
  const asked = use(path, { ...params, after }, seconds);
  if (asked.kept?.address !== location.hash) asked.kept = { address: location.hash };
  const keep = (id) => (asked.kept.id ??= id);
  const over = after !== undefined && (asked.data?.items.length === 0 || asked.error?.code === "invalid_request");
  return over ? { page: use(path, params, seconds), keep } : { page: asked, after, keep };
}

/** For a list that has nothing. Under a filter, that must not read as if the whole queue were empty. */
export const nothing = (filtered, waiting, [none, noMatch, explanation]) =>
  filtered ? empty("search", noMatch, outside(waiting)) : empty("check", none, explanation);

export const outside = (waiting) =>
  waiting > 0 && [`Outside this filter: ${count(waiting)}. `, h("a", { href: link(current().page) }, "Show all")];

export const entry = (key, changes, chosen, figure, title, ...lines) =>
  h(
    "li",
    { "data-key": key },
    h(
      "a.entry",
      { href: here(changes), "aria-current": chosen && "true" },
      h("div", h("b", title), h("span.figure", figure)),
      lines,
    ),
  );

/** A list beside the details of its chosen entry. A narrow window shows only the details once one is `picked`. */
export function split({ label, entries, none, after, next, details, picked }) {
  if (!details && !entries.length) return h("section.card", none);
  const unchosen = { id: null, pattern: null, older: null };
  const list = entries.length ? h("ul", entries) : none;
  return h(
    "div.split",
    { class: picked && "picked" },
    h("nav.card.entries", { "aria-label": label }, list, pager({ after }, next, unchosen)),
    h("div.stack.details", h("a.back", { href: here(unchosen) }, "Back to the list"), details),
  );
}

/** Draws one thing of a queue, or says that the ledger does not have it. */
export function single(resource, noun, subject, draw) {
  if (!["not_found", "invalid_request"].includes(resource.error?.code)) return loaded(resource, draw);
  const log = h("a", { href: link("decided", { subject }) }, "See what was decided about it");
  return h("section.card", empty("search", `No such ${noun}`, "It may have ended long ago. ", log));
}

export const detail = (key, title, subtitle, choices, ...body) =>
  h(
    "article.card.detail",
    { "data-key": key, tabindex: -1 },
    h("header", h("div", h("h2", title), h("p.quiet", subtitle)), h("div.tools", choices)),
    body,
  );

/** Says that a thing waits no longer, and leads to the `next` one if there is any. */
export const verdict = (text, at, note, next) =>
  h(
    "div.notice.plain.verdict",
    { "data-key": "verdict" },
    icon("check"),
    h("div", dotted(h("b", text), at && moment(at)), note && h("p.note", note)),
    next && h("a", { href: here(next) }, "Next in the queue"),
  );

export const origin = (one) => [
  ["Run", h("a", { href: runLink(one.run_id) }, one.run_id)],
  ["Agent", one.agent],
  ["Stage", one.stage],
  ["Service", one.service],
  ["Version", one.version],
];

export const request = (title, value, none) => part(title, value === null ? h("p.quiet", none) : code(value));
