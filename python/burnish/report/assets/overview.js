// Which runs these are, how they evaluated, and how their options differ.

// The metrics in the table of evaluations, each with the sign of an improvement.
const SCORES = new Map([
  ["reward", 1],
  ["loss", -1],
  ["auc", 1],
  ["logloss", -1],
  ["accuracy", 1],
  ["rewards/accuracies", 1],
  ["mean_token_accuracy", 1],
]);

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toPrecision(3))} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function runCard(run) {
  const metric = leadingMetric(run);
  const values = curveOf(run, metric)?.values ?? [];
  const result = values.length ? `${TITLES.get(metric)} ${shown(values[0])} → ${shown(values.at(-1))}` : "";
  const state = run.seconds == null ? "not finished" : `finished in ${duration(run.seconds)}`;
  const facts = [run.options.trainer, run.options.model, `${run.step} steps`, state].filter(Boolean);
  return element(
    "article",
    { className: "run" },
    element("h3", {}, badge(run)),
    element("p", { className: "result", title: "At the first and the last logged step" }, result),
    note(facts.join(" · ")),
  );
}

const showRuns = (runs) => byId("runs").append(...runs.map(runCard));

function evaluationRow(metric, { dataset, curve: { steps, values } }) {
  const merit = (at) => (values[at] == null ? -Infinity : SCORES.get(metric) * values[at]);
  const best = values.reduce((chosen, _, at) => (merit(at) > merit(chosen) ? at : chosen), 0);
  const cell = (at) => element("span", {}, shown(values[at]), " ", note(`step\u00a0${steps[at]}`, "small"));
  return [TITLES.get(metric) + (dataset && ` on ${dataset}`), cell(0), cell(best), cell(steps.length - 1)];
}

function showEvaluations(runs) {
  const section = byId("evaluation");
  for (const run of runs) {
    // An RL loss does not measure how good the model is.
    const metrics = [...SCORES.keys()].filter((name) => name !== "loss" || leadingMetric(run) === "loss");
    const rows = metrics.flatMap((name) => evaluationsOf(run, name).map((each) => evaluationRow(name, each)));
    if (rows.length) section.append(table([runs.length > 1 ? badge(run) : "", "First", "Best", "Last"], rows));
  }
  if (section.children.length === 1) {
    section.append(note("None was logged. Give the trainer an eval_dataset."));
    section.parentNode.classList.add("unevaluated");
  }
}

function showOptions(runs) {
  const known = runs.filter((run) => Object.keys(run.options).length);
  const rows = distinct(known.flatMap((run) => Object.keys(run.options))).map((name) => [
    name,
    ...known.map((run) => run.options[name] ?? "unset"),
  ]);
  const listed = (some) => table(["Option", ...known.map(badge)], some);
  const section = byId("options");
  if (known.length > 1) {
    const differing = rows.filter(([, ...values]) => distinct(values).length > 1);
    section.append(element("h2", {}, "Options that differ"), differing.length ? listed(differing) : note("None."));
  }
  byId("settings").hidden = !known.length;
  byId("settings").append(listed(rows));
  for (const run of runs.filter((each) => !known.includes(each))) {
    section.append(note(`${run.name} has no record of its options.`));
  }
}
