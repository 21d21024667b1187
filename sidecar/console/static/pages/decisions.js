// What an operator can decide. Each function gives the buttons for one kind of thing.

import { get, post } from "../lib/api.js";
import { ask, field } from "../lib/dialog.js";
import { h } from "../lib/dom.js";
import { LIMITS, MAIN_LIMITS, count, duration, plural, words } from "../lib/format.js";
import { button, code } from "../lib/parts.js";

const RESOLVED_AT_ONCE = 200;
const UNITS = { usd: "US dollars", seconds: "Seconds" };

const note = (label, required = false) =>
  field(required ? label : `${label} (optional)`, "note", { required, maxlength: 4096 });
const subject = (name, id) => h("p.subject", h("b", name), h("code", id));
const choice = (label, kind, dialog) => button(label, () => ask(dialog()), kind);

export const kill = (run) =>
  choice("Kill", "danger", () => ({
    title: "Kill this run?",
    body: [
      subject(run.name, run.id),
      h("p", "Its calls in flight are interrupted and it gets no more. It leaves a dead letter."),
    ],
    fields: [note("Why")],
    verb: "Kill run",
    danger: true,
    act: async ({ by, note }) => (await post("/v1/runs/kill", { run_id: run.id, by, note })).kill.message,
  }));

export const topUp = (runId, runName, reason) =>
  choice("Top up", null, () => {
    const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
    const names = Object.keys(LIMITS).filter((name) => MAIN_LIMITS.includes(name) || LIMITS[name].reason === reason);
    const amount = (name) =>
      field(UNITS[name] ?? LIMITS[name].label, name, {
        type: "number",
        min: 0,
        step: name in UNITS ? "any" : 1,
        required: LIMITS[name].reason === reason,
        class: "half",
      });
    return {
      title: "Top up this run",
      body: [
        subject(runName, runId),
        h("p", "This lifts the kill and adds to its limits. It goes on when your program resumes it."),
      ],
      fields: names.map(amount),
      verb: "Top up",
      async act({ by, ...given }) {
        const add = Object.fromEntries(names.filter((name) => given[name]).map((name) => [name, Number(given[name])]));
        await post("/v1/runs/top-up", { id, run_id: runId, add, by });
        return "The kill is lifted. The run can be resumed under the same id.";
      },
    };
  });

const about = (operation) => subject(words(operation.name ?? "operation"), operation.key ?? operation.id);

async function send({ id, attempts }, decision) {
  return `${(await post("/v1/operations/settle", { id, attempts, ...decision })).words}.`;
}

/** Asks for a receipt. Someone's "not done" is overruled only once it has been shown, and its box has been ticked. */
function happened(operation) {
  const correction = h("div");
  function offerCorrection({ state, correctable, decided_by, decision_note }) {
    if (!correctable || state === "unknown") return;
    const box = h("input", { type: "checkbox", name: "corrects", value: correctable, required: true });
    const said = `${decided_by} said that it did not happen${decision_note ? ` (${decision_note})` : ""}`;
    correction.replaceChildren(h("label", box, ` ${said}. Correct that decision.`));
  }
  offerCorrection(operation);
  return {
    title: "Confirm that it happened",
    body: [
      about(operation),
      h("p", "Give the id that the outside system has for it. A resumed run gets this receipt and does not try again."),
    ],
    fields: [field("Receipt", "receipt", { required: true }), note("Where you found it"), correction],
    verb: "Record receipt",
    act: (values) =>
      send(operation, values).catch(async (error) => {
        if (error.code === "already_decided") offerCorrection(await get("/v1/operations", { id: operation.id }));
        throw error;
      }),
  };
}

export const correct = (operation) => choice("It happened after all", null, () => happened(operation));

export function settle(operation) {
  return [
    choice("It happened", "solid", () => happened(operation)),
    choice("It did not happen", null, () => ({
      title: "Confirm that it did not happen",
      body: [
        about(operation),
        h("p", "A resumed run will try again. If it did happen after all, that makes a duplicate."),
      ],
      fields: [note("How you checked")],
      verb: "Record as not done",
      danger: true,
      act: (values) => send(operation, { ...values, not_done: true }),
    })),
  ];
}

export function approve(approval) {
  const decide = (verb, grant, consequence) => () => ({
    title: `${verb} this request?`,
    body: [subject(words(approval.name), approval.key), code(approval.params), h("p", consequence)],
    fields: [note("Note")],
    verb,
    danger: !grant,
    async act(values) {
      const decided = await post("/v1/approvals/decide", { id: approval.id, grant, ...values });
      return `${words(decided.name)} ${decided.state} by ${decided.decided_by}.`;
    },
  });
  return [
    choice(
      "Approve",
      "solid",
      decide("Approve", true, `It holds for these parameters only, for ${duration(approval.valid_for)}.`),
    ),
    choice("Deny", "danger", decide("Deny", false, "The operation will not be attempted with these parameters.")),
  ];
}

export const resolve = (letter) =>
  choice("Resolve", "solid", () => ({
    title: "Resolve this dead letter",
    body: [
      subject(words(letter.reason), letter.run_id),
      h("p", "It leaves the queue and stays in history. Nothing is run again."),
    ],
    fields: [note("What was done about it", true)],
    verb: "Resolve",
    async act(values) {
      await post("/v1/dead-letters/resolve", { ids: [letter.id], ...values });
      return "Resolved.";
    },
  }));

/** The latest of the pattern is no longer open, so this changes nothing. Its refusal says who came first. */
const refuseIfResolved = ({ example }, values) => post("/v1/dead-letters/resolve", { ids: [example.id], ...values });

/** Only those that the operator was shown: within the filters, and none that has come since. */
export const resolveAll = (pattern, filters) =>
  choice(`Resolve all ${count(pattern.count)}`, null, () => ({
    title: `Resolve ${plural(pattern.count, "dead letter")}`,
    body: [
      subject(words(pattern.example.reason), pattern.pattern),
      h("p", "They leave the queue and stay in history. Nothing is run again."),
    ],
    fields: [note("What was done about them", true)],
    verb: "Resolve all",
    async act(values, report) {
      let [done, after] = [0, null];
      do {
        const page = await get("/v1/dead-letters", {
          ...filters,
          fingerprint: pattern.fingerprint,
          limit: RESOLVED_AT_ONCE,
          after,
        });
        const ids = page.items.filter(({ at }) => at <= pattern.last_at).map(({ id }) => id);
        if (ids.length) done += (await post("/v1/dead-letters/resolve", { ids, ...values })).resolved;
        after = page.next;
      } while (after && report(`${count(done)} resolved…`));
      if (!done && !after) await refuseIfResolved(pattern, values);
      const others = !after && done < pattern.count ? " The rest were already resolved: see Decided." : "";
      return `Resolved ${plural(done, "dead letter")}.${others}`;
    },
  }));
