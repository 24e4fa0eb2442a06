# Teaches GPT-2 to continue film reviews favourably, with the models and settings of TRL's sentiment example.
#
#   burnish ppo --config imdb_ppo
#
# To use local models and data, add --model_name_or_path, --reward_model_name_or_path and --dataset_name.
model_name_or_path: lvwerra/gpt2-imdb
reward_model_name_or_path: lvwerra/distilbert-imdb
reward_label: POSITIVE
output_dir: runs/imdb_ppo

# TRL's example picks a random length for each prompt (2 to 7 tokens) and continuation (4 to 15 tokens).
# This recipe uses fixed lengths.
dataset_name: stanfordnlp/imdb
dataset_columns: {prompt: text}
dataset_prompt_words: 4
max_completion_length: 12
temperature: 1.0

num_train_epochs: 1
per_device_train_batch_size: 128
num_ppo_epochs: 4
learning_rate: 1.41e-5
lr_scheduler_type: constant

kl_coef: 0.2
adap_kl_ctrl: true
kl_target: 6.0
kl_horizon: 10000

logging_steps: 1
save_strategy: "no"
