"""The engine's `Environment` for episodes of one turn, which may end at a stop string."""

from collections.abc import Callable
from typing import Any

from burnish.errors import BurnishError
from burnish.rewards.scorer import Transcripts

# An episode as the engine takes it: prompt, completion, which of its tokens were sampled, and whether it
# stopped.
GivenEpisode = tuple[list[int], list[int], list[bool], bool]


class SingleTurn:
    """`stop_strings` is asked at each rollout, since a callback may change them."""

    is_multi_turn = False

    def __init__(self, tokenizer: Any, stop_strings: Callable[[], list[str] | None]) -> None:
        self._tokenizer, self._read_stop_strings = tokenizer, stop_strings
        self._stop_strings: list[str] = []
        self._candidates: list[int] = []

    def stop_candidates(self) -> list[int]:
        """The tokens that could complete a stop string. The engine calls `ends_turn` only after those."""
        if (strings := self._read_stop_strings() or []) != self._stop_strings:
            if not all(isinstance(text, str) and text for text in strings):
                raise BurnishError(f"stop_strings must be texts that are not empty, but is {strings!r}.")
            # A token alone may lose its leading space, or be part of a character.
            ends = {"\N{REPLACEMENT CHARACTER}", *(text[-1] for text in strings)}
            start = self._tokenizer.encode("a", add_special_tokens=False)
            skipped = len(self._decode(start))
            texts = (self._decode([*start, token])[skipped:] for token in range(len(self._tokenizer)))
            self._candidates = (
                [token for token, text in enumerate(texts) if not ends.isdisjoint(text)] if strings else []
            )
            self._stop_strings = list(strings)
        return self._candidates

    def ends_turn(self, tokens: list[int]) -> bool:
        return self._has_stop_string(tokens, self._stop_strings)

    def _has_stop_string(self, tokens: list[int], strings: list[str]) -> bool:
        longest = max((len(text.encode()) for text in strings), default=0)
        tail = self._decode(tokens[-longest - 1 :])
        return any(text in tail for text in strings)

    def reset(self, rows: list[int], first: int, end: int) -> list[list[int]]:
        return []

    def rollouts(self, rows: list[int]) -> list[GivenEpisode]:
        return []

    def transcripts(self) -> Transcripts | None:
        """What the reward functions get of the latest rollout, beyond its tokens. All ranks call this."""
        return None

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
