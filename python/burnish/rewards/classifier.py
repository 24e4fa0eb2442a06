"""A sequence classifier as a reward function."""

from collections.abc import Callable
from functools import cache
from pathlib import PurePath
from typing import Any

import torch
import transformers

from burnish import _engine, models
from burnish.data.chat import ChatFormatter
from burnish.data.context import TEMPLATE_COLUMNS, template_options
from burnish.data.messages import Content, joined, text_of
from burnish.data.rows import Row, RowError, batches
from burnish.data.tokens import TokenizerInput, encode, without_padding
from burnish.errors import BurnishError
from burnish.mesh import Mesh
from burnish.models.changes import WeightEdits
from burnish.models.files import ModelFiles
from burnish.models.loading import stored_rows
from burnish.models.modules import reads_images
from burnish.notices import notice

BATCH_SEQUENCES = 32


class RewardModel:
    """Rewards a prompt and its completion with the logit of one label.

    `source` is a hub id, a folder or a loaded model. The engine runs the families that it supports, and
    transformers runs the rest. If the model `is_sharded`, all ranks must call it with the same batch.
    """

    def __init__(self, source: Any, tokenizer: Any, args: Any, mesh: Mesh | None = None) -> None:
        config = _read_config(source) if isinstance(source, str) else source.config
        name = source if isinstance(source, str) else config.name_or_path
        self.__name__ = PurePath(name).name or type(source).__name__
        _check_is_classifier(source, config, self.__name__)
        if isinstance(source, str) and args.trust_remote_code:
            _refuse_own_code(config, self.__name__)
        self._label = _choose_label(config, args.reward_label, self.__name__)
        if tokenizer is None and not name:
            raise BurnishError(
                f"Give the tokenizer of the reward model {self.__name__} in reward_processing_classes."
            )
        self._tokenizer = _load(transformers.AutoTokenizer, name) if tokenizer is None else tokenizer
        self._warn = cache(lambda what: notice(f"For the reward model {self.__name__}, {what}"))
        self._formatter = ChatFormatter(self._tokenizer, self._warn, strict=False)
        self._options = args.chat_template_kwargs or {}
        self._limit = min(
            self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 1 << 30)
        )
        self.is_sharded = False
        self.device_bytes = 0  # The memory plan counts this.
        self._logits = self._load_model(source, config, args, mesh)

    def __call__(self, prompts: list[Content], completions: list[Content], **columns: Any) -> list[float]:
        given = {name: columns[name] for name in TEMPLATE_COLUMNS if name in columns}
        rows = ({name: values[at] for name, values in given.items()} for at in range(len(prompts)))
        try:
            pieces = [self._format_row(*each) for each in zip(prompts, completions, rows, strict=True)]
        except RowError as error:
            raise BurnishError(f"A text for the reward model {self.__name__} {error}") from None
        sequences = [self._truncate(ids) for ids, _ in encode(pieces, self._tokenizer)]
        rewards: list[float] = self._logits(sequences)[:, self._label].tolist()
        return rewards

    def _format_row(self, prompt: Content, completion: Content, row: Row) -> TokenizerInput:
        """Formats a text as `RewardTrainer` formats one side of a pair, special tokens included."""
        content = joined(prompt, completion)
        if isinstance(content, list) and not self._tokenizer.chat_template:
            content = "\n".join(map(text_of, content))
        return self._formatter.format_complete(content, self._options | template_options(row, content))

    def _truncate(self, ids: list[int]) -> list[int]:
        if len(ids) <= self._limit:
            return ids
        self._warn(f"a text is cut to its last {self._limit} tokens.")
        return ids[:1] + ids[1 - self._limit :]

    def _load_model(
        self, source: Any, config: Any, args: Any, mesh: Mesh | None
    ) -> Callable[[list[list[int]]], Any]:
        """Returns a function from sequences to their logits, [sequences, labels]."""
        is_plain = not reads_images(config) and not getattr(config, "quantization_config", None)
        if is_plain and models.is_supported(config if isinstance(source, str) else source):
            engine = models.load_classifier(
                source,
                use_cpu=args.use_cpu,
                bf16=args.bf16,
                use_fused_kernels=args.use_fused_kernels,
                mesh=mesh,
            )
            self.is_sharded, self.device_bytes = engine.is_distributed, engine.device_bytes
            edits = None if isinstance(source, str) else WeightEdits(source, engine)

            def scores(sequences: list[list[int]]) -> Any:
                if edits:
                    edits.sync()
                return engine.scores([without_padding(ids, self._tokenizer) for ids in sequences])

            return scores
        return self._run_in_transformers(source, "cpu" if args.use_cpu else _engine.best_device())

    def _run_in_transformers(self, source: Any, device: str) -> Callable[[list[list[int]]], Any]:
        model = source
        if isinstance(source, str):
            model = _load_with_head(source)
        model.to(device).eval()
        self.device_bytes = model.get_memory_footprint()
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        model.config.pad_token_id = model.config.get_text_config().pad_token_id = self._tokenizer.pad_token_id

        @torch.inference_mode()
        def logits(sequences: list[list[int]]) -> Any:
            padded = (
                self._tokenizer.pad({"input_ids": batch}, padding_side="right", return_tensors="pt")
                for batch in batches(sequences, BATCH_SEQUENCES)
            )
            return torch.cat([model(**batch.to(device)).logits.float() for batch in padded])

        return logits


def _load(loader: Any, name: str, **options: Any) -> Any:
    try:
        return loader.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise BurnishError(
            f"Cannot load {name} as a reward model: {str(error).splitlines()[0]} "
            "A function is named as module.function or file.py:function."
        ) from error


def _load_with_head(name: str) -> Any:
    loader = transformers.AutoModelForSequenceClassification
    model, info = _load(loader, name, use_safetensors=True, output_loading_info=True)
    if missing := sorted(info["missing_keys"]):
        raise BurnishError(
            f"The reward model {name} has no {', '.join(missing[:4])} in its weights, so its scores would be "
            "random. Save it again with its head."
        )
    if unused := sorted(info["unexpected_keys"]):
        if head := [key for key in unused if key.startswith(("score.", "classifier."))]:
            raise BurnishError(
                f"The reward model {name} has {', '.join(head[:4])}, which {type(model).__name__} does not "
                "use. Load it with its own class, and pass the loaded model."
            )
        notice(f"these weights of the reward model {name} are not used: {', '.join(unused[:4])}")
    return model


def _refuse_own_code(config: Any, name: str) -> None:
    if any(key.startswith(("AutoModel", "AutoConfig")) for key in getattr(config, "auto_map", None) or ()):
        raise BurnishError(
            f"The reward model {name} has code of its own in auto_map, which Burnish does not load by name. "
            "Load it with transformers, and pass the loaded model."
        )


def _read_config(name: str) -> Any:
    if not ModelFiles(name).find("adapter_config.json"):
        return _load(transformers.AutoConfig, name)
    # The base is a language model, and the adapter brings the score head.
    source = models.ModelSource.of(name, model_impl="burnish")
    if source.is_classifier:
        source.config.architectures = None
        if labels := stored_rows(source.adapter(), "score"):
            source.config.num_labels = labels
    return source.config


def _check_is_classifier(source: Any, config: Any, name: str) -> None:
    kinds = config.architectures if isinstance(source, str) else [type(source).__name__]
    if kinds and any(kind.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM")) for kind in kinds):
        raise BurnishError(
            f"The reward model {name} is a {kinds[0]}, which has no trained score head. "
            "Name a sequence classifier, or train one with `burnish reward`."
        )


def _choose_label(config: Any, chosen: str | int | None, name: str) -> int:
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if len(labels) == 1:
        return 0
    for choices in ([label.lower() for label in labels], [str(index) for index in range(len(labels))]):
        if chosen is not None and str(chosen).lower() in choices:
            return choices.index(str(chosen).lower())
    problem = "none is chosen" if chosen is None else f"{chosen!r} is not among them"
    raise BurnishError(
        f"The reward model {name} has the labels {', '.join(labels)}, and {problem}. "
        "Set reward_label to the name or index of the one to reward."
    )
