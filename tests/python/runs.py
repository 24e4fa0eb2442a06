"""Short runs of every trainer, on a few rows."""

import json
import os
import re
from pathlib import Path

import devices
import tiny
import torch
from transformers import AutoConfig, TrainerCallback

import burnish

KINDS = ["SFT", "Reward", "DPO", "GRPO", "RLOO", "PPO", "PRIME", "KTO", "ORPO", "CPO", "Distillation"]
TEXTS = [{"text": sentence} for sentence in tiny.SENTENCES]
PAIRS = [{"prompt": sentence, "chosen": " Yes.", "rejected": " No, never."} for sentence in tiny.SENTENCES]
PROMPTS = [{"prompt": sentence} for sentence in tiny.SENTENCES]
LORA = {"r": 4, "lora_dropout": 0.2, "target_modules": "all-linear"}
PROBE = [5, 300, 41, 7, 299, 12, 80, 9]


def even(completion_ids, **_):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def rows(kind):
    return TEXTS if kind == "SFT" else PAIRS if kind in ("Reward", "DPO", "KTO", "ORPO", "CPO") else PROMPTS


def teacher(student):
    config = student.config if isinstance(student, torch.nn.Module) else AutoConfig.from_pretrained(student)
    return tiny.model("qwen3", 1, vocab_size=config.vocab_size)


def trainer(kind, model, folder, options=None, **arguments):
    """Two steps of four rows. `options` go to the config, and `arguments` to the trainer."""
    defaults = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "logging_steps": 1}
    defaults |= {"bf16": False, "save_strategy": "no", "overwrite_output_dir": True}
    defaults |= {"use_cpu": devices.use_cpu()}
    if rows(kind) is PROMPTS:
        defaults |= {"num_generations": 4, "max_completion_length": 6}
        arguments = (
            {"teacher_model": teacher(model)} if kind == "Distillation" else {"reward_funcs": even}
        ) | arguments
    args = getattr(burnish, f"{kind}Config")(output_dir=str(folder), **defaults | (options or {}))
    return getattr(burnish, f"{kind}Trainer")(model, args=args, **{"train_dataset": rows(kind)} | arguments)


def trained(*arguments, **keywords):
    run = trainer(*arguments, **keywords)
    run.train()
    return run


def weights(run):
    return {name: view.to("cpu", copy=True) for name, view in run.engine_model.parameters().items()}


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def checkpoints(folder):
    """The steps of the folder's checkpoints."""
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in Path(folder).glob("checkpoint-*"))


def as_if_by_another_process(folder):
    """A process recognises its own run by the modification time of run.json, so this changes that."""
    os.utime(Path(folder, "run.json"), (0, 0))


def results(folder):
    """What a run logged, without the metrics of time and memory."""
    varying = re.compile("time|second|gemm_share|memory|flos")
    lines = read_lines(Path(folder) / "metrics.jsonl")
    return [{name: value for name, value in line.items() if not varying.search(name)} for line in lines]


def at(event, step, action):
    """A callback that calls `action` at one event of one step."""
    callback = TrainerCallback()

    def act(args, state, control, **_):
        if state.global_step == step:
            action()

    setattr(callback, f"on_{event}", act)
    return callback


def assert_computes_as(module, run):
    """Asserts that the transformers or PEFT model gives the same logits or score as the engine."""
    engine = run.engine_model
    expected = engine.scores([PROBE])[0] if run.args.kind == "reward" else engine.logits(PROBE)
    torch.testing.assert_close(tiny.logits(module.eval(), PROBE), expected.cpu(), rtol=1e-4, atol=1e-4)
