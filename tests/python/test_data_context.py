"""The prompt, the system message, the history and the tools each reach the tokens once."""

import itertools
import json
import math

import numpy as np
import pytest
import runs
import tiny
from chats import assistant, call, decoded, sft_text, system, tool, user, with_template
from datasets import Dataset
from peft import PeftModel
from test_data_text import CHAT, PAIR, dpo, parts, reward, rl, sft, sharegpt
from transformers import AutoModelForCausalLM, GenerationConfig

from burnish import BurnishError, DPOConfig, RewardConfig, SFTConfig, data
from burnish.data.storage import Stream
from burnish.models import ModelSource

WEATHER = tool("weather", "city")
SIDES = ("chosen", "rejected")


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def whole_sides(*start):
    return {side: [*start, *PAIR[side]] for side in SIDES}


@pytest.fixture(scope="module")
def qwen():
    return with_template("qwen2_5", "<|im_start|>", "<|im_end|>")


@pytest.mark.parametrize(
    ("row", "clean"),
    [
        *(
            ({"history": history, "messages": CHAT[2:]}, CHAT)
            for history in (
                CHAT[:2],
                sharegpt(CHAT[:2]),
                json.dumps(CHAT[:2]),
                '[["Q1", "A1"]]',
                "[['Q1', 'A1']]",
                [np.array(["Q1", "A1"], dtype=object)],
            )
        ),
        *(
            ({"system": given, "messages": CHAT}, [system("S"), *CHAT])
            for given in (parts("S"), parts("S")[0], system("S"), [system("S")])
        ),
        *(
            (dict.fromkeys(["system", "history", "tools", "functions"], empty) | {"messages": CHAT}, CHAT)
            for empty in (math.nan, "", " ", [], None)
        ),
        ({"history": CHAT[:2], "messages": CHAT}, CHAT),
        ({"history": [system("S"), *CHAT[:2]], "messages": CHAT[2:]}, [system("S"), *CHAT]),
        ({"system": "Q", "messages": CHAT}, [system("Q"), *CHAT]),
        ({"history": [["Q", "A"]], "messages": CHAT}, [user("Q"), assistant("A"), *CHAT]),
        ({"system": "S", "messages": [user("S\nQ"), CHAT[1]]}, [user("S\nQ"), CHAT[1]]),
        ({"documents": [{"text": "D"}], "label": "False", "messages": CHAT}, CHAT),
        ({"messages": repr(CHAT)}, CHAT),
    ],
)
def test_a_chat_gets_its_system_message_and_history_once(row, clean, qwen):
    assert sft_text(row, qwen)[0] == qwen.apply_chat_template(clean, tokenize=False)


def test_text_that_was_written_from_the_other_columns_is_accepted(qwen):
    text = qwen.apply_chat_template([system("French"), *CHAT], tools=[WEATHER], tokenize=False)
    row = {"text": text, "system": "French", "history": CHAT[:2], "tools": [WEATHER]}
    assert sft_text(row, qwen)[0] == text


@pytest.mark.parametrize(
    ("row", "clean"),
    [
        (
            pair([user("Q"), assistant("The")], *([user("Q"), assistant(f"The {x}")] for x in "ab")),
            pair([user("Q"), assistant("The")], [assistant(" a")], [assistant(" b")]),
        ),
        (
            {"prompt": [system("S")], **whole_sides(system("S"), user("Q"))},
            PAIR | {"prompt": [system("S"), user("Q")]},
        ),
        ({"prompt": CHAT[2:3], **whole_sides(*CHAT[:3])}, PAIR | {"prompt": CHAT[:3]}),
        (
            pair("Human: hi\n\nAssistant:", *(f"\n\nHuman: hi\n\nAssistant: {x}" for x in "ab")),
            pair("\n\nHuman: hi\n\nAssistant:", " a", " b"),
        ),
        (pair("Q: hi\nA: ", "Q: hi\nA:a", "Q: hi\nA:b"), pair("Q: hi\nA:", "a", "b")),
        (pair("Q: hi\nA:", "Q: hi\nA: a", "Q: hi\nA: b"), pair("Q: hi\nA:", " a", " b")),
        (pair(tiny.START + "Q:", "Q: a", "Q: b"), pair("Q:", " a", " b")),
        ({name: json.dumps(value) for name, value in PAIR.items()}, PAIR),
    ],
)
def test_a_prompt_that_the_answers_repeat_comes_once(row, clean, qwen):
    for prepare in (dpo, reward, sft):
        given, expected = ([each | {"completion": each["chosen"]}] for each in (row, clean))
        assert prepare(given, qwen) == prepare(expected, qwen)


def test_a_prompt_and_sides_that_r1s_template_wrote_give_the_sides():
    tokenizer = with_template("deepseek_r1_distill")
    prompt = tokenizer.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    sides = [tokenizer.apply_chat_template(each, tokenize=False) for each in whole_sides(CHAT[0]).values()]
    assert prompt.endswith("<think>\n")
    [(sequences, _)] = dpo([pair(prompt, *sides)], tokenizer)
    for sequence, side, answer in zip(sequences, sides, ("Yes.", "No."), strict=True):
        text, learned = decoded(tokenizer, sequence)
        assert text.removesuffix(tiny.END) == side
        assert learned.startswith(answer)


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [("Paris", "Paris is big."), ("Copy this:", "Copy this:"), ("Write a chat.", json.dumps(CHAT))],
)
def test_a_completion_may_echo_its_prompt_or_be_json(prompt, completion, qwen):
    assert sft_text({"prompt": prompt, "completion": completion}, qwen)[0] == prompt + completion + tiny.END


def test_an_answer_may_be_a_chat_in_json_or_continue_with_a_new_question(qwen):
    answer = json.dumps(CHAT[2:])
    assert dpo([pair(CHAT[:1], answer, "No.")], qwen) == dpo([PAIR | {"chosen": [assistant(answer)]}], qwen)
    whole = qwen.apply_chat_template(CHAT, tokenize=False)
    assert sft_text({"prompt": CHAT[:2], "completion": CHAT[2:]}, qwen)[0] == whole


@pytest.mark.parametrize("prepare", [dpo, reward])
@pytest.mark.parametrize(
    "row",
    [
        {"conversations": sharegpt([user("Q1"), assistant("Yes.")])}
        | {side: sharegpt(PAIR[side])[0] for side in SIDES},
        {"messages": [user("Q1"), assistant("No.")], "chosen": "Yes.", "rejected": "No."},
        {"prompt": "Q1"} | {side: json.dumps(chat) for side, chat in whole_sides(user("Q1")).items()},
    ],
)
def test_a_pair_keeps_its_question(row, prepare, qwen):
    assert prepare([row], qwen) == prepare([PAIR], qwen)


@pytest.mark.parametrize(
    ("prepare", "row", "message"),
    [
        (sft, {"messages": CHAT, "history": "Founded in 1900."}, "pairs in `history`"),
        (sft, {"messages": CHAT, "history": [user("Q0")]}, "`history` that ends in a question"),
        (sft, {"messages": CHAT, "system": [system("S"), user("Q")]}, "one system message in `system`"),
        (sft, {"text": "How do French people greet?", "system": "French"}, "`system` beside"),
        (sft, {"text": "Hi again. Hello again.", "history": [["Hi", "Hello"]]}, "`history` beside"),
        (rl, {"prompt": "What is the weather?", "tools": [WEATHER]}, "`tools` beside"),
        (dpo, pair("Q", "Yes.", "No.") | {"system": "S"}, "--dataset_prompt_format"),
        (dpo, {"prompt": [user("Solve: Q1")], **whole_sides(user("Q1"))}, "a prompt of its own"),
        (sft, {"prompt": CHAT[:2], "completion": [CHAT[0], assistant("B")]}, "a prompt of its own"),
        (sft, {"prompt": CHAT[:2], "completion": [assistant("A1 and more")]}, "started answer"),
        (
            dpo,
            pair(CHAT[2:3], CHAT, [user("Q0"), *CHAT[1:]]),
            "different turns before the answer",
        ),
        (reward, {"messages": CHAT, "chosen": "Yes.", "rejected": "No."}, "neither chosen nor rejected"),
        *(
            (sft, {"prompt": "Q", "completion": "Bad.", "label": label}, "KTO")
            for label in (False, 0, "False")
        ),
        (sft, {"messages": CHAT, "kto_tag": False}, "KTO"),
    ],
)
def test_an_ambiguous_row_is_refused(prepare, row, message, qwen):
    with pytest.raises(BurnishError, match=f"^Row 1 .*{message}"):
        prepare([row], qwen)


@pytest.mark.parametrize(("completion", "label"), [(" False", False), (" No.", 0), (" Good.", 1)])
def test_a_label_that_marks_no_bad_answer_is_harmless(completion, label, qwen):
    row = {"prompt": "Is it?", "completion": completion}
    assert sft([row | {"label": label}], qwen) == sft([row], qwen)


def test_a_mistyped_text_field_is_refused(qwen):
    with pytest.raises(BurnishError, match="no `bdy`, which dataset_text_field names"):
        sft([{"body": "B", "messages": CHAT}], qwen, dataset_text_field="bdy")


def test_nan_is_empty_in_a_prompt_format():
    [row] = data.map_columns([{"instruction": "I", "input": math.nan}], {}, "{instruction}:{input}")
    assert row["prompt"] == [user("I:")]


def calling(arguments):
    return [user("Q", tool_calls=None), assistant("", tool_calls=[call("weather", arguments)])]


def test_only_the_nulls_that_arrow_added_are_removed(qwen, tmp_path):
    def arguments(rows):
        texts = (decoded(qwen, sequences[0])[0] for sequences, _ in sft(rows, qwen, max_length=None))
        return [json.loads(text.split("<tool_call>")[-1].split("\n")[1])["arguments"] for text in texts]

    own = {"city": None, "day": "1"}
    assert arguments([{"messages": calling(own)}]) == [own]
    assert arguments([{"messages": calling(own), "tools": [WEATHER]}]) == [own]
    clean = [{"city": "Rome"}, {"day": "1"}]
    rows = Dataset.from_list([{"messages": calling(each)} for each in clean])
    rows.to_parquet(tmp_path / "rows.parquet")
    for filled in (
        rows,
        data.map_columns(rows, {"messages": "messages"}),
        rows.to_pandas().to_dict("records"),
        data.load_dataset(str(tmp_path / "rows.parquet"), None, "train[:2]", False),
    ):
        assert arguments(filled) == clean
    assert arguments([rows[0] | {"tools": [WEATHER]}]) == clean[:1]


def test_tools_and_their_results_are_written_once(qwen):
    chat = [system(f"<tools>{json.dumps(WEATHER)}</tools>"), *CHAT[:2], {"role": "tool", "content": "R"}]
    tagged = [*chat[:3], {"role": "tool", "content": "<tool_response>\nR\n</tool_response>"}]
    expected = qwen.apply_chat_template(chat, tokenize=False)
    assert sft_text({"messages": tagged, "tools": [WEATHER]}, qwen)[0] == expected
    expected = qwen.apply_chat_template(CHAT, tools=[WEATHER], tokenize=False)
    assert sft_text({"messages": CHAT, "functions": [WEATHER["function"]]}, qwen)[0] == expected


@pytest.mark.parametrize("tools", ["[]", "null", math.nan])
def test_empty_tools_get_no_notice(tools, caplog):
    tokenizer = with_template("smollm2")
    assert sft([{"messages": CHAT, "tools": tools}], tokenizer) == sft([{"messages": CHAT}], tokenizer)
    assert "tools" not in caplog.text


@pytest.mark.parametrize("spell", [list, json.dumps])
def test_documents_go_to_a_template_that_reads_them(spell, tokenizer):
    tokenizer.chat_template = (
        "{% for d in documents or [] %}{{ d.text }}{% endfor %}" + tokenizer.chat_template
    )
    documents = [{"title": "T", "text": "The sky."}]
    expected = tokenizer.apply_chat_template(CHAT, documents=documents, tokenize=False)
    assert sft_text({"messages": CHAT, "documents": spell(documents)}, tokenizer)[0] == expected


def test_a_reward_function_may_take_tools_next_to_a_plain_prompt(model_folder, tmp_path):
    seen = []

    def uses_tools(completions, tools):
        seen.extend(tools)
        return [0.0] * len(completions)

    rows = [{"prompt": "The sky", "tools": "hammer"}] * 8
    runs.trained("GRPO", model_folder(), tmp_path, train_dataset=rows, reward_funcs=uses_tools)
    assert set(seen) == {"hammer"}


@pytest.mark.parametrize("name", ["phi3", "phi3_5", "phi4_mini", "phi4_mini_reasoning"])
def test_weight_0_is_used_where_the_eos_token_has_its_own_generation_block(name):
    tokenizer, row = (
        with_template(f"{name}_training"),
        {"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT[2:]]},
    )
    whole, learned = sft_text({"messages": CHAT}, tokenizer, assistant_only_loss=True)
    assert sft_text(row, tokenizer, assistant_only_loss=True) == (whole, learned[learned.index("A2") :])


def test_reasoning_is_learned_under_a_template_that_does_not_think_by_default():
    tokenizer = with_template("qwen3_5_nothink_training")
    chat = [user("Q"), assistant("<think>\nHm.\n</think>\n\nA")]
    assert sft_text({"messages": chat}, tokenizer, assistant_only_loss=True) == (
        tokenizer.apply_chat_template(chat, tokenize=False),
        "Hm.\n</think>\n\nA<|im_end|>\n",
    )
    assert sft_text({"messages": CHAT[:2]}, tokenizer, assistant_only_loss=True)[1] == "A1<|im_end|>\n"


def test_an_adapter_is_saved_with_its_stop_tokens(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = tiny.PAD
    base, out = tiny.save(tiny.model(eos_token_id=0), tmp_path / "base"), tmp_path / "out"
    given = {"train_dataset": [{"messages": CHAT}] * 8, "processing_class": tokenizer}
    run = runs.trained(
        "SFT", base, out, {"save_strategy": "steps", "save_steps": 2}, peft_config=runs.LORA, **given
    )
    run.save_model()
    for folder in (out, out / "checkpoint-2"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [0, 2]
        assert ModelSource.of(folder).generation_config.eos_token_id == [0, 2]
    runs.assert_computes_as(AutoModelForCausalLM.from_pretrained(out), run)
    runs.assert_computes_as(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out), run)
    (out / "generation_config.json").unlink()
    assert ModelSource.of(out).generation_config.eos_token_id == 0


@pytest.mark.parametrize(
    ("prepare", "config"),
    [
        (data.sft_dataset, SFTConfig),
        (data.preference_dataset, DPOConfig),
        (data.reward_dataset, RewardConfig),
    ],
)
def test_an_endless_stream_of_dropped_rows_is_refused(prepare, config, tokenizer, monkeypatch):
    monkeypatch.setattr("burnish.data.encoder.MAX_CONSECUTIVE_DROPS", 5)
    long, short = ({"completion": "B", **pair(prompt, "B", "C")} for prompt in ("The sky is blue. " * 4, "A"))
    some = Stream(lambda: itertools.cycle([long] * 4 + [short]))
    assert len(prepare(some, tokenizer, config(max_length=4)).fetch(list(range(8)))) == 8
    with pytest.raises(BurnishError, match=r"5 consecutive rows of the stream were dropped, .*max_length=4"):
        prepare(Stream(lambda: itertools.repeat(long)), tokenizer, config(max_length=4)).fetch([0])
