// What every section builds with. Text enters the page only as text nodes, never as markup.

const COLOURS = ["#0b6fc2", "#e2711d", "#12936a", "#b8489b", "#7a5cd6", "#b58900", "#d1383d", "#4aa8c9"];

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const note = (text, tag = "p") => element(tag, { className: "note" }, text);

function table(heads, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const lines = [line("th", heads), ...rows.map((cells) => line("td", cells))];
  return element("div", { className: "table" }, element("table", {}, ...lines));
}

function badge(run) {
  const swatch = element("span", { className: "swatch", style: `background: ${run.colour}` });
  return element("span", {}, swatch, run.name);
}

const shown = (number) => (number == null ? "–" : String(Number(number.toPrecision(4))));
const sum = (numbers) => numbers.reduce((total, number) => total + (number ?? 0), 0);
const distinct = (items) => [...new Set(items)];

function mean(numbers) {
  const known = numbers.filter((number) => number != null);
  return known.length ? sum(known) / known.length : null;
}

// A metric may have any name, such as "constructor".
const curveOf = (run, name) => (Object.hasOwn(run.curves, name) ? run.curves[name] : undefined);
