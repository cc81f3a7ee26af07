// Builds the page from nodes. Strings only ever become text nodes, so no row can inject markup.

export function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child !== undefined && child !== null && child !== false));
  return node;
}

export const muted = (text) => element("span", { class: "muted" }, text);
export const verdict = (good, text) => element("span", { class: good ? "good" : "bad" }, text);
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function bytes(number) {
  const unit = Math.min(4, Math.floor(Math.log2(Math.max(1, number)) / 10));
  return `${(number / 1024 ** unit).toFixed(unit ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

// Each column is [heading, cell of a row, whether it holds numbers].
export function grid(label, columns, rows) {
  const align = (numeric) => (numeric ? "number" : undefined);
  const headings = columns.map(([heading, , numeric]) => element("th", { scope: "col", class: align(numeric) }, heading));
  const cells = (row) => columns.map(([, cell, numeric]) => element("td", { class: align(numeric) }, cell(row)));
  const body = element("tbody", {}, rows.map((row) => element("tr", {}, cells(row))));
  const table = element("table", { "aria-label": label }, element("thead", {}, element("tr", {}, headings)), body);
  return element("div", { class: "scroll" }, table);
}

export const section = (title, ...children) => element("section", {}, element("h2", {}, title), children);

// Redraws only what has changed, so that a refresh keeps the reader's focus and selection.
export function show(parent, ...children) {
  const fresh = [...element("div", {}, ...children).childNodes];
  fresh.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}
