// The plain ATen definitions of the operators, which the kernels are tested against.

#include "burnish/sparse/operators.h"

namespace burnish::sparse {
namespace plain {
namespace {

UniqueKeys deduplicate(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots) {
  const Tensor lengths = to_tensor(bounds, keys.device()).diff();
  const Tensor slot_of = at::repeat_interleave(lengths) % slots;
  UniqueKeys unique{.starts = {0}, .index = at::empty_like(keys, at::kInt)};
  std::vector<Tensor> found;
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Tensor own = (slot_of == slot).nonzero().squeeze(1);
    const auto [values, inverse] = at::_unique(keys.index_select(0, own), true, /*return_inverse=*/true);
    unique.index.index_put_({own}, (inverse + unique.starts.back()).to(at::kInt));
    unique.starts.push_back(unique.starts.back() + values.numel());
    found.push_back(values);
  }
  unique.keys = at::cat(found);
  return unique;
}

/// Returns each key's bag and its pooling weight, both [keys].
std::pair<Tensor, Tensor> memberships(const Bags& bags) {
  const Tensor lengths = bags.offsets.defined() ? bags.offsets.diff() : at::ones_like(bags.index);
  const Tensor bag = at::repeat_interleave(lengths.to(at::kLong));
  const Tensor sizes = lengths.index_select(0, bag).to(at::kFloat);
  return {bag, bags.mean_pooling ? sizes.reciprocal() : at::ones_like(sizes)};
}

/// Returns the output column of each pooled value, [slots * values].
Tensor output_columns(const Bags& bags) {
  return (bags.columns.unsqueeze(1) + at::arange(bags.values, bags.columns.options()))
      .flatten()
      .to(at::kLong);
}

void pool(const Bags& bags, const Tensor& source, const Tensor& row_indices, const Tensor& output) {
  const auto [bag, weight] = memberships(bags);
  const Tensor terms = source.index_select(0, row_indices.index_select(0, bags.index)) * weight.unsqueeze(1);
  const Tensor pooled =
      output.new_zeros({bags.slots() * bags.examples, bags.values}).index_add_(0, bag, terms);
  output.index_copy_(1, output_columns(bags),
                     pooled.view({bags.slots(), bags.examples, bags.values}).transpose(0, 1).flatten(1));
}

Tensor merge_gradients(const Bags& bags, const PooledGradient& grad_output) {
  const auto [bag, weight] = memberships(bags);
  const Tensor by_bag = grad_output.gradient.index_select(1, output_columns(bags))
                            .view({bags.examples, bags.slots(), bags.values})
                            .transpose(0, 1)
                            .flatten(0, 1);
  const Tensor clicked = grad_output.clicks.defined()
                             ? grad_output.clicks.repeat({bags.slots()}).index_select(0, bag)
                             : at::zeros_like(weight);
  const Tensor terms =
      at::column_stack({by_bag.index_select(0, bag) * (weight * grad_output.scale).unsqueeze(1),
                        at::ones_like(weight), clicked});
  return terms.new_zeros({bags.num_unique(), bags.values + num_counts}).index_add_(0, bags.index, terms);
}

/// Returns the update to subtract from the weights [rows, size], and advances the optimizer's `state`.
Tensor compute_update(const OptimizerArgs& args, float rate, const Tensor& gradient, const Tensor& state) {
  const Tensor squares = gradient.square();
  switch (args.optimizer) {
    case Optimizer::sgd:
      return rate * gradient;
    case Optimizer::adagrad:
    case Optimizer::std_adagrad: {
      Tensor step = rate * gradient * (args.initial_g2sum / (args.initial_g2sum + state)).sqrt();
      state.add_(args.optimizer == Optimizer::adagrad ? squares.mean(1, true) : squares);
      return step;
    }
    case Optimizer::rowwise_adagrad:
      return rate * gradient / (state.add_(squares.mean(1, true)).sqrt() + args.epsilon);
    default:
      break;
  }
  const int64_t moments = (state.size(1) - 2) / 2;
  const std::vector<Tensor> parts = state.split_with_sizes({moments, moments, 1, 1}, 1);
  const Tensor first = args.beta1 * parts[0] + (1 - args.beta1) * gradient;
  const Tensor second = args.beta2 * parts[1] + (1 - args.beta2) * squares;
  const bool is_shared = args.optimizer == Optimizer::shared_adam;
  parts[0].copy_(is_shared ? first.mean(1, true) : first);
  parts[1].copy_(is_shared ? second.mean(1, true) : second);
  parts[2].mul_(args.beta1).add_(1 - args.beta1);
  parts[3].mul_(args.beta2).add_(1 - args.beta2);
  return rate * parts[3].sqrt() / parts[2] * first / (second.sqrt() + args.epsilon);
}

void apply_update(const OptimizerArgs& args, float rate, const Tensor& weights, const Tensor& state,
                  const Tensor& gradient) {
  if (weights.size(1) == 0) return;
  weights.sub_(compute_update(args, rate, gradient + args.weight_decay * weights, state));
  weights.clamp_(-args.weight_bound, args.weight_bound);
}

/// Initialises the embedding vectors of `rows` with the host's generator.
Tensor with_initial_vectors(const UpdateTarget& target, const Tensor& rows) {
  const Tensor host = rows.cpu();
  for (int64_t number = 0; number < host.size(0); ++number) {
    float* row = words_of(host) + number * target.layout.size;
    initialise_vector(SingleThread(), target.args, header_of(row), row + target.layout.vector_at,
                      target.layout.width());
  }
  return host.to(rows.device());
}

void update(const UpdateTarget& target, const Tensor& sums) {
  const OptimizerArgs& args = target.args;
  const Layout& layout = target.layout;
  const Tensor rows = target.rows.index_select(0, target.row_indices);
  const Tensor floats = rows.view(at::kFloat);
  const auto word = [](const Tensor& of, size_t offset) {
    return of.select(1, static_cast<int64_t>(offset / 4));
  };
  const auto byte = [&](size_t offset) {
    return rows.view(at::kByte).select(1, static_cast<int64_t>(offset));
  };
  const auto score = [&](const Tensor& show, const Tensor& click) {
    return args.nonclick_weight * (show - click) + args.click_weight * click;
  };

  const Tensor show = sums.select(1, layout.values() + shows);
  const Tensor click = sums.select(1, layout.values() + clicks);
  const Tensor total_score = score(word(floats, offsetof(RowHeader, show)).add_(show),
                                   word(floats, offsetof(RowHeader, click)).add_(click));
  word(floats, offsetof(RowHeader, delta_score)).add_(score(show, click));
  word(rows, offsetof(RowHeader, last_step)).fill_(static_cast<int32_t>(args.step));
  byte(offsetof(RowHeader, unseen_days)).zero_();
  const Tensor flags = byte(offsetof(RowHeader, flags)).bitwise_or_(int{RowHeader::changed});

  const Tensor gradient = args.mean_reduction ? sums / show.unsqueeze(1) : sums;
  const int first_order = layout.vector_at - layout.values_at;
  apply_update(args, args.first_order_learning_rate, floats.slice(1, layout.values_at, layout.vector_at),
               floats.slice(1, header_words, layout.values_at), gradient.slice(1, 0, first_order));
  apply_update(args, args.learning_rate, floats.slice(1, layout.vector_at, layout.state_at),
               floats.slice(1, layout.state_at), gradient.slice(1, first_order, layout.values()));

  const Tensor not_admitted = flags.bitwise_and(int{RowHeader::admitted}) == 0;
  const Tensor admitted = not_admitted & (total_score >= args.admission_threshold);
  floats.slice(1, layout.vector_at).masked_fill_(not_admitted.unsqueeze(1), 0);
  flags.bitwise_or_(admitted.to(at::kByte) * int{RowHeader::admitted});
  rows.index_put_({admitted}, with_initial_vectors(target, rows.index({admitted})));
  target.rows.index_copy_(0, target.row_indices.to(at::kLong), rows);
}

void backward_and_update(const UpdateTarget& target, const Bags& bags, const PooledGradient& grad_output) {
  update(target, merge_gradients(bags, grad_output));
}

}  // namespace
}  // namespace plain

const Operators plain_operators{plain::deduplicate, plain::pool, plain::merge_gradients, plain::update,
                                plain::backward_and_update};

}  // namespace burnish::sparse
