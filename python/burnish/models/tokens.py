"""A model's tokenizer, its chat template, and the tokens that end a completion."""

from pathlib import Path
from typing import Any

import transformers

from burnish.configs import OnlineConfig
from burnish.data.chat import ChatFormatter
from burnish.data.images import ImageStore
from burnish.errors import BurnishError
from burnish.models.files import ModelFiles
from burnish.models.modules import reads_images
from burnish.models.source import ModelSource


def load_tokenizer(source: ModelSource, trust_remote_code: bool = False) -> Any:
    """Loads an adapter's own tokenizer if it was saved with one, and otherwise the base model's."""
    adapter = source.adapter_files
    files = adapter if adapter and adapter.find("tokenizer_config.json") else source.files
    return _read_tokenizer(files, trust_remote_code)


def load_processor(source: ModelSource, given: Any = None) -> ImageStore | None:
    """Returns the store for a model's images, with its processor. A model that reads no images has none."""
    if not reads_images(source.config):
        return None
    if hasattr(given, "tokenizer"):
        return ImageStore(given, config=source.config)
    if given is not None:
        return ImageStore(None, "processing_class is a tokenizer. Pass the model's processor.")
    adapter = source.adapter_files
    has_own = adapter and any(map(adapter.find, ("processor_config.json", "preprocessor_config.json")))
    files = adapter if adapter and has_own else source.files
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            files.name, trust_remote_code=source.trust_remote_code, **files.options
        )
    except Exception as error:  # Text alone needs no processor, nor the packages that one may need.
        return ImageStore(None, f"the model's processor cannot be loaded: {' '.join(str(error).split())}")
    if isinstance(processor, transformers.ProcessorMixin):
        return ImageStore(processor, config=source.config)
    return ImageStore(None, "the model has no processor. Pass one as processing_class.")


def tokenizer_of(processing_class: Any) -> Any:
    """Returns a processor's tokenizer, which gets the processor's chat template if it has none."""
    if isinstance(processing_class, transformers.PreTrainedTokenizerBase):
        return processing_class
    tokenizer = processing_class.tokenizer
    tokenizer.chat_template = tokenizer.chat_template or processing_class.chat_template
    return tokenizer


def set_chat_template(tokenizer: Any, path: str) -> None:
    """Uses the template in a Jinja file, or copies another tokenizer's with its added tokens and EOS."""
    if path.endswith((".jinja", ".j2")):
        try:
            tokenizer.chat_template = Path(path).read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise BurnishError(f"chat_template_path cannot be read: {error}.") from error
        return
    other = _read_tokenizer(ModelFiles(path))
    if other.chat_template is None:
        raise BurnishError(f"chat_template_path={path!r} has no chat template: name a chat model.")
    known = tokenizer.get_vocab()
    tokenizer.add_tokens(
        [token for token in other.added_tokens_decoder.values() if token.content not in known]
    )
    tokenizer.chat_template = other.get_chat_template()
    tokenizer.eos_token = other.eos_token


def token_id(tokenizer: Any, token: str, option: str) -> int:
    found = tokenizer.get_vocab().get(token)
    if found is None:
        raise BurnishError(
            f"{option}={token!r} is not in the tokenizer's vocabulary: add it, or name another."
        )
    return int(found)


def stop_token_ids(tokenizer: Any, source: ModelSource) -> list[int]:
    """Returns the EOS tokens of the tokenizer and the generation config, and the end-of-turn token.

    A base model often has a chat template whose turns end in a token other than its EOS token.
    """
    configured = source.generation_config.eos_token_id
    ids = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    ids += tokenizer.convert_tokens_to_ids(ChatFormatter(tokenizer).end_of_turn_tokens)
    return [token for token in dict.fromkeys(ids) if token is not None]


def align_special_tokens(tokenizer: Any, source: ModelSource) -> None:
    """Makes the configs agree with the tokenizer, so that the saved model stops and pads as it trained."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    config, generation = source.text_config, source.generation_config
    stops = stop_token_ids(tokenizer, source)
    if tokenizer.eos_token_id is not None:
        config.eos_token_id = tokenizer.eos_token_id
    if stops:
        generation.eos_token_id = stops if len(stops) > 1 else stops[0]
    config.pad_token_id = generation.pad_token_id = tokenizer.pad_token_id


def _read_tokenizer(files: ModelFiles, trust_remote_code: bool = False) -> Any:
    advice = "save one there, or pass it as processing_class"
    if not files.name:
        raise BurnishError("The model was not loaded from a folder or the hub: pass processing_class.")
    # Without a vocabulary file, transformers silently creates an empty tokenizer.
    if not any(map(files.find, ("tokenizer.json", "tokenizer.model", "vocab.json"))):
        files.require("tokenizer.json", advice)
    try:
        return transformers.AutoTokenizer.from_pretrained(
            files.name, trust_remote_code=trust_remote_code, **files.options
        )
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise BurnishError(f"The tokenizer of {files.name!r} cannot be read ({error}): {advice}.") from error


def extra_stop_ids(tokenizer: Any, args: OnlineConfig) -> list[int]:
    """Returns the stop tokens that the options add to the model's own."""
    stops = [] if args.stop_token_id is None else [args.stop_token_id]
    if args.stop_token not in (None, "eos"):
        stops.append(token_id(tokenizer, str(args.stop_token), "stop_token"))
    return stops
