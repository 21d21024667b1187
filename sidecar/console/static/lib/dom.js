// Builds and updates the page. Strings only ever become text nodes or attribute values, so they cannot become markup.

const SVG = new Set(["svg", "path", "rect"]);
const HANDLERS = ["onclick", "onchange", "onsubmit", "onkeydown", "onpointermove", "onpointerleave", "onblur"];

/** `h("a.button", {href}, "text", child, [more])`. A false, null or undefined child or attribute is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  const { class: more, style, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  if (more) classes.push(more);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(style ?? {})) node.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) node[name] = value;
    else if (shown(value)) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (shown(child)) node.append(child);
  return node;
}

const shown = (value) => value !== false && value !== null && value !== undefined;
const keyOf = (node) => node.dataset?.key;

/** Gives `parent` these children, changing only what differs, so that focus, selection and scrolling survive. */
export function patch(parent, children) {
  const wanted = new Set(children.map(keyOf));
  const keyed = new Map();
  for (const old of [...parent.childNodes]) {
    if (keyOf(old) === undefined) continue;
    if (wanted.has(keyOf(old))) keyed.set(keyOf(old), old);
    else old.remove();
  }
  let next = parent.firstChild;
  for (const child of children) {
    const old = keyOf(child) === undefined ? next && keyOf(next) === undefined && next : keyed.get(keyOf(child));
    keyed.delete(keyOf(child));
    if (!old || old.nodeName !== child.nodeName) {
      parent.insertBefore(child, next);
      continue;
    }
    if (old === next) next = next.nextSibling;
    else parent.insertBefore(old, next);
    update(old, child);
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The Content-Security-Policy refuses a style that is set as an attribute.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
    if (name === "value" && old.nodeName === "INPUT") old.value = value;
  }
  for (const name of HANDLERS) if (old[name] !== fresh[name]) old[name] = fresh[name];
  const choice = fresh.nodeName === "SELECT" ? fresh.value : null;
  patch(old, [...fresh.childNodes]);
  if (choice !== null && old.value !== choice) old.value = choice;
}

/** Asks for the page to be drawn again. */
export const redraw = () => dispatchEvent(new Event("redraw"));
