"""A dataset's fingerprint changes with what is trained on, and with nothing else."""

import json

import numpy
import pytest

from burnish import DPOConfig, GRPOConfig, RewardConfig, SFTConfig, data
from burnish.data.storage import Stream
from burnish.rewards import Scorer, think_format_reward

ROW = {"prompt": "The sky is", "completion": " blue.", "chosen": " blue.", "rejected": " red.", "answer": "7"}


def prompt_dataset(rows, tokenizer, args):
    return data.PromptDataset(rows, tokenizer, args, Scorer(think_format_reward, tokenizer, args))


@pytest.mark.parametrize("form", [list, lambda rows: Stream(lambda: rows)], ids=["list", "stream"])
@pytest.mark.parametrize(
    ("prepare", "config", "change"),
    [
        (data.sft_dataset, SFTConfig, {"completion": " red."}),
        (data.sft_dataset, SFTConfig, {"prompt": "The sky", "completion": " is blue."}),
        (data.preference_dataset, DPOConfig, {"rejected": " green."}),
        (data.reward_dataset, RewardConfig, {"margin": 0.5}),
        (prompt_dataset, GRPOConfig, {"prompt": "The sun is"}),
        (prompt_dataset, GRPOConfig, {"answer": "007"}),
    ],
)
def test_one_changed_cell_changes_it(prepare, config, change, form, tokenizer):
    first, again, changed = (
        prepare(form([ROW, last]), tokenizer, config()).fingerprint()
        for last in (ROW, json.loads(json.dumps(ROW)), ROW | change)
    )
    assert first == again != changed


def test_an_objects_address_is_not_part_of_it(tokenizer):
    rows = [ROW | {"judge": object(), "tests": numpy.arange(count)} for count in (2, 2, 3)]
    first, again, changed = (prompt_dataset([row], tokenizer, GRPOConfig()).fingerprint() for row in rows)
    assert first == again != changed
