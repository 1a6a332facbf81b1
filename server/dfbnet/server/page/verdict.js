// Whether all is well, in words.

import { count, savings, WINDOW } from "./charts.js";
import { percent } from "./dom.js";

// A move of the savings by this much, over this many windows, is a trend.
const TREND = 0.03;
const WINDOWS_BACK = 3;

const number = (value) => Math.round(value).toLocaleString();

function troubles({ steering, audit, learning, exits, exits_held }, line, periods) {
  // The first points rest on few answers, and may be far too high.
  let answers = 0;
  const best = Math.max(0, ...line.filter((_, n) => (answers += count(periods[n])) >= WINDOW));
  const saved = line.at(-1) ?? null;
  return [
    steering?.interval[0] > steering?.bound && "More answers have changed than the bound.",
    audit?.alarm && "More answers change than were certified.",
    exits_held && "The exits are closed, since this version has no certificate.",
    exits > 1 && steering?.bypassing && saved !== null && saved < 0.05 && "The exits are bypassed.",
    saved !== null &&
      best - saved > Math.max(0.2, best / 2) &&
      `The savings have fallen from ${percent(best)}.`,
    saved < -0.05 && "The exits cost more than they save.",
    learning?.problem && `${learning.problem}.`,
  ].filter(Boolean);
}

function aboutSavings({ shadow, exits }, periods, line) {
  if (!periods.length) return "There has been no traffic yet.";
  if (exits === 1) return "The model has no early exits yet, so it saves nothing.";
  if (line.at(-1) === null) return "The savings could not be measured.";
  let then = periods.length - 1;
  for (let back = 0; then && back < WINDOWS_BACK * WINDOW; then--) back += count(periods[then]);
  const move = line.at(-1) - line[then];
  const trend = move > TREND ? "still climbing" : move < -TREND ? "falling" : "steady";
  const saves = `The exits ${shadow ? "would save" : "save"} ${percent(line.at(-1))} of the time`;
  return then ? `${saves}, and that is ${trend}.` : `${saves} so far.`;
}

function aboutChanges({ steering, audit, shadow }) {
  const what = steering?.risk === "tag_mismatch" ? "tags" : "answers";
  if (shadow) {
    if (shadow.disagreement === null) return "";
    const share = percent(shadow.disagreement);
    return `No answer is changed. ${share} of the ${what} would have been, by an exact count.`;
  }
  if (!steering && !audit) return "No one checks whether answers change; --audit-rate would.";
  const { disagreement, interval, bound, audits = audit.sampled } = steering ?? audit;
  if (disagreement === null) return "";
  const against = bound ? `, against a bound of ${+(100 * bound).toFixed(3)}%` : "";
  return (
    `About ${percent(disagreement)} of the ${what} have changed${against}. That is an estimate ` +
    `from ${number(audits)} audits, with a 95% interval of ${interval.map(percent).join(" to ")}.`
  );
}

function aboutLearning({ learning }) {
  if (!learning || learning.problem) return "";
  const { state, photos, next_round_at } = learning;
  if (state === "learning") return `It is learning from ${number(photos)} photos.`;
  if (!next_round_at) return "The learner is starting.";
  return `It has ${number(photos)} photos, and next learns at ${number(next_round_at)}.`;
}

export function verdict(model, periods) {
  const line = savings(periods);
  const found = troubles(model, line, periods);
  const details = [aboutSavings(model, periods, line), aboutChanges(model), aboutLearning(model)];
  return { isWell: !found.length, headline: found.join(" ") || "All is well.", details };
}
