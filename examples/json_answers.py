"""Teaches the quickstart's task with PPO, PRIME or RLOO, and scores sampled answers to unseen prompts.

python examples/json_answers.py ppo
"""

import argparse
from typing import Any

import burnish
from burnish import quickstart

SETTINGS: dict[str, dict[str, Any]] = {
    "PPO": {"num_generations": 4, "num_ppo_epochs": 1, "kl_coef": 0.0, "lam": 1.0},
    "PRIME": {"num_generations": 8, "oversample_factor": 1, "prm_update": "after"},
    "RLOO": {"num_generations": 8, "beta": 0.0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=str.upper, choices=SETTINGS)
    name = parser.parse_args().trainer
    args = getattr(burnish, f"{name}Config")(
        output_dir=f"runs/json_{name.lower()}",
        overwrite_output_dir=True,
        max_steps=quickstart.STEPS,
        learning_rate=3e-5,
        per_device_train_batch_size=32,
        max_completion_length=quickstart.MAX_COMPLETION_LENGTH,
        temperature=1.0,
        logging_steps=1,
        save_strategy="no",
        **SETTINGS[name],
    )
    trainer = getattr(burnish, f"{name}Trainer")(
        quickstart.MODEL, quickstart.json_reward, args, train_dataset=quickstart.make_rows(256)
    )
    unseen = quickstart.make_rows(quickstart.TEST_PROMPTS, "test")
    before = quickstart.accuracy(trainer, unseen)
    trainer.train()
    print(f"Accuracy on {len(unseen)} unseen prompts: {before:.0%} before, ", end="")
    print(f"{quickstart.accuracy(trainer, unseen):.0%} after")


if __name__ == "__main__":
    main()
