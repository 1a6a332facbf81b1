// The operator's view: how things stand, and how they got there.

import { drawHistory } from "./charts.js";
import { find, percent, row } from "./dom.js";
import { verdict } from "./verdict.js";

const MOST_ROWS = 5;

function facts({ answers, compute_saved, steering, shadow, thresholds, flags }) {
  const rows = [row("Answers", answers.reduce((sum, count) => sum + count).toLocaleString())];
  const saved = (shadow ?? { compute_saved }).compute_saved;
  if (saved !== null) rows.push(row("Compute saved by this version", percent(saved)));
  if (steering) {
    const live = thresholds.map((value) => Number(value.toFixed(4))).join(", ");
    rows.push(row("Live thresholds", steering.bypassing ? "bypassed" : live));
  }
  for (const { label, raised, found_lost } of flags) {
    const lost = found_lost === null ? "" : `, ${found_lost.toLocaleString()} found lost`;
    rows.push(row(`⚑ ${label}`, raised.toLocaleString() + lost));
  }
  for (const { label, recall } of steering?.flags ?? []) {
    if (recall !== null) rows.push(row(`Recall of ${label}`, percent(recall)));
  }
  return rows;
}

function classes(periods) {
  const changed = new Map();
  for (const [label, count] of periods.flatMap((p) => Object.entries(p.changed_by_class))) {
    changed.set(label, (changed.get(label) ?? 0) + count);
  }
  const worst = [...changed].sort((a, b) => b[1] - a[1]).slice(0, MOST_ROWS);
  return worst.map(([label, n]) => row(label, `about ${n.toLocaleString()}`, { share: n / worst[0][1] }));
}

function versions(marks) {
  const when = (ended) => new Date(1000 * ended).toLocaleTimeString();
  const rows = marks.map(({ version, ended, after }) =>
    row(version, `${when(ended)}, at answer ${after.toLocaleString()}`),
  );
  return rows.slice(-MOST_ROWS).reverse();
}

export function showTraffic(model, { periods }) {
  const { isWell, headline, details } = verdict(model, periods);
  Object.assign(find("#verdict"), { textContent: headline, className: isWell ? "good" : "bad" });
  find("#details").textContent = details.filter(Boolean).join(" ");
  find("#facts").replaceChildren(...facts(model));
  find("#history").hidden = !periods.length;
  if (!periods.length) return;
  const marks = drawHistory(periods, (model.steering ?? model.audit ?? model.certificate)?.bound);
  find("#classes").replaceChildren(...classes(periods));
  find("#versions").replaceChildren(...versions(marks));
}
