"""SFT, reward models and DPO give TRL's gradients, weights and logs."""

import peer
import pytest
import runs
import tiny
import traces

pytestmark = pytest.mark.every_device

ANSWERS = [
    {"prompt": prompt, "completion": f" {answer}"}
    for prompt, answer in zip(tiny.SENTENCES, reversed(tiny.SENTENCES), strict=True)
]
PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": f" {tiny.SENTENCES[index // 2]} No."}
    for index, row in enumerate(ANSWERS)
]
# Eight rows make batches of three, three and two, and so a whole step and a part of one in each epoch.
TWO_EPOCHS = {
    "max_steps": -1,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
}
# TRL averages its batches' metrics, so only those of a single batch are the whole dataset's, as ours are.
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 8}


@pytest.mark.parametrize(
    "family, adapter",
    [*((family, None) for family in tiny.FAMILIES), ("qwen3", "trained"), ("gpt2", "trained")],
)
def test_sft_of_each_family(family, adapter, tmp_path):
    options = {"weight_decay": 0.5, "max_grad_norm": 0.3, "lr_scheduler_type": "linear"}
    # With plain texts, transformers would count each one's first token among GPT-2's labels.
    trace = peer.compare("SFT", tmp_path, options, family=family, adapter=adapter, train_dataset=ANSWERS)
    assert min(trace.logged("grad_norm")) > 0.3


@traces.cases(
    "options",
    prompts_too={"completion_only_loss": False},
    dft={"loss_type": "dft"},
    two_epochs=TWO_EPOCHS,
    last_batch_dropped=TWO_EPOCHS
    | {"dataloader_drop_last": True, "data_seed": 7, "adam_beta1": 0.5, "adam_beta2": 0.8},
    cut={"max_length": 16},
    wrapped={"packing": True, "packing_strategy": "wrapped", "max_length": 20},
)
def test_sft(options, tmp_path):
    peer.compare("SFT", tmp_path, options, train_dataset=ANSWERS)


def test_sft_of_packed_rows(tmp_path):
    options = {"packing": True, "max_length": 48, "per_device_train_batch_size": 2}
    # TRL counts the padding of packed rows as tokens.
    peer.compare("SFT", tmp_path, options, train_dataset=ANSWERS, unlike={"num_tokens"})


def test_sft_evaluation(tmp_path):
    peer.compare("SFT", tmp_path, EVALUATED, eval_dataset=runs.TEXTS)


@pytest.mark.parametrize("assistant_only", [False, True])
def test_sft_of_chats(assistant_only, tmp_path):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 4, tiny.SENTENCES, strict=True)
    ]
    rows = [{"messages": turns[first:end]} for first, end in [(0, 2), (0, 8), (2, 6), (4, 6), (2, 8)]]
    peer.compare("SFT", tmp_path, {"assistant_only_loss": assistant_only}, train_dataset=rows)


def test_sft_of_a_new_adapter(tmp_path):
    peer.compare("SFT", tmp_path, EVALUATED, adapter="new", eval_dataset=runs.TEXTS)


def test_sft_with_frozen_parameters(tmp_path):
    def freeze(module):
        for part in (module.model.embed_tokens, module.model.layers[0], module.model.layers[1].mlp.up_proj):
            part.requires_grad_(False)

    peer.compare("SFT", tmp_path, {"weight_decay": 0.5}, prepare=freeze)


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
def test_sft_where_the_padding_token_is_in_the_text(family, tmp_path):
    rows = [{"text": row["text"].replace(" ", tiny.PAD, 1)} for row in runs.TEXTS]
    peer.compare("SFT", tmp_path, {}, family=family, train_dataset=rows)


@peer.adapters
def test_reward_model(adapter, tmp_path):
    peer.compare("Reward", tmp_path, EVALUATED, adapter=adapter, train_dataset=PAIRS, eval_dataset=PAIRS)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_reward_model_with_margins_and_centering(family, tmp_path):
    rows = [row | {"margin": index / 4} for index, row in enumerate(PAIRS)]
    options = TWO_EPOCHS | {"center_rewards_coefficient": 0.1}
    peer.compare("Reward", tmp_path, options, family=family, train_dataset=rows)


@pytest.mark.parametrize(
    "adapter, precomputed", [(None, True), ("new", False), ("trained", False), ("trained", True)]
)
def test_dpo(adapter, precomputed, tmp_path):
    options = EVALUATED | {"precompute_ref_log_probs": precomputed}
    peer.compare("DPO", tmp_path, options, adapter=adapter, train_dataset=PAIRS, eval_dataset=PAIRS)


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_dpo_of_other_families(family, tmp_path):
    peer.compare("DPO", tmp_path, {"max_steps": 2, "max_length": 28}, family=family, train_dataset=PAIRS)


@traces.cases(
    "options",
    ipo={"loss_type": ["ipo"], "beta": 0.5},
    hinge={"loss_type": ["hinge"]},
    robust={"loss_type": ["robust"], "label_smoothing": 0.2},
    sft={"loss_type": ["sft"]},
    mixed=TWO_EPOCHS | {"loss_type": ["sigmoid", "sft", "ipo"], "loss_weights": [0.7, 0.2, 0.05]},
    precomputed={"precompute_ref_log_probs": True},
)
def test_dpo_against_a_given_reference(options, tmp_path):
    peer.compare("DPO", tmp_path, options, train_dataset=PAIRS, ref_model=tiny.model(seed=1))


def test_dpo_with_a_reference_that_follows(tmp_path):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7}
    peer.compare("DPO", tmp_path, options, train_dataset=PAIRS)
