"""Episodes with tools give the gradients of plain transformers, TRL's tokens, and the same however they
run."""

import itertools
import random
import time

import datasets
import multi_rank
import pytest
import runs
import tiny
import tool_use
import torch
import traces
import trl

import burnish

pytestmark = pytest.mark.every_device

SIMPLE = {"keep_episode_cache": False, "reuse_rollout_activations": False}
BY_KIND = {"PPO": {"num_ppo_epochs": 1}, "PRIME": {"oversample_factor": 1}}


def sampled_mask(tokenizer, ids):
    """Inserted tokens run from after a stop token to the end of the next reply's header."""
    header, mask, is_sampled = tokenizer.encode("<|start|>assistant\n"), [], True
    for at, token in enumerate(ids):
        mask.append(is_sampled)
        is_sampled = token != 2 if is_sampled else ids[: at + 1][-len(header) :] == header
    return mask


def test_gradients_are_those_of_plain_transformers(family, tmp_path):
    found = tool_use.train("GRPO", tmp_path, {"max_steps": 1}, family)
    module, tokenizer = tool_use.model(family), tool_use.tokenizer()
    rewards = torch.tensor(traces.varied([ids for *_, ids in found.episodes])).view(2, 4)
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    terms, lengths = [], []
    for (_, prompt, _, ids), advantage in zip(found.episodes, advantages, strict=True):
        start = tokenizer.apply_chat_template(prompt, tools=[tool_use.add], add_generation_prompt=True)[
            "input_ids"
        ]
        log_probs = module(torch.tensor([start + ids])).logits[0, len(start) - 1 : -1].log_softmax(1)
        mask = torch.tensor(sampled_mask(tokenizer, ids))
        terms.append(-advantage * log_probs[range(len(ids)), ids][mask])
        lengths.append(int(mask.sum()))
    torch.cat(terms).mean().backward()
    expected = {name: value.grad for name, value in module.named_parameters()}
    traces.assert_same_tensors(found.gradients[0], expected, "gradient")
    assert found.logged("completions/mean_length") == [pytest.approx(sum(lengths) / 8)]
    assert sum(lengths) < sum(len(ids) for *_, ids in found.episodes)


@traces.cases(
    "options, arguments",
    tools=({}, {"tools": [tool_use.add]}),
    one_round=({"max_tool_calling_iterations": 1}, {"tools": [tool_use.slow_add(lambda: 0)]}),
    environment=({}, {"environment_factory": tool_use.Counter}),
)
def test_greedy_episodes_are_trls(options, arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    options = options | {"top_k": 1, "num_generations": 2, "per_device_train_batch_size": 16, "max_steps": 1}
    turns = 0
    for seed in (2, 3, 4, 5):
        found = tool_use.train(
            "GRPO", tmp_path / "ours", options, model=tool_use.model(seed=seed), **arguments
        )
        tokenizer, recorder = tool_use.tokenizer(), tool_use.Recorder()
        tokenizer.response_template = tool_use.RESPONSE_TEMPLATE
        settings = traces.settings("GRPO", tool_use.OPTIONS | options) | {"use_cpu": True}
        peer = trl.GRPOTrainer(
            tool_use.model(seed=seed),
            recorder,
            trl.GRPOConfig(str(tmp_path / "theirs"), gradient_checkpointing=False, **settings),
            datasets.Dataset.from_list(tool_use.PROMPTS),
            processing_class=tokenizer,
            **arguments,
        )
        peer.train()
        assert found.episodes == recorder.episodes
        wanted = {
            name: value
            for name, value in peer.state.log_history[0].items()
            if name.startswith(("tools/", "completions/", "reward", "num_tokens"))
        }
        assert {name: found.logs[0][name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
        turns = max(turns, found.logs[0]["tools/turns"])
    assert turns > 1.2


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma3_text", "phi3", "qwen3_moe", "qwen3_5_text", "gpt2", "phi", "lfm2"]
)
def test_keeping_the_cache_and_the_tape_equals_prefilling_each_turn(family, tmp_path):
    expected = tool_use.train("GRPO", tmp_path / "simple", SIMPLE, family)
    tool_use.assert_same(tool_use.train("GRPO", tmp_path / "kept", {}, family), expected)


@pytest.mark.parametrize("kind", ["RLOO", "PPO", "PRIME"])
def test_the_other_trainers_and_evaluation(kind, tmp_path):
    options = BY_KIND.get(kind, {}) | {"eval_strategy": "steps", "eval_steps": 2}
    given = {"environment_factory": tool_use.Counter, "eval_dataset": tool_use.PROMPTS[:2]}
    options |= {"reward_weights": [0.1]} if kind == "PRIME" else {}
    expected = tool_use.train(kind, tmp_path / "simple", options | SIMPLE, **given)
    tool_use.assert_same(tool_use.train(kind, tmp_path / "kept", options, **given), expected)
    assert expected.logged("eval_tools/call_frequency")[0] > 0
    assert expected.logged("eval_rewards/Counter/mean")[0] > 0


def test_inserted_tokens_have_no_value_target_and_gae_steps_over_them(tmp_path):
    seen = []

    @burnish.policy_loss(per_token=False)
    def watching(log_probs, returns, mask):
        seen.append((returns, mask))
        return -log_probs

    options = {"max_steps": 1, "num_ppo_epochs": 1, "kl_coef": 0.0, "gamma": 0.5, "lam": 1.0}
    found = tool_use.train("PPO", tmp_path, options, policy_loss=watching)
    expected = []
    for *_, ids in found.episodes:
        count = sum(sampled_mask(tool_use.tokenizer(), ids))
        expected.append([traces.varied([ids])[0] * 0.5**left for left in reversed(range(count))])
    returns, mask = seen[0]
    rows = [row[is_token > 0].tolist() for row, is_token in zip(returns, mask, strict=True)]

    def order(row):
        return len(row), round(row[-1], 3)

    assert list(itertools.chain(*sorted(rows, key=order))) == pytest.approx(
        list(itertools.chain(*sorted(expected, key=order))), abs=1e-5
    )


@traces.cases(
    "options",
    async_tools={},
    few_at_once={"max_live_sequences": 3},
    small_micro_batches={"micro_batch_tokens": 16},
)
def test_the_order_in_which_tools_return_changes_only_rounding(options, tmp_path):
    draws = random.Random(0)
    found = tool_use.train(
        "GRPO", tmp_path / "async", options, tools=[tool_use.slow_add(lambda: draws.random() / 30)]
    )
    tool_use.assert_same(found, tool_use.train("GRPO", tmp_path / "plain"))


def test_a_resumed_rollout_keeps_its_mask_and_full_determinism_gives_the_same_bits(tmp_path):
    options = tool_use.OPTIONS | {"num_iterations": 2, "max_steps": 4, "beta": 0.1, "full_determinism": True}
    options = traces.settings("GRPO", options | {"save_strategy": "steps", "save_steps": 1})
    model = tool_use.save(tmp_path / "model")

    def run(name, resume=None):
        tools = [tool_use.slow_add(lambda: time.perf_counter() * 1e6 % 1 / 50)]
        trainer = runs.trainer(
            "GRPO",
            model,
            tmp_path / name,
            options,
            train_dataset=tool_use.PROMPTS,
            reward_funcs=traces.varied,
            tools=tools,
        )
        trainer.train(resume)
        return runs.weights(trainer)

    assert not runs.changed(run("whole"), run("resumed", tmp_path / "whole/checkpoint-1"))


def on_ranks(model, folder, layout):
    replicas = 2 if "fsdp" in layout else 1
    options = tool_use.OPTIONS | {
        "per_device_train_batch_size": 12 // replicas,
        "log_completions": True,
        "num_completions_to_print": 0,
    }
    given = {
        "environment_factory": tool_use.Counter,
        "train_dataset": tool_use.PROMPTS,
        "reward_funcs": traces.varied,
    }
    run = runs.trainer("GRPO", model, folder, traces.settings("GRPO", options | layout), **given)
    start = multi_rank.weights(run)
    run.train()
    rows = runs.read_lines(f"{folder}/completions.jsonl") if run.args.should_save else []
    texts = [(row["prompt"], row["segments"]) for row in rows]
    return multi_rank.Outcome(run.state.log_history, traces.moved(start, multi_rank.weights(run)), texts)


@traces.cases("layout", sharded={"fsdp": "full_shard"}, pipelined={"pipeline_parallel_degree": 2})
def test_two_ranks_equal_one(layout, launch, tmp_path):
    model = tool_use.save(tmp_path / "model", num_hidden_layers=4)
    expected = on_ranks(model, tmp_path / "alone", {})
    multi_rank.assert_same(launch(2).run(on_ranks, model, str(tmp_path / "ranks"), layout)[0], expected)
    assert any(len(segments) > 2 for _, segments in expected.completions)
    assert all("Start at" in prompt for prompt, _ in expected.completions)


def test_a_rollout_func_that_replays_episodes_trains_as_they_did(tmp_path):
    options = {"num_iterations": 2, "beta": 0.1}
    expected, tokenizer = tool_use.train("GRPO", tmp_path / "tools", options), tool_use.tokenizer()

    def replay(prompts, trainer):
        by_prompt = {prompt[0]["content"]: [] for prompt in prompts}
        for _, prompt, _, ids in expected.episodes:
            by_prompt[prompt[0]["content"]].append(ids)
        completions = list(itertools.chain(*by_prompt.values()))
        return {
            "prompt_ids": tokenizer.apply_chat_template(
                prompts, tools=[tool_use.add], add_generation_prompt=True
            )["input_ids"],
            "completion_ids": completions,
            "logprobs": None,
            "env_mask": [sampled_mask(tokenizer, ids) for ids in completions],
            "score": traces.varied(completions),
        }

    def recorder(score, **_):
        return score

    found = tool_use.train("GRPO", tmp_path / "replayed", options, rollout_func=replay, reward_funcs=recorder)
    traces.assert_same(
        found, expected, {f"tools/{name}" for name in ("call_frequency", "failure_frequency", "turns")}
    )


def two_turns(prompts, trainer):
    first = trainer.generate_rollouts(prompts, max_new_tokens=3)
    starts = [
        prompt + ids + [7, 8]
        for prompt, ids in zip(first["prompt_ids"], first["completion_ids"], strict=True)
    ]
    second = trainer.generate_rollouts(starts, max_new_tokens=3)
    pairs = list(zip(first["completion_ids"], second["completion_ids"], strict=True))
    return first | {
        "completion_ids": [[*one, 7, 8, *two] for one, two in pairs],
        "env_mask": [[1] * len(one) + [0, 0] + [1] * len(two) for one, two in pairs],
    }


def test_a_rollout_func_samples_with_the_weights_that_train(tmp_path):
    found = tool_use.train(
        "GRPO", tmp_path, model=tiny.model(), processing_class=tiny.tokenizer(), rollout_func=two_turns
    )
    assert len({tuple(ids) for *_, ids in found.episodes}) == 16
    assert found.logged("completions/max_length") == [6, 6]
    assert all(found.logged("grad_norm"))
