// Sums over the history's periods, which the charts and the verdict share.

// Answers that each point averages over. A change is rare, and is estimated from a few audits.
export const WINDOW = 500;
export const WINDOW_OF_CHANGES = 5000;

export const sum = (items, part = (item) => item) =>
  items.reduce((total, item) => total + part(item), 0);
export const count = (period) => sum(period.answers);

// The latest periods, back until the sum of `whole` reaches `span`.
export function lastOf(periods, span, whole) {
  let first = periods.length;
  for (let total = 0; first && total < span; ) total += whole(periods[--first]);
  return periods.slice(first);
}

// For each period: sum(part) / sum(whole), over a trailing window with sum(whole) >= span.
export function trailing(periods, span, part, whole) {
  let [first, parts, wholes] = [0, 0, 0];
  return periods.map((period) => {
    parts += part(period);
    wholes += whole(period);
    for (; wholes - whole(periods[first]) >= span; first++) {
      parts -= part(periods[first]);
      wholes -= whole(periods[first]);
    }
    return wholes ? parts / wholes : null;
  });
}

export function savings(periods) {
  const timed = (period) => (period.saved === null ? 0 : count(period));
  return trailing(periods, WINDOW, (period) => period.saved * timed(period), timed);
}
