// A card for each dropped image, with the path that it takes.

import { classify } from "./api.js";
import { copyOf, find, listed, percent, row, write } from "./dom.js";

// A time is the least of this many, since any one may have waited for something else.
const ROUNDS = 5;
// After these, an image is sent again, with a pause that doubles each time.
const TRANSIENT = [0, 401, 408, 429, 502, 503, 504];
const FIRST_PAUSE_MS = 500;
// Live thresholds move with every answer. A card is sent again once one has moved by this much.
const DRIFT = 0.01;

const cards = new Set();
let refreshing = false;
// The first card of the latest drop, until it has been answered.
let awaited = null;

// A copy, which outlasts the file. It has no type, as the one guessed from a name may be JSON's.
async function read(file) {
  try {
    return new Blob([await file.arrayBuffer()]);
  } catch {
    throw new Error("It cannot be read. If it is a folder, drop the images that are in it.");
  }
}

// What each exit says and how long it takes, for which the image is sent to each in turn.
async function opinions(model, image) {
  const found = [];
  for (let round = 0; round < ROUNDS; round++) {
    for (let exit = 0; exit < (model.main_only ? 1 : model.exits); exit++) {
      const forcing = model.thresholds.map((_, index) => Number(index < exit));
      const answer = await classify(model, image, forcing);
      if (!(found[exit]?.ms < answer.ms)) found[exit] = answer;
    }
  }
  return found;
}

// The decision in words, with each probability if `format` is given.
function decision({ task }, { label, confidence, tags = [] }, format = () => "") {
  const raised = tags.map((tag) => tag.label + format(tag.probability)).join(", ");
  if (task.kind === "multi-label") return raised || "no tags";
  return label + format(confidence) + (raised && ` ⚑ ${raised}`);
}

function aboutThresholds({ model, thresholds, moved }) {
  if (model.main_only) return "";
  const at = model.shadow ? "What-if, at" : "At";
  const time = new Date().toLocaleTimeString();
  if (!moved) return `${at} the server's thresholds of ${time}: ${listed(thresholds)}`;
  const outside = model.steering || model.certificate ? ", outside the bound" : "";
  return `${at} your own thresholds${outside}: ${listed(thresholds)}`;
}

function show({ element, exits }, model, answer) {
  const withShare = (share) => ` ${percent(share)}`;
  const step = (name, opinion, answered) =>
    row(answered ? `✓ ${name} answered` : name, decision(model, opinion, withShare), {
      className: answered ? "answered" : "",
    });
  const path = (model.main_only ? [] : exits).map((opinion, index) =>
    index < answer.exit
      ? step(`exit ${index + 1}`, opinion, index + 1 === answer.exit && !answer.fused)
      : row(`exit ${index + 1}`, "not run", { className: "skipped" }),
  );
  if (answer.fused || model.main_only) {
    path.push(step(answer.fused ? "fusion" : "full model", answer, true));
  }
  const top = answer.top.map(({ label, probability }) =>
    row(label, percent(probability), { share: probability }),
  );
  const [own, whole] = [exits[answer.exit - 1] ?? exits[0], exits.at(-1)];
  const others = model.main_only ? "" : `; ${whole.ms.toFixed(2)} ms through every exit`;
  write(find(".label", element), decision(model, answer));
  find(".time", element).textContent = `${own.ms.toFixed(2)} ms${others} (best of ${ROUNDS})`;
  find(".path", element).replaceChildren(...path);
  find(".top", element).replaceChildren(...top);
}

async function update(card, { model, thresholds: [...thresholds], moved }) {
  const { element } = card;
  let problem = "";
  try {
    card.image ??= await read(card.file);
    const identity = `${model.name} ${model.version} ${model.main_only}`;
    if (card.identity !== identity) {
      card.exits = await opinions(model, card.image);
      card.identity = identity;
    }
    show(card, model, await classify(model, card.image, thresholds));
    write(find(".used", element), aboutThresholds({ model, thresholds, moved }));
    card.used = thresholds;
  } catch ({ status, message }) {
    problem = message;
    if (TRANSIENT.includes(status)) {
      // The card stays as it was, greyed, and the others go first.
      problem += " (trying again…)";
      card.stale = true;
      card.due = performance.now() + FIRST_PAUSE_MS * 2 ** card.failures++;
    } else {
      const parts = [".label", ".time", ".path", ".used", ".top"];
      for (const part of parts) find(part, element).replaceChildren();
      card.used = null;
    }
  }
  write(find(".problem", element), problem);
  element.ariaBusy = card.stale;
}

function reveal({ element }) {
  element.scrollIntoView({ block: "nearest" });
}

// One request at a time, so that the times are not those of a queue of our own making.
async function catchUp(state) {
  if (refreshing) return;
  refreshing = true;
  const now = performance.now();
  for (let card; (card = [...cards].find(({ stale, due }) => stale && due < now)); ) {
    card.stale = false;
    await update(card, state);
    if (card === awaited) {
      // Again, since its answer has made it taller.
      reveal(card);
      awaited = null;
    }
  }
  refreshing = false;
}

export function refresh(state, stale = cards) {
  for (const card of stale) {
    Object.assign(card, { stale: true, due: 0, failures: 0 });
    card.element.ariaBusy = true;
  }
  catchUp(state);
}

// An exit that has just closed counts as moved, however near to 1 its threshold was.
export function follow(state) {
  const hasMoved = (then, index) => {
    const now = state.thresholds[index];
    return Math.abs(now - then) > DRIFT || (now === 1) !== (then === 1);
  };
  refresh(state, [...cards].filter(({ stale, used }) => !stale && used?.some(hasMoved)));
}

export function add(state, files) {
  const added = [...files].map((file) => {
    const card = { file, element: copyOf("#card") };
    const picture = (find("img", card.element).src = URL.createObjectURL(file));
    find(".file", card.element).textContent = file.name;
    find(".remove", card.element).onclick = () => {
      cards.delete(card);
      card.element.remove();
      URL.revokeObjectURL(picture);
    };
    cards.add(card);
    return card;
  });
  find("#cards").prepend(...added.map(({ element }) => element));
  if (added.length) reveal((awaited = added[0]));
  refresh(state, added);
}
