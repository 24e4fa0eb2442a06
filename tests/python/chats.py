"""Short chats, TRL's chat templates, and prepared rows as text."""

import importlib.util
from itertools import compress
from pathlib import Path
from types import SimpleNamespace

import tiny

from burnish import GRPOConfig, SFTConfig, data

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def with_template(name, *special_tokens):
    """The tiny tokenizer with one of TRL's templates."""
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.bos_token = tiny.START
    tokenizer.add_tokens(list(special_tokens), special_tokens=True)
    return tokenizer


def user(text, **keys):
    return {"role": "user", "content": text, **keys}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def system(text, **keys):
    return {"role": "system", "content": text, **keys}


def tool(name, *parameters):
    properties = {each: {"type": "string", "description": "Text."} for each in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}


def call(name, arguments):
    return {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}


def everything(dataset):
    return dataset.fetch(list(range(dataset.size())))


def decoded(tokenizer, sequence):
    """A sequence's text, and the text of its trained tokens."""
    ids, marks = sequence
    return tokenizer.decode(ids), tokenizer.decode(list(compress(ids, marks or ids)))


def sft_text(row, tokenizer, **options):
    [([sequence], _)] = everything(data.sft_dataset([row], tokenizer, SFTConfig(max_length=None, **options)))
    return decoded(tokenizer, sequence)


def prompts(rows, tokenizer, limits=None, **options):
    scorer = SimpleNamespace(missing_columns=lambda row: [], check_columns=lambda columns: None)
    return data.PromptDataset(rows, tokenizer, GRPOConfig(**options), scorer, **limits or {})


def prompt_ids(row, tokenizer, **options):
    [([(ids, _)], _)] = everything(prompts([row], tokenizer, **options))
    return ids
