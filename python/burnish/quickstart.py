"""Teaches SmolLM2-135M-Instruct to answer in strict JSON, with GRPO on generated prompts.

Any RL trainer can use the task through `make_rows`, `json_reward` and `accuracy`.
"""

import itertools
import json
import random
import re
from typing import Any

from burnish.rewards.functions import text_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_COMPLETION_LENGTH = 24
STEPS = 20
PROMPTS_PER_STEP = 4
SAMPLES_PER_PROMPT = 8
TEST_PROMPTS = 96

# The instruction comes before the sentence, since the engine computes the prompts' common prefix only once.
INSTRUCTION = 'Extract "name" and "city" as a JSON object.\n'
SENTENCES = (
    "{name} lives in {city}.",
    "{name} moved to {city} last year.",
    "{name} works at a bakery in {city}.",
    "Last summer {name} visited {city}.",
    "{name} was born in {city}.",
    "In {city}, {name} teaches music.",
)
# No name is in both splits.
NAMES = {
    "train": "Anna Ben Clara David Emma Frank Grace Henry Julia Kevin Laura Mark Nina Oscar Peter Rosa",
    "test": "Alice Brian Daniel Helen James Lucy Maria Simon",
}
# Both splits share the cities: a model this small misspells one in five new ones, however good its JSON is.
CITIES = "Paris London Berlin Madrid Tokyo Boston Dublin Vienna Cairo Lima Oslo Seoul Denver Athens"


def make_rows(count: int, split: str = "train", seed: int = 0) -> list[dict[str, Any]]:
    """Returns distinct prompts, each with the `name` and `city` that it mentions.

    `split` is train or test.
    """
    choices = list(itertools.product(SENTENCES, NAMES[split].split(), CITIES.split()))
    return [
        {
            "prompt": [{"role": "user", "content": INSTRUCTION + sentence.format(name=name, city=city)}],
            "name": name,
            "city": city,
        }
        for sentence, name, city in random.Random(seed).sample(choices, count)
    ]


def is_correct(answer: str, name: str, city: str) -> bool:
    """Whether the whole answer is that JSON object and nothing else."""
    return bool(_parse(answer) == {"name": name, "city": city})


def json_reward(completions: list[Any], name: list[str], city: list[str], **_: Any) -> list[float]:
    """Gives 1 for a correct answer and partial credit otherwise, so that early samples differ in reward."""
    return [
        _credit(text_of(each).strip(), *facts) for each, *facts in zip(completions, name, city, strict=True)
    ]


def accuracy(trainer: Any, rows: list[dict[str, Any]]) -> float:
    """Returns the fraction of rows whose answer, sampled at temperature 1, is correct."""
    prompts = [row["prompt"] for row in rows]
    answers = trainer.generate(prompts, temperature=1.0, max_new_tokens=MAX_COMPLETION_LENGTH)
    marks = [is_correct(answer, row["name"], row["city"]) for answer, row in zip(answers, rows, strict=True)]
    return sum(marks) / len(marks)


def run(output_dir: str = "runs/quickstart", *, overwrite: bool = False) -> tuple[float, float]:
    """Trains, saves, and returns the accuracy on unseen prompts before and after."""
    from burnish import GRPOConfig, GRPOTrainer

    args = GRPOConfig(
        output_dir=output_dir,
        overwrite_output_dir=overwrite,
        max_steps=STEPS,
        learning_rate=3e-5,
        per_device_train_batch_size=PROMPTS_PER_STEP * SAMPLES_PER_PROMPT,
        num_generations=SAMPLES_PER_PROMPT,
        max_completion_length=MAX_COMPLETION_LENGTH,
        logging_steps=1,
        log_completions=True,  # `burnish report` shows them.
        num_completions_to_print=0,
        save_strategy="no",
    )
    train_rows, test_rows = make_rows(STEPS * PROMPTS_PER_STEP), make_rows(TEST_PROMPTS, "test")
    trainer = GRPOTrainer(model=MODEL, reward_funcs=json_reward, args=args, train_dataset=train_rows)

    before = accuracy(trainer, test_rows)
    print(f"Accuracy before training: {before:.0%} of {len(test_rows)} unseen prompts", flush=True)
    trainer.train()
    trainer.save_model(output_dir)
    after = accuracy(trainer, test_rows)
    print(f"Accuracy after training: {after:.0%} of {len(test_rows)} unseen prompts")
    print(f"Saved to {output_dir}")
    return before, after


def _parse(answer: str) -> Any:
    try:
        return json.loads(answer)
    except json.JSONDecodeError:
        return None


def _credit(answer: str, name: str, city: str) -> float:
    if is_correct(answer, name, city):
        return 1.0
    steps = (
        answer.startswith("{"),
        isinstance(_parse(answer), dict),
        '"name"' in answer,
        '"city"' in answer,
        bool(re.search(rf'"name":\s*"{name}"', answer)),
        bool(re.search(rf'"city":\s*"{city}"', answer)),
    )
    return sum(steps) / 10
