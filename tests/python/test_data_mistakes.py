"""An error names the bad row and how to fix it, and a warning counts truncated or dropped rows."""

import json

import pytest

from burnish import BurnishError, DPOConfig, GRPOConfig, RewardConfig, SFTConfig, data
from burnish.data.files import MAX_ROW_CHARACTERS
from burnish.rewards import Scorer, think_format_reward

USER = {"role": "user", "content": "What is two and two?"}
ASSISTANT = {"role": "assistant", "content": "It is four."}
CHAT = {"messages": [USER, ASSISTANT]}
PAIR = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
LONG = "The sky is blue. " * 10


def prompts(rows, tokenizer, context_length=None, reward=think_format_reward, **options):
    args = GRPOConfig(**options)
    scorer = Scorer(reward, tokenizer, args)
    return data.PromptDataset(rows, tokenizer, args, scorer, context_length=context_length)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("text", "is a str"),
        ({"question": "Why?"}, "Its columns are: question. Rename"),
        ({"text": True}, "has True in `text`"),
        ({"text": "cut \ud83d"}, "half of a character"),
        ({"prompt": "Why?"}, "has no `completion`"),
        ({"prompt": "Why?", "completion": None}, "has an empty `completion`"),
        ({"prompt": [USER], "completion": "Four."}, "mixes plain text with lists"),
        ({"messages": "[{'role': 'user'"}, "`messages` that is not valid JSON"),
        (CHAT | {"tools": "[" * 10_000}, "limit of 100 levels"),
        ({"messages": []}, "has no messages"),
        ({"messages": [{"role": "user"}]}, "needs a `role`, and text"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "needs a `role`, and text"),
        (CHAT | {"tools": "[{"}, "`tools` that is not valid JSON"),
        ({"input_ids": [1.5]}, "list of token ids"),
        ({"input_ids": [4, 5], "labels": [4]}, "one value in `labels` for each"),
        ({"input_ids": [4, 5], "labels": [5, 6]}, "`labels` that differ"),
    ],
)
def test_a_bad_sft_row_is_named(row, message, tokenizer):
    with pytest.raises(BurnishError, match=f"^Row 2 of the dataset .*{message}"):
        data.sft_dataset([CHAT, row], tokenizer, SFTConfig())


@pytest.mark.parametrize("prepare", [data.preference_dataset, data.reward_dataset])
@pytest.mark.parametrize("row", [{"chosen": "Yes."}, PAIR | {"rejected": None}])
def test_a_pair_with_a_missing_side_is_named(prepare, row, tokenizer):
    with pytest.raises(BurnishError, match=r"^Row 2 .*`rejected`"):
        prepare([PAIR, row], tokenizer, DPOConfig())


def test_a_margin_may_be_a_number_in_text_but_nothing_else(tokenizer):
    assert data.reward_dataset([PAIR | {"margin": "0.5"}], tokenizer, RewardConfig()).fetch([0])[0][1] == 0.5
    with pytest.raises(BurnishError, match=r"Row 1 .*`margin`, but has '0,5'"):
        data.reward_dataset([PAIR | {"margin": "0,5"}], tokenizer, RewardConfig())


@pytest.mark.parametrize("row", [{"prompt": ""}, {"question": "Why?"}])
def test_a_bad_prompt_is_named_before_training(row, tokenizer):
    with pytest.raises(BurnishError, match=r"^Row 2 .*`prompt`"):
        prompts([{"prompt": "Why?"}, row], tokenizer)


@pytest.mark.parametrize(
    ("dataset", "message"), [([], "no rows"), ({"train": [CHAT]}, "Pass one split"), ("a.jsonl", "is a str")]
)
def test_what_is_not_a_dataset_is_refused(dataset, message, tokenizer):
    with pytest.raises(BurnishError, match=message):
        data.sft_dataset(dataset, tokenizer, SFTConfig())


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{{ messages[0].content }}", "leaves out the text of its last answer"),
        (
            "{{ raise_exception('Roles must alternate') }}",
            "refused by the chat template: Roles must alternate",
        ),
        (
            "{{ messages | length }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}",
            "turns that cannot be found",
        ),
    ],
)
def test_an_unusable_template_is_refused(template, message, tokenizer):
    tokenizer.chat_template = template
    with pytest.raises(BurnishError, match=message):
        data.sft_dataset([CHAT], tokenizer, SFTConfig(assistant_only_loss=True))


@pytest.mark.parametrize("row", [{"text": LONG}, {"messages": [USER]}])
def test_assistant_only_loss_needs_an_assistant(row, tokenizer):
    with pytest.raises(BurnishError, match=r"Row 1 .*no assistant turn"):
        data.sft_dataset([row], tokenizer, SFTConfig(assistant_only_loss=True))


def test_a_formatting_func_that_fails_is_named(tokenizer):
    with pytest.raises(BurnishError, match=r"Row 1 .*formatting_func raise KeyError") as caught:
        data.sft_dataset([CHAT], tokenizer, SFTConfig(), lambda row: row["question"])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_template_with_no_end_token_warns_once(tokenizer, caplog):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    data.sft_dataset([CHAT, CHAT], tokenizer, SFTConfig())
    assert caplog.text.count("cannot learn to stop") == 1


def test_a_turn_that_ends_outside_the_trained_block_warns(tokenizer, caplog):
    template = (
        "{% for m in messages %}{% generation %}{{ m.content }}INSIDE{% endgeneration %}AFTER{% endfor %}"
    )
    for inside, after, said in [("<|end|>", "", False), ("", "<|end|>", True)]:
        tokenizer.chat_template = template.replace("INSIDE", inside).replace("AFTER", after)
        data.sft_dataset([CHAT], tokenizer, SFTConfig(assistant_only_loss=True))
        assert ("cannot learn to stop" in caplog.text) == said


def test_a_row_past_the_limit_is_refused_before_it_is_tokenised(tokenizer):
    with pytest.raises(BurnishError, match=r"^Row 2 .*longer than the limit of 16,777,216 characters"):
        data.sft_dataset([CHAT, {"text": "a" * (MAX_ROW_CHARACTERS + 1)}], tokenizer, SFTConfig())


@pytest.mark.parametrize(
    ("prepare", "row", "message"),
    [
        (data.sft_dataset, {"prompt": "Why?", "completion": ""}, "`completion` is empty"),
        (
            data.sft_dataset,
            {"messages": [USER, ASSISTANT | {"content": ""}] * 2},
            "a message in `messages` is",
        ),
        (
            data.sft_dataset,
            {"messages": [USER, ASSISTANT | {"role": "bot"}]},
            "a message in `messages` has a",
        ),
        (data.reward_dataset, PAIR | {"chosen": " "}, "`chosen` is empty"),
        (data.preference_dataset, PAIR | {"prompt": ""}, "`prompt` is empty"),
        (data.preference_dataset, {"chosen": "Yes.", "rejected": "No."}, "there is no `prompt`"),
    ],
)
def test_suspicious_rows_are_counted(prepare, row, message, tokenizer, caplog):
    prepare([CHAT | PAIR, row, row], tokenizer, SFTConfig() if prepare is data.sft_dataset else DPOConfig())
    assert f"2 of 3 rows (the first is row 2): {message}" in caplog.text


@pytest.mark.parametrize("reward", [lambda completions, answer: [], lambda solution_str, ground_truth: 0])
def test_empty_answers_are_counted(reward, tokenizer, caplog):
    cells = [{"Answer": 0, "note": None}, {"Answer": None}, {}, {"Answer": ""}]
    prompts([{"prompt": "Why?"} | each for each in cells], tokenizer, reward=reward)
    [message] = caplog.messages
    assert "3 of 4 rows (the first is row 2)" in message
    assert "is empty, though a reward function needs it" in message


@pytest.mark.parametrize(
    "row",
    [
        {" Messages ": [{"Role": "User", "Content": USER["content"]}, ASSISTANT | {"role": "ASSISTANT "}]},
        {"messages": json.dumps(CHAT["messages"])},
    ],
)
def test_a_chat_spelled_another_way_reads_like_the_clean_one(row, tokenizer):
    read, clean = (data.sft_dataset([each], tokenizer, SFTConfig()).fetch([0]) for each in (row, CHAT))
    assert read == clean


def test_cut_and_dropped_rows_are_counted(tokenizer, caplog):
    pairs = [("The sky", " is"), ("The sky", f" {LONG}"), (LONG.strip(), " is"), ("The sun", f" {LONG}")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert data.sft_dataset(rows, tokenizer, SFTConfig(max_length=12)).size() == 3
    assert "2 of 4 rows (the first is row 2): cut to max_length=12" in caplog.text
    assert "1 of 4 rows (the first is row 3): dropped" in caplog.text


@pytest.mark.parametrize("prepare", [data.preference_dataset, data.reward_dataset])
def test_dropped_and_useless_pairs_are_counted(prepare, tokenizer, caplog):
    rows = [PAIR, PAIR | {"prompt": LONG.strip()}, PAIR | {"rejected": PAIR["chosen"]}]
    assert prepare(rows, tokenizer, DPOConfig(max_length=16)).size() == 2
    assert "1 of 3 rows (the first is row 2): dropped" in caplog.text
    assert "1 of 3 rows (the first is row 3): nothing to learn" in caplog.text


def test_long_prompts_are_counted_once(tokenizer, caplog):
    rows = [{"prompt": "Why?"}, {"prompt": LONG}]
    prompts(rows, tokenizer, context_length=16, max_prompt_length=12, max_completion_length=8).fetch([1])
    assert caplog.text.count("1 of 2 rows (the first is row 2): the prompt is cut") == 1
    assert caplog.text.count("leaves no room") == 1


def test_clean_rows_give_no_warning(tokenizer, caplog):
    data.sft_dataset([CHAT, {"text": LONG}], tokenizer, SFTConfig())
    data.preference_dataset([PAIR], tokenizer, DPOConfig())
    prompts([{"prompt": [USER]}], tokenizer)
    assert not caplog.text
