"""On the same completions, GRPO and RLOO give TRL's gradients, weights and logs."""

import peer
import pytest
import runs
import tiny
import traces

pytestmark = pytest.mark.every_device

# Each rollout is trained on twice, so the second update is off policy.
TWICE = {"num_iterations": 2, "max_steps": 3, "learning_rate": 2e-3}
ACCUMULATED = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}
# TRL's RLOO looks for equal rewards after the KL penalty and the clip, and Burnish before.
UNLIKE = {"GRPO": (), "RLOO": {"frac_reward_zero_std"}}


def sometimes(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else ids[0] / 100 for ids in completion_ids]


def seldom(completion_ids, **_):
    return [None if ids[0] % 2 == 0 else len(ids) / 4 for ids in completion_ids]


def first_group_agrees(completion_ids, **_):
    return [0.5] * 4 + traces.varied(completion_ids[4:])


def assert_clipping_acted(trace):
    assert max(trace.logged("clip_ratio/low_mean")) > 0
    assert max(trace.logged("clip_ratio/high_mean")) > 0


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "bnpo", "luspo"])
def test_grpo_losses(loss_type, tmp_path):
    options = TWICE | ACCUMULATED | {"loss_type": loss_type, "beta": 0.1, "temperature": 0.8}
    assert_clipping_acted(peer.compare("GRPO", tmp_path, options))


def test_cispo(tmp_path):
    trace = peer.compare("GRPO", tmp_path, TWICE | {"loss_type": "cispo", "epsilon_high": 1.2})
    assert max(trace.logged("cispo_clip_ratio")) > 0


@traces.cases(
    "options",
    cispo_with_its_own_cap={"loss_type": "cispo"},
    sapo={"loss_type": "sapo", "sapo_temperature_neg": 2.0},
    sapo_by_sequence={"loss_type": "sapo", "importance_sampling_level": "sequence"},
    luspo_by_sequence={"loss_type": "luspo", "importance_sampling_level": "sequence", "learning_rate": 5e-4},
    vespo={"loss_type": "vespo", "beta": 0.1, "learning_rate": 5e-4},
    off_policy_mask={"off_policy_mask_threshold": 0.05},
    entropy_mask={"top_entropy_quantile": 0.4, "beta": 0.1, "entropy_coef": 0.1, "loss_type": "grpo"},
    entropy_mask_by_sequence={"top_entropy_quantile": 0.4, "importance_sampling_level": "sequence"},
    adaptive_entropy={
        "use_adaptive_entropy": True,
        "entropy_target": 9.0,
        "entropy_coef_delta": 0.1,
        "loss_type": "bnpo",
    },
    entropy_above_target={
        "use_adaptive_entropy": True,
        "entropy_coef": 0.3,
        "entropy_coef_delta": 0.2,
        "loss_type": "bnpo",
    },
)
@traces.cases("split", whole={}, in_pieces={"micro_batch_tokens": 12})
def test_grpo_variants(options, split, tmp_path):
    peer.compare("GRPO", tmp_path, TWICE | ACCUMULATED | options, ours=split)


@peer.adapters
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_with_a_reference_and_evaluation(kind, adapter, tmp_path):
    options = TWICE | EVALUATED | {"beta": 0.1}
    peer.compare(kind, tmp_path, options, adapter=adapter, eval_dataset=runs.PROMPTS[:2])


def test_grpo_of_each_family(family, tmp_path):
    # One prompt a rollout, since TRL's padding of shorter prompts would shift GPT-2's positions.
    peer.compare("GRPO", tmp_path, {"max_steps": 2, "num_generations": 8}, family=family)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_grpo_from_a_prompt_of_one_token_and_one_of_many_pages(family, tmp_path):
    rows = [{"prompt": "a"}, {"prompt": " ".join(tiny.SENTENCES)}]
    options = {"max_steps": 2, "max_completion_length": 40}
    peer.compare("GRPO", tmp_path, options, family=family, train_dataset=rows)


@traces.cases(
    "options",
    two_steps_a_rollout={"per_device_train_batch_size": 4, "steps_per_generation": 2, "max_steps": 4},
    two_rollouts_a_step={"gradient_accumulation_steps": 2, "steps_per_generation": 1},
    steps_across_rollouts=TWICE | ACCUMULATED | {"steps_per_generation": 3, "loss_type": "bnpo"},
    second_epoch={"max_steps": 5, "per_device_train_batch_size": 12},
    unscaled={"scale_rewards": "none"},
    scaled_by_batch={"scale_rewards": "batch"},
    bounds=TWICE | {"epsilon": 0.1, "epsilon_high": 0.3, "delta": 1.4},
    filtered_sampling=TWICE | {"top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
    uncorrected_kl=TWICE | {"beta": 0.3, "use_bias_correction_kl": False},
    gspo=TWICE | {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.3},
    gspo_by_token=TWICE | {"importance_sampling_level": "sequence", "beta": 0.1, "epsilon": 0.3},
    following_reference={"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 2},
)
def test_grpo(options, tmp_path):
    peer.compare("GRPO", tmp_path, options)


@traces.cases("batches", whole={}, accumulated=ACCUMULATED)
def test_grpo_entropy_bonus(batches, tmp_path):
    options = batches | {"entropy_coef": 0.2, "temperature": 1.3}
    # With this loss_type, TRL divides the policy_loss that it logs by the number of batches twice.
    peer.compare("GRPO", tmp_path, options, unlike={"policy_loss"} if batches else ())


@traces.cases(
    "kind, options",
    dapo=("GRPO", {}),
    grpo=("GRPO", {"loss_type": "grpo"}),
    gspo=("GRPO", {"importance_sampling_level": "sequence"}),
    rloo=("RLOO", {}),
)
def test_masking_of_truncated_completions(kind, options, tmp_path):
    options = options | TWICE | {"mask_truncated_completions": True, "beta": 0.1}
    # In TRL's RLOO a masked completion still adds a constant, its advantage, to the logged loss.
    trace = peer.compare(kind, tmp_path, options, unlike={"loss", "train_loss"} if kind == "RLOO" else ())
    assert 0 < max(trace.logged("completions/clipped_ratio")) < 1


@traces.cases(
    "kind, options",
    grpo=("GRPO", {}),
    scaled_by_batch=("GRPO", {"scale_rewards": "batch"}),
    normalized_first=("GRPO", {"multi_objective_aggregation": "normalize_then_sum"}),
    rloo=("RLOO", {}),
    rloo_normalized=("RLOO", {"normalize_advantages": True}),
)
def test_weighted_rewards_that_may_be_none(kind, options, tmp_path):
    options = options | {"reward_weights": [0.7, -1.5]}
    trace = peer.compare(kind, tmp_path, options, rewards=[sometimes, seldom])
    assert any(ids[0] % 6 == 0 for _, completions in trace.rollouts for ids in completions)


@traces.cases(
    "kind, options",
    grpo=("GRPO", TWICE),
    grpo_with_kl=("GRPO", TWICE | {"beta": 0.2}),
    rloo=("RLOO", TWICE | {"beta": 0.0, "learning_rate": 3e-4}),
    rloo_with_kl=("RLOO", {"beta": 0.2}),
)
def test_a_group_of_equal_rewards(kind, options, tmp_path):
    peer.compare(kind, tmp_path, options, rewards=[first_group_agrees], unlike=UNLIKE[kind])


@traces.cases(
    "options, rewards",
    equal_rewards=({}, [lambda completion_ids: [float(ids[0] % 9 == 0) for ids in completion_ids]]),
    all_masked=({"mask_truncated_completions": True}, [traces.varied]),
)
def test_an_update_with_nothing_to_learn_from(options, rewards, tmp_path):
    options = options | {"max_steps": 6, "per_device_train_batch_size": 4, "max_completion_length": 2}
    # TRL's means over tokens count masked completions too, where none is longer than one token.
    trace = peer.compare("GRPO", tmp_path, options, rewards=rewards, unlike=peer.POOLED)
    assert 0 in trace.logged("grad_norm")


@traces.cases(
    "options",
    accumulated=TWICE | ACCUMULATED | {"temperature": 0.7},
    two_steps_a_rollout={"per_device_train_batch_size": 4, "steps_per_generation": 2, "max_steps": 4},
    clipped_rewards={"reward_clip_range": (0.2, 0.7), "num_generations": 2},
)
def test_rloo(options, tmp_path):
    peer.compare("RLOO", tmp_path, options, unlike=UNLIKE["RLOO"])


def test_rloo_clipping(tmp_path):
    options = TWICE | {"epsilon": 0.3, "epsilon_high": 0.5, "learning_rate": 1e-3}
    assert_clipping_acted(peer.compare("RLOO", tmp_path, options))
