"""Each column and key that other tools give a meaning is used or refused, and no text or token is doubled."""

import json
import random

import pytest
import runs
import tiny
from chats import (
    assistant,
    call,
    decoded,
    everything,
    prompt_ids,
    prompts,
    sft_text,
    system,
    tool,
    user,
    with_template,
)
from datasets import Dataset
from tokenizers import processors
from transformers import GenerationConfig

from burnish import BurnishError, DPOConfig, RewardConfig, SFTConfig, data, generation
from burnish.data import encoder, tokens
from burnish.models import ModelSource
from burnish.models.tokens import stop_token_ids

CHAT = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
PAIR = {"prompt": [user("Q1")], "chosen": [assistant("Yes.")], "rejected": [assistant("No.")]}


def sft(rows, tokenizer, limits=None, **options):
    return everything(data.sft_dataset(rows, tokenizer, SFTConfig(**options), **limits or {}))


def dpo(rows, tokenizer, limits=None, **options):
    return everything(data.preference_dataset(rows, tokenizer, DPOConfig(**options), **limits or {}))


def reward(rows, tokenizer, limits=None, **options):
    return everything(data.reward_dataset(rows, tokenizer, RewardConfig(**options), **limits or {}))


def rl(rows, tokenizer, limits=None, **options):
    return everything(prompts(rows, tokenizer, limits, **options))


def adding(tokenizer, single):
    special = [(tiny.START, 1), (tiny.END, 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=single, special_tokens=special
    )
    return tokenizer


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[each["role"]], "value": each["content"]} for each in messages]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("prepare", "row", "clean"),
    [
        (sft, {"messages": [user(parts("Q", "1")), assistant(parts("A1"))]}, {"messages": CHAT[:2]}),
        (sft, {"conversations": sharegpt(CHAT), "system": "S"}, {"messages": [system("S"), *CHAT]}),
        (sft, {"messages": [system("S"), *CHAT], "system": "S"}, {"messages": [system("S"), *CHAT]}),
        (sft, {"messages": CHAT, "system": "", "images": [], "note": 3}, {"messages": CHAT}),
        (sft, {"messages": CHAT[2:], "history": [["Q1", "A1"]]}, {"messages": CHAT}),
        (sft, {"conversations": sharegpt(CHAT), "text": "Plain."}, {"text": "Plain."}),
        (sft, {"messages": [user("Q1"), assistant("A1" + tiny.END)]}, {"messages": CHAT[:2]}),
        (sft, {"messages": [each | {"weight": 1} for each in CHAT]}, {"messages": CHAT}),
        (sft, {"prompt": CHAT[:1], "completion": CHAT[:2]}, {"prompt": CHAT[:1], "completion": CHAT[1:2]}),
        (sft, {"prompt": "Two:", "completion": 2}, {"prompt": "Two:", "completion": "2"}),
        (sft, {"text": "Good.", "label": False, "labels": [1, 3]}, {"text": "Good."}),
        (sft, {"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}, {"input_ids": [5, 6]}),
        (rl, {"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}, {"input_ids": [5, 6]}),
        (rl, {"prompt": [user(parts("Q1"))], "system": "S"}, {"prompt": [system("S"), user("Q1")]}),
        (
            reward,
            {"prompt_ids": [4], "chosen_ids": [5], "rejected_ids": [6]},
            {"chosen_ids": [4, 5], "rejected_ids": [4, 6]},
        ),
        *(
            (prepare, row, clean)
            for prepare in (dpo, reward)
            for row, clean in [
                (PAIR | {side: CHAT[:1] + PAIR[side] for side in ("chosen", "rejected")}, PAIR),
                (
                    PAIR | {side: [system("S"), user("Q1"), *PAIR[side]] for side in ("chosen", "rejected")},
                    PAIR | {"prompt": [system("S"), user("Q1")]},
                ),
                (PAIR | {"system": "S"}, PAIR | {"prompt": [system("S"), user("Q1")]}),
                (
                    {"prompt": "The sky is", "chosen": "The sky is blue.", "rejected": "The sky is red."},
                    {"prompt": "The sky is", "chosen": " blue.", "rejected": " red."},
                ),
                (
                    {
                        "conversations": sharegpt(CHAT[:1]),
                        "chosen": {"from": "gpt", "value": "Yes."},
                        "rejected": {"from": "gpt", "value": "No."},
                    },
                    PAIR,
                ),
            ]
        ),
    ],
)
def test_a_row_reads_like_its_clean_form(prepare, row, clean):
    tokenizer = with_template("qwen3")
    assert prepare([row], tokenizer) == prepare([clean], tokenizer)


@pytest.mark.parametrize(
    ("prepare", "row", "name"),
    [
        *(
            (prepare, PAIR | {"messages": CHAT, "images": ["cat.png"]}, "images")
            for prepare in (sft, dpo, reward, rl)
        ),
        (sft, {"text": "Hi.", "Video": "cat.mp4"}, "Video"),
        (sft, {"text": "Hi.", "system": "Be brief."}, "system"),
        (sft, {"messages": [system("Be long."), *CHAT], "system": "Be brief."}, "system"),
        (sft, {"text": "Hi.", "completion_mask": [0, 1]}, "completion_mask"),
        (sft, {"prompt": "Q", "completion": "A", "label": False}, "label"),
        (sft, {"messages": [user("Q"), assistant("A", weight=0.5)]}, "weight"),
        (sft, {"messages": [user("Q"), assistant("A", train_detail=[{"train": False}])]}, "train_detail"),
        (sft, {"input_ids": [4, 5, 6], "seq_lengths": [1, 1]}, "seq_lengths"),
        (sft, {"input_ids": [4, 5, 6], "position_ids": [0, 2, 3]}, "position_ids"),
        (sft, {"input_ids": [4, 5, 6], "attention_mask": [1, 1, 2]}, "attention_mask"),
        (sft, {"input_ids": [4, 5, 6], "token_type_ids": [0, 0, 1]}, "token_type_ids"),
        (sft, {"input_ids": [4, 5, 6], "shift_labels": [5, 6, -100]}, "shift_labels"),
        (dpo, PAIR | {"ref_chosen_logps": -3.0}, "ref_chosen_logps"),
        (dpo, PAIR | {"chosen": [assistant("Yes.", weight=0)]}, "weight"),
        (dpo, {"prompt": "Other.", "chosen": CHAT, "rejected": CHAT[:2]}, "prompt"),
        (rl, {"prompt": "Q", "tools": [tool("add", "a")]}, "tools"),
        (rl, {"prompt": "Q", "agent_name": "tool_agent"}, "agent_name"),
        (rl, {"prompt": "Q", "extra_info": {"need_tools_kwargs": True}}, "extra_info"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(prepare, row, name, tokenizer):
    with pytest.raises(BurnishError, match=f"^Row 1 .*{name}"):
        prepare([row], tokenizer)


def test_a_named_text_field_comes_before_other_columns(tokenizer):
    row = {"messages": CHAT, "prompt": "Q", "completion": "A", "body": "Plain."}
    assert sft_text(row, tokenizer, dataset_text_field="body")[0] == "Plain." + tiny.END


@pytest.mark.parametrize("key", ["weight", "train", "loss_mask"])
@pytest.mark.parametrize("name", ["smollm2", "smollm2_training"])
def test_a_turn_of_weight_0_is_read_but_not_learned(name, key):
    tokenizer = with_template(name)
    row = {"messages": [CHAT[0], CHAT[1] | {key: 0}, *CHAT[2:]]}
    whole, learned = sft_text({"messages": CHAT}, tokenizer)
    assert sft_text(row, tokenizer) == (whole, learned.replace("A1<|im_end|>\n", ""))
    assert sft_text(row, tokenizer, assistant_only_loss=True) == (whole, "A2<|im_end|>\n")
    orca = {"messages": [each | {key: each["role"] == "assistant"} for each in CHAT]}
    assert sft_text(orca, tokenizer) == (whole, "A1<|im_end|>\nA2<|im_end|>\n")


def test_masks_and_boundaries_of_tokenised_rows_are_used(tokenizer):
    ids, two = {"input_ids": [4, 5, 6, 7, 8]}, [([4, 5], [0, 1]), ([6, 7, 8], [0, 1, 1])]
    for boundaries in ({"seq_lengths": [2, 3]}, {"position_ids": [0, 1, 0, 1, 2]}):
        assert sft([ids | boundaries], tokenizer) == [(two, 0.0)]
        assert sft([ids | boundaries], tokenizer, max_length=4) == [([two[0], ([6, 7], [0, 1])], 0.0)]
        assert sft([ids | boundaries], tokenizer, packing=True) == [(two[::-1], 0.0)]
    for name in ("completion_mask", "loss_mask"):
        row = ids | {name: [0, 0, 1, 1, 1], "labels": [4, 5, 6, 7, -100]}
        assert sft([row], tokenizer) == [([(ids["input_ids"], [0, 0, 1, 1, 0])], 0.0)]
    with pytest.raises(BurnishError, match="which assistant_only_loss needs"):
        sft([ids], tokenizer, assistant_only_loss=True)


def tool_row(name, arguments):
    messages = [user("Q"), assistant("", tool_calls=[call(name, arguments)])]
    return {"messages": messages, "prompt": messages[:1], "tools": [tool(name, "a"), tool(name + "2", name)]}


@pytest.mark.parametrize("prepare", [sft, rl])
def test_the_nulls_that_arrow_adds_are_not_trained_on(prepare):
    tokenizer, rows = with_template("qwen2_5"), [tool_row("add", {"a": "1"}), tool_row("find", {"b": "2"})]
    examples = prepare(Dataset.from_list(rows), tokenizer)
    assert "null" not in "".join(decoded(tokenizer, sequences[0])[0] for sequences, _ in examples)
    assert [len(each[0][0][0]) for each in examples] == [
        len(each[0][0][0]) for each in prepare(rows, tokenizer)
    ]


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_arguments_are_quoted_once_and_keep_their_own_nulls(spell):
    tokenizer, arguments = with_template("qwen2_5"), {"a": "é", "b": None}
    row = tool_row("add", arguments)
    expected = tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
    assert sft_text(tool_row("add", spell(arguments)), tokenizer)[0] == expected


def test_tools_that_a_template_has_no_place_for_are_written_as_text(caplog):
    text, _ = sft_text(tool_row("add", {"a": "1"}), with_template("smollm2"))
    assert f"system\nTools:\n{json.dumps(tool('add', 'a'))}\n" in text
    assert 'assistant\n{"name": "add", "arguments": {"a": "1"}}<|im_end|>' in text
    assert "listed in the system message" in caplog.text


def test_an_rl_row_gives_the_template_its_tools_and_options():
    tokenizer, tools = with_template("qwen3"), [tool("add", "a")]
    row = {"prompt": CHAT[:1], "tools": json.dumps(tools), "chat_template_kwargs": {"enable_thinking": False}}
    expected = tokenizer.apply_chat_template(
        CHAT[:1], tools=tools, enable_thinking=False, add_generation_prompt=True
    )
    assert prompt_ids(row, tokenizer, chat_template_kwargs={"enable_thinking": True}) == expected["input_ids"]


@pytest.mark.parametrize("single", ["$A", f"{tiny.START} $A", f"{tiny.START} $A {tiny.END}"])
@pytest.mark.parametrize("name", ["llama3", "qwen2", "phi3", "gemma", "llama3_1_v2"])
def test_text_that_the_template_wrote_gives_the_chats_tokens(name, single):
    tokenizer = adding(with_template(name, "<|eot_id|>", "<|im_end|>", "<end_of_turn>"), single)
    whole = tokenizer.apply_chat_template(CHAT, tokenize=False)
    prompt = tokenizer.apply_chat_template(CHAT[:3], tokenize=False, add_generation_prompt=True)
    assert sft([{"text": whole}], tokenizer) == sft([{"messages": CHAT}], tokenizer)
    expected = prompt_ids({"prompt": CHAT[:3]}, tokenizer)
    assert prompt_ids({"prompt": prompt}, tokenizer) == expected
    assert generation.encode_prompts(tokenizer, [prompt, CHAT[:3]], {})[0] == [expected, expected]


def test_a_tokenizer_that_adds_its_end_token_adds_it_once_and_not_to_prompts(tokenizer):
    words = tokenizer("The sky")["input_ids"]
    adding(tokenizer, f"{tiny.START} $A {tiny.END}")
    assert sft([{"text": "The sky"}], tokenizer)[0][0][0][0] == [1, *words, 2]
    assert prompt_ids({"prompt": "The sky"}, tokenizer) == [1, *words]


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "llama3", "llama3_1_v2", "gptoss"])
def test_a_started_answer_is_continued(name):
    tokenizer, prompt = with_template(name), [user("Q"), assistant("It is ")]
    expected = tokenizer.apply_chat_template(prompt, continue_final_message=True)["input_ids"]
    assert (
        [prompt_ids({"prompt": prompt}, tokenizer)]
        == generation.encode_prompts(tokenizer, [prompt], {})[0]
        == [expected]
    )
    whole = tokenizer.apply_chat_template([user("Q"), assistant("It is four.")], tokenize=False)
    row = {"prompt": prompt, "completion": [assistant("four.")], "chosen": "four.", "rejected": "five."}
    [([chosen, _], _)] = dpo([row], tokenizer)
    for text, learned in (sft_text(row, tokenizer), decoded(tokenizer, chosen)):
        assert text == whole
        assert "is" not in learned.partition(".")[0]
        assert "our." in learned


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "qwen3_5_think"])
def test_started_reasoning_is_continued(name):
    tokenizer = with_template(name)
    text = tokenizer.decode(prompt_ids({"prompt": [user("Q"), assistant("<think>\nFirst,")]}, tokenizer))
    assert text.endswith("<think>\nFirst,")
    assert text.count("think>") == 1


@pytest.mark.parametrize(
    ("name", "stops", "others"),
    [
        ("qwen2_base", ["<|im_end|>"], ["<|im_start|>"]),
        ("llama3_1_v2", ["<|eot_id|>"], ["<|start_header_id|>", "<|end_header_id|>"]),
        ("gemma3", ["<end_of_turn>"], ["<start_of_turn>"]),
        ("cohere2", ["<|END_OF_TURN_TOKEN|>"], ["<|START_OF_TURN_TOKEN|>", "<|END_RESPONSE|>"]),
        ("olmo3_instruct", ["<|im_end|>"], ["<|im_start|>"]),
        ("glm4moe", ["<|user|>"], ["<|assistant|>", "</think>"]),
    ],
)
def test_the_end_of_a_turn_is_a_stop_token(name, stops, others, model_folder):
    tokenizer = with_template(name, *stops, *others)
    found = stop_token_ids(tokenizer, ModelSource.of(model_folder()))
    assert tokenizer.convert_ids_to_tokens(found) == [tiny.END, *stops]


def test_the_token_that_ends_gpt_oss_reasoning_is_not_a_stop_token(model_folder):
    tokenizer = with_template("gptoss", "<|return|>", "<|channel|>", "<|message|>")
    tokenizer.eos_token = tiny.PAD
    source = ModelSource.of(model_folder())
    source.generation_config.eos_token_id = None
    assert tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer, source)) == [tiny.PAD, "<|return|>"]


def test_a_base_model_tuned_on_chats_stops(tokenizer, tmp_path):
    tokenizer.eos_token = tiny.PAD
    options = {"max_steps": 30, "assistant_only_loss": True}
    rows = [{"messages": [user("Where is the cat?"), assistant("The sky.")]}] * 4
    model = tiny.model(eos_token_id=0)
    run = runs.trained("SFT", model, tmp_path, options, train_dataset=rows, processing_class=tokenizer)
    run.save_model()
    assert run.generate([rows[0]["messages"][:1]], temperature=0, max_new_tokens=20) == ["The sky."]
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [0, 2]


LONG = "The sky is blue. " * 10


@pytest.mark.parametrize(
    ("prepare", "row", "options"),
    [
        (sft, {"text": LONG}, {}),
        (sft, {"text": LONG}, {"max_length": None}),
        (sft, {"text": LONG}, {"packing": True}),
        (sft, {"text": LONG}, {"packing": True, "packing_strategy": "wrapped"}),
        (dpo, {"prompt": "The", "chosen": " sky", "rejected": LONG}, {}),
        (reward, {"prompt": "The", "chosen": " sky", "rejected": LONG}, {}),
        (rl, {"prompt": LONG}, {}),
    ],
)
def test_a_row_past_the_models_positions_is_refused(prepare, row, options, tokenizer):
    with pytest.raises(BurnishError, match="model's 16 positions"):
        prepare([row], tokenizer, {"context_length": 16}, **options)
    fitting = {"max_prompt_length": 15} if prepare is rl else options | {"max_length": 16}
    assert prepare(
        [row, {"text": "A", "prompt": "A", "chosen": "B", "rejected": "C"}],
        tokenizer,
        {"context_length": 16},
        **fitting,
    )


@pytest.mark.parametrize("kind", ["SFT", "Reward", "GRPO"])
@pytest.mark.parametrize("dataset", ["train_dataset", "eval_dataset"])
def test_an_id_past_the_vocabulary_is_refused_at_the_start(kind, dataset, model_folder, tmp_path):
    rows = [
        dict.fromkeys(["input_ids", "chosen_ids", "rejected_ids"], ids)
        for ids in ([4, 5], [4, tiny.VOCABULARY])
    ]
    with pytest.raises(BurnishError, match=f"Row 2 .*the id {tiny.VOCABULARY}"):
        runs.trainer(kind, model_folder(), tmp_path, **{dataset: rows * 2})


@pytest.mark.parametrize("seed", range(4))
def test_a_long_text_in_windows_gives_the_same_tokens(seed, tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "WINDOW_CHARACTERS", 400)
    monkeypatch.setattr(tokens, "OVERLAP_TOKENS", 16)
    draw = random.Random(seed)
    pieces = [*tiny.SENTENCES, " ", "\n\n", tiny.END, "語é😀", "a" * 501, " " * 90, "1234567" * 30]
    text = "".join(draw.choices(pieces, k=200))
    spans = [(at, at + 70) for at in range(seed, len(text), 300)]
    whole = tokenizer(text, return_offsets_mapping=True)
    marks = [int(any(a < end and b > start for start, end in spans)) for a, b in whole["offset_mapping"]]
    assert tokens.encode([tokens.Text(text, spans=spans)], tokenizer) == [(whole["input_ids"], marks)]
    [(start, _)] = tokens.encode([tokens.Text(text)], tokenizer, limit=300)
    assert 300 < len(start) < len(marks) / 2
    assert start == whole["input_ids"][: len(start)]


def test_long_rows_reach_the_tokenizer_a_little_at_a_time(tokenizer, monkeypatch):
    sizes, tokenize = [], tokens._tokenize
    monkeypatch.setattr(
        tokens, "_tokenize", lambda *given: sizes.append(sum(map(len, given[1]))) or tokenize(*given)
    )
    rows = [{"text": LONG * 20_000}] + [{"text": LONG * 200}] * 12
    assert sft(rows, tokenizer, max_length=8) == sft([{"text": LONG}] * 13, tokenizer, max_length=8)
    assert max(sizes) < 2 * encoder.BATCH_CHARACTERS
    assert sum(sizes) < len(rows[0]["text"]) / 4


def test_a_transform_is_applied_at_each_fetch_if_preparation_is_skipped(tokenizer):
    draw = random.Random(0)
    rows = Dataset.from_dict({"number": [4, 5]}).with_transform(
        lambda batch: {"input_ids": [[number, *draw.sample(range(300), 8)] for number in batch["number"]]}
    )
    args = SFTConfig(dataset_kwargs={"skip_prepare_dataset": True}, max_length=4, packing=True)
    examples = data.sft_dataset(rows, tokenizer, args)
    first, again = (sequences[0][0] for sequences, _ in examples.fetch([1, 1]))
    assert first != again
    assert (first[0], len(first)) == (again[0], len(again)) == (5, 9)
    assert examples.fingerprint() == data.sft_dataset(rows, tokenizer, args).fingerprint()
    with pytest.raises(BurnishError, match="skip_prepare_dataset"):
        sft(rows, tokenizer)


def test_a_length_column_must_count_tokens(tokenizer):
    options = {"group_by_length": True, "length_column_name": "size"}
    assert sft([{"input_ids": [4, 5], "size": 2, "length": 9}], tokenizer, **options)
    with pytest.raises(BurnishError, match="has 9 in `size`"):
        sft([{"input_ids": [4, 5], "size": 9}], tokenizer, **options)


def test_linear_rope_scaling_gives_a_model_more_positions(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}
    model = tiny.model(max_position_embeddings=8, rope_parameters=rope)
    given = {"processing_class": tiny.tokenizer(), "train_dataset": [{"input_ids": [5] * 32}]}
    assert runs.trainer("SFT", model, tmp_path, **given).train().global_step == 2
    with pytest.raises(BurnishError, match="model's 32 positions"):
        runs.trainer("SFT", model, tmp_path, **given | {"train_dataset": [{"input_ids": [5] * 33}]})
