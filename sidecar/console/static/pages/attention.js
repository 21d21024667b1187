// What needs a person: the frame of its pages, unknown outcomes, approvals, and the record of who decided what.

import { use } from "../lib/api.js";
import { approve, settle } from "./decisions.js";
import { h } from "../lib/dom.js";
import { age, compact, duration, moment, words } from "../lib/format.js";
import {
  badge,
  chips,
  code,
  deploy,
  dotted,
  empty,
  facts,
  heading,
  loaded,
  pager,
  part,
  table,
  when,
} from "../lib/parts.js";
import { standing } from "./progress.js";
import { current, here, link, runLink } from "../lib/route.js";

const TABS = [
  ["dead-letters", "Dead letters", "dead_letters"],
  ["unknowns", "Unknown outcomes", "unknowns"],
  ["approvals", "Approvals", "approvals"],
  ["decided", "Decided"],
];
const EVIDENCE = { attempt: "Attempt", lookup: "Lookup", late: "Late receipt", person: "Decision" };

export function frame(now, filters, body) {
  const tab = ([page, label, gauge]) =>
    h(
      "a",
      { href: link(page), "aria-current": page === current().page && "page" },
      label,
      now?.[gauge] > 0 && h("span.count", compact(now[gauge])),
    );
  return [
    heading("Needs a person", "What the agents could not finish, could not confirm, or may not do alone", filters),
    h("nav.tabs", { "aria-label": "Queues" }, TABS.map(tab)),
    h("div.stack", body),
  ];
}

export const entry = (key, changes, chosen, figure, title, ...lines) =>
  h(
    "a.entry",
    { "data-key": key, href: here(changes), "aria-current": chosen && "true" },
    h("div", h("b", title), h("span.figure", figure)),
    lines,
  );

/** A list beside the details of its chosen entry. A narrow window shows only the details once one is `picked`. */
export function split(label, entries, more, details, picked) {
  const back = h("a.back", { href: here({ id: null, pattern: null }) }, "Back to the list");
  return h(
    "div.split",
    { class: picked && "picked" },
    h("nav.card.entries", { "aria-label": label }, h("div", entries), more),
    h("div.stack.details", back, details),
  );
}

export const detail = (key, title, subtitle, choices, ...body) =>
  h(
    "article.card.detail",
    { "data-key": key },
    h("header", h("div", h("h2", title), h("p.quiet", subtitle)), h("div.tools", choices)),
    body,
  );

export const origin = (one) => [
  ["Run", h("a", { href: runLink(one.run_id) }, one.run_id)],
  ["Agent", one.agent],
  ["Stage", one.stage],
  ["Service", one.service],
  ["Version", one.version],
];

export const request = (title, value, none) => part(title, value === null ? h("p.quiet", none) : code(value));

function queue(path, label, params, now, { nothing, summary, details }) {
  const draw = ({ items, next }) => {
    if (!items.length) return h("section.card", nothing, pager(params, next));
    const chosen = items.find(({ id }) => id === params.id) ?? items[0];
    const entries = items.map((one) => entry(one.id, { id: one.id }, one === chosen, ...summary(one)));
    return split(label, entries, pager(params, next, { id: null }), details(chosen), chosen.id === params.id);
  };
  return frame(
    now,
    chips(params, ["service"]),
    loaded(use(path, { service: params.service, after: params.after }), draw),
  );
}

const line = (...parts) => h("span.quiet.small.clip", dotted(...parts));

export const unknowns = (params, now) =>
  queue("/v1/unknowns", "Unknown outcomes, the oldest first", params, now, {
    nothing: empty(
      "check",
      "Every outcome is known",
      "An operation waits here when it may or may not have happened, and no lookup can tell.",
    ),
    summary: (one) => [
      age(one.unknown_since_at),
      words(one.name ?? "operation"),
      line(one.key ?? one.id, one.agent, deploy(one)),
    ],
    details: (one) =>
      detail(
        one.id,
        one.words,
        `Unknown for ${age(one.unknown_since_at)}. Look for it in the outside system, then say what you found.`,
        settle(one),
        facts([
          ...origin(one),
          ["Key", one.key],
          ["Tenant", one.tenant],
          ["Operation id", h("code", one.id)],
          ["Can be undone", one.irreversible && "No"],
        ]),
        request("Request", one.params, "Its parameters were not reported."),
        standing(one.run_id),
        part("Evidence", evidence(one.history)),
      ),
  });

const evidence = (history) =>
  table(
    [
      ["When", (one) => moment(one.started_at), "tight"],
      ["What", (one) => EVIDENCE[one.kind] ?? words(one.kind)],
      ["Outcome", (one) => badge(one.outcome ?? "running")],
      ["Receipt or error", (one) => dotted(one.receipt && h("code", one.receipt), one.error, one.by, one.note)],
    ],
    history,
  );

export const approvals = (params, now) =>
  queue("/v1/approvals", "Approvals, the oldest first", params, now, {
    nothing: empty("check", "Nothing awaits approval", "An operation that needs an operator's consent waits here."),
    summary: (one) => [age(one.requested_at), words(one.name), line(one.scope), line(one.key, one.agent, one.service)],
    details: (one) =>
      detail(
        one.id,
        `${words(one.name)} awaiting approval`,
        one.scope,
        approve(one),
        facts([
          ...origin(one),
          ["Key", one.key],
          ["Asked", when(one.requested_at)],
          ["A grant lasts", duration(one.valid_for)],
        ]),
        request("Request", one.params, "It has no parameters."),
        standing(one.run_id),
      ),
  });

export function decided(params, now) {
  const columns = [
    ["When", (one) => when(one.at), "tight"],
    ["Who", (one) => h("b", one.by)],
    ["Decision", (one) => badge(one.decision)],
    [
      "About",
      (one) =>
        dotted(
          words(one.subject ?? "operation"),
          one.state && `now ${words(one.state).toLowerCase()}`,
          one.receipt && h("code", one.receipt),
        ),
    ],
    ["Note", (one) => one.note],
    ["Run", (one) => h("a.clip", { href: runLink(one.run_id) }, one.run_id)],
  ];
  const draw = ({ items, next }) =>
    items.length
      ? [table(columns, items), pager(params, next)]
      : empty(
          "inbox",
          "Nobody has decided anything yet",
          "Each kill, settlement, approval and resolution shows here, with who made it.",
        );
  return frame(now, null, h("section.card", loaded(use("/v1/console/decided", { after: params.after }, 3), draw)));
}
