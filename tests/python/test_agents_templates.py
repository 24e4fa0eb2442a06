"""Real chat templates, from TRL's package: their calls are parsed, and results are joined as TRL joins
them."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import tool_use
import trl
from transformers.utils.chat_template_utils import get_json_schema

from burnish.agents.chat import ToolChat

# Each template has the tokens at which its model stops.
STOPS = {
    **dict.fromkeys(
        [
            "qwen2_5",
            "qwen3",
            "qwen3_instruct_2507",
            "qwen3_thinking_2507",
            "qwen3_coder",
            "qwen3_5_think",
            "qwen3_5_nothink",
            "qwen3_6",
            "nemotron_3_nano",
            "lfm2_2_5",
            "lfm2_2_5_v3",
        ],
        ("<|im_end|>",),
    ),
    **dict.fromkeys(["glm4moe", "glm4_7", "glm5_1"], ("<|observation|>", "<|user|>")),
    **dict.fromkeys(["llama3_1", "llama3_2"], ("<|eot_id|>",)),
    **dict.fromkeys(["deepseekv3", "deepseekv3_v5"], ("<｜end▁of▁sentence｜>",)),
    "gptoss": ("<|call|>", "<|return|>"),
    "gemma4": ("<|tool_response>", "<turn|>"),
    "mistral_medium_3_5": ("</s>",),
}
QUESTION = {"role": "user", "content": "QUESTION"}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
SCHEMAS = [get_json_schema(tool_use.add)]


def result(text):
    return {"role": "tool", "name": "add", "content": text}


def make(name, edit=str):
    source = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = edit(source)
    tokenizer.add_special_tokens({"eos_token": STOPS[name][0], "bos_token": tiny.START})
    tokenizer.add_tokens(
        [*STOPS[name], *re.findall(r"<[|｜][\w▁\"]+[|｜]>|\[/?[A-Z_]{4,}\]", source)], special_tokens=True
    )
    tokenizer.add_tokens(
        [tag for tag in ("<tool_response>", "</tool_response>", "<think>", "</think>") if tag in source]
    )
    return tokenizer, ToolChat(tokenizer, {}, tokenizer.convert_tokens_to_ids(list(STOPS[name])))


@pytest.fixture(params=list(STOPS))
def name(request):
    return request.param


def sampled_call(name, tokenizer, call=CALL):
    """The prompt, and the tokens that a model would sample to make the call."""
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False)
    if name.startswith("deepseek"):  # Its templates take the arguments as text.
        call = call | {
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        }
    chat = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result("5")]
    whole = tokenizer.apply_chat_template(chat, tokenize=False).partition("QUESTION")[2]
    header = prompt.partition("QUESTION")[2].partition("<think>")[0]
    reply = whole.removeprefix(header).rpartition("</think>")[2].partition(STOPS[name][0])[0] + STOPS[name][0]
    thought = "Hm.</think>" * prompt.rstrip().endswith("<think>")
    return tokenizer.encode(prompt), tokenizer.encode(thought + reply)


def test_a_call_is_parsed_even_if_the_templates_text_differs(name):
    tokenizer, chat = make(name, lambda source: "{# Edited. #}" + source.replace("You may call", "Call"))
    prompt, reply = sampled_call(name, tokenizer)
    message, is_malformed = chat.parse(reply, prompt, SCHEMAS)
    assert (message["tool_calls"], message["content"].strip(), is_malformed) == ([CALL], "", False)


@pytest.mark.parametrize("text", ["12345", "1.10", "null", "[1]"])
def test_an_argument_has_the_type_in_its_schema(name, text):
    def note(text: str, values: list[int], is_urgent: bool) -> None:
        """Writes a note.

        Args:
            text: Its text.
            values: Some numbers.
            is_urgent: Whether it is.
        """

    call = {
        "type": "function",
        "function": {"name": "note", "arguments": {"text": text, "values": [1, 2], "is_urgent": True}},
    }
    tokenizer, chat = make(name)
    prompt, reply = sampled_call(name, tokenizer, call)
    assert chat.parse(reply, prompt, [get_json_schema(note)])[0]["tool_calls"] == [call]


def test_text_blocks_are_joined(name):
    tokenizer, chat = make(name)
    blocks = [{"type": "text", "text": "It is"}, {"type": "text", "text": " 5."}]
    assert chat.results_ids([result(blocks)], tokenizer.eos_token_id) == chat.results_ids(
        [result("It is 5.")], tokenizer.eos_token_id
    )


def test_a_last_answer_has_no_call_and_no_stop_token(name):
    """gpt-oss ends only this turn with <|return|>."""
    tokenizer, chat = make(name)
    prompt, _ = sampled_call(name, tokenizer)
    start = (
        "<|channel|>final<|message|>"
        if name == "gptoss"
        else "Hm.</think>" * tokenizer.decode(prompt).rstrip().endswith("<think>")
    )
    message, is_malformed = chat.parse(tokenizer.encode(f"{start}It is 5.{STOPS[name][-1]}"), prompt, SCHEMAS)
    assert (message["content"], message.get("tool_calls"), is_malformed) == ("It is 5.", None, False)


def test_results_are_joined_as_trl_joins_them(name):
    """The newline after the stop token is inserted, and a template that drops earlier thinking changes
    nothing."""
    tokenizer, chat = make(name)
    is_preserving = trl.chat_template_utils.is_chat_template_prefix_preserving(tokenizer)
    peer = SimpleNamespace(
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        _is_vlm=False,
        chat_template=None
        if is_preserving
        else trl.chat_template_utils.get_training_chat_template(tokenizer),
        chat_template_kwargs={},
        eos_token_ids=tokenizer.convert_tokens_to_ids(list(STOPS[name])),
    )
    for results in [result("It is 5.")], [result("one"), result(' "two"\n')]:
        assert chat.results_ids(results, tokenizer.eos_token_id) == trl.GRPOTrainer._get_tool_suffix_ids(
            peer, results
        )


def test_a_result_stays_text(name):
    tokenizer, chat = make(name)
    markup = tokenizer.get_added_vocab()
    text = "".join(token for token in markup if '"' not in token)
    harmless, hostile = (
        chat.results_ids([result(each) | {"name": each}], tokenizer.eos_token_id) for each in ("a", text)
    )
    assert [token for token in hostile if token in markup.values()] == [
        token for token in harmless if token in markup.values()
    ]
    assert text in tokenizer.decode(hostile)


def test_sampled_tokens_are_never_tokenised_again(tmp_path):
    tokenizer = tool_use.tokenizer()
    module = tool_use.model()
    head = module.get_output_embeddings().weight.data
    head[tokenizer.convert_tokens_to_ids(["h", "e"])] = head[2].clone()  # "he" is one token too.
    found = tool_use.train("GRPO", tmp_path, model=module)
    with_results = [ids for _, _, messages, ids in found.episodes if len(messages) > 2]
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in with_results)


@pytest.mark.parametrize(
    "text",
    ['{"name": "add", "arguments": {"a": </tool_call>', '{"arguments": {}}</tool_call>', "[1]</tool_call>"],
)
def test_a_malformed_call_is_plain_text(text):
    tokenizer, chat = make("qwen2_5")
    message, is_malformed = chat.parse(tokenizer.encode(f"<tool_call>{text}<|im_end|>"), [], SCHEMAS)
    assert (message, is_malformed) == ({"role": "assistant", "content": f"<tool_call>{text}"}, True)


def test_a_call_that_was_cut_is_not_made(name):
    tokenizer, chat = make(name)
    prompt, reply = sampled_call(name, tokenizer)
    text = tokenizer.decode(reply)
    cut = tokenizer.encode(text[: text.index("3", text.index("add"))])
    assert not chat.parse(cut, prompt, SCHEMAS)[0].get("tool_calls")
