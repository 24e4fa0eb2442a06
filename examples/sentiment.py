"""Runs the sentiment recipe on small models, and counts the positive continuations of unseen prompts.

python examples/sentiment.py rt-polarity.pos rt-polarity.neg

The files have one review per line, like Pang and Lee's sentence polarity dataset.
"""

import argparse
import random
from pathlib import Path

from transformers import pipeline

from burnish import ModelConfig, PPOConfig, PPOTrainer, ScriptArguments, TrlParser
from burnish.configs import RewardArguments

RECIPE = Path(__file__).parents[1] / "recipes" / "imdb_ppo.yaml"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
UNSEEN_PROMPTS = 256

# These flags make the recipe small enough to run on two CPU cores.
FLAGS = f"""
--model_name_or_path distilbert/distilgpt2 --reward_model_name_or_path {CLASSIFIER}
--output_dir runs/sentiment --overwrite_output_dir --max_steps 40 --per_device_train_batch_size 64
--num_ppo_epochs 2 --num_mini_batches 2 --learning_rate 3e-5 --kl_coef 0.15
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reviews", nargs="+", type=Path)
    own, more_flags = parser.parse_known_args()
    options = TrlParser((PPOConfig, ModelConfig, ScriptArguments, RewardArguments))
    args, model, script, rewards = options.parse_args_and_config(
        ["--config", str(RECIPE), *FLAGS.split(), *more_flags]
    )

    lines = [line for path in own.reviews for line in path.read_text(encoding="utf-8").splitlines()]
    prompts = sorted(
        {" ".join(line.split()[: script.dataset_prompt_words]) for line in lines if line.strip()}
    )
    random.Random(0).shuffle(prompts)
    unseen, seen = prompts[:UNSEEN_PROMPTS], prompts[UNSEEN_PROMPTS:]
    trainer = PPOTrainer(
        model.model_name_or_path,
        rewards.reward_model_name_or_path,
        args,
        train_dataset=[{"prompt": prompt} for prompt in seen],
        eval_dataset=[{"prompt": prompt} for prompt in unseen],
    )
    classify = pipeline("text-classification", CLASSIFIER, batch_size=32)

    def positive_rate() -> float:
        texts = [prompt + rest for prompt, rest in zip(unseen, trainer.generate(unseen), strict=True)]
        return sum(found["label"] == "POSITIVE" for found in classify(texts)) / len(texts)

    before = positive_rate()
    trainer.train()
    after, kl = positive_rate(), trainer.evaluate()["eval_objective/kl"]
    print(f"Positive on {len(unseen)} unseen prompts: {before:.0%} before, {after:.0%} after, at KL {kl:.1f}")


if __name__ == "__main__":
    main()
