// Labels and file names reach the page only through textContent, so they stay text.

const find = (selector, within = document) => within.querySelector(selector);
const copyOf = (template) => find(template).content.firstElementChild.cloneNode(true);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

const cards = [];
let model, thresholds, key;
let refreshing = false;

async function ask(path, body) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method: body ? "POST" : "GET", body, headers });
  if (response.status === 401) find("#key").hidden = false;
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  answer.ms = Number(/inference;dur=([\d.]+)/.exec(response.headers.get("Server-Timing"))?.[1]);
  return answer;
}

function classify(file, thresholds) {
  const query = new URLSearchParams({ model: model.name, thresholds, top_k: 3 });
  // As plain bytes: the type that the browser guesses from a name may be JSON's.
  return ask(`classify?${query}`, file.slice());
}

function row(name, value, className = "") {
  const item = copyOf("#row");
  item.className = className;
  find("span", item).textContent = name;
  find("b", item).textContent = value;
  return item;
}

// What each exit says, for which the image is sent to each in turn.
async function opinions(file) {
  const found = [];
  for (let exit = 0; exit < model.exits; exit++) {
    found.push(await classify(file, model.thresholds.map((_, index) => Number(index < exit))));
  }
  return found;
}

function show({ element, exits }, answer) {
  const path = exits.map(({ label, confidence }, index) => {
    if (index >= answer.exit) return row(`exit ${index + 1}`, "not run", "skipped");
    const answered = index + 1 === answer.exit && !answer.fused;
    return row(`exit ${index + 1}`, `${label} ${percent(confidence)}`, answered ? "answered" : "");
  });
  if (answer.fused || model.main_only) {
    const name = answer.fused ? "fused" : "main stream";
    path.push(row(name, `${answer.label} ${percent(answer.confidence)}`, "answered"));
  }
  const top = answer.top.map(({ label, probability }) => {
    const item = row(label, percent(probability));
    find("meter", item).value = probability;
    return item;
  });
  const whole = exits.length ? `; ${exits.at(-1).ms.toFixed(2)} ms through every exit` : "";
  find(".label", element).textContent = answer.label;
  find(".time", element).textContent = `${answer.ms.toFixed(2)} ms${whole}`;
  find(".path", element).replaceChildren(...path);
  find(".top", element).replaceChildren(...top);
}

async function update(card) {
  try {
    if (card.model !== model) {
      const asked = model;
      card.exits = model.main_only ? [] : await opinions(card.file);
      card.model = asked;
    }
    show(card, await classify(card.file, thresholds));
    card.element.className = "";
  } catch (error) {
    card.element.className = "failed";
    find(".label", card.element).textContent = error.message;
    for (const part of [".time", ".path", ".top"]) find(part, card.element).replaceChildren();
  }
}

// One request at a time, so that the times are not those of a queue of our own making.
async function refresh(stale = cards) {
  for (const card of stale) card.stale = true;
  if (refreshing) return;
  refreshing = true;
  for (let card; (card = cards.find((card) => card.stale)); ) {
    card.stale = false;
    await update(card);
  }
  refreshing = false;
}

function add(files) {
  if (!model) return;
  const added = [...files].map((file) => {
    const element = copyOf("#card");
    find(".file", element).textContent = file.name;
    find("img", element).src = URL.createObjectURL(file);
    return { file, element };
  });
  cards.unshift(...added);
  find("#cards").prepend(...added.map(({ element }) => element));
  refresh(added);
}

function resetThresholds() {
  thresholds = [...model.thresholds];
  const sliders = thresholds.map((value, index) => {
    const slider = copyOf("#slider");
    const [input, output] = [find("input", slider), find("output", slider)];
    find("span", slider).textContent = `Exit ${index + 1}`;
    input.ariaLabel = `Threshold of exit ${index + 1}`;
    input.value = output.value = value;
    input.disabled = model.main_only;
    input.oninput = () => {
      output.value = thresholds[index] = input.valueAsNumber;
      refresh();
    };
    return slider;
  });
  find("#sliders").replaceChildren(...sliders);
  refresh();
}

async function chooseModel(name) {
  try {
    model = await ask(name ? `model?${new URLSearchParams({ model: name })}` : "model");
  } catch (error) {
    find("#problem").textContent = find("#key").hidden ? error.message : key ? "Wrong key." : "";
    return;
  }
  const { backend, device, precision, models } = model;
  find("#about").textContent = `${model.name}: ${backend} on ${device}, ${precision}`;
  find("#models").replaceChildren(...models.map((n) => new Option(n, n, false, n === model.name)));
  find("#models").hidden = models.length < 2;
  find("#problem").textContent = "";
  find("#key").hidden = true;
  find("main").hidden = false;
  resetThresholds();
}

find("#drop input").onchange = ({ target }) => {
  add(target.files);
  target.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  add(event.dataTransfer.files);
};
find("#reset").onclick = resetThresholds;
find("#models").onchange = ({ target }) => chooseModel(target.value);
find("#key").onsubmit = (event) => {
  event.preventDefault();
  key = find("#key input").value;
  chooseModel();
};
chooseModel();
