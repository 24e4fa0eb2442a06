// Two panes of completions, which start at the first step and the last.

function choose(select, labels, chosen) {
  select.replaceChildren(...labels.map((label) => element("option", {}, label)));
  select.selectedIndex = chosen;
}

function isWanted(prompt, { segments, reward }) {
  const [lowest, highest] = [byId("lowest").valueAsNumber, byId("highest").valueAsNumber];
  if (reward == null ? !isNaN(lowest) || !isNaN(highest) : reward < lowest || reward > highest) return false;
  const words = byId("search").value.toLowerCase();
  return [prompt, segments.map(([text]) => text).join("")].some((each) => each.toLowerCase().includes(words));
}

// Those with no reward come last.
function ordered(items) {
  const sign = Number(byId("order").value);
  const key = ({ reward }) => (reward == null ? Number.MAX_VALUE : sign * reward);
  return sign ? items.toSorted((left, right) => key(left) - key(right)) : items;
}

const meanReward = (completions) => mean(completions.map(({ reward }) => reward));

const segment = ([text, isSampled]) =>
  isSampled ? text : element("span", { className: "inserted", title: "Inserted, not sampled" }, text);

function completionCard({ segments, reward, advantage, details }) {
  const verdict = advantage > 0 ? "better" : advantage < 0 ? "worse" : "";
  const words = segments.filter(([text]) => text).map(segment);
  const facts = [["advantage", shown(advantage)], ...details].map((pair) => element("span", {}, pair.join(" ")));
  return element(
    "div",
    { className: "completion" },
    element("div", { className: `reward ${verdict}`, title: "Reward" }, shown(reward)),
    element("div", { className: segments.length > 1 ? "words episode" : "words" }, ...words),
    element("div", { className: "details" }, ...facts),
  );
}

function groupCard({ number, reward, prompt, completions }) {
  return element(
    "article",
    { className: "group" },
    note(`Group ${number}, mean reward ${shown(reward)}`),
    element("div", { className: "prompt" }, prompt),
    ...ordered(completions).map(completionCard),
  );
}

// `chosen` is the number of one group, or 0 for all.
function wantedGroups(rollout, chosen) {
  const groups = rollout.groups.map(({ prompt, completions }, at) => ({
    number: at + 1,
    reward: meanReward(completions),
    prompt,
    completions: completions.filter((completion) => isWanted(prompt, completion)),
  }));
  return ordered(groups.filter(({ number, completions }) => completions.length && [0, number].includes(chosen)));
}

function summary(run, rollout, groups) {
  const all = rollout.groups.flatMap(({ completions }) => completions);
  const count = sum(groups.map(({ completions }) => completions.length));
  const sentences = [`${count} of ${all.length} completions, whose mean reward is ${shown(meanReward(all))}.`];
  if (rollout.groups.length < rollout.logged_groups) {
    sentences.push(`The page holds ${rollout.groups.length} of this step's ${rollout.logged_groups} groups.`);
  }
  if (run.rollouts.length < run.logged_rollouts) {
    sentences.push(`The page holds ${run.rollouts.length} of the ${run.logged_rollouts} logged steps.`);
  }
  return sentences.join(" ");
}

function pane(runs, isLate) {
  const [runChoice, stepChoice, groupChoice] = ["run", "step", "group"].map((name) => element("select", { name }));
  const [caption, list] = [note(""), element("div", { className: "groups" })];
  const run = () => runs[runChoice.selectedIndex];
  const rollout = () => run().rollouts[stepChoice.selectedIndex];

  function showGroups() {
    const groups = wantedGroups(rollout(), groupChoice.selectedIndex);
    caption.textContent = summary(run(), rollout(), groups);
    list.replaceChildren(...groups.map(groupCard));
    list.scrollTop = 0;
  }
  function showStep() {
    choose(groupChoice, ["all", ...rollout().groups.map((_, at) => String(at + 1))], 0);
    showGroups();
  }
  function showRun() {
    const { rollouts } = run();
    const labels = rollouts.map(({ step, split }) => (split === "train" ? String(step) : `${step}, ${split}`));
    const trained = rollouts[isLate ? "findLastIndex" : "findIndex"](({ split }) => split === "train");
    choose(stepChoice, labels, Math.max(trained, 0));
    showStep();
  }

  runChoice.addEventListener("change", showRun);
  stepChoice.addEventListener("change", showStep);
  groupChoice.addEventListener("change", showGroups);
  for (const id of ["order", "lowest", "highest", "search"]) byId(id).addEventListener("input", showGroups);
  choose(runChoice, runs.map(({ name }) => name), 0);
  showRun();
  const controls = [
    element("label", { hidden: runs.length === 1 }, "Run ", runChoice),
    element("label", {}, "Step ", stepChoice),
    element("label", {}, "Group ", groupChoice),
  ];
  return element("div", { className: "pane" }, element("header", {}, ...controls), caption, list);
}

function showCompletions(runs) {
  const section = byId("completions");
  const sampled = runs.filter((run) => run.rollouts.length);
  if (sampled.length) {
    const groups = sampled.flatMap((run) => run.rollouts.flatMap((rollout) => rollout.groups));
    const hasInserted = ({ segments }) => segments.some(([, isSampled]) => !isSampled);
    byId("legend").hidden = !groups.some(({ completions }) => completions.some(hasInserted));
    section.querySelector(".panes").append(pane(sampled, false), pane(sampled, true));
  } else {
    section.replaceChildren(element("h2", {}, "Completions"), note("None were logged. Set log_completions."));
    section.hidden = !runs.some((run) => curveOf(run, "reward"));
  }
}
