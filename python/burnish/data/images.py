"""Rows with images: TRL's `image` and `images` columns, tokenised by the model's processor."""

import hashlib
import io
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from burnish.data.cache import RecordFile
from burnish.data.chat import ChatFormatter
from burnish.data.messages import (
    CHAT_COLUMNS,
    IMAGE,
    Content,
    Message,
    ends_in_answer,
    parsed,
    parts_of,
    text_of,
)
from burnish.data.rows import Row, RowError, cell, filled_cell, find_column
from burnish.data.template import HAS_IMAGES, Options
from burnish.data.tokens import Text, TokenizerInput, common_prefix_length, encode
from burnish.errors import BurnishError

IMAGE_COLUMNS = ("images", "image")
_CONTENT_COLUMNS = (*CHAT_COLUMNS, "prompt", "completion", "chosen", "rejected")
_VISION_TOKEN = re.compile(r"(image|video|vision)\w*_token_(id|index)")
_PROCESSED_ROWS_KEPT = 16


class ImageStore:
    """Finds a sequence's images by their id, and makes the model's inputs from them.

    It keeps only how to read each row again. `processor` is None if it could not be loaded, and `problem`
    then says why.
    """

    def __init__(self, processor: Any, problem: str = "", config: Any = None) -> None:
        self.processor, self.problem = processor, problem
        # Llama 3.2 reads an image token that its head lacks.
        tokens = _vision_tokens(config) if config else ()
        self.unpredictable = {token for token in tokens if token >= config.get_text_config().vocab_size}
        self._file = RecordFile()
        self._entries: dict[int, tuple[int, Callable[[], Row] | None]] = {}
        self._processed = lru_cache(_PROCESSED_ROWS_KEPT)(self._process)

    @property
    def is_used(self) -> bool:
        """Whether any row so far has had images."""
        return bool(self._entries)

    def add(self, images: list[Any], text: str, read_again: Callable[[], Row] | None) -> int:
        """Returns the images' id, which is a hash of their pixels. `text` has their placeholders."""
        if (key := _hash(images)) not in self._entries:
            self._entries[key] = len(self._file), read_again
            self._file.append(pickle.dumps((text, None if read_again else list(map(_as_png, images)))))
        return key

    def inputs(self, key: int, tokens: Sequence[int], config: Any) -> tuple[list[int], dict[str, Any]]:
        """Returns the tokens to run, and the processor's other outputs, aligned with them."""
        inputs = dict(self._processed(key))
        known, vision = inputs.pop("input_ids")[0].tolist(), _vision_tokens(config)
        inputs.pop("attention_mask", None)
        wanted, found = ([at for at, token in enumerate(ids) if token in vision] for ids in (known, tokens))
        if len(found) < len(wanted):
            raise BurnishError("A sequence has fewer image tokens than its images need: tokenise it again.")
        row = list(tokens)
        for at in found[len(wanted) :]:
            row[at] = self.as_text(row[at], config)
        for name, value in inputs.items():
            if torch.is_tensor(value) and value.shape[:2] == (1, len(known)) and "pixel" not in name:
                inputs[name] = _aligned(value, known, row)
        return row, inputs

    def as_text(self, token: int, config: Any) -> int:
        """A model may sample an image's token, for which there is no image. It is read as padding."""
        return int(self.processor.tokenizer.pad_token_id) if token in _vision_tokens(config) else token

    def _process(self, key: int) -> Mapping[str, Any]:
        if key not in self._entries:
            raise BurnishError("The checkpoint's rollout has images that the dataset has not given yet.")
        record, read_again = self._entries[key]
        text, stored = pickle.loads(self._file[record])
        images = list(map(_read_image, without_images(read_again())[1] if read_again else stored))
        if _hash(images) != key:
            raise BurnishError("A row's images have changed since the dataset was tokenised.")
        return _run_processor(self.processor, text, images, return_tensors="pt")


class ImageFormatter(ChatFormatter):
    """Formats a row that has images with the processor's template, as TRL does, and any other row as usual.

    Call `begin_row` before each row. `image_tokens` is then the run of tokens that holds its images.
    """

    def __init__(self, store: ImageStore | None, tokenizer: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(tokenizer, *arguments, **keywords)
        self._store = store
        self._images: list[Any] = []
        self._read_again: Callable[[], Row] | None = None
        self.images_id = 0
        self.image_tokens: list[int] = []

    def begin_row(self, row: Row, read_again: Callable[[], Row] | None = None) -> Row:
        """Returns the row with its images taken out. A model that reads no images gets it as it is."""
        if self._store is None:
            return row
        row, images = without_images(row)
        self._images = list(map(_read_image, images))
        self._read_again, self.images_id, self.image_tokens = read_again, 0, []
        if self._images and self._store.processor is None:
            raise RowError(f"has images, but {self._store.problem}")
        return row

    def trained(self, ids: list[int], loss_mask: list[int]) -> list[int]:
        """Takes out of a loss mask any image token that the model cannot predict."""
        if not (self._store and (tokens := self._store.unpredictable)):
            return loss_mask
        return [0 if token in tokens else bit for token, bit in zip(ids, loss_mask, strict=True)]

    @property
    def image_settings(self) -> list[int] | None:
        """What the store changes in rows that have no images."""
        return None if self._store is None else sorted(self._store.unpredictable)

    @property
    def has_seen_images(self) -> bool:
        return bool(self._store and self._store.is_used)

    def text_row(self, row: Row) -> Row:
        """Returns what `begin_row` would, without reading the images."""
        return row if self._store is None else without_images(row)[0]

    @property
    def has_unused_images(self) -> bool:
        return bool(self._images) and not self.images_id

    def format_prompt(
        self, content: Content, options: Options, *, may_continue: bool = True, with_mask: bool = False
    ) -> TokenizerInput:
        if not self._images:
            return super().format_prompt(content, options, may_continue=may_continue, with_mask=with_mask)
        if with_mask and isinstance(content, list):
            chat = self._for_own_template(content, options)
            text = super().format_prompt(*chat, may_continue=may_continue, with_mask=True)
            if isinstance(text, Text):
                return self._processed(text.text), None
        is_open = may_continue and ends_in_answer(content)
        return self._tokens(
            content, {**options, "add_generation_prompt": not is_open, "continue_final_message": is_open}
        )

    def format_complete(
        self, content: Content, options: Options, *, assistant_only: bool = False, with_mask: bool = False
    ) -> TokenizerInput:
        if not self._images:
            return super().format_complete(
                content, options, assistant_only=assistant_only, with_mask=with_mask
            )
        if with_mask:
            given = (
                (content, options) if isinstance(content, str) else self._for_own_template(content, options)
            )
            text = super().format_complete(*given, assistant_only=assistant_only, with_mask=True)
            assert isinstance(text, Text)
            ids = self._processed(text.text)
            return ids, self._expanded_mask(text, ids)
        return self._tokens(self._plain(content).text if isinstance(content, str) else content, options)

    @property
    def _processor(self) -> Any:
        assert self._store
        return self._store.processor

    def _for_own_template(self, chat: list[Message], options: Options) -> tuple[list[Message], Options]:
        """A loss mask needs `ChatFormatter` to render the chat, so it is given the processor's template."""
        source = self._processor.chat_template
        source = source.get("default") if isinstance(source, Mapping) else source
        return _with_places(chat, len(self._images)), {"chat_template": source, HAS_IMAGES: True, **options}

    def _tokens(self, content: Content, options: Options) -> TokenizerInput:
        if isinstance(content, str):
            ids, prefix = self._processed(content), list(self._special_ids(content)[0])
            return (ids if ids[: len(prefix)] == prefix else prefix + ids), None
        chat = with_image_parts(content, len(self._images))
        with _processor_errors():
            text = self._processor.apply_chat_template(chat, tokenize=False, **options)
        return self._processed(text), None

    def _expanded(self, text: str, images: list[Any]) -> list[int]:
        """The text's ids, with each placeholder expanded to its image's tokens."""
        with _processor_errors():
            return list(_run_processor(self._processor, text, images)["input_ids"][0])

    def _expanded_mask(self, text: Text, ids: list[int]) -> list[int]:
        """Moves each edge of the text's loss mask past the tokens that the images before it have added."""
        [(bare, mask)] = encode([text], self._tokenizer)
        assert mask
        placeholder = str(getattr(self._processor, "image_token", ""))
        has_placeholders = text.text.count(placeholder) == len(self._images)
        offsets = self._tokenizer(text.text, add_special_tokens=False, return_offsets_mapping=True)
        added = {0: 0, len(self._images): len(ids) - len(bare)}  # By the number of images so far.
        expanded: list[int] = []
        for edge in (at for at in range(1, len(mask)) if mask[at] != mask[at - 1]):
            before = text.text[: offsets["offset_mapping"][edge][0]]
            count = before.count(placeholder)
            if has_placeholders and count not in added:
                [(plain, _)] = encode([Text(before)], self._tokenizer)
                added[count] = len(self._expanded(before, self._images[:count])) - len(plain)
            if not has_placeholders or ids[edge + added[count]] != bare[edge]:
                raise RowError(
                    "has assistant turns that cannot be found among the processor's tokens. Give it as a "
                    "`prompt` and a `completion`, without assistant_only_loss or message weights."
                )
            expanded += [mask[edge - 1]] * (edge + added[count] - len(expanded))
        return expanded + [mask[-1]] * (len(ids) - len(expanded))

    def _processed(self, text: str) -> list[int]:
        """Returns the ids of the text with all of the row's images, and stores those."""
        assert self._store
        processor, ids = self._processor, self._expanded(text, self._images)
        bare = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        places = [at for at, token in enumerate(ids) if token == getattr(processor, "image_token_id", None)]
        if ids != bare:
            end = len(ids) - common_prefix_length(ids[::-1], bare[::-1])
            places += [common_prefix_length(ids, bare), end - 1]
        if not places:
            raise RowError(
                "has images, but no place for them in its text. Put the processor's image token there."
            )
        self.image_tokens = self.image_tokens or ids[min(places) : max(places) + 1]
        self.images_id = self._store.add(self._images, text, self._read_again)
        return ids


@contextmanager
def _processor_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Processors and templates raise many unrelated types.
        raise RowError(f"has images that the processor refuses: {type(error).__name__}: {error}") from error


def without_images(row: Row) -> tuple[Row, list[Any]]:
    """Returns the row with text in place of its messages' image parts, and its images in their order."""
    columns = [name for name in IMAGE_COLUMNS if filled_cell(row, name) is not None]
    if len(columns) > 1:
        raise RowError("has both `image` and `images`. Remove one of them.")
    given = cell(row, columns[0]) if columns else []
    listed = list(given) if isinstance(given, list | tuple) else [given]
    hidden = {key: value for key, value in row.items() if str(key).strip().lower() not in IMAGE_COLUMNS}
    marked: list[list[Any]] = []
    for name in filter(None, (find_column(row, each) for each in _CONTENT_COLUMNS)):
        messages = parsed(row[name], name) if name in CHAT_COLUMNS else row[name]
        if isinstance(messages, list):
            marked.append([])
            hidden[name] = [_marked(message, marked[-1]) for message in messages]
    # Both sides of a pair may repeat the prompt, with its images.
    parts = max(marked, key=len, default=[])
    if parts and (places := sum(part is None for part in parts)) != len(listed):
        raise RowError(f"has {len(listed)} images, but {places} places for them in its messages.")
    rest = iter(listed)
    return hidden, [next(rest) if part is None else part for part in parts] or listed


def with_image_parts(messages: list[Message], images: int) -> list[Message]:
    """Gives each message a list of parts."""
    return [each | {"content": parts_of(each["content"])} for each in _with_places(messages, images)]


def _with_places(messages: list[Message], images: int) -> list[Message]:
    """Images with no place go before the first user message's text."""
    texts = list(map(text_of, messages))
    if not any(IMAGE in text for text in texts):
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise RowError("has images, but no user message to put them in.")
        texts[first] = IMAGE * images + texts[first]
    if sum(text.count(IMAGE) for text in texts) != images:
        raise RowError("has images in only some of its answers. Put them in the prompt.")
    return [message | {"content": text} for message, text in zip(messages, texts, strict=True)]


def shown(content: Content) -> Content:
    """Returns content as reward functions see it, with a part for each image that has a place in it."""
    if isinstance(content, str):
        return content
    return [
        each | {"content": parts_of(text)} if IMAGE in (text := text_of(each)) else each for each in content
    ]


def keeps(ids: Sequence[int], image_tokens: list[int]) -> bool:
    """Whether a sequence that was cut still has all the tokens of its images."""
    starts = (at for at, token in enumerate(ids) if token == image_tokens[0])
    return not image_tokens or any(ids[at : at + len(image_tokens)] == image_tokens for at in starts)


def _marked(message: Any, found: list[Any]) -> Any:
    """Appends to `found` each image part's own image, or None if it is only a place for one."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        is_image = isinstance(part, Mapping) and part.get("type") == "image"
        if is_image:
            found.append(
                next((part[key] for key in ("image", "path", "url") if part.get(key) is not None), None)
            )
        parts.append({"type": "text", "text": IMAGE} if is_image else part)
    return {**message, "content": parts}


def _read_image(given: Any) -> Any:
    """Reads a PIL image, a file's path, encoded bytes, or a dictionary of `datasets` with one of those."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise BurnishError("Images need Pillow: run `pip install pillow`.") from error
    if isinstance(given, Mapping):
        given = given.get("bytes") or given.get("path")
    if isinstance(given, str) and re.match(r"https?://", given):
        raise RowError(
            f"has the image {given!r:.80}, but Burnish fetches no URL. Download it, and give its path."
        )
    if not isinstance(given, Image.Image | bytes | str | os.PathLike):
        raise RowError(f"has {given!r:.60} as an image. Give a PIL image, a file's path or its bytes.")
    try:
        if isinstance(given, Image.Image):
            return given.convert("RGB")
        with Image.open(io.BytesIO(given) if isinstance(given, bytes) else given) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise RowError(f"has an image that cannot be read: {error}.") from error


def _as_png(image: Any) -> bytes:
    image.save(encoded := io.BytesIO(), "PNG", compress_level=1)
    return encoded.getvalue()


def _hash(images: list[Any]) -> int:
    digest = hashlib.sha256()
    for image in images:
        digest.update(repr(image.size).encode() + image.tobytes())
    return int.from_bytes(digest.digest()[:7]) + 1


def _run_processor(processor: Any, text: str, images: list[Any], **options: Any) -> Mapping[str, Any]:
    inputs: Mapping[str, Any] = processor(text=[text], images=[images], add_special_tokens=False, **options)
    return inputs


def _vision_tokens(config: Any) -> set[int]:
    return {
        value for key, value in vars(config).items() if _VISION_TOKEN.fullmatch(key) and value is not None
    }


def _aligned(values: torch.Tensor, known: list[int], row: list[int]) -> torch.Tensor:
    """Moves values [1, tokens, ...] that the processor gave for the tokens `known` to those of `row`.

    A token type follows from a token's id, and is 0 for text. A cross-attention mask continues to the end.
    """
    if values.dim() == 2:
        types = dict(zip(known, values[0].tolist(), strict=True))
        return values.new_tensor([[types.get(token, 0) for token in row]])
    changes = [
        at
        for at in range(len(known))
        if not values[0, at].equal(values[0, max(at - 1, 0)]) or (at == 0 and values[0, 0].any())
    ]
    indices, current = [], 0
    for token in row:
        if changes and token == known[changes[0]]:
            current = changes.pop(0)
        indices.append(current)
    return values[:, indices]
