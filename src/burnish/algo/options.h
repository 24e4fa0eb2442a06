// Generated from python/burnish/configs by `make options`. Do not edit.
// docs/options.md describes each option.
// clang-format off
#pragma once

#include "burnish/rollout/options.h"
#include "burnish/train/options.h"

namespace burnish {

struct ReferenceOptions {
  bool sync_ref_model = false;
  double ref_model_mixup_alpha = 0.6;
  int64_t ref_model_sync_steps = 512;
  void visit(OptionVisitor& visit) { BURNISH_VISIT(visit, sync_ref_model, ref_model_mixup_alpha, ref_model_sync_steps); }
  void check() const;
};

struct RlOptions : TrainingOptions {
  RlOptions() {
    schedule.learning_rate = 1e-06;
  }
  GenerationOptions generation;
  std::optional<int64_t> num_generations_eval;
  std::optional<int64_t> generation_batch_size;
  std::optional<int64_t> steps_per_generation;
  bool shuffle_dataset = true;
  std::optional<std::vector<double>> reward_weights;
  bool mask_truncated_completions = false;
  int64_t overlong_buffer_len = 0;
  double overlong_penalty_factor = 1.0;
  std::optional<double> epsilon_high;
  bool reuse_rollout_activations = true;
  bool router_replay = true;
  std::vector<std::string> reward_names;
  void visit(OptionVisitor& visit) { TrainingOptions::visit(visit); BURNISH_VISIT(visit, generation, num_generations_eval, generation_batch_size, steps_per_generation, shuffle_dataset, reward_weights, mask_truncated_completions, overlong_buffer_len, overlong_penalty_factor, epsilon_high, reuse_rollout_activations, router_replay, reward_names); }
  void check() const;
};

struct GroupOptions : RlOptions {
  ReferenceOptions reference;
  double beta = 0.0;
  int64_t num_iterations = 1;
  double epsilon = 0.2;
  void visit(OptionVisitor& visit) { RlOptions::visit(visit); BURNISH_VISIT(visit, reference, beta, num_iterations, epsilon); }
  void check() const;
};

struct ProximalOptions : RlOptions {
  int64_t num_ppo_epochs = 1;
  int64_t num_mini_batches = 1;
  double cliprange = 0.2;
  std::optional<double> clip_ratio_c;
  double entropy_coef = 0.0;
  void visit(OptionVisitor& visit) { RlOptions::visit(visit); BURNISH_VISIT(visit, num_ppo_epochs, num_mini_batches, cliprange, clip_ratio_c, entropy_coef); }
  void check() const;
};

struct SftOptions : TrainingOptions {
  SftOptions() {
    schedule.learning_rate = 2e-05;
  }
  std::string loss_type = "nll";
  void visit(OptionVisitor& visit) { TrainingOptions::visit(visit); BURNISH_VISIT(visit, loss_type); }
  void check() const;
};

struct RewardOptions : TrainingOptions {
  RewardOptions() {
    schedule.learning_rate = 0.0001;
  }
  std::optional<double> center_rewards_coefficient;
  void visit(OptionVisitor& visit) { TrainingOptions::visit(visit); BURNISH_VISIT(visit, center_rewards_coefficient); }
  void check() const;
};

struct DpoOptions : TrainingOptions {
  DpoOptions() {
    schedule.learning_rate = 1e-06;
  }
  ReferenceOptions reference;
  double beta = 0.1;
  bool precompute_ref_log_probs = false;
  std::vector<std::string> loss_type = {"sigmoid"};
  std::optional<std::vector<double>> loss_weights;
  double label_smoothing = 0.0;
  std::string f_divergence_type = "reverse_kl";
  double f_alpha_divergence_coef = 0.5;
  std::optional<double> ld_alpha;
  bool use_weighting = false;
  double discopop_tau = 0.05;
  void visit(OptionVisitor& visit) { TrainingOptions::visit(visit); BURNISH_VISIT(visit, reference, beta, precompute_ref_log_probs, loss_type, loss_weights, label_smoothing, f_divergence_type, f_alpha_divergence_coef, ld_alpha, use_weighting, discopop_tau); }
  void check() const;
};

struct KtoOptions : TrainingOptions {
  KtoOptions() {
    train_sampling_strategy = "sequential";
    schedule.learning_rate = 1e-06;
  }
  ReferenceOptions reference;
  double beta = 0.1;
  bool precompute_ref_log_probs = false;
  std::string loss_type = "kto";
  double desirable_weight = 1.0;
  double undesirable_weight = 1.0;
  void visit(OptionVisitor& visit) { TrainingOptions::visit(visit); BURNISH_VISIT(visit, reference, beta, precompute_ref_log_probs, loss_type, desirable_weight, undesirable_weight); }
  void check() const;
};

struct OrpoOptions : TrainingOptions {
  OrpoOptions() {
    schedule.learning_rate = 1e-06;
  }
  double beta = 0.1;
  void visit(OptionVisitor& visit) { TrainingOptions::visit(visit); BURNISH_VISIT(visit, beta); }
  void check() const;
};

struct CpoOptions : TrainingOptions {
  CpoOptions() {
    schedule.learning_rate = 1e-06;
  }
  double beta = 0.1;
  std::string loss_type = "sigmoid";
  double label_smoothing = 0.0;
  double cpo_alpha = 1.0;
  double simpo_gamma = 0.5;
  double alpha = 0.0;
  void visit(OptionVisitor& visit) { TrainingOptions::visit(visit); BURNISH_VISIT(visit, beta, loss_type, label_smoothing, cpo_alpha, simpo_gamma, alpha); }
  void check() const;
};

struct GrpoOptions : GroupOptions {
  std::string loss_type = "dapo";
  std::optional<double> delta;
  std::string importance_sampling_level = "token";
  bool use_bias_correction_kl = true;
  double entropy_coef = 0.0;
  std::string adv_estimator = "grpo";
  double gamma = 1.0;
  std::string scale_rewards = "group";
  std::string multi_objective_aggregation = "sum_then_normalize";
  bool filter_groups = false;
  int64_t max_num_gen_batches = 10;
  double top_entropy_quantile = 1.0;
  std::optional<double> off_policy_mask_threshold;
  bool use_adaptive_entropy = false;
  double entropy_target = 0.2;
  double entropy_coef_delta = 0.005;
  double entropy_coef_min = 0.0;
  double entropy_coef_max = 1.0;
  double sapo_temperature_pos = 1.0;
  double sapo_temperature_neg = 1.05;
  double vespo_k_pos = 2.0;
  double vespo_lambda_pos = 3.0;
  double vespo_k_neg = 3.0;
  double vespo_lambda_neg = 2.0;
  void visit(OptionVisitor& visit) { GroupOptions::visit(visit); BURNISH_VISIT(visit, loss_type, delta, importance_sampling_level, use_bias_correction_kl, entropy_coef, adv_estimator, gamma, scale_rewards, multi_objective_aggregation, filter_groups, max_num_gen_batches, top_entropy_quantile, off_policy_mask_threshold, use_adaptive_entropy, entropy_target, entropy_coef_delta, entropy_coef_min, entropy_coef_max, sapo_temperature_pos, sapo_temperature_neg, vespo_k_pos, vespo_lambda_pos, vespo_k_neg, vespo_lambda_neg); }
  void check() const;
};

struct RlooOptions : GroupOptions {
  RlooOptions() {
    generation.num_generations = 2;
    beta = 0.05;
  }
  bool normalize_advantages = false;
  std::optional<std::array<double, 2>> reward_clip_range;
  void visit(OptionVisitor& visit) { GroupOptions::visit(visit); BURNISH_VISIT(visit, normalize_advantages, reward_clip_range); }
  void check() const;
};

struct PpoOptions : ProximalOptions {
  PpoOptions() {
    schedule.learning_rate = 3e-06;
    generation.num_generations = 1;
    generation.max_completion_length = 53;
    generation.temperature = 0.7;
    num_ppo_epochs = 4;
  }
  std::optional<int64_t> total_episodes;
  double kl_coef = 0.05;
  std::string kl_estimator = "k1";
  bool adap_kl_ctrl = false;
  double kl_target = 6.0;
  int64_t kl_horizon = 10000;
  double gamma = 1.0;
  double lam = 0.95;
  bool whiten_rewards = false;
  std::optional<double> missing_eos_penalty;
  double vf_coef = 0.1;
  double cliprange_value = 0.2;
  std::optional<double> critic_learning_rate;
  void visit(OptionVisitor& visit) { ProximalOptions::visit(visit); BURNISH_VISIT(visit, total_episodes, kl_coef, kl_estimator, adap_kl_ctrl, kl_target, kl_horizon, gamma, lam, whiten_rewards, missing_eos_penalty, vf_coef, cliprange_value, critic_learning_rate); }
  void check() const;
};

struct PrimeOptions : ProximalOptions {
  PrimeOptions() {
    generation.num_generations = 4;
    clip_ratio_c = 3.0;
    entropy_coef = 0.001;
  }
  std::string prm_update = "before";
  double prm_learning_rate = 1e-06;
  double prm_beta = 0.05;
  double prm_max_grad_norm = 10.0;
  double reward_dpo_coef = 5.0;
  double reward_gt_coef = 5.0;
  int64_t oversample_factor = 4;
  bool filter_accuracy = true;
  double accuracy_lower_bound = 0.2;
  double accuracy_upper_bound = 0.8;
  bool filter_truncate = true;
  void visit(OptionVisitor& visit) { ProximalOptions::visit(visit); BURNISH_VISIT(visit, prm_update, prm_learning_rate, prm_beta, prm_max_grad_norm, reward_dpo_coef, reward_gt_coef, oversample_factor, filter_accuracy, accuracy_lower_bound, accuracy_upper_bound, filter_truncate); }
  void check() const;
};

struct DistillationOptions : RlOptions {
  DistillationOptions() {
    generation.num_generations = 1;
  }
  double beta = 1.0;
  std::vector<std::string> teacher_names;
  std::optional<double> loss_temperature;
  void visit(OptionVisitor& visit) { RlOptions::visit(visit); BURNISH_VISIT(visit, beta, teacher_names, loss_temperature); }
  void check() const;
};

}  // namespace burnish
