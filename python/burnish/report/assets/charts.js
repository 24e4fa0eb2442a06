// The curves of metrics.

// The metrics that get a chart without being asked for, in order.
const TITLES = new Map([
  ["reward", "Reward"],
  ["loss", "Loss"],
  ["auc", "AUC"],
  ["logloss", "Log loss"],
  ["accuracy", "Accuracy"],
  ["rewards/accuracies", "Preference accuracy"],
  ["mean_token_accuracy", "Token accuracy"],
  ["margin", "Margin"],
  ["rewards/margins", "Reward margin"],
  ["kl", "KL"],
  ["entropy", "Entropy"],
  ["completions/mean_length", "Completion length"],
  ["tools/turns", "Turns per episode"],
  ["tools/call_frequency", "Tool calls"],
  ["tools/failure_frequency", "Failed tool calls"],
  ["tools/wait_time", "Seconds waiting for tools"],
  ["grad_norm", "Gradient norm"],
]);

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
  const trained = curveOf(run, metric);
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
  for (const { dataset, curve } of evaluationsOf(run, metric)) {
    const marker = { color: run.colour, symbol: "diamond", size: 9, line: { color: "white", width: 1 } };
    const style = { mode: "lines+markers", marker, line: { color: run.colour, width: 1, dash: "dot" } };
    traces.push(trace(curve, `${run.name}, evaluation${dataset && ` on ${dataset}`}`, style));
  }
  return traces;
}

// The name of each metric that a run logged, in training or in an evaluation.
function metricsOf(run) {
  const prefixes = evaluationSets(run).map(evaluationPrefix).toSorted((left, right) => right.length - left.length);
  return Object.keys(run.curves).map((name) => name.slice(prefixes.find((each) => name.startsWith(each))?.length));
}

function showCurves(runs) {
  const metrics = distinct(runs.flatMap(metricsOf));
  const redraws = [];
  const chart = (parent, names) => {
    const plots = names.map((name) => {
      const title = TITLES.get(name) ?? name;
      return figure(parent, title, title.toLowerCase() === name.toLowerCase() ? "" : name);
    });
    const redraw = () => names.forEach((name, at) => draw(plots[at], runs.flatMap((run) => tracesOf(run, name))));
    redraws.push(redraw);
    redraw();
  };
  const titled = [...TITLES.keys()].filter((name) => metrics.includes(name));
  const leading = titled.filter((name) => name === "auc" || runs.some((run) => leadingMetric(run) === name));
  const headlines = titled.filter((name) => !leading.includes(name));
  byId("curves").hidden = !headlines.length;
  chart(byId("leading"), leading);
  chart(byId("headlines"), headlines);
  if (!leading.length) byId("guide").textContent = "No step has been logged yet.";

  const others = metrics.filter((name) => !TITLES.has(name) && !/^(time|memory)\//.test(name)).sort();
  const drawer = byId("others");
  drawer.hidden = !others.length;
  whenOpened(drawer, () => chart(drawer.lastChild, others));
  byId("smoothing").addEventListener("change", () => redraws.forEach((redraw) => redraw()));
}
