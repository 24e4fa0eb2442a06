"""What a sharded or pipelined run saves is an ordinary model, and resumes under any other layout."""

import json

import launches
import multi_rank
import peft
import pytest
import runs
import tiny
import torch
import traces
from multi_rank import Case
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from burnish import BurnishError

SHARDED = {"fsdp": True}
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_schedule": "zbv"}
BOTH = {"pipeline_parallel_degree": 2, "fsdp": "shard_grad_op offload"}
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def train_on(launch, size, *arguments):
    return multi_rank.train(*arguments) if size == 1 else launch(size).run(multi_rank.train, *arguments)[0]


@pytest.mark.parametrize(
    "kind, lora, saver, resumers",
    [
        ("SFT", False, (3, SHARDED), [(2, SHARDED), (1, {}), (2, {}), (4, BOTH)]),
        ("SFT", True, (4, BOTH), [(3, SHARDED), (1, {})]),
        ("DPO", False, (1, {}), [(2, PIPELINE), (3, SHARDED)]),
        ("GRPO", False, (2, PIPELINE), [(3, SHARDED), (1, {})]),
        ("PPO", False, (3, SHARDED), [(2, PIPELINE)]),
        ("PRIME", True, (2, {}), [(4, BOTH)]),
    ],
)
def test_a_checkpoint_resumes_in_any_layout(kind, lora, saver, resumers, launch, deep_folder, tmp_path):
    """GRPO's first step ends in the middle of a rollout's use."""
    case = Case(kind, deep_folder("qwen2"), lora)
    expected = multi_rank.alone(case)
    train_on(launch, saver[0], case, str(tmp_path / "saved"), saver[1] | EVERY_STEP)
    for size, layout in resumers:
        found = train_on(
            launch, size, case, str(tmp_path / "resumed"), layout, str(tmp_path / "saved/checkpoint-1")
        )
        traces.assert_same_logs(found.logs, expected.logs, unlike=("state_bytes",))
        traces.assert_same_tensors(found.changes, expected.changes, "change")


def test_the_same_layout_resumes_to_the_same_bits(launch, deep_folder, tmp_path):
    case, folder = Case("GRPO", deep_folder("llama")), str(tmp_path)
    whole = train_on(launch, 4, case, folder, BOTH | EVERY_STEP)
    resumed = train_on(launch, 4, case, folder, BOTH, str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(resumed.changes, whole.changes, rtol=0, atol=0)


def test_fewer_ranks_with_a_smaller_batch_continue_with_the_remaining_rows(launch, deep_folder, tmp_path):
    case = Case("SFT", deep_folder("llama"), options=(("max_steps", -1), ("num_train_epochs", 1)))
    whole = train_on(launch, 3, case, str(tmp_path), SHARDED | EVERY_STEP)
    smaller = SHARDED | {"per_device_train_batch_size": 4}
    resumed = train_on(launch, 2, case, str(tmp_path), smaller, str(tmp_path / "checkpoint-1"))
    assert resumed.last("num_tokens") == whole.last("num_tokens")
    assert (resumed.last("step"), resumed.last("epoch")) == (3, 1)


def train_and_save(case, folder, layout):
    run = multi_rank.trainer(case, folder, layout)
    run.train()
    run.save_model()
    return multi_rank.weights(run)


@pytest.mark.parametrize(
    "family, kind, lora, size, layout",
    [
        ("gpt2", "SFT", False, 3, SHARDED),
        ("qwen2", "SFT", False, 2, {"pipeline_parallel_degree": 2}),
        ("llama", "Reward", False, 4, BOTH),
        ("qwen2", "SFT", True, 3, SHARDED),
        ("gpt2", "SFT", True, 4, BOTH | {"save_merged_model": True}),
        ("llama", "SFT", False, 2, {}),
    ],
)
def test_transformers_loads_what_is_saved(family, kind, lora, size, layout, launch, deep_folder, tmp_path):
    case = Case(kind, deep_folder(family, scores=kind == "Reward"), lora)
    launch(size).run(train_and_save, case, str(tmp_path / "sharded"), layout | {"save_strategy": "steps"})
    expected = multi_rank.trainer(case, tmp_path / "alone", {})
    expected.train()
    loader = AutoModelForSequenceClassification if kind == "Reward" else AutoModelForCausalLM
    for folder in (tmp_path / "sharded", tmp_path / "sharded/checkpoint-3"):
        runs.assert_computes_as(loader.from_pretrained(folder), expected)
        assert not list(folder.glob(".*"))
    if layout and not lora:
        index = json.loads((tmp_path / "sharded/model.safetensors.index.json").read_text())
        assert len(set(index["weight_map"].values())) == size


def train_twice(case, folder, layout):
    run = multi_rank.trainer(case, folder, layout | {"max_steps": 1} | EVERY_STEP)
    for _ in range(2):
        run.train()
        run.save_model()
    critic = (run._models.critic or run._models.policy).engine
    return {name: critic.gather(name).clone() for name in sorted(critic.shapes())}, run._data.template_time


@pytest.mark.parametrize(("layout", "is_separate"), [(SHARDED, True), (PIPELINE, False), ({}, True)])
def test_ranks_archive_a_run_and_save_the_critic(layout, is_separate, launch, deep_folder, tmp_path):
    case = Case("PPO", deep_folder("qwen2"))
    critic = {"value_model_path": deep_folder("qwen2", scores=True)} if is_separate else {}
    (weights, now), (_, others_now) = launch(2).run(train_twice, case, str(tmp_path), layout | critic)
    files = tmp_path.glob("value_model/*.safetensors")
    saved = {name: tensor for path in files for name, tensor in load_file(path).items()}
    assert ("score.weight" if is_separate else "value_head.weight") in saved
    assert not runs.changed(saved, weights) and now == others_now
    assert {"checkpoint-1", "value_model"} <= {path.name for path in tmp_path.glob("previous-runs/run-1/*")}


def use_the_model(folder, lora):
    """Each rank brings a model whose new parts it has drawn by itself."""
    torch.manual_seed(launches.rank())
    module = traces.policy("qwen2", **multi_rank.SHAPE)
    torch.nn.init.normal_(module.model.norm.weight)
    if lora:
        module = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules="all-linear"))
    options = {"fsdp": bool(lora), "ddp_timeout": 30}
    run = runs.trainer("SFT", module, folder, options, processing_class=tiny.tokenizer())
    if lora:
        with pytest.raises(BurnishError, match="gather_model"):
            runs.trainer("SFT", module, folder, options, processing_class=tiny.tokenizer())
    run.train()
    return tiny.logits(module, runs.PROBE), multi_rank.weights(run)


@pytest.mark.parametrize("lora", [False, True])
def test_a_loaded_model_starts_as_the_first_ranks_and_receives_the_training(lora, launch, tmp_path):
    first, second = launch(2).run(use_the_model, str(tmp_path), lora)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    module = traces.policy("qwen2", **multi_rank.SHAPE)
    if lora:
        module = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules="all-linear"))
    for name, parameter in module.named_parameters():
        plain = name.removeprefix("base_model.model.").replace(".default", "").replace(".base_layer", "")
        parameter.data = first[1][plain]
    torch.testing.assert_close(first[0], tiny.logits(module, runs.PROBE))


def gather_and_merge(case, folder, layout):
    run = multi_rank.trainer(case, folder, layout)
    assert run.model.config.model_type == "qwen2"
    run.train()
    if layout:
        for use in (
            lambda: tiny.logits(run.model, runs.PROBE),
            run.model.merge_and_unload,
            run.model.state_dict,
        ):
            with pytest.raises(BurnishError, match="gather_model"):
                use()
    replies = run.generate(["The sky", "Rain"], temperature=0, max_new_tokens=5)
    return replies, tiny.logits(run.gather_model().merge_and_unload(), runs.PROBE)


def test_a_sharded_model_is_used_through_the_trainer_or_gathered(launch, deep_folder, tmp_path):
    case = Case("SFT", deep_folder("qwen2"), lora=True)
    replies, logits = gather_and_merge(case, str(tmp_path), {})
    for found in launch(4).run(gather_and_merge, case, str(tmp_path), BOTH):
        assert found[0] == replies
        torch.testing.assert_close(found[1], logits, rtol=1e-4, atol=1e-4)


def act_on_the_first_rank_alone(case, folder):
    run = multi_rank.trainer(case, folder, {})
    with run.args.main_process_first():
        assert run.accelerator.unwrap_model(run.model) is run.model
    run.train()
    run.accelerator.wait_for_everyone()
    if run.accelerator.is_main_process:
        run.model = run.model.merge_and_unload()
        run.save_model()
        return run.generate(["The sky"], max_new_tokens=3)
    return None


def test_a_rank_with_the_whole_model_saves_and_generates_alone(launch, deep_folder, tmp_path):
    assert launch(2).run(
        act_on_the_first_rank_alone, Case("SFT", deep_folder("qwen2"), lora=True), str(tmp_path)
    )[0]
    assert (tmp_path / "model.safetensors").is_file()


def evaluate_and_keep_the_best(case, folder, layout):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "load_best_model_at_end": True,
        "save_total_limit": 1,
    }
    options |= {"metric_for_best_model": "loss", "greater_is_better": True}
    run = multi_rank.trainer(case, folder, layout | options, eval_dataset=multi_rank.rows(case.kind)[:13])
    start = multi_rank.weights(run)
    run.train()
    return run.state.log_history, traces.moved(start, multi_rank.weights(run)), runs.checkpoints(folder)


@pytest.mark.parametrize("kind, size, layout", [("SFT", 3, SHARDED), ("GRPO", 4, BOTH), ("DPO", 2, {})])
def test_evaluation_and_the_best_model(kind, size, layout, launch, deep_folder, tmp_path):
    case = Case(kind, deep_folder("qwen2"))
    logs, changes, kept = evaluate_and_keep_the_best(case, str(tmp_path / "alone"), {})
    for found in launch(size).run(evaluate_and_keep_the_best, case, str(tmp_path / "sharded"), layout):
        traces.assert_same_logs(found[0], logs, unlike=("state_bytes",))
        traces.assert_same_tensors(found[1], changes, "change")
        assert found[2] == kept
