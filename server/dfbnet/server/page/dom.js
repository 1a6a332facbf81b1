// Labels and file names reach the page only through textContent, so they stay text.

export const find = (selector, within = document) => within.querySelector(selector);
export const copyOf = (template) => find(template).content.firstElementChild.cloneNode(true);
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const number = (value) => Math.round(value).toLocaleString();
export const listed = (thresholds) => thresholds.map((value) => +value.toFixed(4)).join(", ");

// Writing the same text again would undo a selection, and make a screen reader repeat it.
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function row(name, value, { className = "", share = 0 } = {}) {
  const item = copyOf("#row");
  item.className = className;
  find("span", item).textContent = name;
  find("b", item).textContent = value;
  find("meter", item).value = share;
  return item;
}
