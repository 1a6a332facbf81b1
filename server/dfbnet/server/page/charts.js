// The recent history, drawn with uPlot. The x axis is answers, so that idle hours take no space.

import { find, percent } from "./dom.js";
import { count, savings, trailing, WINDOW, WINDOW_OF_CHANGES } from "./periods.js";

const HEIGHT = 150;
const COLOURS = ["#0b9a6a", "#3b82c4", "#d9912b", "#9467bd", "#8a94a6"];
const [GOOD, BAD, FAINT, GRID] = [COLOURS[0], "#d9534a", "#8a94a6", "#8a94a633"];
const plots = new Map();
// Where each new version went live.
let marks = [];

// The full model comes first, so that it keeps its colour when a version has more exits.
function exitShares(periods) {
  const most = Math.max(...periods.map(({ answers }) => answers.length - 2));
  const share = (part) => trailing(periods, WINDOW, part, count);
  const lines = [{ label: "Full model", values: share(({ answers }) => answers.at(-2)) }];
  for (let exit = 0; exit < most; exit++) {
    const values = share(({ answers }) => (exit < answers.length - 2 ? answers[exit] : 0));
    lines.push({ label: `Exit ${exit + 1}`, values });
  }
  if (periods.some(({ answers }) => answers.at(-1))) {
    lines.push({ label: "Fusion", values: share(({ answers }) => answers.at(-1)) });
  }
  return lines.map((line, n) => ({ ...line, stroke: COLOURS.at((n - 1) % COLOURS.length) }));
}

function drawMarks(plot) {
  const { ctx, bbox } = plot;
  ctx.save();
  Object.assign(ctx, { strokeStyle: FAINT, lineWidth: devicePixelRatio });
  ctx.setLineDash([2, 4]);
  for (const { after } of marks) {
    const x = plot.valToPos(after, "x", true);
    ctx.strokeRect(x, bbox.top, 0, bbox.height);
  }
  ctx.restore();
}

function draw(selector, xs, lines) {
  const holder = find(selector);
  const size = { width: holder.clientWidth, height: HEIGHT };
  const labels = lines.map(({ label }) => label).join();
  if (plots.get(selector)?.labels !== labels) {
    plots.get(selector)?.plot.destroy();
    const axis = { stroke: FAINT, grid: { stroke: GRID, width: 1 }, ticks: { show: false } };
    const value = (_, share) => (share === null ? "–" : percent(share));
    const options = {
      ...size,
      scales: {
        x: { time: false },
        y: { range: (_, low, high) => [Math.min(0, low), Math.max(0.01, 1.1 * high)] },
      },
      axes: [
        { ...axis, size: 24, space: 70 },
        { ...axis, values: (_, ticks) => ticks.map((tick) => `${+(100 * tick).toFixed(2)}%`) },
      ],
      series: [
        { label: "Answer" },
        ...lines.map(({ values, ...line }) => ({ width: 2, points: { show: false }, value, ...line })),
      ],
      cursor: { drag: { x: false }, y: false },
      hooks: { draw: [drawMarks] },
    };
    plots.set(selector, { labels, plot: new uPlot(options, [], holder) });
  }
  const { plot } = plots.get(selector);
  plot.setSize(size);
  plot.setData([xs, ...lines.map(({ values }) => values)]);
}

// Returns the periods in which a new version first answered.
export function drawHistory(periods, bound) {
  let total = 0;
  const xs = periods.map((period) => (total += count(period)));
  // The old version finishes its requests after the new one has begun, and that is no return.
  const isNew = ({ version }, n) =>
    n && ![periods[n - 1].version, periods[n - 2]?.version].includes(version);
  marks = periods.map((period, n) => ({ ...period, after: xs[n - 1] })).filter(isNew);

  const changed = trailing(periods, WINDOW_OF_CHANGES, (p) => p.changed, (p) => p.watched);
  const limit = { label: "Bound", stroke: BAD, dash: [6, 4], values: xs.map(() => bound) };
  draw("#saved-chart", xs, [{ label: "Saved", stroke: GOOD, values: savings(periods) }]);
  draw("#changed-chart", xs, [
    { label: "Changed", stroke: COLOURS[1], values: changed },
    ...(bound ? [limit] : []),
  ]);
  draw("#exits-chart", xs, exitShares(periods));
  return marks;
}
