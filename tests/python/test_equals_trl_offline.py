"""SFT, reward models and the preference trainers give TRL's gradients, weights and logs."""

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


# This leaves one row in each micro-batch, so that a batch spans several.
SPLIT = {"micro_batch_tokens": 16}
UNEVEN = TWO_EPOCHS | {"num_train_epochs": 1}
LABELLED = [row | {"label": index % 3 != 0} for index, row in enumerate(ANSWERS)]
# Over accumulated batches, TRL averages each batch's means of these, and Burnish weights every row alike.
OF_ROWS = {f"{name}/{side}" for name in ("rewards", "logps") for side in ("chosen", "rejected")}
OF_ROWS |= {"rewards/margins", "rewards/accuracies", "log_odds_ratio", "log_odds_chosen"}


def near_reference():
    """A reference whose log-ratios are about 1, where no divergence or loss is saturated."""
    module, other = tiny.model(), tiny.model(seed=1)
    for weight, target in zip(module.parameters(), other.parameters(), strict=True):
        weight.data.lerp_(target.data, 0.02)
    return module


def compare_dpo(folder, options, **arguments):
    options = {"max_steps": 2, "beta": 0.5, "learning_rate": 1e-3} | options
    arguments = {"train_dataset": PAIRS, "ref_model": near_reference(), "ours": SPLIT} | arguments
    return peer.compare("DPO", folder, options, **arguments)


@pytest.mark.parametrize(
    "loss",
    [
        *("sigmoid_norm", "exo_pair", "discopop", "udpo", "nca_pair", "bco_pair", "sppo_hard"),
        *("aot", "aot_unpaired", "apo_zero", "apo_down"),
    ],
)
def test_dpo_loss_types(loss, tmp_path):
    compare_dpo(tmp_path, {"loss_type": [loss], "label_smoothing": 0.1, "discopop_tau": 0.3})


@traces.cases(
    "options",
    forward_kl={"f_divergence_type": "forward_kl", "loss_type": ["sigmoid", "udpo"], "beta": 0.1},
    js={"f_divergence_type": "js_divergence", "loss_type": ["ipo", "hinge"]},
    alpha={"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.7},
    wpo=UNEVEN | {"use_weighting": True, "loss_type": ["sigmoid", "sft"], "loss_weights": [1e4, 2e3]},
    ld={"ld_alpha": 0.3, "loss_type": ["sigmoid", "sft"]},
    ld_precomputed={"ld_alpha": 0.0, "precompute_ref_log_probs": True},
    aot_by_batch=UNEVEN | {"loss_type": ["aot", "aot_unpaired"], "ld_alpha": 0.5},
)
def test_dpo_divergences_and_weightings(options, tmp_path):
    evaluated = EVALUATED | {"eval_steps": 1}
    unlike = OF_ROWS if "gradient_accumulation_steps" in options else ()
    compare_dpo(tmp_path, evaluated | options, eval_dataset=PAIRS, unlike=unlike)


@traces.cases(
    "options",
    weighted={"desirable_weight": 0.5, "undesirable_weight": 1.5},
    precomputed={"precompute_ref_log_probs": True, "seed": 3},
    cut={"max_length": 28},
    accumulated=TWO_EPOCHS | {"beta": 0.3},
    apo={"loss_type": "apo_zero_unpaired", "train_sampling_strategy": "random"},
)
def test_kto(options, tmp_path):
    unlike = OF_ROWS if "gradient_accumulation_steps" in options else ()
    reference = near_reference()
    reference.lm_head.weight.data *= 1.05  # It is then surer of wrong tokens, so the KL estimate is above 0.
    given = {"train_dataset": LABELLED[:7], "eval_dataset": LABELLED, "ref_model": reference}
    # TRL computes 1 - sigmoid, which loses its digits once a higher rate has saturated the loss.
    options = EVALUATED | {"learning_rate": 2e-3} | options
    trace = peer.compare("KTO", tmp_path, options, ours=SPLIT, unlike=unlike, **given)
    assert any(trace.logged("kl")) == ("loss_type" not in options)


@pytest.mark.parametrize("adapter, chats", [(None, True), ("new", False), ("trained", False)])
def test_kto_of_pairs(adapter, chats, tmp_path):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [{"role": roles[name], "content": row[name]}] for name in row} for row in PAIRS]
    rows = rows if chats else PAIRS
    peer.compare("KTO", tmp_path, {}, adapter=adapter, train_dataset=rows)


@traces.cases(
    "kind, options",
    orpo=("ORPO", {"beta": 0.7}),
    orpo_accumulated_and_cut=("ORPO", UNEVEN | {"max_length": 28}),
    cpo=("CPO", UNEVEN | {"label_smoothing": 0.1, "cpo_alpha": 0.5}),
    hinge=("CPO", {"loss_type": "hinge"}),
    ipo=("CPO", {"loss_type": "ipo", "beta": 0.5}),
    simpo=("CPO", {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.8, "cpo_alpha": 0.0}),
    alphapo=("CPO", {"loss_type": "alphapo", "alpha": 0.1, "label_smoothing": 0.1, "beta": 1.0}),
)
def test_orpo_and_cpo(kind, options, tmp_path):
    unlike = OF_ROWS if "gradient_accumulation_steps" in options else ()
    given = {"train_dataset": PAIRS, "eval_dataset": PAIRS, "ours": SPLIT, "unlike": unlike}
    peer.compare(kind, tmp_path, EVALUATED | options, **given)


@pytest.mark.parametrize("kind, adapter", [("ORPO", "new"), ("CPO", "trained")])
def test_orpo_and_cpo_of_an_adapter(kind, adapter, tmp_path):
    peer.compare(kind, tmp_path, {"max_steps": 2}, adapter=adapter, train_dataset=PAIRS)


@pytest.mark.parametrize("kind, is_on", [("KTO", False), ("ORPO", False), ("ORPO", True)])
def test_the_balance_loss_counts_where_it_does_in_trl(kind, is_on, tmp_path):
    def prepare(module):
        module.config.output_router_logits = is_on

    trace = peer.compare(
        kind, tmp_path, {"max_steps": 2}, family="qwen3_moe", prepare=prepare, train_dataset=PAIRS
    )
    assert bool(trace.logged("aux_loss")) == (is_on or kind == "KTO")
