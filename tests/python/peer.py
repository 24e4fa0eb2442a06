"""Runs TRL's trainer on the CPU and Burnish's from the same start, and asserts that their results agree."""

import importlib
import re
from unittest import mock

import datasets
import peft
import pytest
import runs
import tiny
import torch
import traces
import trl

# TRL reports these, and Burnish does not.
UNREPORTED = {"logits/chosen", "logits/rejected", "eval_num_tokens"}
# Over accumulated batches, TRL averages each batch's metric, and Burnish computes it over all of them.
POOLED = {"entropy", "mean_token_accuracy", "min_reward", "max_reward", "kl", "cispo_clip_ratio"} | {
    f"clip_ratio/{name}" for name in ("low_mean", "low_min", "high_mean", "high_max", "region_mean")
}

adapters = pytest.mark.parametrize("adapter", [None, "new", "trained"], ids=["full", "lora", "trained lora"])


def compare(
    kind, folder, options, *, family="llama", adapter=None, unlike=(), prepare=None, ours=None, **arguments
):
    """Returns Burnish's trace. `prepare` may change each trainer's model before the trainer gets it.

    `ours` has options that TRL lacks.
    """
    arguments = {"train_dataset": runs.rows(kind)} | arguments

    def given():
        return _model_arguments(kind, family, adapter, prepare) | arguments

    found = traces.ours(kind, folder=folder / "ours", options=options | (ours or {}), **given())
    settings = traces.settings(kind, options) | {"use_cpu": True}
    # TRL loads its reference by the model's path, and this model has none.
    modules = (each.__module__ for each in of_trl(kind, "Trainer").__mro__)
    loader = f"{next(name for name in modules if name.startswith('trl.'))}.create_model_from_path"
    with mock.patch(loader, return_value=traces.policy(family), create=True):
        expected = theirs(kind, found, folder / "theirs", settings, **given())
    pooled = POOLED if options.get("gradient_accumulation_steps", 1) > 1 else ()
    traces.assert_same(found, expected, {*unlike, *UNREPORTED, *pooled})
    return found


def module_of_trl(kind):
    return importlib.import_module(f"trl.experimental.{kind.lower()}") if kind in ("ORPO", "CPO") else trl


def of_trl(kind, what):
    return getattr(module_of_trl(kind), kind + what)


def _model_arguments(kind, family, adapter, prepare):
    scores = kind == "Reward"
    model = (tiny.classifier if scores else traces.policy)(family)
    if prepare:
        prepare(model)
    if adapter is None:
        return {"model": model}
    lora = peft.LoraConfig(
        r=4,
        lora_alpha=6,
        target_modules="all-linear",
        task_type="SEQ_CLS" if scores else "CAUSAL_LM",
        fan_in_fan_out=family == "gpt2",
    )
    if adapter == "new":
        return {"model": model, "peft_config": lora}
    model = peft.get_peft_model(model, lora)
    tiny.randomise(torch.nn.ParameterList(value for value in model.parameters() if value.requires_grad), 1)
    return {"model": model}


def theirs(kind, found, folder, options, rewards=(traces.varied,), **arguments):
    trace = traces.Trace()
    for name in arguments.keys() & {"train_dataset", "eval_dataset"}:
        arguments[name] = datasets.Dataset.from_list(arguments[name])
    if found.rollouts:
        arguments["reward_funcs"] = [trace.recording(rewards[0]), *rewards[1:]]
    args = of_trl(kind, "Config")(str(folder), gradient_checkpointing=False, **options)
    trainer = of_trl(kind, "Trainer")(args=args, processing_class=tiny.tokenizer(), **arguments)

    weights = {
        re.sub(r"^base_model\.model\.|\.default|\.modules_to_save", "", name): value
        for name, value in trainer.model.named_parameters()
        if value.requires_grad
    }
    for name in weights:
        if "peft_config" in arguments and "lora_A" in name:
            weights[name].data.copy_(found.start[name])

    unclipped = _watch_gradients(weights)
    with _replaying(kind, trainer, found.rollouts):
        trace.follow(trainer, lambda: weights, lambda: unclipped)
    assert trace.rollouts == found.rollouts
    return trace


def _watch_gradients(weights):
    """transformers clips before it calls callbacks, so a hook copies each gradient before that."""
    gradients = {}
    for name, value in weights.items():
        value.register_post_accumulate_grad_hook(
            lambda value, name=name: gradients.update({name: value.grad.clone()})
        )
    return gradients


def _replaying(kind, trainer, rollouts):
    """Makes TRL use Burnish's completions, in Burnish's shuffled order, instead of its own."""
    completions, shuffle = (ids for _, ids in rollouts), traces.shuffles()

    def generate(*_):
        return (next(completions), None, None) if kind == "GRPO" else next(completions)

    def shuffled(batch):
        return trl.trainer.utils.permute_sequence_dict(batch, shuffle(len(batch["advantages"])))

    trainer._generate_single_turn = generate
    return mock.patch(f"{type(trainer).__module__}.shuffle_sequence_dict", shuffled, create=True)
