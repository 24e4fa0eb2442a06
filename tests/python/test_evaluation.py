"""`burnish eval`: its completions against transformers', and its estimates against known values."""

import itertools
import json
import math
import random
import statistics
from pathlib import Path

import datasets
import peft
import pytest
import runs
import tiny
import torch
import yaml
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from burnish import BurnishError
from burnish.cli import main
from burnish.evaluation import EvalConfig, Evaluation, evaluate, gsm8k
from burnish.evaluation.estimates import compare, compare_losses, estimate, pass_at, weighted_estimate
from burnish.evaluation.results import PromptResult

RECIPE = Path(__file__).parents[2] / "recipes/gsm8k_grpo.yaml"
# Student's sleep data (Biometrika, 1908). The expected values below are SciPy 1.17's.
SECOND_DRUG = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
FIRST_DRUG = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]


def config(**options):
    return EvalConfig(**{"use_cpu": True, "bf16": False, "max_completion_length": 5} | options)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("values", "confidence", "low", "high"),
    [
        (SECOND_DRUG, 0.95, 0.8976775394, 3.7623224606),
        (SECOND_DRUG[:9], 0.8, 1.2398906605, 3.1823315617),
        (SECOND_DRUG[:2], 0.95, -5.6384126049, 8.3384126049),
        ([1] * 81 + [0] * 182, 0.95, 0.2552885199, 0.3662095770),
        ([0] * 20, 0.95, 0, 0.1611251581),
        ([0.5], 0.95, None, None),
    ],
)
def test_intervals_are_students_and_wilsons(values, confidence, low, high):
    found = estimate(values, confidence)
    assert (found.low, found.high) == pytest.approx((low, high), abs=1e-9)


def test_comparisons_are_the_paired_t_test_and_mcnemars():
    found = compare(SECOND_DRUG, FIRST_DRUG, 0.95)
    assert (found.mean, found.low, found.high) == pytest.approx((1.58, 0.7001142367, 2.4598857633))
    assert (found.better, found.worse, found.p_value) == (9, 0, pytest.approx(0.0028328902))
    found = compare([1] * 12 + [0] * 3 + [1] * 30, [0] * 12 + [1] * 3 + [1] * 30, 0.95)
    assert (found.mean, found.better, found.worse, found.p_value) == (0.2, 12, 3, 0.03515625)
    # Three equal gains are no proof, though they have no spread.
    assert compare([2.5] * 3, [2.0] * 3, 0.95).p_value == 0.25


@pytest.mark.parametrize("samples", [1, 4])
def test_intervals_cover_the_truth_as_often_as_they_say(samples):
    draw, covered = random.Random(samples), []
    for _ in range(600):
        # Prompts differ in difficulty, so a prompt's completions go together.
        chances = [draw.uniform(0.2, 0.8) for _ in range(40)]
        ours, theirs = (
            [statistics.fmean(draw.random() < chance - gap for _ in range(samples)) for chance in chances]
            for gap in (0, 0.1)
        )
        mean, change = estimate(ours, 0.9), compare(ours, theirs, 0.9)
        covered.append((mean.low <= 0.5 <= mean.high, change.low <= 0.1 <= change.high))
        mirrored = compare(theirs, ours, 0.9)
        assert (-mirrored.high, mirrored.p_value) == pytest.approx((change.low, change.p_value))
    assert [statistics.fmean(each) for each in zip(*covered, strict=True)] == pytest.approx(
        [0.9] * 2, abs=0.04
    )


def test_pass_at_k_is_the_share_of_all_draws_with_a_pass():
    for samples in range(1, 8):
        for passed, k in itertools.product(range(samples + 1), range(1, samples + 1)):
            draws = itertools.combinations([1] * passed + [0] * (samples - passed), k)
            assert pass_at(k, passed, samples) == pytest.approx(statistics.fmean(map(any, draws)))


def test_scores_weigh_functions_and_leave_out_what_has_no_reward():
    def side(*rewards):
        return [
            PromptResult("", ["", ""], [2, 4], [True, False], {"a": a, "b": b, "c": [nan] * 2})
            for a, b in rewards
        ]

    nan = math.nan
    ours = side(([1, 0], [0, 1]), ([1, nan], [nan, nan]), ([nan, nan], [nan, nan]))
    theirs = side(([0, 0], [0, 0]), ([nan, nan], [1, 1]), ([1, 1], [0, 0]))
    weights = {"a": 1, "b": 0.5, "c": 1}
    evaluation = Evaluation(config(num_generations=2), 1.0, weights, "ours", ours, "theirs", theirs)
    found = {
        name: each.model and (each.model.mean, each.model.prompts) for name, each in evaluation.scores.items()
    }
    assert (found["reward"], found["pass@1"], found["pass@2"]) == ((0.875, 2), (0.75, 2), (1, 1))
    assert (found["rewards/a/mean"], found["rewards/b/mean"], found["rewards/c/mean"]) == (
        (0.75, 2),
        (0.5, 1),
        None,
    )
    change = evaluation.scores["rewards/a/mean"].difference
    assert (change.mean, change.prompts) == (0.5, 1)
    assert all(part in str(evaluation) for part in ("weighted reward", " of 2", "no rewards", "50% cut off"))
    assert "NaN" not in evaluation.to_json_string()


@pytest.mark.parametrize("streams", [False, True])
def test_an_adapter_and_its_base_answer_as_in_transformers(streams, model_folder, tokenizer, tmp_path):
    runs.trained("SFT", model_folder(), tmp_path, {"learning_rate": 0.1}, peft_config=runs.LORA).save_model()
    rows = datasets.Dataset.from_list(runs.PROMPTS).to_iterable_dataset() if streams else runs.PROMPTS
    found = evaluate(tmp_path, rows, runs.even, config(per_device_eval_batch_size=3), baseline=model_folder())

    marks = []
    adapted = peft.PeftModel.from_pretrained(tiny.model(), tmp_path)
    for module, answers in ((adapted, found.answers), (tiny.model(), found.baseline_answers)):
        prompts = [tokenizer(row["prompt"], return_tensors="pt") for row in runs.PROMPTS]
        whole = [module.generate(**each, max_new_tokens=5, do_sample=False)[0] for each in prompts]
        ids = [
            tokens[each["input_ids"].shape[1] :].tolist() for tokens, each in zip(whole, prompts, strict=True)
        ]
        assert [each.completions[0] for each in answers] == tokenizer.batch_decode(
            ids, skip_special_tokens=True
        )
        marks.append(runs.even(ids))
    assert marks[0] != marks[1]
    score = found.scores["reward"]
    assert (score.model, score.baseline) == (estimate(marks[0], 0.95), estimate(marks[1], 0.95))
    assert score.difference == compare(*marks, 0.95)


def test_samples_follow_the_seed_and_no_two_prompts_share_their_noise(model_folder):
    def sampled(seed, **more):
        options = config(num_generations=4, per_device_eval_batch_size=8, seed=seed)
        return evaluate(model_folder(), runs.PROMPTS[:1] * 6, runs.even, options, **more)

    first = sampled(1, baseline=model_folder())
    assert first.answers == first.baseline_answers == sampled(1).answers != sampled(2).answers
    assert len({tuple(each.completions) for each in first.answers}) == 6
    assert first.scores["pass@4"].model.mean == statistics.fmean(
        any(each.rewards["even"]) for each in first.answers
    )
    assert (first.scores["reward"].difference.mean, first.scores["reward"].difference.p_value) == (0, 1)


def test_the_reward_is_that_of_a_trainers_evaluation(model_folder, classifier_folder, tokenizer, tmp_path):
    def verl_style(solution_str, ground_truth):
        return len(solution_str) * ground_truth

    rows = [{"prompt": [{"role": "user", "content": text}], "answer": len(text)} for text in tiny.SENTENCES]
    rewards = [classifier_folder(num_labels=2), verl_style]
    options = {
        "reward_weights": [3, 0.01],
        "reward_label": 1,
        "max_prompt_length": 12,
        "max_completion_length": 6,
    }
    options |= {"generation_kwargs": {"top_k": 1}, "num_generations": 2}
    theirs = runs.trainer("GRPO", model_folder(), tmp_path, options, reward_funcs=rewards, train_dataset=rows)
    found = evaluate(model_folder(), rows, rewards, config(**options))
    assert found.scores["reward"].model.mean == pytest.approx(theirs.evaluate(rows)["eval_reward"], 1e-5)


@pytest.fixture(scope="module")
def solver(model_folder, tmp_path_factory):
    """A model that marks its answer to one question, leaves it unmarked in one, and gets one wrong."""
    folder = tmp_path_factory.mktemp("solver")
    replies = {"Two and two?": "#### 4", "A dozen?": "It is 12", "Three squared?": "#### 6"}
    chats = [
        {
            "prompt": [{"role": "user", "content": gsm8k.PROMPT_FORMAT.format(question=question)}],
            "completion": [{"role": "assistant", "content": reply}],
        }
        for question, reply in replies.items()
    ]
    options = {"max_steps": 150, "logging_strategy": "no"}
    runs.trained("SFT", model_folder(), folder, options, train_dataset=chats).save_model()
    rows = [
        {"question": each, "answer": f"So.\n#### {n}"} for each, n in zip(replies, (4, 12, 9), strict=True)
    ]
    write_rows(folder / "test.jsonl", rows)
    return ["eval", "--model", str(folder), "--dataset_name", str(folder / "test.jsonl"), "--no_bf16"]


@pytest.mark.parametrize(
    ("flags", "reward"),
    [
        ([], 1 / 3),
        (["--reward_funcs", "gsm8k_lenient_reward"], 2 / 3),
        (["--config", str(RECIPE), "--num_generations", "1"], 1 / 3),
    ],
)
def test_gsm8k_has_strict_and_lenient_accuracy(flags, reward, solver, tmp_path, capsys):
    assert main([*solver, *flags, "--output_file", str(tmp_path / "new/scores.json")]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["strict", "accuracy", "0.333", "[0.061,", "0.792]"] in lines
    assert ["lenient", "accuracy", "0.667", "[0.208,", "0.939]"] in lines
    saved = json.loads((tmp_path / "new/scores.json").read_text())
    assert [each["completions"] for each in saved["answers"]["model"]] == [
        ["#### 4"],
        ["It is 12"],
        ["#### 6"],
    ]
    assert saved["scores"]["reward"]["model"]["mean"] == pytest.approx(reward)


def test_gsm8ks_prompt_is_the_recipes():
    assert yaml.safe_load(RECIPE.read_text())["dataset_prompt_format"] == gsm8k.PROMPT_FORMAT


def test_the_command_compares_two_models(solver, model_folder, capsys):
    assert main([*solver, "--baseline", model_folder(), "--max_new_tokens", "12"]) == 0
    shown = capsys.readouterr()
    lenient = next(line.split() for line in shown.out.splitlines() if line.startswith("lenient"))
    assert (lenient[2], lenient[5], lenient[8], lenient[11:]) == (
        "0.667",
        "0.000",
        "+0.667",
        ["2", "0", "0.5"],
    )
    assert shown.err.count("prompt 3/3") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "None"], "--model_name_or_path"),
        (["--dataset_name", "None"], "--dataset_name"),
        (["--reward_funcs", "None"], "Give a reward"),
        (["--reward_funcs", "None"], "These rows have the columns prompt"),
        (["--output_file", "rows.jsonl"], "it exists, and is not the output of"),
        (["--baseline", "./absent"], "'./absent' is neither a folder"),
        (["--pass_at", "1", "8"], "pass_at has 8"),
        (["--num_generations", "0"], "num_generations must be at least 1"),
        (["--confidence", "95"], "confidence must be between 0 and 1"),
        (["--top_p", "2"], "top_p"),
        (["--reward_weights", "1", "2"], "reward_weights has 2 items"),
        (["--reward_funcs", "accuracy_reward"], "needs `solution`"),
        (["--learning_rate", "1"], "'learning_rate' is not an option"),
        (["--config", "typo.yaml"], "'num_generation' is not an option of typo.yaml"),
        (["--output_file", "."], "it is a folder"),
    ],
)
def test_a_mistake_is_found_before_anything_is_scored(
    flags, message, model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("learning_rate: 1\nnum_generation: 2\n")
    words = [
        "eval",
        "--model",
        model_folder(),
        "--dataset_name",
        write_rows(tmp_path / "rows.jsonl", runs.PROMPTS),
    ]
    assert main([*words, "--reward_funcs", "think_format_reward", *flags]) == 2
    error = capsys.readouterr().err
    assert error.startswith("burnish: error: ") and message in error


def test_no_rows(model_folder):
    with pytest.raises(BurnishError, match="no rows"):
        evaluate(model_folder(), [], runs.even)


def said(text, role="user"):
    return [{"role": role, "content": text}]


def test_the_loss_is_transformers_before_and_after(model_folder, tokenizer, tmp_path, capsys):
    rows = [{"prompt": said("Well?"), "completion": said(text, "assistant")} for text in tiny.SENTENCES]
    folders = {"model": model_folder("qwen3_moe"), "baseline": model_folder("gemma2")}
    words = ["eval", "--model", folders["model"], "--baseline", folders["baseline"], "--use_cpu", "--no_bf16"]
    words += [
        "--dataset_name",
        write_rows(tmp_path / "rows.jsonl", rows),
        "--per_device_eval_batch_size",
        "3",
    ]
    assert main([*words, "--output_file", str(tmp_path / "scores.json")]) == 0
    result = Evaluation.read(tmp_path / "scores.json")
    assert str(result) in capsys.readouterr().out
    start = len(tokenizer.apply_chat_template(said("Well?"), add_generation_prompt=True)["input_ids"])
    chats = [tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"] for row in rows]
    for role, folder in folders.items():
        model = AutoModelForCausalLM.from_pretrained(folder)
        losses = [
            cross_entropy(
                tiny.logits(model, ids)[start - 1 : -1], torch.tensor(ids[start:]), reduction="none"
            )
            for ids in chats
        ]
        found = result.losses if role == "model" else result.baseline_losses
        assert [(row.loss, row.tokens) for row in found] == [
            (pytest.approx(each.mean().item(), rel=1e-5), len(each)) for each in losses
        ]
        assert getattr(result.scores["perplexity"], role).mean == pytest.approx(
            torch.cat(losses).mean().exp().item(), rel=1e-4
        )
    loss = result.scores["loss"]
    assert loss.difference.mean == pytest.approx(loss.model.mean - loss.baseline.mean)


@pytest.mark.parametrize(
    "options", [{"assistant_only_loss": True}, {"max_length": 12, "truncation_mode": "keep_end"}]
)
def test_the_loss_is_that_of_a_trainers_evaluation(options, model_folder, tmp_path):
    rows = [{"messages": said(text) + said(text[4:], "assistant")} for text in tiny.SENTENCES]
    run = runs.trained("SFT", model_folder(), tmp_path, options, train_dataset=rows, peft_config=runs.LORA)
    run.save_model()
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset()
    result = evaluate(tmp_path, stream, args=config(**options), baseline=model_folder())
    assert result.scores["loss"].model.mean == pytest.approx(run.evaluate(rows)["eval_loss"], rel=1e-5)
    assert result.scores["loss"].difference.high < 0 and "reward" not in result.scores


def test_losses_over_different_tokens_are_not_compared(model_folder, tokenizer, tmp_path, caplog):
    tiny.model(vocab_size=321).save_pretrained(tmp_path)
    tokenizer.add_tokens(["sky is"])
    tokenizer.save_pretrained(tmp_path)
    loss = evaluate(tmp_path, runs.TEXTS, args=config(), baseline=model_folder()).scores["loss"]
    assert loss.model and loss.baseline and loss.difference is None
    assert "cannot be compared" in caplog.text


def test_the_interval_of_a_loss_covers_the_truth_as_often_as_it_says():
    """Long rows have lower losses, so the mean over tokens is not the mean over rows."""
    rng, covered = random.Random(0), 0
    for _ in range(500):
        tokens = [rng.choice([10, 90]) for _ in range(60)]
        found = weighted_estimate([rng.gauss(3 if count == 10 else 2, 0.5) for count in tokens], tokens, 0.9)
        covered += found.low <= 2.1 <= found.high
    assert covered / 500 == pytest.approx(0.9, abs=0.04)
    found = compare_losses(FIRST_DRUG, SECOND_DRUG, [7] * 10, 0.95)
    assert (found.low, found.better, found.p_value) == pytest.approx((-2.4598857633, 9, 0.0028328902))


@pytest.mark.parametrize("version", [1, 2])
def test_the_output_file_of_each_version_opens_whole(version, tmp_path):
    file = Path(__file__).parent / f"fixtures/evaluation-{version}.json"
    stored, again = json.loads(file.read_text()), json.loads(Evaluation.read(file).to_json_string())
    assert again["version"] == 2 and again.pop("options").items() >= stored.pop("options").items()
    # The scores are computed again from the answers and the losses.
    for name, score in stored.pop("scores").items():
        assert again["scores"][name] == {role: each and pytest.approx(each) for role, each in score.items()}
    assert {name: again[name] for name in stored} == stored
    (tmp_path / "later.json").write_text('{"version": 3}')
    with pytest.raises(BurnishError, match="has version 3"):
        Evaluation.read(tmp_path / "later.json")


def test_chat_template_kwargs_apply_to_the_loss(tokenizer, tmp_path):
    tiny.model().save_pretrained(tmp_path)
    tokenizer.chat_template = "{{ greeting | default('') }}" + tiny.CHAT_TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    rows, own = (
        [{"messages": said(text) + said(text, "assistant")} for text in tiny.SENTENCES],
        {"greeting": "Hi"},
    )
    plain, by_option, by_row = (
        evaluate(tmp_path, rows, args=args).scores["loss"].model.mean
        for rows, args in [
            (rows, config()),
            (rows, config(chat_template_kwargs=own)),
            ([row | {"chat_template_kwargs": own} for row in rows], config()),
        ]
    )
    assert plain != by_option == by_row


def test_a_run_with_no_model_is_read_from_its_newest_intact_checkpoint(
    model_folder, tmp_path, capsys, caplog
):
    def loss(model):
        return evaluate(model, runs.TEXTS, args=config()).scores["loss"].model.mean

    def reply(model):
        capsys.readouterr()
        assert main(["generate", "--model", str(model), "--prompt", "Hi", "--max_new_tokens", "4"]) == 0
        return capsys.readouterr().out

    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    runs.trained("SFT", model_folder(), tmp_path, options)
    (tmp_path / "checkpoint-3/model.safetensors").write_bytes(b"")
    assert loss(tmp_path) == loss(tmp_path / "checkpoint-2") != loss(tmp_path / "checkpoint-1")
    assert reply(tmp_path) == reply(tmp_path / "checkpoint-2")
    assert "has no final model, so its checkpoint-2 is used" in caplog.text


def test_a_model_that_is_older_than_its_runs_checkpoint_gets_a_notice(model_folder, tmp_path, caplog):
    options = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    runs.trained("SFT", model_folder(), tmp_path, options).save_model()
    before = evaluate(tmp_path, runs.TEXTS, args=config()).scores["loss"]
    assert "has trained on" not in caplog.text
    runs.trainer("SFT", model_folder(), tmp_path, options | {"max_steps": 2}).train(True)
    assert evaluate(tmp_path, runs.TEXTS, args=config()).scores["loss"] == before
    assert f"For its result, name {tmp_path / 'checkpoint-2'}" in caplog.text


def test_a_checkpoint_needs_only_intact_weights(model_folder, tmp_path):
    runs.trained("SFT", model_folder(), tmp_path, {"max_steps": 1, "save_strategy": "steps", "save_steps": 1})
    checkpoint = tmp_path / "checkpoint-1"
    weights, before = checkpoint / "model.safetensors", evaluate(checkpoint, runs.TEXTS, args=config())
    (checkpoint / "trainer_state.json").unlink()
    assert evaluate(checkpoint, runs.TEXTS, args=config()).scores == before.scores
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    for model, message in {checkpoint: "has changed since", tmp_path: "or intact checkpoint"}.items():
        with pytest.raises(BurnishError, match=message):
            evaluate(model, runs.TEXTS, args=config())
