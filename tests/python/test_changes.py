"""What a script or a callback changes on a trainer, its config or its model is honoured or refused."""

import copy
import inspect
import re

import pytest
import runs
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from transformers import TrainerCallback

import burnish
from burnish.trainers import compatibility

CONSTANT = {"lr_scheduler_type": "constant"}
OTHER_TEXTS = [{"text": sentence[::-1]} for sentence in tiny.SENTENCES]
OTHER_PROMPTS = [{"prompt": sentence[::-1]} for sentence in tiny.SENTENCES]
LAYER = "model.layers.0."


def odd(completion_ids, **_):
    return [float(ids[0] % 2) for ids in completion_ids]


def logged(run, name):
    return [entry[name] for entry in run.state.log_history if name in entry]


def set_trainable(module, prefix, value):
    for name, parameter in module.named_parameters():
        if prefix in name:
            parameter.requires_grad_(value)


@pytest.fixture
def make(model_folder, tmp_path_factory):
    def trainer(kind, options=None, model=None, **arguments):
        folder = tmp_path_factory.mktemp("run")
        return runs.trainer(kind, model or model_folder(), folder, options, **arguments)

    return trainer


def assert_train_alike(one, other):
    one.train()
    other.train()
    assert not runs.changed(runs.weights(one), runs.weights(other))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("SFT", "train_dataset", OTHER_TEXTS),
        ("GRPO", "train_dataset", OTHER_PROMPTS),
        ("GRPO", "reward_funcs", [odd]),
        ("PPO", "reward_funcs", odd),
    ],
)
def test_an_assigned_input_trains_as_one_that_was_given(make, kind, name, value):
    assigned = make(kind)
    setattr(assigned, name, value)
    assert_train_alike(assigned, make(kind, **{name: value}))


def test_rewards_and_rows_that_are_added_in_place_count(make):
    grown = make("GRPO", train_dataset=list(runs.PROMPTS))
    grown.reward_funcs.append(odd)
    grown.reward_weights = torch.tensor([1.0, 3.0])
    grown.train_dataset += OTHER_PROMPTS
    given = {"reward_funcs": [runs.even, odd], "train_dataset": runs.PROMPTS + OTHER_PROMPTS}
    assert_train_alike(grown, make("GRPO", {"reward_weights": [1, 3]}, **given))


def test_an_assigned_eval_dataset_is_evaluated_even_during_training(make):
    options = {"eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.0}
    run = make("SFT", options, eval_dataset=runs.TEXTS)
    run.add_callback(runs.at("step_end", 2, lambda: setattr(run, "eval_dataset", OTHER_TEXTS)))
    expected = [run.evaluate(rows)["eval_loss"] for rows in (runs.TEXTS, OTHER_TEXTS)]
    run.train()
    assert logged(run, "eval_loss")[-2:] == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("SFT", "max_length", 4),
        ("SFT", "packing", True),
        ("DPO", "beta", 0.7),
        ("GRPO", "max_prompt_length", 2),
        ("GRPO", "stop_token_id", 7),
        ("GRPO", "beta", 0.3),
    ],
)
def test_an_option_that_is_set_after_construction_counts(make, kind, name, value):
    later = make(kind)
    setattr(later.args, name, value)
    assert_train_alike(later, make(kind, {name: value}))


def test_an_assigned_config_and_a_changed_trl_config_take_effect(make, model_folder, tmp_path):
    given = make("SFT", {"learning_rate": 0.05})
    assigned = make("SFT")
    assigned.args = copy.copy(given.args)
    assigned.args.output_dir = str(tmp_path / "assigned")
    assert_train_alike(assigned, given)
    theirs = trl.SFTConfig(str(tmp_path / "trl"), max_steps=1, use_cpu=True, bf16=False)
    run = burnish.SFTTrainer(model_folder(), theirs, train_dataset=runs.TEXTS)
    theirs.max_steps = 3
    assert run.train().global_step == 3


def test_a_template_and_stop_ids_that_are_set_after_construction_count(make):
    chats = [{"prompt": [{"role": "user", "content": sentence}]} for sentence in tiny.SENTENCES]
    template, stops = tiny.CHAT_TEMPLATE.replace("\n", ": "), list(range(2, 100))
    tokenizer, model = tiny.tokenizer(), tiny.model()
    tokenizer.chat_template, model.generation_config.eos_token_id = template, stops
    later = make("GRPO", train_dataset=chats)
    later.processing_class.chat_template, later.model.generation_config.eos_token_id = template, stops
    assert_train_alike(later, make("GRPO", None, model, train_dataset=chats, processing_class=tokenizer))


def test_a_value_head_survives_loading_the_model_again(make):
    run = make("PPO")
    run.train()
    before = runs.weights(run)
    set_trainable(run.model, LAYER, False)
    assert before["value_head.weight"].any()
    assert not runs.changed(before, runs.weights(run))


@pytest.mark.parametrize(("name", "value"), [("bf16", True), ("eos_token", "<|pad|>"), ("use_cpu", False)])
def test_an_option_that_loading_has_read_cannot_change(make, name, value):
    run = make("SFT")
    setattr(run.args, name, value)
    with pytest.raises(burnish.BurnishError, match=f"{name} cannot change once the trainer is made"):
        run.train()


@pytest.mark.parametrize("through", ["args", "trainer", "generation_config"])
def test_a_callback_changes_the_length_of_completions(make, through):
    run = make("GRPO", {"max_steps": 3})
    owner = run if through == "trainer" else getattr(run, through)
    name = "max_new_tokens" if through == "generation_config" else "max_completion_length"
    run.add_callback(runs.at("step_end", 1, lambda: setattr(owner, name, 2)))
    run.add_callback(runs.at("step_begin", 2, lambda: setattr(owner, name, 11)))
    run.train()
    assert logged(run, "completions/max_length") == [6, 2, 11]


def test_a_callback_changes_beta_as_in_trl(model_folder, tmp_path):
    options = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "logging_steps": 1}
    options |= {
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    }
    losses = []
    for library in (burnish, trl):
        args = library.DPOConfig(str(tmp_path / library.__name__), **options)
        rows = Dataset.from_list(runs.PAIRS)
        run = library.DPOTrainer(model_folder(), args=args, train_dataset=rows)
        run.add_callback(runs.at("step_end", 2, lambda run=run: setattr(run, "beta", 0.5)))
        run.train()
        run.train()  # The moments go on in both.
        losses.append(logged(run, "loss")[-4:])
    assert losses[0] == pytest.approx(losses[1], rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("kind", runs.KINDS)
def test_new_options_in_every_step_lose_none_of_the_runs_state(make, kind):
    """The option has no bearing on training, so the run must equal one in which nothing changes."""
    options = {"max_steps": 5, "weight_decay": 0.1}
    options |= {"GRPO": {"beta": 0.1, "num_iterations": 2}, "PPO": {"adap_kl_ctrl": True}}.get(kind, {})

    class Restless(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            args.per_device_eval_batch_size += 4

    assert_train_alike(make(kind, options, callbacks=[Restless()]), make(kind, options))


@pytest.mark.parametrize("how", ["by name", "loaded", "lora"])
@pytest.mark.parametrize("iterations", [1, 2])
def test_beta_rises_from_zero_against_the_model_as_it_started(make, model_folder, how, iterations):
    def run(first):
        loaded = (
            transformers.AutoModelForCausalLM.from_pretrained(model_folder()) if how == "loaded" else None
        )
        lora = {"peft_config": runs.LORA | {"lora_dropout": 0.0}} if how == "lora" else {}
        found = make("GRPO", {"max_steps": 5, "beta": first, "num_iterations": iterations}, loaded, **lora)
        found.add_callback(runs.at("step_end", 3, lambda: setattr(found, "beta", 0.5)))
        found.train()
        return found

    late, throughout = run(0.0), run(1e-30)
    assert logged(late, "kl") == pytest.approx(logged(throughout, "kl")[3:], rel=1e-3)
    assert min(logged(late, "kl")) > 1e-4


def test_beta_cannot_rise_from_zero_once_the_starting_weights_are_gone(make, model_folder):
    edited = tiny.randomise(transformers.AutoModelForCausalLM.from_pretrained(model_folder()), seed=3)
    run = make("GRPO", model=edited)
    run.add_callback(runs.at("step_end", 1, lambda: setattr(run, "beta", 0.5)))
    with pytest.raises(burnish.BurnishError, match="above 0 from the start"):
        run.train()


def freezing(run, *steps):
    """Freezes the first layer after one step, and unfreezes it after the next that is named."""
    for step, value in zip(steps, (False, True), strict=False):
        run.add_callback(
            runs.at("step_end", step, lambda value=value: set_trainable(run.model, LAYER, value))
        )
    return run


def test_a_callback_freezes_and_unfreezes_a_layer_as_in_trl(model_folder, tmp_path):
    options = {"max_steps": 6, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "logging_steps": 1}
    options |= {
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    }
    options |= {"weight_decay": 0.3, "adam_epsilon": 1e-2}
    found = []
    for library in (burnish, trl):
        args = library.SFTConfig(str(tmp_path / library.__name__), **options)
        rows = Dataset.from_list(runs.TEXTS)
        found.append(freezing(library.SFTTrainer(model_folder(), args, train_dataset=rows), 1, 4))
        found[-1].train()
    ours, theirs = found
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_frozen_layer_is_bit_identical(make, bf16):
    run, seen = freezing(make("GRPO", {"max_steps": 4, "weight_decay": 0.5, "bf16": bf16}), 1), []
    run.add_callback(runs.at("step_end", 1, lambda: seen.append(runs.weights(run))))
    run.train()
    assert runs.changed(seen[0], runs.weights(run)) == {name for name in seen[0] if LAYER not in name}


def test_a_resumed_run_has_what_callbacks_changed_before_its_checkpoint(model_folder, tmp_path):
    def run(folder):
        options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 1}
        found = freezing(runs.trainer("GRPO", model_folder(), tmp_path / folder, options), 2, 4)
        found.add_callback(runs.at("step_end", 2, lambda: vars(found.args).update(beta=0.3, temperature=0.6)))
        return found

    unbroken = run("unbroken")
    unbroken.train()
    for step in (2, 3, 5):
        resumed = run(f"from-{step}")
        resumed.train(tmp_path / f"unbroken/checkpoint-{step}")
        assert not runs.changed(runs.weights(unbroken), runs.weights(resumed))


def checkpointed(model_folder, folder, kind, options, *callbacks):
    run = runs.trainer(
        kind, model_folder(), folder, {"max_steps": 4, "save_strategy": "steps", "save_steps": 2} | options
    )
    for event, step, change in callbacks:
        run.add_callback(runs.at(event, step, lambda change=change: change(run)))
    return run


def test_a_resume_undoes_what_on_train_begin_did_if_the_run_had(model_folder, tmp_path):
    def change(is_early):
        def act(run):
            set_trainable(run.model, LAYER, not is_early)
            run.args.learning_rate = 0.3 if is_early else 1e-2

        return act

    callbacks = [
        ("train_begin", 0, change(True)),
        ("train_begin", 2, change(True)),
        ("step_end", 1, change(False)),
    ]
    unbroken, resumed = (checkpointed(model_folder, tmp_path / name, "SFT", {}, *callbacks) for name in "ab")
    unbroken.train()
    resumed.train(tmp_path / "a/checkpoint-2")
    assert not runs.changed(runs.weights(unbroken), runs.weights(resumed))


def test_an_option_that_is_given_for_a_resume_overrides_a_callbacks_change(model_folder, tmp_path):
    change = ("step_end", 1, lambda run: setattr(run.args, "learning_rate", 0.5))
    checkpointed(model_folder, tmp_path / "a", "SFT", CONSTANT, change).train()
    resumed = checkpointed(model_folder, tmp_path / "b", "SFT", CONSTANT | {"learning_rate": 1e-4})
    resumed.train(tmp_path / "a/checkpoint-2")
    assert logged(resumed, "learning_rate") == [1e-2, 0.5, 1e-4, 1e-4]


def test_a_resume_needs_the_rewards_that_a_callback_assigned(model_folder, tmp_path):
    change = ("step_end", 2, lambda run: setattr(run, "reward_funcs", [odd]))
    unbroken, resumed = (checkpointed(model_folder, tmp_path / name, "GRPO", {}, change) for name in "ab")
    unbroken.train()
    with pytest.raises(burnish.BurnishError, match="had changed reward_funcs to odd"):
        resumed.train(tmp_path / "a/checkpoint-2")
    resumed.reward_funcs = odd
    resumed.train(tmp_path / "a/checkpoint-2")
    assert not runs.changed(runs.weights(unbroken), runs.weights(resumed))


def test_a_callback_changes_gradients_as_in_trl(model_folder, tmp_path):
    class Masks(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, optimizer, **_):
            assert optimizer.param_groups[0]["lr"] == 1e-2
            model.lm_head.weight.grad[::2] = 0
            model.model.norm.weight.grad = -model.model.norm.weight.grad
            if state.global_step == 1:
                model.model.embed_tokens.weight.grad = None

    options = CONSTANT | {"max_steps": 3, "learning_rate": 1e-2, "adam_epsilon": 1e-2, "max_grad_norm": 0.0}
    options |= {"use_cpu": True, "bf16": False, "save_strategy": "no"}
    found = []
    for library in (burnish, trl):
        args = library.SFTConfig(str(tmp_path / library.__name__), **options)
        run = library.SFTTrainer(
            model_folder(), args, train_dataset=Dataset.from_list(runs.TEXTS), callbacks=[Masks()]
        )
        run.train()
        found.append(run.model.state_dict())
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_edits_to_a_loaded_reference_or_reward_model_count(make):
    reference = tiny.model()
    run = make("DPO", {"max_steps": 3}, ref_model=reference)

    def follow():
        for ours, theirs in zip(reference.parameters(), run.model.parameters(), strict=True):
            ours.data.copy_(theirs)

    run.add_callback(runs.at("step_end", 2, follow))
    run.train()
    assert logged(run, "loss")[1] < 0.6 < logged(run, "loss")[2] == pytest.approx(0.693147, abs=1e-4)
    follow()
    assert run.evaluate(runs.PAIRS)["eval_loss"] == pytest.approx(0.693147, abs=1e-4)
    scorer = tiny.classifier()
    run = make("GRPO", reward_funcs=scorer, reward_processing_classes=tiny.tokenizer())
    scorer.score.weight.data.zero_()
    assert run.evaluate(runs.PROMPTS)["eval_reward"] == 0


def test_rows_that_are_replaced_in_place_count(make):
    rows = list(runs.TEXTS)
    run = make("SFT", train_dataset=rows)
    rows[:] = OTHER_TEXTS
    assert_train_alike(run, make("SFT", train_dataset=OTHER_TEXTS))


def test_a_callback_changes_stop_ids_and_the_weights_of_rewards(make):
    run = make("GRPO", reward_funcs=[runs.even, odd])

    def change():
        run.model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
        run.reward_weights[0] = run.reward_weights[1] = 3

    run.add_callback(runs.at("step_end", 1, change))
    run.train()
    assert logged(run, "completions/max_length") == [6, 1]
    assert logged(run, "reward") == [1, 3]


def test_rows_must_fit_the_references_positions_too(make):
    with pytest.raises(burnish.BurnishError, match="8 positions"):
        make("DPO", ref_model=tiny.model("gpt2", n_positions=8))


def test_a_callback_edits_weights_that_compute_in_bfloat16(make):
    run = make("SFT", {"bf16": True, "learning_rate": 0.0})
    run.add_callback(runs.at("step_end", 1, lambda: run.model.lm_head.weight.data.zero_()))
    run.train()
    assert logged(run, "loss")[1] == pytest.approx(torch.tensor(float(tiny.VOCABULARY)).log().item())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: setattr(run.args, "gradient_accumulation_steps", 2), "cannot change during training"),
        (lambda run: setattr(run.args, "max_length", 3), "max_length cannot change during training"),
        (lambda run: setattr(run, "train_dataset", OTHER_TEXTS), "train_dataset cannot change during"),
        (lambda run: setattr(run.processing_class, "chat_template", "x"), "tokenizer cannot change"),
        (
            lambda run: run.callback_handler.optimizer.param_groups[0].__setitem__("lr", 1),
            "'lr' cannot be set",
        ),
        (lambda run: setattr(run.state, "max_steps", 9), "state.max_steps"),
        (lambda run: run.model.requires_grad_(True), "freeze it in on_train_begin"),
        (lambda run: run.model.lm_head.register_forward_hook(print), "hook"),
    ],
)
def test_a_change_that_cannot_take_effect_during_training_is_refused(make, change, message):
    run = make("SFT")
    set_trainable(run.model, LAYER, False)
    run.add_callback(runs.at("step_end", 1, lambda: change(run)))
    with pytest.raises(burnish.BurnishError, match=message):
        run.train()


@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        ({}, lambda run: setattr(run.args, "per_device_eval_batch_size", 3)),
        ({}, lambda run: set_trainable(run.model, LAYER, False)),
        ({"peft_config": runs.LORA}, lambda run: set_trainable(run.model, LAYER, False)),
        ({"peft_config": runs.LORA}, lambda run: setattr(run.args, "learning_rate", 0.1)),
        (
            {"peft_config": runs.LORA},
            lambda run: setattr(run, "model", run.model.merge_and_unload().requires_grad_(True)),
        ),
    ],
)
def test_the_reference_survives_a_change_after_training(make, arguments, change):
    run = make("DPO", {"max_steps": 4}, eval_dataset=runs.PAIRS, **arguments)
    run.train()
    before = run.evaluate()
    change(run)
    after = run.evaluate()
    assert after["eval_rewards/accuracies"] == before["eval_rewards/accuracies"] == 1
    assert after["eval_rewards/margins"] == pytest.approx(before["eval_rewards/margins"], rel=1e-4)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_two_calls_of_train_equal_one_even_if_the_model_is_loaded_again_between_them(make, kind):
    options = CONSTANT | {"train_sampling_strategy": "sequential"}
    once, twice = freezing(make(kind, options | {"max_steps": 4}), 2), make(kind, options)
    once.train()
    twice.train()
    set_trainable(twice.model, LAYER, False)
    twice.train()
    torch.testing.assert_close(runs.weights(twice), runs.weights(once), rtol=1e-4, atol=1e-5)


def test_every_unused_member_is_refused_as_an_override_and_as_an_assignment(make, model_folder, tmp_path):
    run = make("SFT")
    for name in compatibility.UNUSED:
        mine = type("Mine", (burnish.SFTTrainer,), {name: print})
        with pytest.raises(burnish.BurnishError, match=f"^Mine.{name} would never be called"):
            mine(model_folder(), burnish.SFTConfig(tmp_path), train_dataset=runs.TEXTS)
        with pytest.raises(burnish.BurnishError, match=f"^trainer.{name} would never be used"):
            setattr(run, name, print)


def test_a_subclass_keeps_its_own_members_but_not_an_unknown_override(model_folder, tmp_path):
    class Mine(burnish.SFTTrainer):
        def log(self, logs, start_time=None):
            self.calls = self._count()
            super().log(logs, start_time)

        def _count(self):
            return getattr(self, "calls", 0) + 1

    class Newer(Mine):
        def _hook_of_a_later_trl(self):
            return super()._hook_of_a_later_trl()

    args = burnish.SFTConfig(tmp_path, max_steps=1, use_cpu=True, bf16=False)
    run = Mine(model_folder(), args, train_dataset=runs.TEXTS)
    run.tokenizer, run.compute_metrics = run.processing_class, None
    run.train()
    assert run.calls == 2
    with pytest.raises(burnish.BurnishError, match="processing_class cannot be replaced"):
        run.processing_class = tiny.tokenizer()
    with pytest.raises(burnish.BurnishError, match=r"Newer\._hook_of_a_later_trl would never be called"):
        Newer(model_folder(), args, train_dataset=runs.TEXTS)


# Members of TRL's trainers that only report, or serve what Burnish refuses or has no need of.
HARMLESS = re.compile(
    r"""
    .*(hp_|hyperparameter|_trial|fsdp|vllm|context_manager|_parallel|_[cst]p_size|tool|environment|flos|signature).*
    | .*(_pad_token_id|_metrics?|_logs|_is_vlm|_is_vision_dataset|_hash|_step|_step_time|_loss|_tokens?_seen)
    | (_?log|_?entropy|_last|_?precompute|_pending|_reject|_has|_?async|_?current|_?is|use_transformers)_.*
    | _(name|tag_names|paper|template_file|send_telemetry|dist|formatting_func)
    | _(total_train_tokens|buffered_inputs|loggers_initialized) | maybe_activation_offload_context
    | _(attn_mask_causal_checked|created_lr_scheduler|eval_dataloaders|globalstep_last_logged)
    | _(memory_tracker|mixed_mesh_grads|total_loss_scalar|finish_current_push|issue_warnings_after_load)
    | _(move_model_to_device|track_num_input_tokens|update_auto_batch_size|validate_args)
    | (compute_)?objective | gather_function | label_names | model_preparation_time | neftune_hook_handle
    | place_model_on_device | push_in_progress | floating_point_ops | get_learning_rates | get_optimizer_group
    | metrics_format | predict | padding_free | pad_to_multiple_of | f_alpha_divergence_coef
    | commit_scheduler | continuous_batching_config
    """,
    re.VERBOSE,
)


@pytest.mark.parametrize("kind", ["SFT", "Reward", "DPO", "GRPO", "RLOO"])
def test_each_member_of_trls_trainers_is_accounted_for(make, kind):
    theirs = [each for each in getattr(trl, f"{kind}Trainer").__mro__ if each is not object]
    names = {name for each in theirs for name in vars(each) if not name.startswith("__")}
    names |= {name for each in theirs for name in re.findall(r"self\.(\w+) = ", inspect.getsource(each))}
    known = {*dir(make(kind)), *compatibility.UNUSED, *compatibility.OPTION_ATTRIBUTES, *compatibility.FIXED}
    assert sorted(name for name in names - known if not HARMLESS.fullmatch(name)) == []
