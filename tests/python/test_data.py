"""Tokens and labels equal those that TRL's trainers prepare."""

import itertools
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import trl
from datasets import Dataset
from tokenizers import processors
from trl.trainer.dpo_trainer import DataCollatorForPreference

import burnish
from burnish import data

TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"a": "int"}}}
]


def words(index, salt=0):
    draw = random.Random(index * 10 + salt)
    return " ".join(draw.choices(" ".join(tiny.SENTENCES).split(), k=draw.randint(1, 9)))


def user(index, salt=0):
    return [{"role": "user", "content": words(index, salt)}]


def assistant(index, salt=1):
    return [{"role": "assistant", "content": words(index, salt)}]


def chat(index):
    return user(index) + assistant(index) + (user(index, 2) + assistant(index, 3)) * (index % 2)


def tokenised(index, *columns):
    ids = list(range(10, 14 + 3 * index))
    masks = {
        "labels": [-100, -100, *ids[2:]],
        "completion_mask": [int(at > 2) for at in range(len(ids))],
        "assistant_masks": [at % 2 for at in range(len(ids))],
    }
    return {"input_ids": ids} | {column: masks[column] for column in columns}


SFT_ROWS = {
    "text": lambda i: {"text": words(i) + tiny.END * (i % 2)},
    "messages": lambda i: {"messages": chat(i)},
    "tools": lambda i: {"messages": chat(i), "tools": json.dumps(TOOLS * (i % 2))},
    "sharegpt": lambda i: {"conversations": [{"from": m["role"], "value": m["content"]} for m in chat(i)]},
    "completion": lambda i: {"prompt": words(i) + " " * (i % 2), "completion": words(i, 1)},
    "chat_completion": lambda i: {"prompt": chat(i)[:-1], "completion": chat(i)[-1:]},
    "ids": tokenised,
    "labels": lambda i: tokenised(i, "labels"),
    "masks": lambda i: tokenised(i, "assistant_masks"),
}
PAIR_ROWS = {
    "explicit": lambda i: {"prompt": words(i), "chosen": " " + words(i, 1), "rejected": " no " + words(i, 2)},
    "implicit": lambda i: {
        "chosen": f"{words(i)} a {words(i, 1)}",
        "rejected": f"{words(i)} no {words(i, 2)}",
    },
    "chat": lambda i: {"prompt": user(i), "chosen": assistant(i), "rejected": assistant(i, 2)},
    "implicit_chat": lambda i: {
        "chosen": chat(i),
        "rejected": chat(i)[:-1] + assistant(i, 4),
        "tools": json.dumps(TOOLS * (i % 2)),
    },
}


@pytest.fixture
def tokenizer():
    """Starts plain text with a token of its own, as Llama's does, so that adding it twice would show."""
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{tiny.START} $A", special_tokens=[(tiny.START, 1)]
    )
    return tokenizer


def everything(dataset):
    return dataset.fetch(list(range(dataset.size())))


def trl_trainer(kind, model, rows, tokenizer, folder, options, **inputs):
    args = getattr(trl, f"{kind}Config")(str(folder), use_cpu=True, bf16=False, report_to=[], **options)
    return getattr(trl, f"{kind}Trainer")(
        model, args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, **inputs
    )


def assert_sft_equals_trl(rows, tokenizer, folder, formatting_func=None, **options):
    ours = everything(data.sft_dataset(rows, tokenizer, burnish.SFTConfig(**options), formatting_func))
    trainer = trl_trainer(
        "SFT", tiny.model(), rows, tokenizer, folder, options, formatting_func=formatting_func
    )
    theirs = []
    for row in trainer.train_dataset:
        start, sequences = 0, []
        for length in row.get("seq_lengths") or [len(row["input_ids"])]:
            marks = [int(label != -100) for label in row["labels"][start + 1 : start + length]]
            sequences.append((row["input_ids"][start : start + length], [0, *marks]))
            start += length
        theirs.append((sequences, 0.0))
    assert ours == theirs


@pytest.mark.parametrize("shape", SFT_ROWS)
@pytest.mark.parametrize(
    "options",
    [
        {"max_length": None},
        {"max_length": 22, "shuffle_dataset": True},
        {"max_length": 12, "truncation_mode": "keep_end", "completion_only_loss": True},
        {"completion_only_loss": False},
    ],
)
def test_sft_equals_trl(shape, options, tokenizer, tmp_path):
    assert_sft_equals_trl([SFT_ROWS[shape](i) for i in range(12)], tokenizer, tmp_path, **options)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_packing_equals_trl(strategy, shuffle, tokenizer, tmp_path):
    rows = [SFT_ROWS["completion"](i) for i in range(1100)]
    options = {"packing": True, "packing_strategy": strategy, "shuffle_dataset": shuffle, "max_length": 32}
    assert_sft_equals_trl(rows, tokenizer, tmp_path, **options)


def test_formatting_func_and_text_field_equal_trl(tokenizer, tmp_path):
    rows = [{"question": words(i), "answer": words(i, 1)} for i in range(4)]
    assert_sft_equals_trl(rows, tokenizer, tmp_path, lambda row: f"{row['question']}\n{row['answer']}")
    assert_sft_equals_trl(rows, tokenizer, tmp_path, dataset_text_field="answer")


WITH_TOOLS = [None, "qwen2_5", "qwen3", "llama3_1", "llama3_2"]
WITHOUT_TOOLS = ["smollm2", "qwen2", "llama3", "mistral", "llama3_1_v2", "phi3"]


@pytest.mark.parametrize(
    ("shape", "template"),
    [
        *itertools.product(["messages", "chat_completion"], WITH_TOOLS + WITHOUT_TOOLS),
        *itertools.product(["tools"], WITH_TOOLS),
    ],
)
def test_assistant_only_loss_equals_trl(shape, template, tokenizer, tmp_path):
    """TRL swaps each of these templates for one of its own, which marks the assistant's turns."""
    if template:
        tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
        tokenizer.bos_token = tiny.START
    rows = [SFT_ROWS[shape](i) for i in range(4)]
    assert_sft_equals_trl(rows, tokenizer, tmp_path, assistant_only_loss=True, max_length=None)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize("thinking", [False, True])
def test_tool_calls_and_template_options_equal_trl(template, thinking, tokenizer, tmp_path):
    tokenizer.chat_template = (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    used = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    messages = chat(0) + user(1) + used + assistant(1) + user(2)
    rows = [{"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": thinking}}]
    assert_sft_equals_trl(rows, tokenizer, tmp_path, assistant_only_loss=True, max_length=None)


def test_sharegpt_speakers_become_the_templates_roles(tokenizer):
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen2_5.jinja").read_text()
    call = {"name": "add", "arguments": {"a": 2}}
    turns = {"Human": "Add.", "function_call": json.dumps(call), "observation": "4", "gpt": "Four."}
    messages = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "Four."},
    ]
    rows = [{"Conversations": [{"from": who, "value": text} for who, text in turns.items()]}]
    [([(ids, _)], _)] = everything(data.sft_dataset(rows, tokenizer, burnish.SFTConfig()))
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]


@pytest.mark.parametrize("shape", PAIR_ROWS)
@pytest.mark.parametrize(
    "options", [{}, {"max_length": 22}, {"max_length": 14, "truncation_mode": "keep_end"}]
)
def test_preferences_equal_trl(shape, options, tokenizer, tmp_path):
    rows = [PAIR_ROWS[shape](i) for i in range(12)]
    ours = everything(data.preference_dataset(rows, tokenizer, burnish.DPOConfig(**options)))
    trainer = trl_trainer("DPO", tiny.model(), rows, tokenizer, tmp_path, options, ref_model=tiny.model())
    collate = DataCollatorForPreference(0, **options)
    for (sides, _), row in zip(ours, trainer.train_dataset, strict=True):
        batch = collate([row])
        for side, (ids, marks) in enumerate(sides):
            assert ids == batch["input_ids"][side][batch["attention_mask"][side] == 1].tolist()
            assert marks[1:] == batch["completion_mask"][side, 1 : len(ids)].tolist()


@pytest.mark.parametrize("shape", PAIR_ROWS)
def test_reward_pairs_equal_trl(shape, tokenizer, tmp_path):
    rows = [PAIR_ROWS[shape](i) | {"margin": i / 4} for i in range(12)]
    ours = everything(data.reward_dataset(rows, tokenizer, burnish.RewardConfig(max_length=36)))
    theirs = trl_trainer(
        "Reward", tiny.classifier(), rows, tokenizer, tmp_path, {"max_length": 36}
    ).train_dataset
    assert 0 < len(ours) < len(rows)
    assert ours == [
        ([(row["chosen_ids"], None), (row["rejected_ids"], None)], row["margin"]) for row in theirs
    ]


def test_a_reward_pair_ends_at_the_token_that_transformers_scores(tokenizer):
    tokenizer.pad_token = tokenizer.eos_token
    rows = [{"chosen_ids": [5, 2, 6, 2], "rejected_ids": [5, 7]}]
    [(sides, _)] = everything(data.reward_dataset(rows, tokenizer, burnish.RewardConfig()))
    assert sides == [([5, 2, 6], None), ([5, 7], None)]


def test_a_text_prompt_next_to_whole_chats_is_implicit(tokenizer):
    row = PAIR_ROWS["implicit_chat"](1)
    with_prompt, without = everything(
        data.preference_dataset([row | {"prompt": words(1)}, row], tokenizer, burnish.DPOConfig())
    )
    assert with_prompt == without


def test_max_prompt_length_keeps_the_end_of_a_pairs_prompt(tokenizer):
    rows = [PAIR_ROWS["chat"](0)]
    [(whole, _)] = everything(data.preference_dataset(rows, tokenizer, burnish.DPOConfig()))
    [(cut, _)] = everything(data.preference_dataset(rows, tokenizer, burnish.DPOConfig(max_prompt_length=3)))
    start = whole[0][1].index(1) - 3
    assert cut == [(ids[start:], marks[start:]) for ids, marks in whole]


def prompts(rows, tokenizer, **options):
    scorer = SimpleNamespace(missing_columns=lambda row: [], check_columns=lambda columns: None)
    return data.PromptDataset(rows, tokenizer, burnish.GRPOConfig(**options), scorer)


@pytest.mark.parametrize("make", [words, user])
def test_prompts_equal_trl(make, tokenizer, tmp_path):
    tokenizer.chat_template = "{{ greeting }}" + tokenizer.chat_template
    rows, options = [{"prompt": make(i)} for i in range(5)], {"chat_template_kwargs": {"greeting": "Hi"}}
    trainer = trl_trainer("GRPO", tiny.model(), rows, tokenizer, tmp_path, options, reward_funcs=lambda: None)
    theirs = trainer._tokenize_prompts([row["prompt"] for row in rows])[0]
    assert everything(prompts(rows, tokenizer, **options)) == [([(ids, None)], 0.0) for ids in theirs]
    short = prompts([{"input_ids": ids} for ids in theirs], tokenizer, max_prompt_length=3)
    assert everything(short) == [([(ids[-3:], None)], 0.0) for ids in theirs]


@pytest.mark.parametrize(
    ("prepare", "make", "args"),
    [
        (data.sft_dataset, SFT_ROWS["chat_completion"], burnish.SFTConfig(max_length=22)),
        (data.sft_dataset, SFT_ROWS["text"], burnish.SFTConfig(max_length=32, packing=True)),
        (data.preference_dataset, PAIR_ROWS["chat"], burnish.DPOConfig()),
        (data.reward_dataset, PAIR_ROWS["explicit"], burnish.RewardConfig()),
        (lambda rows, tokenizer, _: prompts(rows, tokenizer, shuffle_dataset=False), PAIR_ROWS["chat"], None),
    ],
)
def test_a_stream_equals_its_list_in_every_epoch(prepare, make, args, tokenizer):
    rows = [make(i) for i in range(20)]
    expected = everything(prepare(rows, tokenizer, args))
    assert everything(prepare(Dataset.from_list(rows), tokenizer, args)) == expected
    stream = prepare(Dataset.from_list(rows).to_iterable_dataset(), tokenizer, args)
    assert stream.size() is None
    for _ in range(2):
        assert [each for at in range(0, 28, 7) for each in stream.fetch(list(range(at, at + 7)))] == expected
    assert stream.fetch([2, 3]) == expected[2:4]


def test_a_shuffled_stream_gives_each_row_once(tokenizer):
    rows = [{"input_ids": [index]} for index in range(1200)]
    stream = prompts(Dataset.from_list(rows).to_iterable_dataset(), tokenizer)
    order = [ids[0] for [(ids, _)], _ in stream.fetch(list(range(1300)))]
    assert order != sorted(order) == list(range(1200))
