// What the server's figures show, in words. The verdict is "ok" only if nothing else applies.

import { number, percent } from "./dom.js";
import { count, lastOf, savings, sum, WINDOW, WINDOW_OF_CHANGES } from "./periods.js";

// The worst first.
const STATES = ["problem", "warning", "unchecked", "whatif", "ok"];
// Readiness fails only after --step-timeout, by default two minutes.
const LONGEST_STEP_SECONDS = 5;

// A headline has no figure that moves, since a screen reader says it again whenever it changes.
const finding = (state, headline, detail = "") => ({ state, headline, detail });
// Fine enough to tell a share from its bound.
const fine = (share) => `${+(100 * share).toPrecision(3)}%`;
const changing = ({ steering }) => (steering?.risk === "tag_mismatch" ? "tags" : "answers");

export const hasExits = ({ exits, main_only }) => exits > 1 && !main_only;

// A certificate for accuracy says nothing of how many answers change.
export const boundOf = ({ steering, certificate }) =>
  steering?.bound ?? (certificate?.risk === "disagreement" ? certificate.bound : null);

function changes(model, periods) {
  const { steering, audit, shadow } = model;
  const [measured, bound, what] = [shadow ?? steering ?? audit, boundOf(model), changing(model)];
  if (!measured || bound === null) return [];
  const verb = shadow ? "would have changed" : "have changed";
  const recent = lastOf(periods, WINDOW_OF_CHANGES, ({ watched }) => watched);
  const watched = sum(recent, ({ watched }) => watched);
  const share = sum(recent, ({ changed }) => changed) / watched;
  const lately =
    share > bound &&
    `${shadow ? "" : "About "}${fine(share)} ${verb} over the last ${number(watched)} answers.`;
  if (measured.disagreement > bound) {
    const state = measured.interval?.[0] > bound ? "problem" : "warning";
    const isNews = watched >= WINDOW_OF_CHANGES;
    return [finding(state, `More ${what} ${verb} than the bound.`, isNews && lately)];
  }
  return [lately && finding("warning", `Lately, more ${what} ${verb} than the bound.`, lately)];
}

function budget({ steering, shadow }) {
  if (!steering) return [];
  const [is, has] = shadow ? ["would be", "would have"] : ["is", "has"];
  const missed = steering.flags.filter(({ recall, min_recall }) => (recall ?? 1) < min_recall);
  return [
    steering.alarm &&
      finding(
        shadow ? "warning" : "problem",
        `The error budget ${has} run out, and not yet recovered.`,
        `Meanwhile, more images ${shadow ? "would go" : "go"} to the full model.`,
      ),
    ...missed.map(({ label, recall, min_recall }) =>
      finding(
        "warning",
        `The recall of ${label} ${is} below its bound.`,
        `The recall of ${label} ${is} about ${fine(recall)}, against ${fine(min_recall)}.`,
      ),
    ),
  ];
}

function speed({ steering, shadow, exits_held }, periods) {
  if (exits_held) {
    return [finding("warning", "The exits are closed, since this version has no certificate.")];
  }
  // The first points rest on few answers, and may be far off.
  let answers = 0;
  const line = savings(periods).filter((_, n) => (answers += count(periods[n])) >= WINDOW);
  const [saved, best] = [line.at(-1) ?? null, Math.max(...line)];
  if (saved === null) return [];
  const would = shadow ? "would " : "";
  const now = `Over the last ${WINDOW} answers the exits ${would}save ${percent(saved)} of the time`;
  if (steering?.bypassing && saved < 0.05) {
    return [finding("warning", `The exits ${shadow ? "would be" : "are"} bypassed.`, `${now}.`)];
  }
  if (saved < -0.05) {
    return [finding("warning", `The exits ${would}cost more than they save.`, `${now}.`)];
  }
  const fall = `${now}, down from ${percent(best)} over their best ${WINDOW}.`;
  const hasFallen = best - saved > Math.max(0.2, best / 2);
  return [hasFallen && finding("warning", `The savings ${would}have fallen.`, fall)];
}

// Requests with their own thresholds are never audited, so any of them may have changed.
function ownThresholds(model, periods) {
  const { steering, audit, shadow } = model;
  if (shadow || !(steering ?? audit) || boundOf(model) === null) return [];
  const recent = lastOf(periods, WINDOW_OF_CHANGES, count);
  const answers = sum(recent, count);
  // An answer is watched a moment before it is counted, so the difference alone may be off.
  const unwatched = answers - sum(recent, ({ watched }) => watched);
  const own = Math.min(unwatched, steering?.outside_bound ?? Infinity);
  const headline = "Requests with their own thresholds are outside the bound.";
  const detail = `Such requests got ${number(own)} of the last ${number(answers)} answers.`;
  return [own > boundOf(model) * answers && finding("unchecked", headline, detail)];
}

// Why the figures cannot show that the bound holds, if they cannot.
function missingEvidence(model) {
  const { steering, audit, shadow, answers, flags } = model;
  const unchecked = (...words) => finding("unchecked", ...words);
  const noTraffic = !sum(answers) && unchecked("There has been no traffic yet.");
  if (shadow) return noTraffic;
  if (!hasExits(model) && !steering?.audits) {
    const why = model.main_only ? "The server runs with --main-only" : "It has no early exits";
    return unchecked("Every answer is the full model's.", `${why}, so nothing changes or is saved.`);
  }
  if (!steering && !audit) {
    return unchecked(
      "Nothing checks whether answers change.",
      "The thresholds are fixed. Serve with --max-disagreement for an error budget, or with " +
        "--audit-rate to measure.",
    );
  }
  if (noTraffic) return noTraffic;
  if (boundOf(model) === null) {
    return unchecked("No bound is set.", "Serve with --max-disagreement for an error budget.");
  }
  // With no more answers than the slack, the budget's promise rules nothing out.
  if (steering && (!steering.audits || steering.answers <= steering.slack)) {
    return unchecked("Too few answers have been checked to tell.");
  }
  if (steering) return null;
  const fixed = "The thresholds are fixed, so no error budget holds the bound.";
  if (audit.interval[1] > audit.bound) {
    return unchecked("The audits do not show that the bound holds.", fixed);
  }
  return flags.length ? unchecked("Nothing checks the recall of the flags.", fixed) : null;
}

function aboutChanges(model) {
  const { steering, audit, shadow } = model;
  const [measured, bound, what] = [shadow ?? steering ?? audit, boundOf(model), changing(model)];
  if ((measured?.disagreement ?? null) === null) return "";
  const share = fine(measured.disagreement);
  const against = bound === null ? "" : `, against a bound of ${fine(bound)}`;
  if (shadow) {
    return (
      `Since this version was loaded, ${share} of the ${what} would have changed${against}. ` +
      "That is an exact count."
    );
  }
  const claim = steering
    ? `Over the error budget's ${number(steering.answers)} answers, about ${share} ` +
      `${what === "tags" ? "of the tags " : ""}have changed`
    : `Since this version was loaded, the exits have differed from the full model on about ${share}`;
  const slack = steering
    ? ` The bound has a slack of ${number(steering.slack)} answers, plus those in flight.`
    : "";
  const audits = steering?.audits ?? audit.sampled;
  return (
    `${claim}${against}. That is an estimate from ${number(audits)} audit${audits === 1 ? "" : "s"}, ` +
    `with a 95% interval of ${measured.interval.map(percent).join(" to ")}.${slack}`
  );
}

function aboutLearning({ learning }) {
  if (!learning || learning.problem) return "";
  const { state, photos: images, next_round_at } = learning;
  if (state === "learning") return `The learner is training on ${number(images)} images.`;
  if (!next_round_at) return "The learner is starting.";
  return `The learner has ${number(images)} images, and next trains at ${number(next_round_at)}.`;
}

// `unready` is why the readiness check failed, if it did.
export function verdict(model, periods, unready) {
  const { steering, shadow, learning } = model;
  const found = [
    unready && finding("problem", "The server is not ready.", `Its health check says: ${unready}`),
    model.step_seconds > LONGEST_STEP_SECONDS &&
      finding(
        "warning",
        "The model may be frozen.",
        `One batch has been running for ${number(model.step_seconds)} seconds.`,
      ),
    shadow &&
      finding(
        "whatif",
        "Shadow mode: every answer is the full model's.",
        "A what-if figure is what the exits would do without --shadow.",
      ),
    ...changes(model, periods),
    ...budget(model),
    ...(hasExits(model) ? speed(model, periods) : []),
    learning?.problem && finding("warning", "Learning is held up.", `${learning.problem}.`),
    ...ownThresholds(model, periods),
    missingEvidence(model),
  ].filter(Boolean);
  if (!found.length) {
    const how = steering ? "within the error budget" : "within the bound, at fixed thresholds";
    found.push(finding("ok", `Changed ${changing(model)} are ${how}.`));
  }
  const details = [...found.map(({ detail }) => detail), aboutChanges(model), aboutLearning(model)];
  return {
    state: STATES.find((name) => found.some(({ state }) => state === name)),
    headline: found.map(({ headline }) => headline).join(" "),
    details: details.filter(Boolean),
  };
}
