#pragma once

// The chunked form of the gated delta rule, for one segment and one value head. It is the source of both the
// CPU's kernel and CUDA's, so it includes neither ATen nor CUDA.
//
// Within a chunk that starts from the state S, let γ[i] be the product of the decays up to token i, and
// D[i, j] that of the decays after j and up to i, or 0 if j > i. Then, with E the last row of D:
//
//   R = V − γ K S          M = D ⊙ K Kᵀ below the diagonal      U = (I + β M)⁻¹ β R
//   P = D ⊙ Q Kᵀ           output = γ Q S + P U                  next S = γ[last] S + (E K)ᵀ U
//
// A `Team` is what computes: one CPU thread or one CUDA block. Each of its methods finishes before the next
// starts, and the calls of a function within one method may run in any order.
//
//   each(n, f), each(rows, columns, f)     call f(i) or f(i, j)
//   sum_rows(rows, columns, term, f)       calls f(i, the sum of term(i, j) over j)
//   multiply(out, left, right, adds)       out = left · right, or adds that
//   invert(matrix)                         inverts I + matrix in place, where matrix is strictly lower
//   triangular read(element), write(element, value)   convert between the compute type and float

#include <cmath>

#include "burnish/ops/recurrent_arguments.h"

#ifdef __CUDACC__
#define BURNISH_IN_KERNEL __device__ __forceinline__
#else
#define BURNISH_IN_KERNEL [[gnu::always_inline]] inline
#endif

namespace burnish::ops {

/// Contiguous rows of floats, which a product may read as their transpose.
struct ScratchMatrix {
  float* data;
  int rows;
  int columns;
  bool is_transposed;

  BURNISH_IN_KERNEL float* operator[](int row) const { return data + static_cast<int64_t>(row) * columns; }
  BURNISH_IN_KERNEL ScratchMatrix t() const { return {data, rows, columns, !is_transposed}; }
};

template <typename Team, typename T>
class DeltaTask {
 public:
  BURNISH_IN_KERNEL DeltaTask(const Team& team, const DeltaChunks<T>& in, int64_t task, float* scratch)
      : team_(team),
        in_(in),
        index_(in.indices[task / in.shape.value_heads]),
        segment_(in.segments[index_]),
        head_(task % in.shape.value_heads),
        key_dim_(static_cast<int>(in.shape.key_dim)),
        value_dim_(static_cast<int>(in.shape.value_dim)),
        chunks_((segment_.length + delta_chunk_tokens - 1) / delta_chunk_tokens),
        scratch_(scratch) {}

  BURNISH_IN_KERNEL void run() { in_.pass == DeltaPass::backward ? backward() : forward(); }

 private:
  // The parts of the scratch memory. A name that starts with d_ is a gradient.
  enum Square { state, d_state, state_count };
  enum Keys { queries, keys, scaled_keys, d_queries, d_keys, key_term, keys_end };
  enum Values { errors = keys_end, updates, outputs, d_updates, d_errors, value_term, values_end };
  enum Pairs { decays, overlaps, inverse, scores, d_scores, d_overlaps, pair_term, pairs_end };
  enum Numbers { decay, total_decay, beta, query_norm, key_norm, d_total, d_remaining, d_last, numbers_end };

  static constexpr int square_floats = max_delta_dim * max_delta_dim;
  static constexpr int line_floats = delta_chunk_tokens * max_delta_dim;
  static constexpr int pair_floats = delta_chunk_tokens * delta_chunk_tokens;
  static constexpr int first_line = state_count * square_floats;
  static constexpr int first_pair = first_line + values_end * line_floats;
  static constexpr int first_number = first_pair + pairs_end * pair_floats;
  static_assert(first_number + (numbers_end + 1) * max_delta_dim <= delta_scratch_floats);

  BURNISH_IN_KERNEL ScratchMatrix at(Square part) const {
    return {scratch_ + int64_t{part} * square_floats, key_dim_, value_dim_, false};
  }
  BURNISH_IN_KERNEL ScratchMatrix at(Keys part) const {
    return {scratch_ + first_line + int64_t{part} * line_floats, tokens_, key_dim_, false};
  }
  BURNISH_IN_KERNEL ScratchMatrix at(Values part) const {
    return {scratch_ + first_line + int64_t{part} * line_floats, tokens_, value_dim_, false};
  }
  BURNISH_IN_KERNEL ScratchMatrix at(Pairs part) const {
    return {scratch_ + first_pair + int64_t{part} * pair_floats, tokens_, tokens_, false};
  }
  BURNISH_IN_KERNEL float* at(Numbers part) const {
    return scratch_ + first_number + int64_t{part} * max_delta_dim;
  }

  /// This head's part of one of an array of states.
  BURNISH_IN_KERNEL float* state_in(float* states, int64_t index) const {
    return states + (index * in_.shape.value_heads + head_) * key_dim_ * value_dim_;
  }

  /// A null `from` gives zeros.
  BURNISH_IN_KERNEL void copy_state(const float* from, float* to) const {
    if (from == nullptr) return team_.each(key_dim_ * value_dim_, [=](int i) { to[i] = 0; });
    team_.each(key_dim_ * value_dim_, [=](int i) { to[i] = from[i]; });
  }

  BURNISH_IN_KERNEL void load_state(int64_t chunk) const {
    const float* initial = segment_.prefix < 0 ? nullptr : state_in(in_.final_states, segment_.prefix);
    copy_state(chunk == 0 ? initial : state_in(in_.chunk_states, segment_.first_chunk + chunk - 1),
               at(state).data);
  }

  /// out = from with each row scaled
  BURNISH_IN_KERNEL void scale_rows(ScratchMatrix out, const float* factors, ScratchMatrix from) const {
    team_.each(out.rows, out.columns, [=](int i, int j) { out[i][j] = factors[i] * from[i][j]; });
  }

  BURNISH_IN_KERNEL void decay_state(ScratchMatrix matrix) const {
    const float factor = at(total_decay)[tokens_ - 1];
    team_.each(key_dim_ * value_dim_, [=](int i) { matrix.data[i] *= factor; });
  }

  BURNISH_IN_KERNEL void forward() {
    const bool has_output = in_.pass == DeltaPass::forward;
    const bool needs_final =
        in_.final_states != nullptr && (has_output || segment_.descendants_end > index_ + 1);
    load_state(0);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const bool needs_next = chunk + 1 < chunks_ || needs_final;
      if (!has_output && !needs_next) return;
      solve_chunk(chunk, /*has_queries=*/has_output);
      if (has_output) write_output();
      if (!needs_next) return;
      decay_state(at(state));
      team_.multiply(at(state), at(scaled_keys).t(), at(updates), true);
      if (!has_output && chunk + 1 < chunks_)
        copy_state(at(state).data, state_in(in_.chunk_states, segment_.first_chunk + chunk));
    }
    copy_state(at(state).data, state_in(in_.final_states, index_));
  }

  /// Reads a head's queries or keys, and gives them the length `length`.
  BURNISH_IN_KERNEL void load_normalised(ScratchMatrix out, float* inverse_norms, int64_t column,
                                         float length) const {
    const int64_t width = qkv_width();
    const T* from = in_.qkv + first_row_ * width + column;
    team_.sum_rows(
        tokens_, key_dim_,
        [=](int i, int j) { return Team::read(from[i * width + j]) * Team::read(from[i * width + j]); },
        [=](int i, float squares) { inverse_norms[i] = 1 / sqrtf(squares + l2_norm_epsilon); });
    team_.each(tokens_, key_dim_, [=](int i, int j) {
      out[i][j] = Team::read(from[i * width + j]) * (inverse_norms[i] * length);
    });
  }

  BURNISH_IN_KERNEL void load_gates() const {
    const int64_t heads = in_.shape.value_heads;
    const float* log_decays = in_.log_decay + first_row_ * heads + head_;
    const float* betas = in_.beta + first_row_ * heads + head_;
    float* each_decay = at(decay);
    float* each_beta = at(beta);
    team_.each(tokens_, [=](int i) {
      each_decay[i] = expf(log_decays[i * heads]);
      each_beta[i] = betas[i * heads];
    });
    const ScratchMatrix between = at(decays);
    float* total = at(total_decay);
    team_.each(tokens_, tokens_, [=](int i, int j) { between[i][j] = 0; });
    // A product that no longer matters becomes 0, since subnormal numbers are slow on a CPU.
    team_.each(tokens_, [=](int i) {
      float product = 1;
      for (int j = i; j >= 0 && product > 0; --j) {
        between[i][j] = product;
        product = product * each_decay[j] < 1e-12F ? 0 : product * each_decay[j];
      }
      total[i] = product;
    });
  }

  /// Computes all of the chunk's matrices up to U, and E K.
  BURNISH_IN_KERNEL void solve_chunk(int64_t chunk, bool has_queries) {
    first_row_ = segment_.start + chunk * delta_chunk_tokens;
    const int64_t remaining = segment_.length - chunk * delta_chunk_tokens;
    tokens_ = static_cast<int>(remaining < delta_chunk_tokens ? remaining : delta_chunk_tokens);
    const int64_t key_width = in_.shape.key_heads * key_dim_;
    const int64_t key_column = head_ / (in_.shape.value_heads / in_.shape.key_heads) * key_dim_;
    load_gates();
    load_normalised(at(keys), at(key_norm), key_width + key_column, 1);
    const ScratchMatrix between = at(decays);
    if (has_queries) {
      const ScratchMatrix score = at(scores);
      load_normalised(at(queries), at(query_norm), key_column, query_length());
      team_.multiply(score, at(queries), at(keys).t(), false);
      team_.each(tokens_, tokens_, [=](int i, int j) { score[i][j] *= between[i][j]; });
    }

    // (I + β M)⁻¹ is D ⊙ the inverse for no decay, whose elements do not underflow.
    const ScratchMatrix overlap = at(overlaps);
    const ScratchMatrix solver = at(inverse);
    const float* betas = at(beta);
    team_.multiply(overlap, at(keys), at(keys).t(), false);
    team_.each(tokens_, tokens_, [=](int i, int j) {
      const float below = overlap[i][j] * static_cast<float>(j < i);
      solver[i][j] = betas[i] * below;
      overlap[i][j] = below * between[i][j];
    });
    team_.invert(solver);
    team_.each(tokens_, tokens_, [=](int i, int j) { solver[i][j] *= between[i][j]; });

    const int64_t width = qkv_width();
    const T* values = in_.qkv + first_row_ * width + 2 * key_width + head_ * value_dim_;
    const ScratchMatrix error = at(errors);
    const ScratchMatrix weighted = at(value_term);
    const float* total = at(total_decay);
    team_.multiply(error, at(keys), at(state), false);
    team_.each(tokens_, value_dim_, [=](int i, int j) {
      error[i][j] = Team::read(values[i * width + j]) - total[i] * error[i][j];
      weighted[i][j] = betas[i] * error[i][j];
    });
    team_.multiply(at(updates), solver, weighted, false);
    scale_rows(at(scaled_keys), between[tokens_ - 1], at(keys));
  }

  BURNISH_IN_KERNEL void write_output() const {
    const ScratchMatrix out = at(outputs);
    scale_rows(at(key_term), at(total_decay), at(queries));
    team_.multiply(out, at(key_term), at(state), false);
    team_.multiply(out, at(scores), at(updates), true);
    const int64_t width = in_.shape.value_heads * value_dim_;
    T* to = in_.output + first_row_ * width + head_ * value_dim_;
    team_.each(tokens_, value_dim_, [=](int i, int j) { Team::write(to[i * width + j], out[i][j]); });
  }

  BURNISH_IN_KERNEL void backward() {
    // Where a prefix branches, its final state gets the gradients of all its continuations.
    float* gradient = at(d_state).data;
    copy_state(nullptr, gradient);
    for (int64_t child = index_ + 1; child < segment_.descendants_end;
         child = in_.segments[child].descendants_end) {
      const float* from = state_in(in_.initial_state_gradients, child);
      team_.each(key_dim_ * value_dim_, [=](int i) { gradient[i] += from[i]; });
    }
    for (int64_t chunk = chunks_ - 1; chunk >= 0; --chunk) {
      load_state(chunk);
      solve_chunk(chunk, /*has_queries=*/true);
      backward_to_values();
      backward_through_state();
      backward_through_pairs();
      write_key_gradient(at(d_queries), at(queries), at(query_norm), 0, query_length());
      write_key_gradient(at(d_keys), at(keys), at(key_norm), in_.shape.value_heads * key_dim_, 1);
      if (chunk > 0 || segment_.prefix >= 0) backward_to_state();
    }
    if (segment_.prefix >= 0) copy_state(gradient, state_in(in_.initial_state_gradients, index_));
  }

  /// Leaves the output's gradient in `outputs`, and the gradients of P, M and R in their parts. Writes those
  /// of V and β.
  BURNISH_IN_KERNEL void backward_to_values() const {
    const int64_t heads = in_.shape.value_heads;
    const int64_t output_width = heads * value_dim_;
    const T* from = in_.output + first_row_ * output_width + head_ * value_dim_;
    const ScratchMatrix d_output = at(outputs);
    team_.each(tokens_, value_dim_,
               [=](int i, int j) { d_output[i][j] = Team::read(from[i * output_width + j]); });
    team_.multiply(at(d_scores), d_output, at(updates).t(), false);
    team_.multiply(at(d_updates), at(scores).t(), d_output, false);
    team_.multiply(at(d_updates), at(scaled_keys), at(d_state), true);

    // U solves (I + β M) U = β R. So β R has the gradient d, and β M the gradient −d Uᵀ.
    const ScratchMatrix d = at(d_errors);
    const ScratchMatrix d_overlap = at(d_overlaps);
    const ScratchMatrix overlap = at(overlaps);
    const ScratchMatrix error = at(errors);
    const float* betas = at(beta);
    float* d_beta = in_.beta_gradient + first_row_ * heads + head_;
    team_.multiply(d, at(inverse).t(), at(d_updates), false);
    team_.multiply(d_overlap, d, at(updates).t(), false);
    team_.sum_rows(
        tokens_, value_dim_, [=](int i, int j) { return d[i][j] * error[i][j]; },
        [=](int i, float sum) { d_beta[i * heads] = sum; });
    team_.sum_rows(
        tokens_, tokens_, [=](int i, int j) { return d_overlap[i][j] * overlap[i][j]; },
        [=](int i, float sum) { d_beta[i * heads] -= sum; });
    team_.each(tokens_, tokens_,
               [=](int i, int j) { d_overlap[i][j] *= -betas[i] * static_cast<float>(j < i); });

    const int64_t width = gradient_width();
    T* to = in_.qkv_gradient + first_row_ * width + 2 * heads * key_dim_ + head_ * value_dim_;
    team_.each(tokens_, value_dim_, [=](int i, int j) {
      d[i][j] *= betas[i];
      Team::write(to[i * width + j], d[i][j]);
    });
  }

  /// Starts the gradients of Q and K with the terms that have a state, and computes those of the logarithms
  /// of γ, of E and, by rows of the state, of the last γ in the next state.
  BURNISH_IN_KERNEL void backward_through_state() const {
    const ScratchMatrix d_query = at(d_queries);
    const ScratchMatrix d_key = at(d_keys);
    const ScratchMatrix term = at(key_term);
    const ScratchMatrix query = at(queries);
    const ScratchMatrix key = at(keys);
    const float* total = at(total_decay);
    const float* remaining = at(decays)[tokens_ - 1];
    team_.multiply(d_query, at(outputs), at(state).t(), false);
    team_.multiply(d_key, at(d_errors), at(state).t(), false);
    team_.multiply(term, at(updates), at(d_state).t(), false);

    float* of_total = at(d_total);
    float* of_remaining = at(d_remaining);
    float* of_last = at(d_last);
    const ScratchMatrix before = at(state);
    const ScratchMatrix d_after = at(d_state);
    const float last = total[tokens_ - 1];
    team_.sum_rows(
        tokens_, key_dim_,
        [=](int i, int j) { return d_query[i][j] * query[i][j] - d_key[i][j] * key[i][j]; },
        [=](int i, float sum) { of_total[i] = total[i] * sum; });
    team_.sum_rows(
        tokens_, key_dim_, [=](int i, int j) { return term[i][j] * key[i][j]; },
        [=](int i, float sum) { of_remaining[i] = remaining[i] * sum; });
    team_.sum_rows(
        key_dim_, value_dim_, [=](int i, int j) { return before[i][j] * d_after[i][j]; },
        [=](int i, float sum) { of_last[i] = last * sum; });
    team_.each(tokens_, key_dim_, [=](int i, int j) {
      d_query[i][j] *= total[i];
      d_key[i][j] = remaining[i] * term[i][j] - total[i] * d_key[i][j];
    });
  }

  /// Adds the terms of P and M to the gradients of Q and K, and writes that of the decays.
  BURNISH_IN_KERNEL void backward_through_pairs() const {
    const ScratchMatrix d_score = at(d_scores);
    const ScratchMatrix d_overlap = at(d_overlaps);
    const ScratchMatrix score = at(scores);
    const ScratchMatrix overlap = at(overlaps);
    const ScratchMatrix between = at(decays);
    const ScratchMatrix d_log = at(pair_term);
    team_.each(tokens_, tokens_, [=](int i, int j) {
      d_log[i][j] = d_score[i][j] * score[i][j] + d_overlap[i][j] * overlap[i][j];
      d_score[i][j] *= between[i][j];
      d_overlap[i][j] *= between[i][j];
    });
    team_.multiply(at(d_queries), d_score, at(keys), true);
    team_.multiply(at(d_keys), d_score.t(), at(queries), true);
    team_.multiply(at(d_keys), d_overlap, at(keys), true);
    team_.multiply(at(d_keys), d_overlap.t(), at(keys), true);

    // Token t's decay is a factor of γ[i] and D[i, j] for j < t <= i. Only such terms are summed, since
    // differences of larger sums would lose the gradient of a strong decay.
    const int tokens = tokens_;
    const int state_rows = key_dim_;
    const float* of_total = at(d_total);
    const float* of_remaining = at(d_remaining);
    const float* of_last = at(d_last);
    team_.each(tokens, [=](int i) {
      float sum = of_total[i];
      for (int row = 0; i == tokens - 1 && row < state_rows; ++row) sum += of_last[row];
      for (int t = 0; t <= i; ++t) {
        const float next = d_log[i][t] + (i == tokens - 1 ? of_remaining[t] : 0);
        d_log[i][t] = sum;
        sum += next;
      }
    });
    const int64_t heads = in_.shape.value_heads;
    float* to = in_.log_decay_gradient + first_row_ * heads + head_;
    team_.each(tokens, [=](int t) {
      float sum = 0;
      for (int i = t; i < tokens; ++i) sum += d_log[i][t];
      to[t * heads] = sum;
    });
  }

  /// Takes the gradient of queries or keys back through their normalisation.
  BURNISH_IN_KERNEL void write_key_gradient(ScratchMatrix gradient, ScratchMatrix normalised,
                                            const float* inverse_norms, int64_t column, float length) const {
    float* along = at(d_total);
    team_.sum_rows(
        tokens_, key_dim_, [=](int i, int j) { return gradient[i][j] * normalised[i][j]; },
        [=](int i, float sum) { along[i] = sum / (length * length); });
    const int64_t width = gradient_width();
    T* to = in_.qkv_gradient + first_row_ * width + column + head_ * key_dim_;
    team_.each(tokens_, key_dim_, [=](int i, int j) {
      Team::write(to[i * width + j],
                  (gradient[i][j] - along[i] * normalised[i][j]) * (inverse_norms[i] * length));
    });
  }

  /// Turns the gradient of the next state into that of the chunk's own.
  BURNISH_IN_KERNEL void backward_to_state() const {
    const ScratchMatrix term = at(key_term);
    const ScratchMatrix key = at(keys);
    const float* total = at(total_decay);
    decay_state(at(d_state));
    scale_rows(term, total, at(queries));
    team_.multiply(at(d_state), term.t(), at(outputs), true);
    team_.each(tokens_, key_dim_, [=](int i, int j) { term[i][j] = -total[i] * key[i][j]; });
    team_.multiply(at(d_state), term.t(), at(d_errors), true);
  }

  BURNISH_IN_KERNEL float query_length() const { return 1 / sqrtf(static_cast<float>(key_dim_)); }
  BURNISH_IN_KERNEL int64_t qkv_width() const {
    return 2 * in_.shape.key_heads * key_dim_ + in_.shape.value_heads * value_dim_;
  }
  BURNISH_IN_KERNEL int64_t gradient_width() const {
    return in_.shape.value_heads * (2 * key_dim_ + value_dim_);
  }

  Team team_;
  const DeltaChunks<T>& in_;
  int64_t index_;
  DeltaSegment segment_;
  int64_t head_;
  int key_dim_;
  int value_dim_;
  int64_t chunks_;
  float* scratch_;

  // The present chunk.
  int64_t first_row_ = 0;
  int tokens_ = 0;
};

}  // namespace burnish::ops
