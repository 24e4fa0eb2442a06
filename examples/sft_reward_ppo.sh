#!/usr/bin/env bash
# Teaches a model to be polite. It runs SFT, trains a reward model from the SFT model, and then trains the SFT
# model with PPO against that reward model.
#
#   examples/sft_reward_ppo.sh PAIRS [MODEL] [OUTPUT] [STEPS]
#
# The rows of PAIRS have `instruction`, `input`, `chosen` and `rejected`, like those of
# instruction-data-with-preference.json in Sebastian Raschka's LLMs-from-scratch.
set -euo pipefail

pairs=${1:?Give a file of pairs.}
model=${2:-HuggingFaceTB/SmolLM2-135M-Instruct}
runs=${3:-runs/polite}
common=(--dataset_name "$pairs" --dataset_prompt_format '{instruction} {input}' --max_steps "${4:-40}"
        --logging_steps 1 --save_strategy no --overwrite_output_dir)

burnish sft "${common[@]}" --model_name_or_path "$model" --output_dir "$runs/sft" \
  --dataset_columns completion=chosen

burnish reward "${common[@]}" --model_name_or_path "$runs/sft" --output_dir "$runs/reward" \
  --center_rewards_coefficient 0.01

burnish ppo "${common[@]}" --model_name_or_path "$runs/sft" --output_dir "$runs/ppo" \
  --reward_model_name_or_path "$runs/reward" --per_device_train_batch_size 16 --max_completion_length 24 \
  --num_ppo_epochs 1 --learning_rate 1e-5

burnish generate --model_name_or_path "$runs/ppo" --prompt 'Name the capital of Italy.' --max_new_tokens 40
