#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "burnish/core/options.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/heads.h"

namespace burnish {

// A model's architecture as plain data. A family (families.h) fills these specs from a transformers config,
// and the blocks are built from them. Modules have their full names in transformers.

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
  BranchSpec branch;
};

struct MlpSpec {
  std::optional<NormSpec> norm;
  LinearSpec input;  ///< For a gated activation, the gate and then the up projection.
  LinearSpec output;
  ops::Activation activation = ops::Activation::swiglu;
  BranchSpec branch;
};

/// A new kind of mixer or feed-forward adds its spec here, and declares a `make_block` for it.
struct LayerSpec {
  std::variant<AttentionSpec> mixer;
  std::variant<MlpSpec> feed_forward;
};

inline constexpr const char* language_head_name = "lm_head";
inline constexpr const char* score_head_name = "score";
inline constexpr const char* value_head_name = "value_head";

struct ModelConfig {
  /// Starts the names of all modules but the heads. A checkpoint of the base model alone leaves it out.
  std::string base_model_prefix;
  std::string token_embedding;
  std::string position_embedding;
  /// The rows of `position_embedding`, which limit a sequence's length, or 0.
  int64_t learned_positions = 0;
  int64_t hidden = 0;
  std::vector<RopeSpec> ropes;
  std::vector<LayerSpec> layers;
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

  /// The length above which LongRoPE gives a sequence other frequencies, or 0.
  int64_t long_rope_threshold() const;
};

/// Reads a transformers `config.json`. What Burnish does not implement is refused by name.
ModelConfig parse_config(const Json& json);

}  // namespace burnish
