"""A YAML file's text reaches its option as typed, and no key wins over another silently."""

import os
import random

import pytest

from burnish import BurnishError, GRPOConfig, ModelConfig, SFTConfig, TrlParser
from burnish.configs.scripts import DataArguments

WORDS = ["007", "1.10", "2024-07-26", "2024-13-45", "1e5", "1.0e+5", "0x1F", "0b11", "1:30", "1_000", "+1"]
WORDS += [".5", ".inf", "yes", "No", "off", "true", "=", "12"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def parse(text, *classes):
        (tmp_path / "run.yaml").write_text(text)
        return TrlParser(classes).parse_args_and_config(["--config", str(tmp_path / "run.yaml")])

    return parse


@pytest.mark.parametrize("word", WORDS)
def test_text_is_as_typed(word, read):
    config, model, data = read(
        f"""
        run_name: &word {word}
        stop_token: *word
        model_init_kwargs: {{revision: *word}}
        model_revision: *word
        lora_target_modules: [*word, q_proj]
        lora_modules_to_save: *word
        dataset_columns: {{prompt: *word}}
        datasets: [{{path: *word, columns: [*word], data_files: {{*word : *word}}}}, *word]
        env: {{BURNISH_TEST: *word}}
        """,
        GRPOConfig,
        ModelConfig,
        DataArguments,
    )
    first, second = data.datasets
    found = [config.run_name, config.stop_token, config.model_init_kwargs["revision"], model.model_revision]
    found += [model.lora_target_modules[0], *model.lora_modules_to_save, data.dataset_columns["prompt"]]
    found += [
        first.path,
        *first.columns,
        *first.data_files.popitem(),
        second.path,
        os.environ["BURNISH_TEST"],
    ]
    assert set(found) == {word}


def test_any_string_of_digits_and_signs_is_as_typed(read):
    draw = random.Random(0)
    words = ["0" + "".join(draw.choices("0179._:-ex", k=draw.randrange(7))) + "1" for _ in range(300)]
    (model,) = read("lora_modules_to_save:\n" + "".join(f"- {word}\n" for word in words), ModelConfig)
    assert model.lora_modules_to_save == words


def test_null_unsets_an_option_and_is_a_word_within_text(read):
    text = "run_name: null\nmax_length: ~\ndataset_columns: {prompt: NULL}\nenv: {ONE: null, TWO: }"
    config, data = read(text, SFTConfig, DataArguments)
    assert (config.run_name, config.max_length, data.dataset_columns) == (None, None, {"prompt": "NULL"})
    assert (os.environ["ONE"], os.environ["TWO"]) == ("null", "")


def test_numbers_and_switches_are_still_read(read):
    (config,) = read(
        """
        seed: 010
        max_steps: 1_000
        learning_rate: 1e-5
        bf16: no
        save_strategy: false
        eval_strategy: no
        scale_rewards: off
        resume_from_checkpoint: yes
        memory_budget: 4096
        reward_weights: [1, 0.50]
        lr_scheduler_kwargs: {min_lr: 0.10}
        chat_template_kwargs: {enable_thinking: false, date_string: 2024-07-26, version: 1.10, budget: 64}
        """,
        GRPOConfig,
    )
    assert config == GRPOConfig(
        seed=10,
        max_steps=1000,
        learning_rate=1e-5,
        bf16=False,
        save_strategy="no",
        scale_rewards="none",
        resume_from_checkpoint=True,
        memory_budget=4096,
        reward_weights=[1, 0.5],
        lr_scheduler_kwargs={"min_lr": 0.1},
        chat_template_kwargs={
            "enable_thinking": False,
            "date_string": "2024-07-26",
            "version": "1.10",
            "budget": 64,
        },
    )


def test_an_exponent_in_a_mapping_is_a_number(read):
    text = "lr_scheduler_kwargs: {min_lr: 1e-6}\nmodel_init_kwargs: {a: [1.0e5, '1e5', 007], revision: 1e5}"
    [config] = read(text, SFTConfig)
    assert config.lr_scheduler_kwargs == {"min_lr": 1e-6}
    assert config.model_init_kwargs == {"a": [1e5, "1e5", "007"], "revision": "1e5"}


def test_key_value_words_keep_text_too():
    flags = "--dataset_columns prompt=1.10 completion=2 --model_init_kwargs revision=1e5"
    config, data = TrlParser((SFTConfig, DataArguments)).parse_args_and_config(flags.split())
    assert data.dataset_columns == {"prompt": "1.10", "completion": "2"}
    assert config.model_init_kwargs == {"revision": "1e5"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbf16: no\nseed: 2", "seed on line 3 repeats seed on line 1"),
        ("max_length: 8\nmax_seq_length: 9", "max_seq_length on line 2 repeats max_length on line 1"),
        ("lr_scheduler_kwargs:\n  min_lr: 0\n  'min_lr': 1", "min_lr on line 3 repeats min_lr on line 2"),
        ("env: {A: 1}\nenv: {B: 2}", "env on line 2 repeats"),
        ("datasets:\n- path: a\n  path: b", "path on line 3 repeats"),
        ("run_name: !!python/name:os.getcwd ''", "could not determine a constructor"),
        ("[a]: 1", "key on line 1 must be a name"),
    ],
)
def test_a_bad_key_is_refused_with_its_line(text, message, read):
    with pytest.raises(BurnishError, match=f"run.yaml: .*{message}"):
        read(text, SFTConfig, DataArguments)


def test_an_equal_repeat_and_a_merge_are_read(read):
    text = "<<: [{seed: 1, max_length: 4}, {seed: 2, max_steps: 3}]\nmax_seq_length: 8\nmax_length: 8"
    assert read(text, SFTConfig) == (SFTConfig(seed=1, max_steps=3, max_length=8),)


def test_a_dict_may_not_name_an_option_twice():
    with pytest.raises(BurnishError, match="max_length is given under two names"):
        TrlParser(SFTConfig).parse_dict({"max_length": 8, "max_seq_length": 9})
