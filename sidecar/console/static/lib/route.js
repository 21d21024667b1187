// The address says all that is on show, as `#/page?name=value`, so that any view can be linked to.

export function query(params = {}) {
  const given = Object.entries(params).filter(([, value]) => value !== null && value !== undefined);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export function current() {
  const [, page, search] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { page, params: Object.fromEntries(new URLSearchParams(search)) };
}

export const link = (page, params) => `#/${page}${query(params)}`;
export const runLink = (id) => link("run", { id });

/** The address of this page with some parameters changed. Null removes one. */
export function here(changes) {
  const { page, params } = current();
  return link(page, { ...params, ...changes });
}

export const go = (changes) => location.assign(here(changes));
