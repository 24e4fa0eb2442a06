// Where each step's time and memory went.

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

function drawCosts(run) {
  const row = element("div", { className: "charts" });
  byId("costs").append(element("h3", {}, badge(run)), row);
  const layout = { showlegend: true, barmode: "stack", yaxis: { rangemode: "tozero" } };
  const usual = duration(mean(run.curves.step_time.values) ?? 0);
  draw(figure(row, "Seconds in a step", `${usual} on average`), timeTraces(run), layout);
  draw(figure(row, "Memory held", "GiB, after each phase"), memoryTraces(run), layout);
  if (Object.keys(run.memory_plan).length) drawPlan(figure(row, "Memory plan", "GiB"), run);
}

function showCosts(runs) {
  const timed = runs.filter((run) => curveOf(run, "step_time"));
  byId("costs").hidden = !timed.length;
  whenOpened(byId("costs"), () => timed.forEach(drawCosts));
}
