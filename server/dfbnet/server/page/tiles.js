// A tile for each dropped image, with the path that it takes.

import { classify } from "./api.js";
import { copyOf, find, listed, percent, row, write } from "./dom.js";

// A time is the best of this many requests, since any one may have been queued.
const ROUNDS = 5;
// After these statuses, an image is sent again, with a pause that doubles each time.
const TRANSIENT = [0, 401, 408, 429, 502, 503, 504];
const FIRST_PAUSE_MS = 500;
// Live thresholds move with every answer. A tile is sent again once one has moved by this much.
const DRIFT = 0.01;

const tiles = new Set();
let refreshing = false;
// The first tile of the latest drop, until it has been answered.
let newest = null;

// A copy, which outlasts the file. It has no type, as the one guessed from a name may be JSON's.
async function read(file) {
  try {
    return new Blob([await file.arrayBuffer()]);
  } catch {
    throw new Error("The file cannot be read. If it is a folder, drop the images that are in it.");
  }
}

// Each exit's answer and time. Thresholds force the image to each exit in turn.
async function exitAnswers(model, image) {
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
function decision({ task }, { label, confidence, accepted, band, tags = [] }, format = () => "") {
  if (task.kind === "raw") return label;
  const raised = tags.map((tag) => tag.label + format(tag.probability)).join(", ");
  if (task.kind === "multi-label") return raised || "no tags";
  const side = band ? `above ${task.accept_above[band - 1]}` : `${accepted ? "" : "not "}accepted`;
  const cut = task.accept_above ? `, ${side}` : "";
  return label + format(confidence) + cut + (raised && ` ⚑ ${raised}`);
}

// The likeliest classes or, for a filter, the model's outputs.
function details({ task }, { top, outputs }) {
  if (task.kind !== "raw") {
    return top.map(({ label, probability: share }) => row(label, percent(share), { share }));
  }
  if (!outputs) return [row("outputs", "none, as it left early", { className: "skipped" })];
  return Object.entries(outputs).map(([name, value]) =>
    row(name, Array.isArray(value) ? `${value.length} numbers` : `${+value.toPrecision(4)}`),
  );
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
  const step = (name, exitAnswer, answered) =>
    row(answered ? `✓ ${name} answered` : name, decision(model, exitAnswer, withShare), {
      className: answered ? "answered" : "",
    });
  const path = (model.main_only ? [] : exits).map((exitAnswer, index) =>
    index < answer.exit
      ? step(`exit ${index + 1}`, exitAnswer, index + 1 === answer.exit && !answer.fused)
      : row(`exit ${index + 1}`, "not run", { className: "skipped" }),
  );
  if (answer.fused || model.main_only) {
    path.push(step(answer.fused ? "fusion" : "full model", answer, true));
  }
  const [own, whole] = [exits[answer.exit - 1] ?? exits[0], exits.at(-1)];
  const others = model.main_only ? "" : `; ${whole.ms.toFixed(2)} ms through every exit`;
  write(find(".label", element), decision(model, answer));
  find(".time", element).textContent = `${own.ms.toFixed(2)} ms${others} (best of ${ROUNDS})`;
  find(".path", element).replaceChildren(...path);
  find(".top", element).replaceChildren(...details(model, answer));
}

async function update(tile, { model, thresholds: [...thresholds], moved }) {
  const { element } = tile;
  let problem = "";
  try {
    tile.image ??= await read(tile.file);
    const identity = `${model.name} ${model.version} ${model.main_only}`;
    if (tile.identity !== identity) {
      tile.exits = await exitAnswers(model, tile.image);
      tile.identity = identity;
    }
    show(tile, model, await classify(model, tile.image, thresholds));
    write(find(".used", element), aboutThresholds({ model, thresholds, moved }));
    tile.used = thresholds;
  } catch ({ status, message }) {
    problem = message;
    if (TRANSIENT.includes(status)) {
      // The tile stays as it was, greyed, and the others go first.
      problem += " (trying again…)";
      tile.stale = true;
      tile.due = performance.now() + FIRST_PAUSE_MS * 2 ** tile.failures++;
    } else {
      const parts = [".label", ".time", ".path", ".used", ".top"];
      for (const part of parts) find(part, element).replaceChildren();
      tile.used = null;
    }
  }
  write(find(".problem", element), problem);
  element.ariaBusy = tile.stale;
}

function reveal({ element }) {
  element.scrollIntoView({ block: "nearest" });
}

// One request at a time, so that the times are not those of a queue of our own making.
async function catchUp(state) {
  if (refreshing) return;
  refreshing = true;
  const now = performance.now();
  for (let tile; (tile = [...tiles].find(({ stale, due }) => stale && due < now)); ) {
    tile.stale = false;
    await update(tile, state);
    if (tile === newest) {
      // Again, since its answer has made it taller.
      reveal(tile);
      newest = null;
    }
  }
  refreshing = false;
}

export function refresh(state, stale = tiles) {
  for (const tile of stale) {
    Object.assign(tile, { stale: true, due: 0, failures: 0 });
    tile.element.ariaBusy = true;
  }
  catchUp(state);
}

// An exit that has just closed counts as moved, however near to 1 its threshold was.
export function follow(state) {
  const hasMoved = (then, index) => {
    const now = state.thresholds[index];
    return Math.abs(now - then) > DRIFT || (now === 1) !== (then === 1);
  };
  refresh(state, [...tiles].filter(({ stale, used }) => !stale && used?.some(hasMoved)));
}

export function add(state, files) {
  const added = [...files].map((file) => {
    const tile = { file, element: copyOf("#tile") };
    const picture = (find("img", tile.element).src = URL.createObjectURL(file));
    find(".file", tile.element).textContent = file.name;
    find(".remove", tile.element).onclick = () => {
      tiles.delete(tile);
      tile.element.remove();
      URL.revokeObjectURL(picture);
    };
    tiles.add(tile);
    return tile;
  });
  find("#tiles").prepend(...added.map(({ element }) => element));
  if (added.length) reveal((newest = added[0]));
  refresh(state, added);
}
