// The operator's view: how things stand, and how they got there.

import { drawHistory } from "./charts.js";
import { find, listed, number, percent, row, write } from "./dom.js";
import { sum } from "./periods.js";
import { boundOf, hasExits, verdict } from "./verdict.js";

const MOST_ROWS = 5;
const STATE_NAMES = {
  ok: "OK",
  unchecked: "Not checked",
  whatif: "What-if",
  warning: "Warning",
  problem: "Problem",
};

// When the figures on show were read, and whether they are those of --shadow.
let shown = null;

function facts(model) {
  const { answers, steering, shadow, thresholds, flags } = model;
  const whatIf = (name, value) => row(shadow ? `What-if: ${name}` : name, value);
  const rows = [row("Answers since the server started", number(sum(answers)))];
  if (steering?.outside_bound) {
    rows.push(row("Of those, outside the bound", number(steering.outside_bound)));
  }
  const saved = (shadow ?? model).compute_saved;
  if (saved !== null && hasExits(model)) {
    rows.push(whatIf("Time saved since this version was loaded", percent(saved)));
  }
  if (steering && hasExits(model)) {
    const { credit: balance, cap, bypassing } = steering;
    rows.push(whatIf("Error budget left", `${number(Math.max(0, balance))} of ${number(cap)}`));
    rows.push(whatIf("Live thresholds", bypassing ? "bypassed" : listed(thresholds)));
  }
  for (const { label, raised, found_lost } of flags) {
    rows.push(row(`⚑ ${label}`, number(raised)));
    if (found_lost !== null) rows.push(whatIf(`⚑ ${label} found lost`, number(found_lost)));
  }
  for (const { label, recall } of steering?.flags ?? []) {
    rows.push(whatIf(`Recall of ${label}`, recall === null ? "none seen yet" : percent(recall)));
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

function showVerdict({ state, headline, details }, isStale) {
  find("#summary").dataset.state = state;
  write(find("#state"), STATE_NAMES[state]);
  write(find("#verdict"), headline);
  write(find("#details"), details.join("\n"));
  find("main").classList.toggle("stale", isStale);
  const marks = [shown.isShadow && "what-if", isStale && "out of date"].filter(Boolean).join(", ");
  for (const mark of document.querySelectorAll(".mark")) write(mark, marks);
}

// The old figures stay, as they may show what led up to the problem.
export function showStale(state, headline) {
  if (!shown) return;
  const details = [`These figures are out of date: they were read at ${shown.at.toLocaleString()}.`];
  showVerdict({ state, headline, details }, true);
}

export function showTraffic(model, { periods }, unready) {
  shown = { at: new Date(), isShadow: Boolean(model.shadow) };
  showVerdict(verdict(model, periods, unready), false);
  find("#facts").replaceChildren(...facts(model));
  find("#history").hidden = !periods.length;
  if (!periods.length) return;
  // An empty chart or list would read as "nothing has changed".
  find("#changes").hidden = find("#by-class").hidden = !periods.some(({ watched }) => watched);
  const marks = drawHistory(periods, boundOf(model));
  find("#classes").replaceChildren(...classes(periods));
  find("#versions").replaceChildren(...versions(marks));
}
