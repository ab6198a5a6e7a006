// Throughput and latency over the last minutes.

import { count, duration, element, shape } from "./dom.js";

const BARS = 120, BAR_S = 1, WIDTH = 240, HEIGHT = 64, TOP = 14;
// Each is its title, its colour, the field that it sums, the field that divides it if it is a mean, and its format.
const CHARTS = [
  ["Prompt tokens/s", "prefill", "prompt_tokens", null, count],
  ["Output tokens/s", "decode", "output_tokens", null, count],
  ["Mean first token", "prefill", "first_token_total_s", "first_tokens", duration],
  ["Mean token gap", "decode", "gap_total_s", "gaps", duration],
];

function series(seconds, field, divisor) {
  const bars = Array.from({ length: BARS }, () => ({ total: 0, parts: divisor ? 0 : BAR_S }));
  // The current second is not over, and would look like a drop.
  for (const second of seconds.filter(({ at }) => at < 0 && at >= -BARS * BAR_S)) {
    const bar = bars[BARS + Math.floor(second.at / BAR_S)];
    bar.total += second[field];
    if (divisor) bar.parts += second[divisor];
  }
  return bars.map(({ total, parts }) => (parts ? total / parts : null));
}

export function charts(seconds) {
  return CHARTS.map(([title, colour, field, divisor, format]) => {
    const values = series(seconds, field, divisor), most = Math.max(...values), step = WIDTH / BARS;
    const latest = values.findLast((value) => value !== null), floor = TOP + HEIGHT;
    const bars = values.flatMap((value, index) => {
      const height = (HEIGHT * value) / most, place = { x: index * step, y: floor - height, width: step, height };
      return value ? shape("rect", place, shape("title", {}, format(value))) : [];
    });
    const picture = shape(
      "svg", { viewBox: `0 0 ${WIDTH} ${floor + 16}`, class: colour, role: "img", "aria-label": title },
      ...[TOP, floor].map((y) => shape("line", { x1: 0, x2: WIDTH, y1: y, y2: y })), ...bars,
      shape("text", { y: TOP - 4 }, most ? format(most) : ""),
      shape("text", { y: floor + 12 }, `${(BARS * BAR_S) / 60} min ago`),
      shape("text", { x: WIDTH, y: floor + 12, "text-anchor": "end" }, "now"),
    );
    const heading = element("h2", {}, title, element("output", {}, latest === undefined ? "" : format(latest)));
    return element("section", {}, heading, picture);
  });
}
