"""An evaluation's metrics are those of the whole dataset, whatever its batches are."""

import pytest
import runs
import tiny
import torch

TEXTS = [{"text": sentence * (1 + 5 * (index % 3 == 0))} for index, sentence in enumerate(tiny.SENTENCES)]
PAIRS = [{"prompt": "Say:", "chosen": " " + row["text"], "rejected": " No."} for row in TEXTS]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", {}),
        ("SFT", {"loss_type": "dft"}),
        ("Reward", {}),
        ("DPO", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
)
def test_the_batch_size_changes_no_metric(kind, options, model_folder, tmp_path):
    run = runs.trained(
        kind, model_folder(), tmp_path, options, eval_dataset=TEXTS if kind == "SFT" else PAIRS
    )
    found = []
    for run.args.per_device_eval_batch_size in (8, 1, 3):
        found.append({name: value for name, value in run.evaluate().items() if "runtime" not in name})
        del found[-1]["eval_samples_per_second"]
    assert found[1] == pytest.approx(found[0], rel=1e-4, abs=1e-5)
    assert found[2] == pytest.approx(found[0], rel=1e-4, abs=1e-5)


def test_the_loss_is_the_mean_over_all_trained_tokens(model_folder, tokenizer, tmp_path):
    losses = []
    for row in TEXTS:
        ids = tokenizer(row["text"] + tokenizer.eos_token)["input_ids"]
        logits = tiny.logits(tiny.model(), ids)[:-1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none"))
    run = runs.trainer("SFT", model_folder(), tmp_path, {"per_device_eval_batch_size": 3})
    assert run.evaluate(TEXTS)["eval_loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
