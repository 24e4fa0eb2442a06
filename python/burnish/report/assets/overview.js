// Which runs these are, and how their options differ.

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toPrecision(3))} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function showRuns(runs) {
  const metrics = ["reward", "loss"].filter((name) => runs.some((run) => curveOf(run, name)));
  const rows = runs.map((run) => [
    badge(run),
    run.options.trainer ?? "–",
    run.options.model ?? "–",
    String(run.step),
    run.seconds == null ? "not finished" : `finished in ${duration(run.seconds)}`,
    ...metrics.map((name) => shown(curveOf(run, name)?.values.at(-1))),
  ]);
  const heads = ["Run", "Trainer", "Model", "Steps", "State", ...metrics.map((name) => `Last ${name}`)];
  byId("runs").append(table(heads, rows));
}

function showOptions(runs) {
  const known = runs.filter((run) => Object.keys(run.options).length);
  const rows = distinct(known.flatMap((run) => Object.keys(run.options))).map((name) => [
    name,
    ...known.map((run) => run.options[name] ?? "unset"),
  ]);
  const listed = (some) => table(["Option", ...known.map(badge)], some);
  const section = byId("options");
  section.append(element("h2", {}, known.length > 1 ? "Options that differ" : "Options"));
  if (known.length > 1) {
    const differing = rows.filter(([, ...values]) => distinct(values).length > 1);
    section.append(differing.length ? listed(differing) : note("None."));
  }
  if (known.length) section.append(element("details", {}, element("summary", {}, "Every option"), listed(rows)));
  for (const run of runs.filter((each) => !known.includes(each))) {
    section.append(note(`${run.name} has no run.json, so its options are not known.`));
  }
}
