"""A sample of `python -m tools.families`, whose models between them take every way through the code."""

import re
from pathlib import Path

import pytest
from tools.families import trial

SAMPLE = """bart bert bloom cohere deepseek_v3 deepseek_v32 gemma3_text gemma4_text gpt_oss gptj
    granitemoehybrid llama4_text mamba mamba2 olmo2 opt qwen3_5_text qwen3_moe recurrent_gemma""".split()  # noqa: SIM905


@pytest.mark.parametrize("model_type", SAMPLE)
def test_the_model_equals_transformers(model_type, tmp_path):
    assert trial.try_model(model_type, tmp_path) == trial.Outcome(model_type, "equal")


def test_the_manual_lists_the_sample_as_equal():
    listed = (Path(__file__).parents[2] / "docs/families.md").read_text().split("## ")[1]
    assert set(SAMPLE) <= set(re.findall(r"`(.+?)`", listed))
