#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "burnish/core/options.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/heads.h"
#include "burnish/ops/recurrent_arguments.h"

namespace burnish {

// A model's architecture as plain data. A family (families.h) fills these specs from a transformers config,
// and the blocks are built from them. Modules have their names in transformers, without
// `ModelConfig::base_model_prefix`.

struct NormSpec {
  std::string module;
  float epsilon = 0;
  bool is_layer_norm = false;  ///< Otherwise RMSNorm.
  float weight_offset = 0;     ///< The gain is the weight plus this.
};

/// What happens to a mixer's or a feed-forward's output before it is added to the residual stream.
struct BranchSpec {
  std::optional<NormSpec> norm;
  float multiplier = 1;
};

struct RopeSpec {
  std::vector<float> frequencies;  ///< The inverse ones. A head's first 2 * size() elements turn.
  float attention_factor = 1;      ///< Multiplies the cosines and sines.
  int64_t original_positions = 0;  ///< The context length before scaling, which the next two use.
  /// LongRoPE's, for all tokens of a sequence that is longer than `original_positions`.
  std::vector<float> long_frequencies;
  /// As in Llama 4, queries grow by this times log(1 + floor(position / original_positions)).
  float query_scale_beta = 0;
};

/// Linear modules that read the same input. Their weights are stacked into one matrix.
struct LinearSpec {
  struct Module {
    std::string name;
    int64_t outputs = 0;
  };

  std::vector<Module> modules;
  int64_t inputs = 0;
  bool bias = false;
  bool transposed = false;  ///< Whether transformers stores the weights as [in, out].
};

struct AttentionSpec {
  std::optional<NormSpec> norm;
  LinearSpec qkv;
  LinearSpec output;
  ops::AttentionShape heads;
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  bool norms_span_heads = false;  ///< Otherwise those two normalise each head.
  std::optional<size_t> rope;     ///< An index into `ModelConfig::ropes`. Unset: no RoPE.
  int64_t sliding_window = 0;     ///< 0 attends to all earlier tokens.
  /// Whether the projection has a gate after each query head, whose sigmoid scales that head's output.
  bool has_gate = false;
  BranchSpec branch;
};

/// The gated delta net, whose state decays by exp(−exp(log_rate) · softplus(step + step_bias)) at each token.
struct DeltaNetSpec {
  std::optional<NormSpec> norm;
  LinearSpec
      input;  ///< The queries, keys and values, then the output's gate, then beta and the step of each head.
  LinearSpec output;
  ops::DeltaShape shape;
  int64_t taps = 0;  ///< Of the convolution.
  std::string conv;  ///< These three name parameters.
  std::string log_rate;
  std::string step_bias;
  NormSpec head_norm;
};

struct MlpSpec {
  std::optional<NormSpec> norm;
  LinearSpec input;  ///< For a gated activation, the gate and then the up projection.
  LinearSpec output;
  ops::Activation activation = ops::Activation::swiglu;
  BranchSpec branch;
};

/// One projection of all the experts, as a parameter [experts, outputs, inputs].
struct GroupedLinearSpec {
  std::string parameter;
  int64_t experts = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
};

/// Each token goes to the experts with the highest logits, weighted by their softmax.
struct ExpertsSpec {
  /// An expert that all tokens go to, weighted by the sigmoid of its gate.
  struct Shared {
    LinearSpec input;
    LinearSpec output;
    LinearSpec gate;
  };

  std::optional<NormSpec> norm;
  LinearSpec router;
  GroupedLinearSpec input;
  GroupedLinearSpec output;
  ops::Activation activation = ops::Activation::swiglu;
  int64_t per_token = 0;
  bool renormalises = true;  ///< Whether a token's weights are scaled to sum to 1.
  std::optional<Shared> shared;
};

/// A new kind of mixer or feed-forward adds its spec here, and declares a `make_block` for it.
struct LayerSpec {
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  std::variant<MlpSpec, ExpertsSpec> feed_forward;
};

/// What all of a model's routers have in common. It is all zeros for a model with no experts.
struct Routing {
  int64_t experts = 0;
  int64_t per_token = 0;
  double aux_loss_coef = 0;  ///< The weight of the balance loss.
};

/// How a family's files differ from a loaded model.
struct CheckpointNames {
  /// A part of a loaded tensor's name, and what replaces it. Only the first that matches applies.
  std::vector<std::pair<std::string, std::string>> renames;
  bool stacks_experts = false;  ///< Otherwise it saves each expert's gate, up and down modules apart.
  std::array<std::string, 3> expert_modules{"gate_proj", "up_proj", "down_proj"};
  /// Modules that the engine does not run, such as a vision tower. They are saved as they were loaded.
  std::vector<std::string> kept_modules;
};

inline constexpr const char* language_head_name = "lm_head";
inline constexpr const char* score_head_name = "score";
inline constexpr const char* value_head_name = "value_head";

struct ModelConfig {
  std::string base_model_prefix;  ///< Starts the full names of all modules but the heads.
  CheckpointNames checkpoint;
  std::string token_embedding;
  std::string position_embedding;
  /// The rows of `position_embedding`, which limit a sequence's length, or 0.
  int64_t learned_positions = 0;
  int64_t hidden = 0;
  std::vector<RopeSpec> ropes;
  std::vector<LayerSpec> layers;
  Routing routing;
  NormSpec final_norm;
  bool tied = false;                   ///< Whether the language head is the token embedding.
  std::optional<int64_t> padding_idx;  ///< As in `nn.Embedding`, this token's lookup has no gradient.
  float embedding_scale = 1;
  bool rounds_embedding_scale = false;  ///< To the compute dtype, as Gemma does.
  float logit_scale = 1;
  float logit_cap = 0;  ///< 0 means none.

  // `parse_config` reads these, which are the same in all families.
  int64_t vocabulary = 0;
  int64_t input_vocabulary = 0;  ///< If larger, a module also reads tokens that it never predicts.
  float initializer_range = 0.02F;
  std::optional<int64_t> pad_token;

  std::string embedding_module() const { return base_model_prefix + token_embedding; }

  /// The taps of the delta net's convolution, or 0 if no layer has a recurrent state.
  int64_t conv_taps() const;

  /// The length above which LongRoPE gives a sequence other frequencies, or 0.
  int64_t long_rope_threshold() const;
};

/// Reads a transformers `config.json`. What Burnish does not implement is refused by name.
ModelConfig parse_config(const Json& json);

}  // namespace burnish
