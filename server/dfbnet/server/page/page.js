import { access, ask, curlLine } from "./api.js";
import { add, follow, refresh } from "./tiles.js";
import { copyOf, find, write } from "./dom.js";
import { showStale, showTraffic } from "./traffic.js";

const POLL_MS = 1500;
// A server that is silent for this long is shown as frozen, while the page goes on waiting.
const FROZEN_MS = 3000;
const DOWN = "The server is down or frozen.";

// Until a threshold is moved, the sliders follow the server's live thresholds.
const state = { name: "", model: null, thresholds: [], moved: false };

function aboutSliders({ model, moved }) {
  const { main_only, shadow, steering, audit, certificate } = model;
  if (main_only) return "With --main-only, thresholds have no effect.";
  if (shadow) return "In shadow mode, they change only the images that you drop here.";
  if (!moved) return `These are the server's ${steering ? "live" : "fixed"} thresholds.`;
  if (!(steering || audit || certificate)) return "These are your own thresholds.";
  return "Your own thresholds are outside the bound: a request that sends them is never audited.";
}

function showSliders() {
  const { model, thresholds, moved } = state;
  [...find("#sliders").children].forEach((slider, index) => {
    for (const input of slider.querySelectorAll("input")) {
      if (input !== document.activeElement) {
        Object.assign(input, { value: thresholds[index], ariaInvalid: false });
      }
      input.disabled = model.main_only;
    }
  });
  write(find("#whose"), aboutSliders(state));
  find("#whose").classList.toggle("own", moved);
  // Live thresholds that were copied into a request would be outside the bound.
  const sends = !model.shadow && (moved || !model.steering);
  write(find("#curl"), curlLine(model, sends ? thresholds : null));
}

function showThresholds() {
  showSliders();
  refresh(state);
}

function slider(index) {
  const element = copyOf("#slider");
  find("span", element).textContent = `Exit ${index + 1}`;
  find("[type=range]", element).ariaLabel = `Threshold of exit ${index + 1}`;
  find("[type=number]", element).ariaLabel = `Type the value for exit ${index + 1}`;
  element.oninput = ({ target }) => {
    // The step is for the arrow keys. Any value between two steps may be typed.
    target.ariaInvalid = !(target.valueAsNumber >= 0 && target.valueAsNumber <= 1);
    if (target.ariaInvalid === "true") return;
    state.thresholds[index] = target.valueAsNumber;
    state.moved = true;
    showThresholds();
  };
  return element;
}

function resetThresholds() {
  Object.assign(state, { thresholds: [...state.model.thresholds], moved: false });
  showThresholds();
}

function showModel(model) {
  const old = state.model;
  const { name, version, backend, device, precision, models, exits } = (state.model = model);
  find("#about").textContent = `${name} ${version}: ${backend} on ${device}, ${precision}`;
  if (`${models}` !== `${old?.models}`) {
    find("#models").replaceChildren(...models.map((n) => new Option(n, n, false, n === name)));
    find("#models").hidden = models.length < 2;
  }
  const isAnother = name !== old?.name || exits !== old.exits;
  if (isAnother) find("#sliders").replaceChildren(...model.thresholds.map((_, n) => slider(n)));
  if (isAnother) return resetThresholds();
  if (!state.moved) state.thresholds = [...model.thresholds];
  showSliders();
  if (version !== old.version || !model.shadow !== !old.shadow) refresh(state);
  else follow(state);
}

// A word processor or a chat puts in curly quotes, dashes and spaces that cannot be seen.
function wrongKey() {
  const hint = " It has a character outside ASCII, such as a curly quote.";
  return `Wrong key.${/[^ -~]/.test(access.key) ? hint : ""}`;
}

async function poll() {
  const { name } = state;
  const frozen = setTimeout(() => {
    write(find("#problem"), "The server does not answer. (still waiting…)");
    showStale("problem", DOWN);
  }, FROZEN_MS);
  try {
    const query = name ? `?${new URLSearchParams({ model: name })}` : "";
    // A server whose back end has failed still gives its figures.
    const [model, history, unready] = await Promise.all([
      ask(`model${query}`),
      ask(`history${query}`),
      ask("health/ready").then(() => "", ({ message }) => message),
    ]);
    find("#problem").textContent = "";
    find("#key").hidden = true;
    find("main").hidden = false;
    if (name !== state.name) return;
    showModel(model);
    showTraffic(model, history, unready);
  } catch ({ status, message }) {
    if (status === 401) find("#key").hidden = false;
    // A reload may have taken the model away.
    if (status === 404) state.name = "";
    const problem = status !== 401 ? `${message} (trying again…)` : access.key && wrongKey();
    write(find("#problem"), problem);
    showStale("problem", status === 0 ? DOWN : "The server's figures cannot be read.");
  } finally {
    clearTimeout(frozen);
  }
}

async function keepPolling() {
  const awaitsKey = !find("#key").hidden && !access.key;
  // A hidden tab asks nothing, and must not show an old verdict when it comes back.
  if (document.hidden) showStale("unchecked", "The page was paused while it was hidden.");
  else if (!awaitsKey) await poll();
  setTimeout(keepPolling, POLL_MS);
}

find("#drop input").onchange = ({ target }) => {
  add(state, target.files);
  target.value = "";
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  if (state.model) add(state, event.dataTransfer.files);
};
find("#reset").onclick = resetThresholds;
find("#copy").onclick = () => {
  getSelection().selectAllChildren(find("#curl"));
  // The clipboard's own interface exists only over HTTPS and on localhost.
  document.execCommand("copy");
};
find("#models").onchange = ({ target }) => {
  state.name = target.value;
  poll();
};
find("#key").onsubmit = (event) => {
  event.preventDefault();
  access.key = find("#key input").value.trim();
  poll();
};
keepPolling();
