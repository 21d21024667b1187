// Asks before a decision, and says afterwards what came of it.

import { refresh } from "./api.js";
import { h, redraw } from "./dom.js";
import { button } from "./parts.js";
import { operator, setOperator } from "./session.js";

const TOAST_MS = 6000;
let toastTimer;

function toast(text) {
  const box = document.getElementById("toast");
  box.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (box.textContent = ""), TOAST_MS);
}

export function field(label, name, attributes = {}) {
  const pattern = attributes.required && ".*\\S.*";
  return h("label.field", label, h("input", { name, autocomplete: "off", maxlength: 256, pattern, ...attributes }));
}

export const nameField = () => field("Your name", "by", { required: true, value: operator(), autocomplete: "name" });

/**
 * `act(values, report)` gets the form's values, with the operator's name as `by`, and returns what to tell them. If it
 * fails, the dialog stays with what they typed. `report(text)` shows progress, and returns false once they have left.
 */
export function ask({ title, body, fields = [], verb, danger, act }) {
  const named = operator() || fields.some((label) => label.control?.name === "by");
  const outcome = h("p.outcome", { role: "alert" });
  const submit = h("button.button", { class: danger ? "danger solid" : "solid" }, verb);
  const report = (text) => {
    submit.textContent = text;
    return dialog.open;
  };

  async function onsubmit(event) {
    event.preventDefault();
    const values = Object.fromEntries(
      [...new FormData(event.target)].map(([name, text]) => [name, text.trim() || null]),
    );
    if (values.by) setOperator(values.by);
    submit.disabled = true;
    try {
      toast(await act({ ...values, by: operator() }, report));
      dialog.close();
    } catch (error) {
      const doubt = error.code === "down" ? " This may not have been recorded. Sending it again is safe." : "";
      outcome.textContent = error.message + doubt;
      if (!dialog.open) toast(outcome.textContent);
      submit.disabled = false;
      report(verb);
      submit.focus();
    }
    refresh();
    redraw();
  }

  const dialog = h(
    "dialog",
    { "aria-label": title },
    h(
      "form",
      { onsubmit },
      h("h2", title),
      h("div.explanation", body),
      fields,
      !named && [nameField(), h("p.quiet", "Asked for once, and recorded with each decision.")],
      outcome,
      h(
        "footer",
        h("span.quiet", operator() && `As ${operator()}`),
        button("Cancel", () => dialog.close()),
        submit,
      ),
    ),
  );
  dialog.addEventListener("close", () => {
    dialog.remove();
    if (document.activeElement === document.body) document.querySelector("main")?.focus({ preventScroll: true });
  });
  document.body.append(dialog);
  dialog.showModal();
}
