"""Teaches SmolLM2-135M-Instruct to choose between two tools, and to pick the right number from a result.

A short SFT run teaches only the form: its examples choose the tool and the number at random, so about a
quarter of the answers are right. GRPO must then learn on both sides of the tool's result.
"""

import argparse
import random
import time
from typing import Any

from transformers import AutoTokenizer

import burnish

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's own template drops tool calls.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ITEMS = {
    "train": "apple chair lamp shirt clock table phone book pen cup hat rope drum vase coat fork".split(),  # noqa: SIM905
    "test": "bottle knife pillow mirror spoon jacket basket candle".split(),  # noqa: SIM905
}
QUESTIONS = {"price": "What does the {} cost now?", "stock": "How many of the {} are left now?"}


class Shop:
    def reset(self, numbers: dict[str, list[int]], **_: Any) -> None:
        self._numbers = numbers

    def price(self, item: str) -> str:
        """Looks up what an item costs.

        Args:
            item: Its name.
        """
        return "old {}, new {}".format(*self._numbers["price"])

    def stock(self, item: str) -> str:
        """Looks up how many of an item are left.

        Args:
            item: Its name.
        """
        return "old {}, new {}".format(*self._numbers["stock"])


def correct(completions: list[list[dict[str, Any]]], answer: list[str], **_: Any) -> list[float]:
    return [float(chat[-1]["content"] == right) for chat, right in zip(completions, answer, strict=True)]


def tasks(count: int, split: str) -> list[dict[str, Any]]:
    draws, rows = random.Random(split), []
    for _ in range(count):
        item, tool = draws.choice(ITEMS[split]), draws.choice(list(QUESTIONS))
        values = draws.sample(range(10, 100), 4)
        numbers = {"price": values[:2], "stock": values[2:]}
        prompt = [{"role": "user", "content": QUESTIONS[tool].format(item)}]
        rows.append({"prompt": prompt, "item": item, "numbers": numbers, "answer": str(numbers[tool][1])})
    return rows


def random_episodes(count: int) -> list[dict[str, Any]]:
    draws, rows, shop = random.Random(0), [], Shop()
    for task in tasks(count, "train"):
        tool = draws.choice(list(QUESTIONS))
        shop.reset(**task)
        call = {"type": "function", "function": {"name": tool, "arguments": {"item": task["item"]}}}
        turns = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": tool, "content": getattr(shop, tool)(task["item"])},
            {"role": "assistant", "content": str(draws.choice(task["numbers"][tool]))},
        ]
        rows.append({"messages": task["prompt"] + turns})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max_steps", type=int, default=24, help="of GRPO")
    parser.add_argument("--seed", type=int, default=0)
    given, started = parser.parse_args(), time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = TEMPLATE
    common: dict[str, Any] = {"overwrite_output_dir": True, "save_strategy": "no", "seed": given.seed}
    warm_up = burnish.SFTTrainer(
        MODEL,
        burnish.SFTConfig(
            "runs/two_tools/sft",
            max_steps=40,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            assistant_only_loss=True,
            **common,
        ),
        train_dataset=random_episodes(160),
        processing_class=tokenizer,
        peft_config={"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    )
    warm_up.train()
    warm_up.save_model()

    args = burnish.GRPOConfig(
        "runs/two_tools/grpo",
        max_steps=given.max_steps,
        per_device_train_batch_size=32,
        num_generations=4,
        num_generations_eval=2,
        per_device_eval_batch_size=96,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        max_completion_length=56,
        max_tool_calling_iterations=1,
        logging_steps=2,
        log_completions=True,
        num_completions_to_print=0,
        **common,
    )
    trainer = burnish.GRPOTrainer(
        "runs/two_tools/sft", correct, args, tasks(256, "train"), tasks(48, "test"), environment_factory=Shop
    )
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    print(
        f"Right on 48 prompts with unseen items: {before:.0%} before, {after:.0%} after, in "
        f"{time.perf_counter() - started:.0f} s"
    )


if __name__ == "__main__":
    main()
