// Labels and file names reach the page only through textContent, so they stay text.

export const find = (selector, within = document) => within.querySelector(selector);
export const copyOf = (template) => find(template).content.firstElementChild.cloneNode(true);
export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function row(name, value, { className = "", share = 0 } = {}) {
  const item = copyOf("#row");
  item.className = className;
  find("span", item).textContent = name;
  find("b", item).textContent = value;
  find("meter", item).value = share;
  return item;
}
