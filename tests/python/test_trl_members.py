"""What scripts import from TRL and read from its trainers."""

import copy
import importlib
import itertools
import json
import math
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import datasets
import peft
import pytest
import runs
import tiny
import tool_use
import torch
import transformers
import trl

import burnish
from burnish import BurnishError, _engine, rewards
from burnish.configs import TRAINER_CONFIGS
from burnish.configs.batches import check_rollout_size
from burnish.configs.not_built import INSTEAD

USER, YES, NO = (
    [{"role": role, "content": text}]
    for role, text in [("user", "Hi?"), *zip(["assistant"] * 2, "YN", strict=True)]
)


def test_every_name_of_trls_imports_and_those_that_are_not_built_say_what_to_use():
    public = {name for names in trl._import_structure.values() for name in names}
    assert sorted(public - {*burnish.__all__, *INSTEAD}) == []
    assert all(hasattr(burnish, name) for name in burnish.__all__)
    for name in INSTEAD:
        with pytest.raises(BurnishError, match=f"does not have TRL's {name}. [A-Z]"):
            getattr(burnish, name)(1, any_keyword=2)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": USER + YES},
        {"prompt": USER},
        {"prompt": USER, "completion": YES, "label": True},
        {"prompt": USER, "chosen": YES, "rejected": NO},
        {"chosen": USER + YES, "rejected": USER + NO},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"conversations": [{"from": "user", "value": "Hi?"}]},
    ],
)
def test_row_helpers_equal_trls(row):
    names = "is_conversational is_conversational_from_value maybe_convert_to_chatml maybe_extract_prompt"
    for name in names.split():
        assert getattr(burnish, name)(row) == getattr(trl, name)(copy.deepcopy(row))
    tokenizer, rows = tiny.tokenizer(), datasets.Dataset.from_list([row] * 2)
    assert burnish.maybe_apply_chat_template(row, tokenizer) == trl.maybe_apply_chat_template(row, tokenizer)
    assert list(burnish.maybe_unpair_preference_dataset(rows)) == list(
        trl.maybe_unpair_preference_dataset(rows)
    )


def test_older_helpers_prepare_a_model_and_train_only_on_its_answers(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    model, tokenizer = burnish.setup_chat_format(tiny.model(), tokenizer)
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids("<|im_end|>")
    chat = tokenizer.apply_chat_template(USER, tokenize=False, add_generation_prompt=True)
    assert chat == "<|im_start|>user\nHi?<|im_end|>\n<|im_start|>assistant\n"
    templates = "<|im_start|>assistant\n", "<|im_start|>user\n"
    collator = burnish.DataCollatorForCompletionOnlyLM(*templates, tokenizer=tokenizer)
    rows = [{"messages": USER + YES + USER + NO}] * 4
    run = runs.trained(
        "SFT", model, tmp_path, processing_class=tokenizer, data_collator=collator, train_dataset=rows
    )
    labels = next(iter(run.get_train_dataloader()))["labels"][0]
    assert tokenizer.decode(labels[labels != -100]) == "Y<|im_end|>\nN<|im_end|>\n"


def test_clone_chat_template_equals_trls(tmp_path):
    other = tiny.tokenizer()
    other.add_special_tokens({"eos_token": "<|stop|>"})
    other.save_pretrained(tmp_path)
    ours, theirs = (
        each.clone_chat_template(tiny.model(), tiny.tokenizer(), str(tmp_path)) for each in (burnish, trl)
    )
    assert (ours[0].config.to_dict(), ours[1].get_vocab(), ours[2]) == (
        theirs[0].config.to_dict(),
        theirs[1].get_vocab(),
        theirs[2],
    )


@pytest.mark.parametrize("config", TRAINER_CONFIGS)
def test_transformers_parser_takes_a_scripts_three_configs(config):
    classes = (burnish.ScriptArguments, config, burnish.ModelConfig)
    words = ["--trust_remote_code", "--use_peft", "--lora_r", "4", "--learning_rate", "0.5"]
    _, args, model = transformers.HfArgumentParser(classes).parse_args_into_dataclasses(words)
    assert (args.trust_remote_code, args.learning_rate) == (True, 0.5)
    assert isinstance(lora := burnish.get_peft_config(model), peft.LoraConfig) and lora.r == 4
    assert burnish.TrlParser(classes).parse_args_and_config(words)[2].trust_remote_code
    assert args.distributed_state.is_main_process and args.distributed_state.num_processes == 1


@pytest.mark.parametrize(
    ("kind", "options", "rows"),
    [
        ("SFT", {"max_length": 9}, runs.TEXTS),
        ("SFT", {}, [{"prompt": USER, "completion": YES, "id": 3}]),
        ("SFT", {}, [{"input_ids": [5, 6, 7], "assistant_masks": [first, 1, 0]} for first in (0, 1)]),
        ("SFT", {"packing": True, "max_length": 48}, runs.TEXTS),
        ("DPO", {}, runs.PAIRS),
        ("Reward", {}, [row | {"margin": 0.5} for row in runs.PAIRS]),
    ],
)
def test_prepared_rows_and_batches_equal_trls_and_can_be_assigned_again(
    kind, options, rows, model_folder, tmp_path
):
    rows = datasets.Dataset.from_list(rows)
    ours = runs.trainer(kind, model_folder(), tmp_path, options, train_dataset=rows, eval_dataset={"a": rows})
    args = getattr(trl, f"{kind}Config")(
        tmp_path, use_cpu=True, bf16=False, pad_to_multiple_of=None, **options
    )
    model = tiny.classifier() if kind == "Reward" else model_folder()
    theirs = getattr(trl, f"{kind}Trainer")(
        model, args=args, train_dataset=rows, processing_class=tiny.tokenizer()
    )
    assert set(ours.train_dataset.column_names) == set(theirs.train_dataset.column_names)
    for name in set(theirs.train_dataset.column_names) - {
        "text",
        "chosen",
        "rejected",
    }:  # TRL adds EOS to those.
        assert ours.train_dataset[:][name] == ours.eval_dataset["a"][:][name] == theirs.train_dataset[:][name]
    found, expected = (run.data_collator(list(run.train_dataset)) for run in (ours, theirs))
    assert all(torch.equal(found[name], expected[name]) for name in found.keys() - {"position_ids"})
    assert ours.train_dataset is ours.train_dataset and ours.given_train_dataset is rows
    again = ours.evaluate(ours.train_dataset.select(range(len(ours.train_dataset))))
    assert again["eval_loss"] == pytest.approx(ours.evaluate()["eval_a_loss"], rel=1e-5)


def test_edits_of_prepared_rows_are_trained_on(model_folder, tmp_path):
    def swap(rows):
        return rows | {"chosen_ids": rows["rejected_ids"], "rejected_ids": rows["chosen_ids"]}

    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in runs.PAIRS]
    expected = runs.trained("DPO", model_folder(), tmp_path, train_dataset=swapped)
    run = runs.trainer("DPO", model_folder(), tmp_path, train_dataset=datasets.Dataset.from_list(runs.PAIRS))
    run.train_dataset.set_transform(swap)
    run.train()
    assert not runs.changed(runs.weights(expected), runs.weights(run))


def test_formatting_func_is_not_applied_to_prepared_rows_again(model_folder, tmp_path):
    rows = datasets.Dataset.from_list(runs.PAIRS)
    run = runs.trainer("SFT", model_folder(), tmp_path, train_dataset=rows, formatting_func=lambda row: "A")
    run.train_dataset = first = run.train_dataset.select(range(4))
    run.train()
    assert list(run.train_dataset["input_ids"]) == list(first["input_ids"])


def test_a_stream_is_shown_with_its_tokens_and_a_loader_has_the_first_batch(model_folder, tmp_path):
    rows = datasets.Dataset.from_list(runs.TEXTS)
    streamed = runs.trainer("SFT", model_folder(), tmp_path, train_dataset=rows.to_iterable_dataset())
    run = runs.trainer("SFT", model_folder(), tmp_path, train_dataset=rows)
    assert [row["labels"] for row in streamed.train_dataset] == run.train_dataset[:]["labels"]
    assert len(next(iter(streamed.get_train_dataloader()))["labels"]) == 4
    loss = run.compute_loss(run.model_wrapped, next(iter(run.get_train_dataloader())))
    run.train()
    assert run.state.log_history[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert "sft" in run.model.model_tags and not run.aux_loss_enabled


@pytest.mark.parametrize("model_impl", ["burnish", "transformers"])
def test_ref_model_shares_the_references_weights(model_impl, model_folder, tmp_path):
    options = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0}
    run = runs.trainer("GRPO", model_folder(), tmp_path, options | {"model_impl": model_impl})
    reference, before = run.ref_model, tiny.logits(run.model, runs.PROBE)
    run.add_callback(
        runs.at("step_end", 1, lambda: torch.testing.assert_close(tiny.logits(reference, runs.PROBE), before))
    )
    run.train()
    assert not torch.allclose(tiny.logits(run.model, runs.PROBE), before)
    runs.assert_computes_as(reference, run)
    assert runs.trainer("GRPO", model_folder(), tmp_path).ref_model is None


def test_reward_processing_classes_has_an_item_for_each_reward(model_folder, tmp_path):
    tiny.classifier().save_pretrained(tmp_path / "judge")
    tiny.tokenizer().save_pretrained(tmp_path / "judge")
    run = runs.trainer("GRPO", model_folder(), tmp_path, reward_funcs=[runs.even, str(tmp_path / "judge")])
    of_function, of_model = run.reward_processing_classes
    assert of_function is None and of_model.name_or_path == str(tmp_path / "judge")
    assert run.reward_func_names == ["even", "judge"]


def test_an_environments_tools_rewards_and_instances_are_on_the_trainer(tmp_path):
    given = {"processing_class": tool_use.tokenizer(), "train_dataset": tool_use.PROMPTS}
    options = tool_use.OPTIONS | {"reward_weights": [0.5], "max_steps": 1}
    run = runs.trainer(
        "GRPO", tool_use.model(), tmp_path, options, environment_factory=tool_use.Counter, **given
    )
    assert [tool.__name__ for tool in run.tools] == ["add"] and run.environments is None
    assert run.reward_func_names == [each.__name__ for each in run.reward_funcs] == ["even", "Counter"]
    assert run.reward_weights.tolist() == [0.5, 1] and len(run.reward_processing_classes) == 2
    run.reward_weights[0] *= 4
    run.train()
    logs, rewarded = run.state.log_history[0], run.reward_funcs[-1](environments=run.environments)
    assert logs["rewards/Counter/mean"] == pytest.approx(sum(rewarded) / len(rewarded))
    assert logs["reward"] == pytest.approx(2 * logs["rewards/even/mean"] + logs["rewards/Counter/mean"])
    with pytest.raises(BurnishError, match="must end with a 1"):
        run.reward_weights = torch.tensor([1.0, 2.0])
    for name, message in [("reward_funcs", "must still end with .*: Counter"), ("tools", "cannot be edited")]:
        removed = getattr(run, name).pop()
        with pytest.raises(BurnishError, match=message):
            run.train()
        getattr(run, name).append(removed)


def test_entropy_coef_is_the_adapted_value_also_after_resuming(model_folder, tmp_path):
    options = {"use_adaptive_entropy": True, "entropy_coef": 0.1, "entropy_target": 99, "logging_steps": 10}
    options |= {"save_strategy": "steps", "save_steps": 1}
    run = runs.trained("GRPO", model_folder(), tmp_path / "first", options)
    summary = run.state.log_history[-1]
    assert (run.entropy_coef, run.args.entropy_coef) == (pytest.approx(0.11), 0.1)
    assert summary["policy_loss"] is not None and 0.1 < summary["entropy_coef"] <= run.entropy_coef
    run.entropy_coef = 0.3
    assert run.entropy_coef == 0.3
    run, seen = runs.trainer("GRPO", model_folder(), tmp_path / "second", options), []
    run.add_callback(runs.at("step_begin", 1, lambda: seen.append(run.entropy_coef)))
    run.add_callback(runs.at("step_begin", 1, lambda: setattr(run, "entropy_coef", 0.3)))
    with pytest.raises(BurnishError, match="entropy_coef cannot change during training"):
        run.train(tmp_path / "first/checkpoint-1")
    assert seen == [pytest.approx(0.105)]


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_a_sequences_ratio_with_a_sum_over_tokens_gets_a_notice(loss_type, model_folder, tmp_path, caplog):
    options = {"importance_sampling_level": "sequence", "loss_type": loss_type}
    runs.trainer("GRPO", model_folder(), tmp_path, options)
    assert ("For GSPO's objective" in caplog.text) == (loss_type == "dapo")


def test_names_import_from_trls_submodules():
    from burnish.experimental.gkd import GKDTrainer
    from burnish.experimental.orpo import ORPOConfig, ORPOTrainer

    for name in trl.__all__:
        path = getattr(getattr(trl, name), "__module__", "")
        if path.startswith(
            ("trl.trainer.", "trl.data_utils", "trl.scripts.utils", "trl.chat_template_utils")
        ):
            module = importlib.import_module(path.replace("trl", "burnish", 1))
            assert getattr(module, name).__name__ == name
    assert burnish.trainer.sft_trainer.SFTTrainer is burnish.SFTTrainer
    assert (ORPOConfig, ORPOTrainer) == (burnish.ORPOConfig, burnish.ORPOTrainer)
    with pytest.raises(BurnishError, match="Use DistillationTrainer"):
        GKDTrainer()


def test_a_quantised_model_says_so_and_can_be_trained_again(model_folder, tmp_path):
    given = {"peft_config": runs.LORA, "quantization_config": {"load_in_4bit": True}}
    run = runs.trainer("SFT", model_folder(), tmp_path, **given)
    assert run.model.is_loaded_in_4bit and run.model.base_model.model.is_loaded_in_4bit
    run.train()
    runs.assert_computes_as(run.model, runs.trainer("DPO", run.model, tmp_path / "second"))


def test_the_summary_has_the_metrics_of_the_steps_since_the_last_full_interval(model_folder, tmp_path):
    *_, last, summary = runs.trained(
        "GRPO", model_folder(), tmp_path, {"logging_steps": 10}
    ).state.log_history
    assert summary["reward"] == last["reward"] and "loss" not in summary


def test_do_sample_false_is_greedy(model_folder, tmp_path):
    for do_sample, distinct in [(True, 4), (False, 1)]:
        run = runs.trainer("GRPO", model_folder(), tmp_path, {"generation_kwargs": {"do_sample": do_sample}})
        assert len(set(run.generate(["The sky"], num_generations=4))) == distinct


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("rank", [4, 2], ids=["the same", "another"])
def test_an_adapter_with_a_peft_config_starts_from_that_adapter(rank, is_loaded, model_folder, tmp_path):
    first = runs.trained("SFT", model_folder(), tmp_path / "first", peft_config=runs.LORA)
    first.save_model()
    model = tmp_path / "first"
    model = peft.AutoPeftModelForCausalLM.from_pretrained(model) if is_loaded else model
    run = runs.trainer(
        "DPO", model, tmp_path / "second", peft_config=peft.LoraConfig(**runs.LORA | {"r": rank})
    )
    runs.assert_computes_as(first.model, run)
    run.train()
    run.save_model()
    assert (tmp_path / "second/base_model").exists() == (rank != 4)
    runs.assert_computes_as(saved := peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "second"), run)
    assert not torch.allclose(*(tiny.logits(each.eval(), runs.PROBE) for each in (saved, first.model)))


def test_built_in_rewards_pickle_and_run_on_any_thread():
    batch = {"completions": [r"\boxed{2}"], "solution": ["$2$"], "completion_ids": [[1, 1, 1, 1, 1]]}
    made = rewards.get_soft_overlong_punishment(6, 2), rewards.get_repetition_penalty_reward(2)
    for function in (*made, rewards.get_cosine_scaled_reward(10), rewards.accuracy_reward):
        copied = pickle.loads(pickle.dumps(function))
        assert copied.__name__ == function.__name__
        with ThreadPoolExecutor() as pool:
            assert pool.submit(copied, **batch).result() == function(**batch) != [0]


def test_every_value_that_a_batch_error_names_works():
    refused = 0
    for batch, steps, group, replicas, total in itertools.product(
        (1, 5, 6), (1, 3), (4, 7), (1, 2), (None, 30)
    ):
        options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": steps}
        options |= {"num_generations": group, "generation_batch_size": total}
        options = burnish.GRPOConfig(**options).engine_options() | {"reward_names": ["reward"]}
        try:
            check_rollout_size(options, replicas)
            mends = [{}]
        except BurnishError as error:
            advice = str(error).partition(" Set ")[2].replace("it to", "generation_batch_size to")
            found = re.findall(r"(\w+) to (\d+)(?: or (\d+))?", advice)
            mends = [{name: int(value)} for name, *values in found for value in values if value]
            refused += bool(mends)
        for mend in mends:
            _engine.check_options("grpo", json.dumps(options | mend), replicas)
    assert refused > 30


@pytest.mark.parametrize("model_impl", ["burnish", "transformers"])
def test_a_given_ref_model_shows_what_sync_ref_model_made_of_it(model_impl, tmp_path):
    options = {"max_steps": 1, "sync_ref_model": True, "ref_model_sync_steps": 1, "model_impl": model_impl}
    given = {"ref_model": tiny.model(seed=1), "processing_class": tiny.tokenizer()}
    run = runs.trained("DPO", tiny.model(), tmp_path, options, **given)
    for name, start in tiny.model(seed=1).named_parameters():
        expected = start.lerp(run.model.get_parameter(name).cpu(), 0.6)
        torch.testing.assert_close(run.ref_model.get_parameter(name).cpu(), expected)


def test_ref_model_init_kwargs_load_the_reference(model_folder, tmp_path):
    options = {"ref_model_init_kwargs": {"rms_norm_eps": 0.5}}
    named = runs.trainer("DPO", model_folder(), tmp_path, options, ref_model=model_folder())
    loaded = type(named.model).from_pretrained(model_folder(), rms_norm_eps=0.5)
    expected = runs.trainer("DPO", model_folder(), tmp_path, ref_model=loaded).evaluate(runs.PAIRS)
    assert named.evaluate(runs.PAIRS)["eval_loss"] == expected["eval_loss"] != pytest.approx(math.log(2))
    with pytest.raises(BurnishError, match="needs a `ref_model` that is a name"):
        runs.trainer("DPO", model_folder(), tmp_path, options)


def test_older_names_of_scripts_mean_the_current_ones(model_folder, tmp_path):
    row, tokenizer = {"messages": [{"role": "user", "content": "Why?"}]}, tiny.tokenizer()
    for apply in (burnish.apply_chat_template, burnish.maybe_apply_chat_template):
        assert apply(row, tokenizer=tokenizer) == trl.apply_chat_template(row, tokenizer)
    assert burnish.DPOConfig(loss_type="aot_pair").loss_type == ["aot_unpaired"]
    older = {"input_ids_chosen": [5, 6, 9], "attention_mask_chosen": [1, 1, 0]}
    older |= {"input_ids_rejected": [5, 7, 8], "attention_mask_rejected": [1, 1, 1]}
    run = runs.trainer("Reward", model_folder(), tmp_path, train_dataset=[older])
    current = {"chosen_ids": [5, 6], "rejected_ids": [5, 7, 8]}
    assert run.evaluate([older])["eval_loss"] == run.evaluate([current])["eval_loss"]


def test_generation_kwargs_of_beam_search_count_only_with_beams():
    keys = {"num_beams": 1, "length_penalty": -0.1}
    config = burnish.GRPOConfig(generation_kwargs=keys)
    assert config.engine_options() == burnish.GRPOConfig().engine_options()
    assert config.without_effect() == [f"generation_kwargs's {key}" for key in keys]
    with pytest.raises(BurnishError, match="no beam search"):
        burnish.GRPOConfig(generation_kwargs=keys | {"num_beams": 2})


def test_generation_config_shows_every_stop_token(model_folder, tmp_path):
    trainer = runs.trainer("GRPO", model_folder(), tmp_path, {"stop_token_id": 77})
    assert {trainer.tokenizer.eos_token_id, 77} <= {*trainer.generation_config.eos_token_id}
    assert trainer.generation_config.pad_token_id == trainer.tokenizer.pad_token_id
    with pytest.raises(BurnishError, match="not eos_token_id"):
        trainer.generation_config.eos_token_id = 5


def test_a_dict_of_environments_needs_rows_that_choose(tmp_path):
    class Game:
        def reset(self, **_):
            return "Play."

    with pytest.raises(BurnishError, match="needs a train_dataset whose `environment` column"):
        runs.trainer("GRPO", tool_use.model(), tmp_path, environment_factory={"a": Game}, train_dataset=None)
