// The two queues whose entries wait for one person's word: unknown outcomes and approvals.

import { use } from "../../lib/api.js";
import { approve, settle } from "../decisions.js";
import { h } from "../../lib/dom.js";
import { age, duration, moment, words } from "../../lib/format.js";
import { detail, entry, frame, nothing, origin, outside, paged, request, single, split, verdict } from "./frame.js";
import { badge, chips, deploy, dotted, empty, facts, loaded, part, table, when } from "../../lib/parts.js";
import { standing } from "../progress.js";

const EVIDENCE = { attempt: "Attempt", lookup: "Lookup", late: "Late receipt", person: "Decision" };

const notMeasured = (waiting) =>
  empty(
    "pulse",
    "Not measured",
    "No side effect has been reported. To begin, name the tools that have one in the policy, under ",
    h("code", "side_effects"),
    ". ",
    outside(waiting),
  );

/** The details are read by id, so they stay those of the same thing when it leaves the list. */
function queue(params, now, { name, label, noun, none, read, summary, details }) {
  const { page, after, keep } = paged(`/v1/${name}`, { service: params.service }, params.after);
  const draw = ({ items, next, measured = true }) => {
    const id = params.id || keep(items[0]?.id);
    const other = items.find((one) => one.id !== id);
    return split({
      label,
      entries: items.map((one) => entry(one.id, { id: one.id }, one.id === id, ...summary(one))),
      none: measured ? nothing("service" in params, now?.[name], none) : notMeasured(now?.[name]),
      after,
      next,
      details: id && single(read(id), noun, `${noun}:${id}`, (one) => details(one, other && { id: other.id })),
      picked: params.id,
    });
  };
  return frame(now, chips(params, ["service"]), loaded(page, draw));
}

const line = (...parts) => h("span.quiet.small.clip", dotted(...parts));

export const unknowns = (params, now) =>
  queue(params, now, {
    name: "unknowns",
    label: "Unknown outcomes, the oldest first",
    noun: "operation",
    none: [
      "Every outcome is known",
      "No unknown outcome matches",
      "An operation waits here when it may or may not have happened, and no lookup can tell.",
    ],
    read: (id) => use("/v1/operations", { id }),
    summary: (one) => [
      age(one.unknown_since_at),
      words(one.name ?? "operation"),
      line(one.key ?? one.id, one.agent, deploy(one)),
    ],
    details: operation,
  });

function operation(one, next) {
  const waits = one.state === "unknown";
  return detail(
    one.id,
    one.words,
    waits && `Unknown for ${age(one.unknown_since_at)}. Look for it in the outside system, then say what you found.`,
    settle(one),
    !waits && settlement(one, next),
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
  );
}

function settlement({ history, settled_at }, next) {
  const said = history.findLast(({ kind }) => kind === "person");
  if (!said) return verdict("It needs no decision now", settled_at, null, next);
  const what = said.receipt ? `it happened, with receipt ${said.receipt}` : "it did not happen";
  return verdict(`${said.by} decided that ${what}`, said.started_at, said.note, next);
}

function evidence(history) {
  const found = (one) => dotted(one.receipt && h("code", one.receipt), one.error, one.by, one.note);
  const columns = [
    ["When", (one) => moment(one.started_at), "tight"],
    ["What", (one) => EVIDENCE[one.kind] ?? words(one.kind), "tight"],
    ["Outcome", (one) => badge(one.outcome ?? "running"), "tight"],
    ["Receipt or error", (one) => h("div.note", found(one)), "told"],
  ];
  return h("div.log", table(columns, history));
}

export const approvals = (params, now) =>
  queue(params, now, {
    name: "approvals",
    label: "Approvals, the oldest first",
    noun: "approval",
    none: [
      "Nothing awaits approval",
      "No approval matches",
      "An operation that needs an operator's consent waits here.",
    ],
    read: (id) => use(`/v1/approvals/${encodeURIComponent(id)}`),
    summary: (one) => [age(one.requested_at), words(one.name), line(one.scope), line(one.key, one.agent, one.service)],
    details: approval,
  });

function approval(one, next) {
  const waits = one.state === "pending";
  const outcome =
    one.state === "void" ? "Void: its parameters or scope have changed" : `${words(one.state)} by ${one.decided_by}`;
  return detail(
    one.id,
    `${words(one.name)} ${waits ? "awaiting approval" : `approval ${one.state}`}`,
    one.scope,
    approve(one),
    !waits && verdict(outcome, one.decided_at, one.note, next),
    facts([
      ...origin(one),
      ["Key", one.key],
      ["Asked", when(one.requested_at)],
      ["A grant lasts", waits && duration(one.valid_for)],
      ["Granted until", one.state === "granted" && moment(one.expires_at)],
    ]),
    request("Request", one.params, "It has no parameters."),
    standing(one.run_id),
  );
}
