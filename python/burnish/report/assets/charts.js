// The curves of metrics, and where each step's time and memory went.

const HEADLINES = new Map([
  ["reward", "Reward"],
  ["loss", "Loss"],
  ["kl", "KL"],
  ["entropy", "Entropy"],
  ["completions/mean_length", "Completion length"],
  ["grad_norm", "Gradient norm"],
]);
// What SFT, reward models and DPO have in place of a reward.
const OFFLINE_HEADLINES = new Map([
  ["mean_token_accuracy", "Token accuracy"],
  ["accuracy", "Accuracy"],
  ["margin", "Margin"],
  ["rewards/accuracies", "Preference accuracy"],
  ["rewards/margins", "Reward margin"],
]);
const PHASE_COLOURS = new Map([
  ["data", "#b58900"],
  ["generate", "#3d8fb0"],
  ["reward", "#d1695f"],
  ["score", "#9b7fd1"],
  ["train", "#58a06e"],
  ["optimize", "#e8a33d"],
  ["other", "#b4bac6"],
]);
// Bars are too thin to see, and slow to draw, beyond this.
const MOST_BARS = 150;

// Plotly reads tags and entities in a name.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function figure(parent, title, remark) {
  const plot = element("div", { className: "plot" });
  parent.append(element("figure", {}, element("figcaption", {}, title, note(remark, "span")), plot));
  return plot;
}

function draw(plot, traces, { xaxis, yaxis, ...more } = {}) {
  const axis = { gridcolor: "#eceef3", zeroline: false, automargin: true };
  const isShort = traces.every((trace) => trace.x.at(-1) - trace.x[0] < 8);
  const layout = {
    margin: { l: 8, r: 8, t: 8, b: 8 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#626b7d" },
    xaxis: { ...axis, dtick: isShort ? 1 : undefined, ...xaxis },
    yaxis: { ...axis, exponentformat: "e", hoverformat: ".4~g", ...yaxis },
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    showlegend: false,
    uirevision: "kept",
    ...more,
  };
  Plotly.react(plot, traces, layout, { responsive: true, displayModeBar: false });
}

// An exponential moving average, corrected for having started from nothing.
function smoothed(values, weight) {
  let [total, mass] = [0, 0];
  return values.map((value) => {
    if (value == null) return null;
    [total, mass] = [total * weight + value, mass * weight + 1];
    return total / mass;
  });
}

function tracesOf(run, metric) {
  const [trained, evaluated] = [curveOf(run, metric), curveOf(run, `eval_${metric}`)];
  const trace = (curve, name, style) => ({
    x: curve.steps,
    y: curve.values,
    name: plain(name),
    mode: curve.steps.length > 1 ? "lines" : "markers",
    line: { color: run.colour, width: 1.8 },
    marker: { color: run.colour },
    ...style,
  });
  const traces = [];
  const weight = Number(byId("smoothing").value);
  if (trained && weight) traces.push(trace(trained, run.name, { opacity: 0.2, hoverinfo: "skip" }));
  if (trained) traces.push(trace(trained, run.name, { y: smoothed(trained.values, weight) }));
  if (evaluated) {
    const marker = { color: run.colour, symbol: "diamond", size: 8, line: { color: "white", width: 1 } };
    traces.push(trace(evaluated, `${run.name}, evaluation`, { mode: "markers", marker }));
  }
  return traces;
}

function showCurves(runs) {
  const logged = distinct(runs.flatMap((run) => Object.keys(run.curves)));
  const metrics = distinct(logged.map((name) => name.replace(/^eval_/, "")));
  const titles = new Map([...HEADLINES, ...OFFLINE_HEADLINES]);
  const redraws = [];
  const chart = (parent, names) => {
    const plots = names.map((name) => {
      const title = titles.get(name) ?? name;
      return figure(parent, title, title.toLowerCase() === name.toLowerCase() ? "" : name);
    });
    const redraw = () => names.forEach((name, at) => draw(plots[at], runs.flatMap((run) => tracesOf(run, name))));
    redraws.push(redraw);
    redraw();
  };
  chart(byId("headlines"), [...titles.keys()].filter((name) => metrics.includes(name)));

  const unlogged = [...HEADLINES].filter(([name]) => !metrics.includes(name)).map(([, title]) => title);
  if (!metrics.length) byId("unlogged").append("No step has been logged yet.");
  else if (unlogged.length) byId("unlogged").append(`Not logged: ${unlogged.join(", ")}.`);

  const others = metrics.filter((name) => !titles.has(name) && !/^(time|memory)\//.test(name)).sort();
  const drawer = byId("others");
  drawer.hidden = !others.length;
  drawer.addEventListener("toggle", () => chart(drawer.lastChild, others), { once: true });
  byId("smoothing").addEventListener("change", () => redraws.forEach((redraw) => redraw()));
}

// The curves whose names start with the prefix, by the rest of the name, in the order of a step.
function phasesOf(run, prefix) {
  const names = Object.keys(run.curves).filter((name) => name.startsWith(prefix));
  const phases = distinct([...PHASE_COLOURS.keys(), ...names.map((name) => name.slice(prefix.length))]);
  return phases.map((phase) => [phase, curveOf(run, prefix + phase)]).filter(([, curve]) => curve);
}

const phaseColour = (phase, place) => PHASE_COLOURS.get(phase) ?? COLOURS[place % COLOURS.length];

function timeTraces(run) {
  const { steps, values } = run.curves.step_time;
  const phases = phasesOf(run, "time/").map(([phase, curve]) => {
    const byStep = new Map(curve.steps.map((step, at) => [step, curve.values[at]]));
    return [phase, steps.map((step) => byStep.get(step) ?? 0)];
  });
  const rest = values.map((whole, at) => Math.max(whole - sum(phases.map(([, seconds]) => seconds[at])), 0));
  const parts = [...phases, ["other", rest]];
  const total = sum(parts.map(([, seconds]) => sum(seconds)));
  return parts.map(([phase, seconds], place) => {
    const colour = phaseColour(phase, place);
    const area = { stackgroup: "step", mode: "none", fillcolor: colour };
    const name = `${plain(phase)} ${Math.round((100 * sum(seconds)) / total)}%`;
    const bars = { type: "bar", marker: { color: colour } };
    return { x: steps, y: seconds, name, ...(steps.length > MOST_BARS ? area : bars) };
  });
}

function memoryTraces(run) {
  return phasesOf(run, "memory/").map(([phase, { steps, values }], place) => ({
    x: steps,
    y: values,
    name: plain(phase),
    mode: steps.length > 1 ? "lines" : "markers",
    line: { color: phaseColour(phase, place), width: 1.8 },
  }));
}

function drawPlan(plot, run) {
  const x = Object.values(run.memory_plan).map((bytes) => bytes / 2 ** 30);
  const bars = { type: "bar", orientation: "h", x, y: Object.keys(run.memory_plan), text: x.map(shown) };
  draw(plot, [{ ...bars, marker: { color: run.colour }, textposition: "outside", cliponaxis: false }], {
    xaxis: { dtick: undefined, range: [0, 1.15 * Math.max(...x)] },
    yaxis: { autorange: "reversed", ticksuffix: " " },
    hovermode: false,
  });
}

function showCosts(runs) {
  const timed = runs.filter((run) => curveOf(run, "step_time"));
  byId("costs").hidden = !timed.length;
  for (const run of timed) {
    const row = element("div", { className: "charts" });
    byId("costs").append(element("h3", {}, badge(run)), row);
    const layout = { showlegend: true, barmode: "stack", yaxis: { rangemode: "tozero" } };
    const usual = duration(mean(run.curves.step_time.values) ?? 0);
    draw(figure(row, "Seconds in a step", `${usual} on average`), timeTraces(run), layout);
    draw(figure(row, "Memory held", "GiB, after each phase"), memoryTraces(run), layout);
    if (Object.keys(run.memory_plan).length) drawPlan(figure(row, "Memory plan", "GiB"), run);
  }
}
