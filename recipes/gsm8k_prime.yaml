# PRIME on GSM8K, with the model, prompt and scorer of verl's published runs.
#
#   burnish prime --config gsm8k_prime
#
# To use a local model and data, add --model_name_or_path and --dataset_name. The dataset is a folder with
# train and test files whose rows have `question` and `answer`.
model_name_or_path: Qwen/Qwen2.5-0.5B-Instruct
output_dir: runs/gsm8k_prime

dataset_name: openai/gsm8k
dataset_config: main
dataset_prompt_format: '{question} Let''s think step by step and output the final answer after "####".'
max_completion_length: 512

# Only the strict score is used for training. The lenient score is logged, and shows whether the model learns
# the maths or only the answer format.
reward_funcs: [gsm8k_reward, gsm8k_lenient_reward]
reward_weights: [1, 0]

# A step samples 4 completions for each of 256 prompts, and trains on 64 of those prompts.
num_generations: 4
per_device_train_batch_size: 256
oversample_factor: 4
prm_update: before

num_train_epochs: 15
learning_rate: 1.0e-6
lr_scheduler_type: constant
weight_decay: 0.01

logging_steps: 1
eval_strategy: epoch
eval_on_start: true
num_generations_eval: 1
per_device_eval_batch_size: 256
save_strategy: epoch
save_total_limit: 1
