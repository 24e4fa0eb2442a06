"""A user's compute_loss, compute_loss_func and data_collator train as they do in TRL."""

import gc
import importlib
import random
import re
import weakref
from types import SimpleNamespace

import datasets
import multi_rank
import peer
import pytest
import runs
import tiny
import torch
import traces
import transformers
import trl
import vision
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import burnish
from burnish import BurnishError

ACCUMULATED = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}


def with_z_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """Uses the model's own loss."""
    outputs = model(**inputs, num_items_in_batch=num_items_in_batch)
    z_loss = outputs.logits.logsumexp(-1).square()[inputs["attention_mask"].bool()].mean()
    self._metrics["train" if model.training else "eval"]["z_loss"].append(z_loss.item())
    loss = outputs.loss + 0.01 * z_loss
    return (loss, outputs) if return_outputs else loss


def on_top(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """A function of the trainer's own loss, and a term of its own."""
    loss = super(type(self), self).compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
    side = "" if "input_ids" in inputs else "rejected_"
    logits = model(**{name: inputs[side + name] for name in ("input_ids", "attention_mask")}).logits
    return loss.square() + 0.1 * logits[:, 0].square().mean()


def against_reference(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    batch = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    with torch.no_grad():
        reference = self.ref_model(**batch).logits
    return (model(**batch).logits - 0.5 * reference)[inputs["completion_mask"].bool()].square().mean()


def focal(outputs, labels, num_items_in_batch=None):
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses * (1 - (-losses).exp())).sum() / (num_items_in_batch or (labels[:, 1:] != -100).sum())


def every_other_label(rows):
    batch = DataCollatorForLanguageModeling(pad_token_id=0)(rows)
    batch["labels"][:, ::2] = -100
    return batch


def override(monkeypatch, kind, **members):
    for package in (burnish, peer.module_of_trl(kind)):
        base = getattr(package, f"{kind}Trainer")
        mine = type("Mine", (base,), members | {"__module__": __name__})
        monkeypatch.setattr(package, f"{kind}Trainer", mine, raising=False)


@pytest.mark.parametrize(
    ("kind", "loss", "more"),
    [
        ("SFT", with_z_loss, {"unlike": ["num_tokens"]}),
        ("SFT", on_top, {"adapter": "new"}),
        ("SFT", on_top, {"family": "qwen3_moe", "unlike": ["aux_loss"]}),
        ("Reward", on_top, {}),
        ("DPO", on_top, {"adapter": "trained"}),
        ("DPO", on_top, {"ours": {"model_impl": "transformers"}}),
        ("DPO", against_reference, {"unlike": ["num_tokens"]}),
        ("KTO", on_top, {"train_dataset": runs.PAIRS, "adapter": "trained"}),
        ("ORPO", on_top, {"train_dataset": runs.PAIRS}),
        ("CPO", on_top, {"train_dataset": runs.PAIRS, "adapter": "new"}),
    ],
)
def test_an_overridden_compute_loss_equals_trls(kind, loss, more, monkeypatch, tmp_path):
    override(monkeypatch, kind, compute_loss=loss)
    found = peer.compare(kind, tmp_path, ACCUMULATED, **more)
    assert bool(found.logged("z_loss")) == (loss is with_z_loss)


@traces.cases(
    "given",
    function=({}, {"compute_loss_func": focal}),
    collator=({}, {"data_collator": every_other_label}),
    dft=({"loss_type": "dft"}, {"data_collator": every_other_label}),
    smoothing=({"label_smoothing_factor": 0.1}, {}),
    packed=(
        {"packing": True, "max_length": 48, "per_device_train_batch_size": 1},
        {"compute_loss_func": focal},
    ),
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_sft_arguments_equal_trls(given, tmp_path):
    options, arguments = given
    peer.compare(
        "SFT", tmp_path, ACCUMULATED | options, unlike=["num_tokens"] * ("packing" in options), **arguments
    )


@pytest.mark.parametrize("kind", ["Reward", "DPO"])
def test_a_collator_of_pairs_equals_trls(kind, tmp_path):
    pad = getattr(trl.trainer, f"{kind.lower()}_trainer").DataCollatorForPreference(pad_token_id=0)

    def swapped(rows):
        return pad(
            [row | {"chosen_ids": row["rejected_ids"], "rejected_ids": row["chosen_ids"]} for row in rows]
        )

    peer.compare(kind, tmp_path, ACCUMULATED, data_collator=swapped)


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_a_collator_of_labelled_rows_equals_trls(loss_type, tmp_path):
    def changed(rows):
        assert ("KL_completion_ids" in rows[0]) == (loss_type == "kto")
        shorter = [row | {name: row[name][:3] for name in row if "completion" in name} for row in rows]
        batch = burnish.DataCollatorForUnpairedPreference(0, pad_to_multiple_of=8)(shorter)
        return batch | {"label": ~batch["label"]}

    options = ACCUMULATED | {"loss_type": loss_type, "learning_rate": 2e-3}
    found = peer.compare("KTO", tmp_path, options, data_collator=changed, train_dataset=runs.PAIRS)
    assert any(found.logged("kl")) == (loss_type == "kto")


@pytest.mark.parametrize("kind", ["ORPO", "CPO"])
def test_a_collator_of_labelled_pairs_equals_trls(kind, tmp_path):
    def swapped(rows):
        batch = importlib.import_module("trl.experimental.utils").DPODataCollatorWithPadding()(rows)
        others = {"chosen": "rejected", "rejected": "chosen"}
        return {re.sub("chosen|rejected", lambda side: others[side[0]], name): batch[name] for name in batch}

    options = ACCUMULATED | {"remove_unused_columns": False}
    peer.compare(kind, tmp_path, options, data_collator=swapped, train_dataset=runs.PAIRS)


@pytest.mark.parametrize("kind", ["Reward", "DPO", "KTO", "ORPO", "CPO"])
def test_the_engines_loss_can_be_read_outside_training_but_has_no_gradient(kind, model_folder, tmp_path):
    options = {"include_for_metrics": ["loss"], "per_device_train_batch_size": 8}
    losses = []
    run = runs.trainer(
        kind,
        model_folder(),
        tmp_path,
        options,
        eval_dataset=runs.PAIRS[:2],
        compute_metrics=lambda prediction: losses.extend(prediction.losses) or {},
    )
    expected = pytest.approx(run.evaluate()["eval_loss"], rel=1e-5)
    loss = run.compute_loss(run.model, next(iter(run.get_eval_dataloader())))
    assert loss.item() == expected and losses[0] == expected
    with pytest.raises(BurnishError, match="only in a step of train"):
        (loss + sum(weight.sum() for weight in run.model.parameters())).backward()


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
@pytest.mark.parametrize("is_assigned", [False, True])
def test_precomputing_changes_nothing_beside_a_collator(kind, is_assigned, model_folder, tmp_path):
    unpaired = burnish.DataCollatorForUnpairedPreference
    collator = (unpaired if kind == "KTO" else burnish.DataCollatorForPreference)(0, return_tensors="pt")

    def shortened(rows):
        return collator([row | {"prompt_ids": row["prompt_ids"][1:]} for row in rows])

    given = {} if is_assigned else {"data_collator": shortened}
    run = runs.trainer(kind, model_folder(), tmp_path / "on", {"precompute_ref_log_probs": True}, **given)
    run.data_collator = shortened
    run.train()
    expected = runs.trained(kind, model_folder(), tmp_path / "off", data_collator=shortened)
    assert not runs.changed(runs.weights(expected), runs.weights(run))


@pytest.mark.parametrize(("kind", "options"), [("KTO", {}), ("ORPO", {}), ("DPO", {"loss_type": ["sft"]})])
def test_a_hook_keeps_the_names_of_the_metrics(kind, options, model_folder, tmp_path):
    # Each of KTO's batches has one label.
    options = options | {"per_device_eval_batch_size": 2}
    run = runs.trainer(kind, model_folder(), tmp_path, options, eval_dataset=runs.PAIRS[:2])
    expected, collator = run.evaluate(), run.data_collator
    run.data_collator = lambda rows: collator(rows)
    assert run.evaluate().keys() == expected.keys()


def with_labelled_padding(batch):
    added = {"chosen_input_ids": 2, "chosen_attention_mask": 0, "chosen_labels": 2}
    return {name: torch.nn.functional.pad(batch[name], (0, 1), value=added[name]) for name in added}


@traces.cases(
    "kind, change, message",
    label=("KTO", lambda batch: {"label": batch["label"] + 2}, "must be true or false"),
    rows=("KTO", lambda batch: {"label": batch["label"][1:]}, r"have \d rows, but others"),
    reference=("KTO", lambda batch: {"ref_KL_logps": batch["label"]}, "has ref_KL_logps, but"),
    shape=("KTO", lambda batch: {"KL_input_ids": batch["KL_input_ids"][:, 1:]}, "must have one shape"),
    labels=("ORPO", lambda batch: {"chosen_labels": batch["chosen_labels"] * 0}, "needs chosen_labels"),
    padding=("CPO", with_labelled_padding, "and on padding"),
)
def test_a_batch_that_the_engines_loss_cannot_follow_is_refused(
    kind, change, message, model_folder, tmp_path
):
    run = runs.trainer(kind, model_folder(), tmp_path)
    batch = next(iter(run.get_train_dataloader()))
    with pytest.raises(BurnishError, match=message):
        run.compute_loss(run.model, batch | change(batch))


@pytest.mark.parametrize("skips_preparation", [False, True])
def test_a_collator_can_read_other_columns(skips_preparation, tmp_path):
    tokenizer = tiny.tokenizer()

    def from_column(rows):
        ids = [tokenizer(row["title"] * row["repeats"]).input_ids for row in rows]
        return DataCollatorForLanguageModeling(pad_token_id=0)([{"input_ids": each} for each in ids])

    rows = [row | {"title": row["text"][:9], "repeats": 1 + at % 2} for at, row in enumerate(runs.TEXTS)]
    options = {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": skips_preparation}}
    peer.compare("SFT", tmp_path, options, data_collator=from_column, train_dataset=rows)


def test_evaluation_uses_the_loss_and_a_resumed_run_equals_an_unbroken_one(model_folder, tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps"}
    arguments = {"compute_loss_func": focal, "eval_dataset": runs.TEXTS, "peft_config": runs.LORA}
    whole = runs.trained("SFT", model_folder(), tmp_path / "whole", options, **arguments)
    resumed = runs.trainer("SFT", model_folder(), tmp_path / "resumed", options, **arguments)
    resumed.train(tmp_path / "whole/checkpoint-1")
    assert not runs.changed(runs.weights(whole), runs.weights(resumed))
    batch = whole.data_collator([whole.get_eval_dataloader().dataset[at] for at in range(8)])
    expected = focal(whole.model.eval()(batch["input_ids"], batch["attention_mask"]), batch["labels"])
    assert whole.evaluate(runs.TEXTS[:8])["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "setting", [{"bf16": True}, {"bf16": True, "model_impl": "transformers"}], ids=["native", "general"]
)
@pytest.mark.parametrize("peft_config", [None, runs.LORA | {"lora_dropout": 0.0}], ids=["full", "lora"])
def test_bfloat16_agrees_with_the_engines_loss(setting, peft_config, model_folder, tmp_path):
    pad = DataCollatorForLanguageModeling(pad_token_id=0)
    plain, custom = (
        runs.trained(
            "SFT", model_folder(), tmp_path, setting, peft_config=peft_config, data_collator=collator
        )
        for collator in (None, pad)
    )
    for name in ("loss", "grad_norm"):
        assert custom.state.log_history[1][name] == pytest.approx(plain.state.log_history[1][name], rel=0.05)


@pytest.mark.parametrize(
    ("kind", "options", "arguments", "message"),
    [
        ("GRPO", {}, {"compute_loss_func": focal}, "does not work in a trainer that generates"),
        ("DPO", {}, {"compute_loss_func": focal}, "only for SFTTrainer"),
        ("DPO", {"sync_ref_model": True}, {"data_collator": list}, "cannot be used with sync_ref_model"),
        ("SFT", {"loss_type": "dft"}, {"compute_loss_func": focal}, "only one of"),
        ("SFT", {"packing": True}, {"data_collator": list}, "packing_strategy to wrapped"),
        ("SFT", {}, {"data_collator": list}, "must return a dict of tensors, not a list"),
        ("SFT", {}, {"compute_loss_func": lambda *_, **__: torch.ones(())}, "depends on the model's trained"),
        ("DPO", {}, {"data_collator": lambda _: {"input_ids": torch.ones(2, 2)}}, "has no attention_mask"),
        (
            "SFT",
            {"remove_unused_columns": False, "shuffle_dataset": True},
            {"data_collator": every_other_label},
            "cannot get the other columns",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(kind, options, arguments, message, model_folder, tmp_path):
    with pytest.raises(BurnishError, match=message):
        runs.trained(kind, model_folder(), tmp_path, options, **arguments)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_compute_metrics_and_predict_get_what_they_get_in_trl(kind, model_folder, tmp_path):
    seen = []

    def score(prediction):
        seen.append(prediction)
        return {"largest": prediction.predictions.max()}

    rows = datasets.Dataset.from_list(runs.rows(kind))
    arguments = {"train_dataset": rows, "eval_dataset": rows, "compute_metrics": score}
    if kind == "SFT":
        arguments["preprocess_logits_for_metrics"] = lambda logits, _: logits.logsumexp(-1)
    options = {"per_device_eval_batch_size": 4, "use_cpu": True, "bf16": False}
    ours = runs.trainer(kind, model_folder(), tmp_path, options, **arguments)
    args = getattr(trl, f"{kind}Config")(tmp_path, pad_to_multiple_of=None, **options)
    theirs = getattr(trl, f"{kind}Trainer")(model_folder(), args=args, **arguments)
    assert ours.evaluate()["eval_largest"] == pytest.approx(theirs.evaluate()["eval_largest"], rel=1e-5)
    output = ours.predict(ours.eval_dataset)
    assert output.metrics["test_loss"] == ours.evaluate()["eval_loss"]
    for found in (seen[0], output):
        count = len(seen[1].label_ids)  # TRL loses the rejected answers of the last batch.
        torch.testing.assert_close(found.predictions[:count], seen[1].predictions, rtol=1e-5, atol=1e-5)
        assert found.label_ids[:count].tolist() == seen[1].label_ids.tolist()


def test_a_metric_of_compute_metrics_can_choose_the_best_model(model_folder, tmp_path):
    calls = []

    def in_batches(prediction, compute_result):
        calls.append((len(prediction.losses), compute_result))
        return {"calls": -len(calls)}

    options = {"eval_strategy": "steps", "metric_for_best_model": "calls", "batch_eval_metrics": True}
    options |= {"include_for_metrics": ["loss"], "per_device_eval_batch_size": 3}
    arguments = {"eval_dataset": runs.PAIRS[:5], "compute_metrics": in_batches}
    run = runs.trained("Reward", model_folder(), tmp_path, options, **arguments)
    assert calls == [(3, False), (2, True)] * 2
    assert (run.state.best_global_step, run.state.best_metric) == (1, -2)


def padded_pairs(rows):
    return trl.trainer.dpo_trainer.DataCollatorForPreference(pad_token_id=0)(rows)


def refusal_when_sharded(case, folder):
    with pytest.raises(BurnishError) as raised:
        multi_rank.trainer(case, folder, {"fsdp": "full_shard"})
    return str(raised.value)


@pytest.mark.parametrize(
    ("kind", "given"), [("SFT", ("compute_loss_func", focal)), ("DPO", ("data_collator", padded_pairs))]
)
def test_two_ranks_equal_one(kind, given, launch, model_folder, tmp_path):
    case = multi_rank.Case(kind, model_folder(), options=(("optim", "sgd"),), others=(given,))
    expected = multi_rank.alone(case)
    for found in launch(2).run(multi_rank.train, case, str(tmp_path), {}):
        traces.assert_same_tensors(found.changes, expected.changes, "change")
        assert found.last("train_loss") == pytest.approx(expected.last("train_loss"), rel=1e-5)
    assert (
        f"{given[0]} cannot be used with fsdp" in launch(2).run(refusal_when_sharded, case, str(tmp_path))[0]
    )


def refusal_of_kto(model, folder):
    with pytest.raises(BurnishError) as raised:
        runs.trainer("KTO", model, folder, data_collator=list)
    return str(raised.value)


def test_a_collator_is_refused_where_ktos_estimate_spans_ranks(launch, model_folder, tmp_path):
    assert "estimates KL over those of all" in launch(2).run(refusal_of_kto, model_folder(), str(tmp_path))[0]


@pytest.mark.parametrize("source", ["images", "stream", "quantised", "prompt tuning", "gpt2"])
def test_a_collator_that_changes_nothing_gives_the_engines_result(source, model_folder, tmp_path):
    model, collator = (
        model_folder("gpt2" if source == "gpt2" else "llama"),
        DataCollatorForLanguageModeling(0),
    )
    options, arguments = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}, {}
    if source == "images":
        model = vision.save("llava", tmp_path / "model")
        processor = transformers.AutoProcessor.from_pretrained(model)
        collator = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(
            processor, completion_only_loss=True
        )
        arguments = {"train_dataset": datasets.Dataset.from_list(vision.rows("SFT"))}
        options |= {"remove_unused_columns": False, "max_length": None}
    elif source == "stream":
        arguments = {"train_dataset": datasets.Dataset.from_list(runs.TEXTS).to_iterable_dataset()}
    elif source == "quantised":
        four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        arguments = {"quantization_config": four_bits, "peft_config": runs.LORA | {"lora_dropout": 0.0}}
    elif source == "prompt tuning":
        arguments = {"peft_config": {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 3}}
    plain, custom = (
        runs.trained(
            "SFT", model, tmp_path / "run", options, data_collator=each, **arguments
        ).state.log_history
        for each in (None, collator)
    )
    for name in ("loss", "grad_norm"):
        assert custom[1][name] == pytest.approx(plain[1][name], rel=1e-3)


def test_a_trainer_is_freed_after_a_run_with_python_in_its_step(model_folder, tmp_path):
    run = weakref.ref(
        runs.trained("SFT", model_folder(), tmp_path, {"optim": "sgd"}, compute_loss_func=focal)
    )
    gc.collect()
    assert run() is None


@pytest.mark.parametrize(
    ("family", "peft_config"),
    [
        ("qwen3_5_text", None),
        ("lfm2", None),
        ("llama", {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 3}),
    ],
)
def test_packed_sequences_do_not_see_each_other(family, peft_config, model_folder, tmp_path):
    options = {"packing": True, "max_length": 64, "per_device_train_batch_size": 2, "max_steps": 1}

    def trainer(**arguments):
        return runs.trainer(
            "SFT", model_folder(family), tmp_path, options, peft_config=peft_config, **arguments
        )

    def cross_entropy(outputs, labels, num_items_in_batch=None):
        logits = outputs.logits[:, -labels.shape[1] : -1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    plain, custom = trainer(), trainer(compute_loss_func=cross_entropy)
    predicted = plain.predict(runs.TEXTS)
    outputs = SimpleNamespace(logits=torch.tensor(predicted.predictions))
    labels = torch.tensor(predicted.label_ids)
    if peft_config is None:
        loss = cross_entropy(outputs, labels, (labels[:, 1:] != -100).sum())
        assert float(loss) == pytest.approx(predicted.metrics["test_loss"], rel=1e-4)
    plain.train()
    custom.train()
    for name in ("loss", "grad_norm"):
        assert custom.state.log_history[0][name] == pytest.approx(plain.state.log_history[0][name], rel=1e-4)


@pytest.mark.parametrize(
    ("module", "name", "columns", "options"),
    [
        ("sft", "LanguageModeling", ["input_ids"], {}),
        ("reward", "Preference", ["chosen_ids", "rejected_ids"], {}),
        *(
            ("dpo", "Preference", ["prompt_ids", "chosen_ids", "rejected_ids"], options)
            for options in ({}, {"max_length": 7}, {"max_length": 7, "truncation_mode": "keep_end"})
        ),
        ("kto", "UnpairedPreference", ["prompt_ids", "completion_ids"], {}),
        (
            "kto",
            "UnpairedPreference",
            ["prompt_ids", "completion_ids", "KL_completion_ids"],
            {"max_length": 7},
        ),
    ],
)
def test_the_collator_classes_equal_trls(module, name, columns, options):
    generator = random.Random(0)
    for multiple in [None, 1, 4, 16] * 5:
        rows = [
            {column: generator.choices(range(9), k=generator.randint(1, 6)) for column in columns}
            | ({"label": generator.random() < 0.5} if module == "kto" else {})
            for _ in range(generator.randint(1, 4))
        ]
        ours, theirs = (
            getattr(importlib.import_module(f"{package}.trainer.{module}_trainer"), f"DataCollatorFor{name}")(
                pad_token_id=9, pad_to_multiple_of=multiple, **options
            )(rows)
            for package in ("burnish", "trl")
        )
        torch.testing.assert_close(ours, theirs)


def test_a_subclass_of_a_collator_class_is_trained_with(tmp_path):
    class EveryOther(burnish.DataCollatorForLanguageModeling):
        def torch_call(self, examples):
            batch = super().torch_call(examples)
            batch["labels"][:, ::2] = -100
            return batch

    rows = [{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}, {"input_ids": [4, 5], "labels": [4, 5]}]
    torch.testing.assert_close(EveryOther(0)(rows), every_other_label(rows))
    peer.compare("SFT", tmp_path, ACCUMULATED, data_collator=EveryOther(0, pad_to_multiple_of=8))


@traces.cases(
    "change, message",
    option=(lambda trainer, model: setattr(trainer, "beta", 0.5), "an option"),
    hook=(lambda trainer, model: model.lm_head.register_forward_hook(lambda *_: None) and None, "a hook"),
    weight=(lambda trainer, model: model.model.norm.weight.data.add_(1).numel() and None, "a weight"),
    model=(lambda trainer, model: tiny.model(), "the model"),
)
def test_a_change_that_the_engines_loss_would_miss_is_refused(
    change, message, model_folder, tmp_path, monkeypatch
):
    base = burnish.DPOTrainer

    def compute_loss(self, model, inputs, **keywords):
        return base.compute_loss(self, change(self, model) or model, inputs, **keywords)

    override(monkeypatch, "DPO", compute_loss=compute_loss)
    with pytest.raises(BurnishError, match=f"compute_loss has changed {message} around"):
        runs.trained("DPO", model_folder(), tmp_path)


def test_a_hole_in_a_pairs_attention_mask_is_refused(model_folder, tmp_path):
    def with_hole(rows):
        batch = padded_pairs(rows)
        batch["attention_mask"][:, 1] = 0
        return batch

    with pytest.raises(BurnishError, match="a 0 between tokens"):
        runs.trained("DPO", model_folder(), tmp_path, data_collator=with_hole)
