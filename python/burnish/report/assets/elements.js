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

// Evaluations on a named dataset are logged as eval_NAME_loss, and those on the only one as eval_loss.
const evaluationPrefix = (dataset) => (dataset ? `eval_${dataset}_` : "eval_");

function evaluationSets(run) {
  return distinct(["", ...Object.keys(run.curves).map((name) => name.match(/^eval_(.+)_runtime$/)?.[1] ?? "")]);
}

function evaluationsOf(run, metric) {
  const withCurve = (dataset) => ({ dataset, curve: curveOf(run, evaluationPrefix(dataset) + metric) });
  return evaluationSets(run).map(withCurve).filter(({ curve }) => curve);
}

const leadingMetric = (run) =>
  ["reward", "loss"].find((name) => curveOf(run, name) || evaluationsOf(run, name).length);

// Plotly cannot size a chart that is folded away.
const whenOpened = (drawer, fill) => drawer.addEventListener("toggle", fill, { once: true });
