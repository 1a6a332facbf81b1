// The live view of all that the server has answered.

import { find, percent, row } from "./dom.js";

export function showTraffic(model) {
  const { answers, compute_saved, steering, audit, thresholds, exits_held, flags } = model;
  const total = answers.reduce((sum, count) => sum + count);
  const shares = answers.map((count, index) => {
    const name = index < answers.length - 1 ? `Exit ${index + 1}` : "Fusion";
    return row(name, total ? percent(count / total) : "–", { share: count / total || 0 });
  });
  const facts = [row("Answers", total.toLocaleString())];
  if (compute_saved !== null) facts.push(row("Compute saved", percent(compute_saved)));
  const { disagreement = null, interval } = steering ?? audit ?? {};
  if (disagreement !== null) {
    const changed = steering?.risk === "tag_mismatch" ? "Tags changed" : "Answers changed";
    facts.push(row(changed, percent(disagreement)));
    facts.push(row("95% interval", interval.map(percent).join(" to ")));
  }
  if (steering) {
    const live = thresholds.map((value) => Number(value.toFixed(4))).join(", ");
    facts.push(row("Bound", percent(steering.bound)));
    facts.push(row("Live thresholds", steering.bypassing ? "bypassed" : live));
  }
  for (const { label, raised, found_lost } of flags) {
    const lost = found_lost === null ? "" : `, ${found_lost.toLocaleString()} found lost`;
    facts.push(row(`⚑ ${label}`, raised.toLocaleString() + lost));
  }
  for (const { label, recall } of steering?.flags ?? []) {
    if (recall !== null) facts.push(row(`Recall of ${label}`, percent(recall)));
  }
  if (audit?.alarm) facts.push(row("Drift alarm", "raised", { className: "bad" }));
  if (exits_held) facts.push(row("Exits", "closed: not certified", { className: "bad" }));
  find("#shares").replaceChildren(...shares);
  find("#facts").replaceChildren(...facts);
}
