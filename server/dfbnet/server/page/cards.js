// A card for each dropped image, with the path that it takes.

import { classify } from "./api.js";
import { copyOf, find, percent, row } from "./dom.js";

// A time is the least of this many, since any one may have waited for something else.
const ROUNDS = 5;

const cards = new Set();
let refreshing = false;

// What each exit says and how long it takes, for which the image is sent to each in turn.
async function opinions(model, file) {
  const found = [];
  for (let round = 0; round < ROUNDS; round++) {
    for (let exit = 0; exit < (model.main_only ? 1 : model.exits); exit++) {
      const forcing = model.thresholds.map((_, index) => Number(index < exit));
      const answer = await classify(model, file, forcing);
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
    path.push(step(answer.fused ? "fusion" : "main stream", answer, true));
  }
  const top = answer.top.map(({ label, probability }) =>
    row(label, percent(probability), { share: probability }),
  );
  const [own, whole] = [exits[answer.exit - 1] ?? exits[0], exits.at(-1)];
  const others = model.main_only ? "" : `; ${whole.ms.toFixed(2)} ms through every exit`;
  find(".label", element).textContent = decision(model, answer);
  find(".time", element).textContent = `${own.ms.toFixed(2)} ms${others} (best of ${ROUNDS})`;
  find(".path", element).replaceChildren(...path);
  find(".top", element).replaceChildren(...top);
}

async function update(card, { model, thresholds }) {
  const { element, file } = card;
  try {
    const identity = `${model.name} ${model.version} ${model.main_only}`;
    if (card.identity !== identity) {
      card.exits = await opinions(model, file);
      card.identity = identity;
    }
    show(card, model, await classify(model, file, thresholds));
    element.className = "";
  } catch (error) {
    // It is not the image's fault, so the card stays as it was, greyed, until the next try.
    if ([0, 401, 503].includes(error.status)) return false;
    element.className = "failed";
    find(".label", element).textContent = error.message;
    for (const part of [".time", ".path", ".top"]) find(part, element).replaceChildren();
  }
  return true;
}

// One request at a time, so that the times are not those of a queue of our own making.
export async function catchUp(state) {
  if (refreshing) return;
  refreshing = true;
  for (let card; (card = [...cards].find(({ stale }) => stale)); ) {
    card.stale = false;
    if (!(await update(card, state))) {
      card.stale = true;
      break;
    }
    card.element.ariaBusy = card.stale;
  }
  refreshing = false;
}

export function refresh(state, stale = cards) {
  for (const card of stale) card.element.ariaBusy = card.stale = true;
  catchUp(state);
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
  refresh(state, added);
}
