"""KTO, ORPO, CPO and DPO's other losses: their data, commands, checkpoints, ranks and mistakes."""

import dataclasses
import json
import math

import multi_rank
import peer
import pytest
import runs
import tiny
import traces
import vision
from test_resume import EVALUATING, assert_resumes

import burnish
from burnish import BurnishError, KTOConfig, data
from burnish.cli import main

KINDS = ["KTO", "ORPO", "CPO"]
LABELLED = [
    {"prompt": sentence, "completion": " Yes" + "!" * index, "label": index % 2 == 0}
    for index, sentence in enumerate(tiny.SENTENCES)
]


def unpaired(rows, tokenizer, count=None, evaluation=True, **options):
    """Each example's prompt, completion, mismatched completion and label."""
    dataset = data.unpaired_dataset(rows, tokenizer, KTOConfig(**options), evaluation=evaluation)

    def text(sequence, trained):
        pairs = zip(sequence.input_ids, sequence.loss_mask, strict=True)
        return tokenizer.decode([token for token, mask in pairs if mask == trained]).removesuffix(tiny.END)

    found = []
    for (own, mismatched), label in dataset.fetch(list(range(count or dataset.size()))):
        assert text(own, 0) == text(mismatched, 0)
        found.append((text(own, 0), text(own, 1), text(mismatched, 1), bool(label)))
    return found


class Endless:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        while True:
            yield from self.rows


def test_completions_rotate_within_each_batch(tokenizer):
    expected = [
        (row["prompt"], row["completion"], LABELLED[other]["completion"], row["label"])
        for row, other in zip(LABELLED, [2, 0, 1, 5, 3, 4, 7, 6], strict=True)
    ]
    assert unpaired(LABELLED, tokenizer, per_device_train_batch_size=3) == expected
    streamed = unpaired(Endless(LABELLED), tokenizer, 6, evaluation=False, per_device_train_batch_size=3)
    assert streamed == expected[:6]


def test_a_stream_of_pairs_mixes_its_labels(tokenizer):
    found = unpaired(Endless(runs.PAIRS), tokenizer, 32, evaluation=False)
    assert {(answer, label) for _, answer, _, label in found} == {(" Yes.", True), (" No, never.", False)}


def test_a_mismatched_completion_fits_the_model(tokenizer):
    rows = [LABELLED[0] | {"prompt": "Yes " * 12}, LABELLED[1] | {"prompt": "A", "completion": " Yes" * 12}]
    own = [len(tokenizer(row["prompt"] + row["completion"] + tiny.END).input_ids) for row in rows]
    dataset = data.unpaired_dataset(rows, tokenizer, KTOConfig(), evaluation=True, context_length=max(own))
    assert len(dataset.fetch([0])[0].sequences[1].input_ids) == max(own)


@pytest.mark.parametrize(
    "column, yes, no", [("label", 1, 0), ("label", "True", "false"), ("kto_tag", True, False)]
)
def test_the_spellings_of_a_label(column, yes, no, tokenizer):
    rows = [{"prompt": "Say", "completion": " it", column: label} for label in (yes, no)]
    assert [label for *_, label in unpaired(rows, tokenizer)] == [True, False]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"label": 3}, "Row 2 .* needs true or false in `label`, but has 3"),
        ({"label": None}, "Row 2 .* empty `label`"),
        ({"prompt": None}, "Row 2 .* empty `prompt`"),
        ({"completion": None}, "Row 2 .* empty `completion`"),
        ({"ref_logps": -2.0}, "Row 2 .* `ref_logps`"),
    ],
)
def test_a_wrong_row_is_refused(change, message, tokenizer):
    with pytest.raises(BurnishError, match=message):
        unpaired([LABELLED[0], LABELLED[1] | change], tokenizer)


def test_uneven_labels_get_advice(tokenizer, caplog):
    rows = [row | {"label": index < 2} for index, row in enumerate(LABELLED)]
    unpaired(rows, tokenizer, evaluation=False, desirable_weight=3.5)
    assert "desirable" not in caplog.text
    unpaired(rows, tokenizer, evaluation=False)
    assert "desirable_weight from 3.00 to 4.00" in caplog.text


def test_the_older_max_prompt_length_cuts_only_a_row_that_is_too_long(tokenizer):
    rows = [{"prompt": "Yes," * count, "completion": " No", "label": True} for count in (3, 30)]
    short, long = (prompt for prompt, *_ in unpaired(rows, tokenizer, max_prompt_length=2, max_length=30))
    assert short == rows[0]["prompt"] and len(tokenizer(long).input_ids) == 2


def test_another_batch_size_pairs_the_rows_again(model_folder, tmp_path):
    def losses(first):
        given = {"train_dataset": LABELLED, "ref_model": model_folder(seed=1)}
        run = runs.trainer("KTO", model_folder(), tmp_path, {"per_device_train_batch_size": first}, **given)
        run.args.per_device_train_batch_size = 2
        run.train()
        return [(entry["loss"], entry["kl"]) for entry in run.state.log_history[:-1]]

    assert losses(4) == losses(2)


@pytest.mark.parametrize(
    "kind, options, message",
    [
        ("DPO", {"loss_type": "apo_zero", "f_divergence_type": "js_divergence"}, "apo_zero .* reverse_kl"),
        ("DPO", {"loss_type": "exo_pair"}, "label_smoothing is 0"),
        ("DPO", {"loss_type": "aot", "use_weighting": True}, "use_weighting"),
        ("DPO", {"ld_alpha": 1.5}, "ld_alpha must be between 0 and 1"),
        ("KTO", {"per_device_train_batch_size": 1}, "at least 2"),
        ("KTO", {"train_sampling_strategy": "random"}, "must be sequential"),
        ("KTO", {"loss_type": "bco"}, "kto, apo_zero_unpaired"),
        ("CPO", {"loss_type": "robust"}, "sigmoid, hinge, ipo, simpo"),
        ("ORPO", {"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_wrong_options_are_refused(kind, options, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trainer(kind, model_folder(), tmp_path, options)


@pytest.mark.parametrize("kind", KINDS)
def test_trls_config_is_taken_with_its_defaults(kind):
    ours, theirs = getattr(burnish, f"{kind}Config"), peer.of_trl(kind, "Config")(use_cpu=True, bf16=False)
    assert all(hasattr(ours(), field.name) for field in dataclasses.fields(theirs) if field.init)
    assert ours.adopt(theirs).engine_options() == ours(use_cpu=True, bf16=False).engine_options()


def test_images(tmp_path):
    folder = vision.save("llava", tmp_path / "model")

    def log(kind, **options):
        options |= {
            "max_length": None,
            "learning_rate": 0.0,
            "max_steps": 1,
            "per_device_train_batch_size": 8,
        }
        run = runs.trained(kind, folder, tmp_path / kind, options, train_dataset=vision.rows("DPO"))
        return [run.state.log_history[0][f"logps/{side}"] for side in ("chosen", "rejected")]

    assert log("KTO") == pytest.approx(expected := log("DPO")) and log("CPO") == pytest.approx(expected)
    with pytest.raises(BurnishError, match="has images, but ORPO"):
        log("ORPO")


def test_an_option_that_the_loss_does_not_read_is_noticed():
    assert burnish.DPOConfig(label_smoothing=0.1).without_effect() == ["label_smoothing"]
    assert burnish.DPOConfig(label_smoothing=0.1, loss_type=["sft", "udpo"]).without_effect() == []
    assert burnish.CPOConfig(simpo_gamma=1.0, label_smoothing=0.1).without_effect() == ["simpo_gamma"]


def test_discopop_is_finite_at_a_large_wrong_margin(model_folder, tmp_path):
    options = {"loss_type": "discopop", "beta": 1000.0, "max_steps": 1}
    run = runs.trained("DPO", model_folder(), tmp_path, options, ref_model=model_folder(seed=1))
    first = run.state.log_history[0]
    assert 100 < first["loss"] < math.inf and 0 < first["grad_norm"] < math.inf


@pytest.mark.parametrize("kind", ["ORPO", "CPO"])
def test_beta_can_change_with_no_reference_to_load(kind, tmp_path):
    given = {"processing_class": tiny.tokenizer()}
    run = runs.trainer(
        kind, tiny.model(), tmp_path, {"learning_rate": 0.0, "per_device_train_batch_size": 8}, **given
    )
    run.add_callback(runs.at("step_end", 1, lambda: setattr(run, "beta", 0.2)))
    run.train()
    first, second = (entry["rewards/chosen"] for entry in run.state.log_history[:2])
    assert second == pytest.approx(2 * first)


@traces.cases(
    "kind, options",
    kto=("KTO", {"loss_type": "apo_zero_unpaired"}),
    orpo=("ORPO", {}),
    cpo=("CPO", {"cpo_alpha": 0.5}),
)
def test_the_evaluation_batch_size_changes_no_metric(kind, options, model_folder, tmp_path):
    run = runs.trained(kind, model_folder(), tmp_path, options, eval_dataset=multi_rank.rows(kind)[:8])
    found = []
    for run.args.per_device_eval_batch_size in (16, 3):
        found.append({name: value for name, value in run.evaluate().items() if "time" not in name})
        del found[-1]["eval_samples_per_second"]
    assert found[1] == pytest.approx(found[0], rel=1e-4, abs=1e-5)
    names = {name.removeprefix("eval_") for name in found[0] if name.startswith("eval_")}
    assert names == set(burnish.trainers.callbacks.EVAL_METRICS[run.args.kind])


@traces.cases(
    "kind, options, lora",
    kto=("KTO", {"precompute_ref_log_probs": True} | EVALUATING, None),
    kto_lora=("KTO", {"disable_dropout": False}, runs.LORA),
    orpo=("ORPO", {}, None),
    cpo_lora=("CPO", {}, runs.LORA),
    ld_dpo=("DPO", {"precompute_ref_log_probs": True, "ld_alpha": 0.5}, None),
)
def test_a_resumed_run_equals_an_uninterrupted_one(kind, options, lora, model_folder, tmp_path):
    assert_resumes(
        kind, model_folder(), tmp_path, options, (3,), peft_config=lora, eval_dataset=runs.PAIRS[:4]
    )


@pytest.mark.parametrize(
    "layout", [{"fsdp": True}, {"pipeline_parallel_degree": 2}], ids=["sharded", "pipelined"]
)
def test_two_ranks_equal_one(layout, launch, deep_folder, tmp_path):
    cases = [(kind, ()) for kind in KINDS] + [
        ("DPO", (("loss_type", "aot"),)),
        ("DPO", (("use_weighting", True),)),
    ]
    for kind, options in cases:
        others = (("ref_model", deep_folder("llama")),) * (kind in ("DPO", "KTO"))
        case = multi_rank.Case(
            kind, deep_folder("qwen2"), options=(("max_steps", 2), *options), others=others
        )
        multi_rank.check(launch(2), case, tmp_path, layout)


@pytest.mark.parametrize("kind", KINDS)
def test_the_general_path_equals_the_native_one(kind, tmp_path):
    found, expected = (
        traces.ours(kind, tiny.model(), tmp_path, {"model_impl": path, "max_steps": 2})
        for path in ("transformers", "burnish")
    )
    traces.assert_same(found, expected, unlike=("state_bytes",))


@pytest.mark.parametrize("command, metric", [("kto", "kl"), ("orpo", "log_odds_ratio"), ("cpo", "nll_loss")])
def test_the_commands(command, metric, model_folder, tmp_path, capsys):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out"
    rows.write_text("".join(json.dumps(row) + "\n" for row in runs.PAIRS))
    words = [command, "--model_name_or_path", model_folder(), "--dataset_name", rows, "--output_dir", out]
    words += ["--use_cpu", "--bf16", "false", "--max_steps", 1]
    words += ["--ref_model", model_folder(seed=1)] * (command == "kto")
    assert main([*map(str, words), "--dry_run"]) == 0
    assert ("desirable:" if command == "kto" else "rejected:") in capsys.readouterr().out
    assert main(list(map(str, words))) == 0
    assert metric in runs.read_lines(out / "metrics.jsonl")[0]
    assert f"({command.upper()})" in (out / "README.md").read_text()
