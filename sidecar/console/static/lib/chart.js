// A plot over time, with deploys marked. The pointer or the arrow keys read off its values.

import { h, redraw } from "./dom.js";
import { clock, day, duration, moment } from "./format.js";
import { deploy } from "./parts.js";

const MAX_DEPLOY_LABELS = 4;
const DAY = 86_400;
let cursor = null;

/** The least round number that is no less than `value`, and whose half is round too. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

/** `field` or `field(row)` of each of the window's buckets, and null for a bucket that has no row. */
export function spread(window, rows, field) {
  const values = Array(window.buckets).fill(null);
  for (const row of rows) values[row.bucket] = typeof field === "function" ? field(row) : row[field];
  return values;
}

function bars(series, top) {
  const base = series[0].values.map(() => 0);
  return series.map(({ values, color }) => {
    const boxes = values.map((value, index) => {
      if (!value) return "";
      const height = (value / top) * 100;
      return `M${index + 0.14} ${100 - (base[index] += height)}h.72v${height}h-.72z`;
    });
    return h("path.fill", { d: boxes.join(""), style: { color } });
  });
}

function lines(series, top) {
  return series.map(({ values, color }) => {
    // A bucket with nothing to measure breaks the line: it is not a zero.
    const stretches = [[]];
    values.forEach((value, index) => {
      if (value === null) stretches.push([]);
      else stretches.at(-1).push([index + 0.5, 100 - (value / top) * 100]);
    });
    const drawn = stretches.filter((points) => points.length);
    const path = (points) => `M${points.join("L")}`;
    const area = (points) => `${path(points)}V100H${points[0][0]}z`;
    const alone = drawn.filter((points) => points.length === 1);
    return [
      h("path.area", { d: drawn.map(area).join(""), style: { color } }),
      h("path.line", { d: drawn.map(path).join(""), style: { color } }),
      h("path.line.points", { d: alone.map((points) => `${path(points)}h0`).join(""), style: { color } }),
    ];
  });
}

function marks(deploys, position) {
  let room = MAX_DEPLOY_LABELS;
  let taken = Infinity;
  return deploys.toReversed().map((one) => {
    const left = position(one.at);
    const labelled = taken - left > 12 && room-- > 0;
    if (labelled) taken = left;
    return h(
      "div.deploy",
      { style: { left: `${left}%` }, class: left > 85 && "late" },
      labelled && h("span", one.version),
    );
  });
}

/** `series` are `{name, color, values}`. `least` is the top of the scale when the values are smaller. */
export function chart(title, { window, deploys, series, format, least, stacked, round = roundUp }) {
  const { start, step, buckets } = window;
  const heights = series[0].values.map((_, index) => {
    const values = series.map((one) => one.values[index] ?? 0);
    return stacked ? values.reduce((a, b) => a + b) : Math.max(...values);
  });
  const top = round(Math.max(least, ...heights));
  const position = (at) => ((at - start) / (step * buckets)) * 100;
  const marked = deploys.filter(({ at }) => position(at) >= 0 && position(at) <= 100);
  const tick = step * buckets > 2 * DAY ? day : clock;

  const point = (index) => {
    const next = index === null ? null : { title, index: Math.max(0, Math.min(index, buckets - 1)) };
    if (next?.index === cursor?.index && next?.title === cursor?.title) return;
    cursor = next;
    redraw();
  };
  const handlers = {
    onpointermove({ currentTarget, clientX }) {
      const { left, width } = currentTarget.getBoundingClientRect();
      point(Math.floor(((clientX - left) / width) * buckets));
    },
    onkeydown({ key }) {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (move) point(cursor?.title === title ? cursor.index + move : buckets - 1);
    },
    onpointerleave: () => point(null),
    onblur: () => point(null),
  };

  function readout(index) {
    const from = start + index * step;
    return h(
      "div.cursor",
      { style: { left: `${position(from + step / 2)}%` }, class: index > buckets / 2 && "late" },
      h(
        "div.tip",
        h("b", moment(from), h("span.quiet", ` for ${duration(step)}`)),
        series.map((one) => h("div", swatch(one), h("b", format(one.values[index] ?? (stacked ? 0 : null))))),
        marked.filter(({ at }) => at >= from && at < from + step).map((one) => h("div", `Deployed ${deploy(one)}`)),
      ),
    );
  }

  return h(
    "figure.chart",
    h(
      "div.scale",
      [top, top / 2, 0].map((value) => h("span", format(value))),
    ),
    h(
      "div.plot",
      { tabindex: 0, role: "group", "aria-label": `${title} over time. The arrow keys read its values.`, ...handlers },
      h("svg", { viewBox: `0 0 ${buckets} 100`, preserveAspectRatio: "none" }, (stacked ? bars : lines)(series, top)),
      h("div", marks(marked, position)),
      h("div", { "aria-live": "polite" }, cursor?.title === title && cursor.index < buckets && readout(cursor.index)),
    ),
    h(
      "div.ticks",
      [0, 1, 2, 3].map((third) => h("span", tick(start + (step * buckets * third) / 3))),
    ),
  );
}

export const swatch = ({ name, color }) => h("span.swatch", h("i", { style: { color } }), h("span", name));
export const palette = (index) => `var(--series-${index % 7})`;
