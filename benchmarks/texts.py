"""Seeded word problems, cut to exact numbers of tokens."""

import random
import re
from typing import Any

from benchmarks.job import Size

_NAMES = ("farmer", "baker", "teacher", "sailor", "painter", "driver", "gardener", "trader")
_THINGS = ("apples", "coins", "books", "stamps", "eggs", "nails", "tickets", "shells")
_SENTENCES = (
    "One {name} starts the week with {many} {things} and buys {few} more each day.",
    "After lunch the {name} gives {few} {things} to each of {many} friends.",
    "Every box holds {many} {things}, and the {name} fills {few} boxes.",
    "At the market {few} {things} cost {many} dollars, which the {name} pays.",
    "The {name} loses {few} of the {many} {things} on the way home.",
    "How many {things} are left if the {name} sells {few} in every {many}?",
)

# Whole problems, which a real model answers at lengths of its own choosing.
QUESTIONS = (
    "A baker makes 48 rolls each morning and sells them in bags of 6. Each bag costs 4 dollars. She spends "
    "11 dollars a day on flour. How many dollars does she keep after five days?",
    "A train travels 90 miles in the first two hours and half as far in the third. How far does it go?",
    "Omar has 3 times as many stamps as Lena, and Lena has 14 fewer than Pia. Pia has 40 stamps. If Omar "
    "gives a third of his stamps to Lena, how many does she have?",
    "A tank holds 600 litres. One pipe adds 25 litres a minute and a leak loses 5. When is it full?",
)


def words() -> list[str]:
    """Every word and punctuation mark that the texts can contain."""
    found = re.findall(r"\w+|[,.?]", " ".join(_SENTENCES + _NAMES + _THINGS))
    return sorted({*found, *map(str, range(100))})


class RowGenerator:
    """Makes one step's rows. The rows depend only on the tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(0)

    def prompts(self, size: Size) -> list[dict[str, Any]]:
        if size.questions:
            return [{"prompt": [{"role": "user", "content": question}]} for question in size.questions]
        return [{"prompt": self._chat(["user"], length)} for length in size.lengths]

    def chats(self, size: Size) -> list[dict[str, Any]]:
        return [{"messages": self._chat(["user", "assistant"], length)} for length in size.lengths]

    def pairs(self, size: Size) -> list[dict[str, Any]]:
        answer = size.new_tokens - 1  # the trainers add an end token
        return [
            {
                "prompt": self.text(length),
                "chosen": self.text(answer, " "),
                "rejected": self.text(answer, " "),
            }
            for length in size.lengths
        ]

    def text(self, tokens: int, start: str = "") -> str:
        # No sentence is as short as eight tokens.
        text = start + " ".join(self._sentence() for _ in range(tokens // 8 + 1))
        spans = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        return text[: spans[tokens - 1][1]]

    def _chat(self, roles: list[str], tokens: int) -> list[dict[str, str]]:
        """`tokens` includes the template's."""
        one_token_each = [{"role": role, "content": "One"} for role in roles]
        skeleton = self._tokenizer.apply_chat_template(
            one_token_each, add_generation_prompt=roles[-1] == "user"
        )
        room = tokens - len(skeleton["input_ids"]) + len(roles)
        shares = [(room + turn) // len(roles) for turn in range(len(roles))]
        return [
            {"role": role, "content": self.text(share)} for role, share in zip(roles, shares, strict=True)
        ]

    def _sentence(self) -> str:
        choose, between = self._random.choice, self._random.randint
        return choose(_SENTENCES).format(
            name=choose(_NAMES), things=choose(_THINGS), few=between(2, 9), many=between(10, 99)
        )
