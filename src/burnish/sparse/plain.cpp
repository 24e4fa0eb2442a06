// The operators' definitions.

#include "burnish/sparse/operators.h"

namespace burnish::sparse {
namespace plain {
namespace {

Distinct deduplicate(const Tensor& keys, const std::vector<int64_t>& bounds, int64_t slots) {
  const Tensor lengths = to_tensor(bounds, keys.device()).diff();
  const Tensor slot_of = at::repeat_interleave(lengths) % slots;
  Distinct distinct{.starts = {0}, .index = at::empty_like(keys, at::kInt)};
  std::vector<Tensor> found;
  for (int64_t slot = 0; slot < slots; ++slot) {
    const Tensor own = (slot_of == slot).nonzero().squeeze(1);
    const auto [values, inverse] = at::_unique(keys.index_select(0, own), true, /*return_inverse=*/true);
    distinct.index.index_put_({own}, (inverse + distinct.starts.back()).to(at::kInt));
    distinct.starts.push_back(distinct.starts.back() + values.numel());
    found.push_back(values);
  }
  distinct.keys = at::cat(found);
  return distinct;
}

/// For each key [keys]: its bag, and its weight in that bag.
std::pair<Tensor, Tensor> memberships(const Bags& bags) {
  const Tensor lengths = bags.offsets.defined() ? bags.offsets.diff() : at::ones_like(bags.index);
  const Tensor bag = at::repeat_interleave(lengths.to(at::kLong));
  const Tensor sizes = lengths.index_select(0, bag).to(at::kFloat);
  return {bag, bags.takes_mean ? sizes.reciprocal() : at::ones_like(sizes)};
}

/// [slots * values]
Tensor output_columns(const Bags& bags) {
  return (bags.columns.unsqueeze(1) + at::arange(bags.values, bags.columns.options()))
      .flatten()
      .to(at::kLong);
}

void pool(const Bags& bags, const Tensor& source, const Tensor& places, const Tensor& output) {
  const auto [bag, weight] = memberships(bags);
  const Tensor terms = source.index_select(0, places.index_select(0, bags.index)) * weight.unsqueeze(1);
  const Tensor pooled =
      output.new_zeros({bags.slots() * bags.examples, bags.values}).index_add_(0, bag, terms);
  output.index_copy_(1, output_columns(bags),
                     pooled.view({bags.slots(), bags.examples, bags.values}).transpose(0, 1).flatten(1));
}

Tensor merge(const Bags& bags, const Feedback& feedback) {
  const auto [bag, weight] = memberships(bags);
  const Tensor by_bag = feedback.gradient.index_select(1, output_columns(bags))
                            .view({bags.examples, bags.slots(), bags.values})
                            .transpose(0, 1)
                            .flatten(0, 1);
  const Tensor clicked = feedback.clicks.defined()
                             ? feedback.clicks.repeat({bags.slots()}).index_select(0, bag)
                             : at::zeros_like(weight);
  const Tensor terms = at::column_stack(
      {by_bag.index_select(0, bag) * (weight * feedback.scale).unsqueeze(1), at::ones_like(weight), clicked});
  return terms.new_zeros({bags.distinct(), bags.values + counts}).index_add_(0, bags.index, terms);
}

/// What to subtract from the weights [rows, size]. It advances their `state`.
Tensor descent(const Rule& rule, float rate, const Tensor& gradient, const Tensor& state) {
  const Tensor squares = gradient.square();
  switch (rule.optimizer) {
    case Optimizer::sgd:
      return rate * gradient;
    case Optimizer::adagrad:
    case Optimizer::std_adagrad: {
      Tensor step = rate * gradient * (rule.initial_g2sum / (rule.initial_g2sum + state)).sqrt();
      state.add_(rule.optimizer == Optimizer::adagrad ? squares.mean(1, true) : squares);
      return step;
    }
    case Optimizer::rowwise_adagrad:
      return rate * gradient / (state.add_(squares.mean(1, true)).sqrt() + rule.epsilon);
    default:
      break;
  }
  const int64_t moments = (state.size(1) - 2) / 2;
  const std::vector<Tensor> parts = state.split_with_sizes({moments, moments, 1, 1}, 1);
  const Tensor first = rule.beta1 * parts[0] + (1 - rule.beta1) * gradient;
  const Tensor second = rule.beta2 * parts[1] + (1 - rule.beta2) * squares;
  const bool is_shared = rule.optimizer == Optimizer::shared_adam;
  parts[0].copy_(is_shared ? first.mean(1, true) : first);
  parts[1].copy_(is_shared ? second.mean(1, true) : second);
  parts[2].mul_(rule.beta1).add_(1 - rule.beta1);
  parts[3].mul_(rule.beta2).add_(1 - rule.beta2);
  return rate * parts[3].sqrt() / parts[2] * first / (second.sqrt() + rule.epsilon);
}

void descend(const Rule& rule, float rate, const Tensor& weights, const Tensor& state,
             const Tensor& gradient) {
  if (weights.size(1) == 0) return;
  weights.sub_(descent(rule, rate, gradient + rule.weight_decay * weights, state));
  weights.clamp_(-rule.weight_bound, rule.weight_bound);
}

/// Gives the `rows` their first vectors, which come from the host's generator.
Tensor started(const Target& target, const Tensor& rows) {
  const Tensor host = rows.cpu();
  for (int64_t number = 0; number < host.size(0); ++number) {
    float* row = words_of(host) + number * target.layout.size;
    start_vector(Alone(), target.rule, header_of(row), row + target.layout.vector_at, target.layout.width());
  }
  return host.to(rows.device());
}

void update(const Target& target, const Tensor& sums) {
  const Rule& rule = target.rule;
  const Layout& layout = target.layout;
  const Tensor rows = target.rows.index_select(0, target.places);
  const Tensor floats = rows.view(at::kFloat);
  const auto word = [](const Tensor& of, size_t offset) {
    return of.select(1, static_cast<int64_t>(offset / 4));
  };
  const auto byte = [&](size_t offset) {
    return rows.view(at::kByte).select(1, static_cast<int64_t>(offset));
  };
  const auto score = [&](const Tensor& show, const Tensor& click) {
    return rule.nonclick_weight * (show - click) + rule.click_weight * click;
  };

  const Tensor show = sums.select(1, layout.values() + shows);
  const Tensor click = sums.select(1, layout.values() + clicks);
  const Tensor total_score = score(word(floats, offsetof(RowHeader, show)).add_(show),
                                   word(floats, offsetof(RowHeader, click)).add_(click));
  word(floats, offsetof(RowHeader, delta_score)).add_(score(show, click));
  word(rows, offsetof(RowHeader, last_step)).fill_(static_cast<int32_t>(rule.step));
  byte(offsetof(RowHeader, unseen_days)).zero_();
  const Tensor flags = byte(offsetof(RowHeader, flags)).bitwise_or_(int{RowHeader::changed});

  const Tensor gradient = rule.divides_by_shows ? sums / show.unsqueeze(1) : sums;
  const int first_order = layout.vector_at - layout.values_at;
  descend(rule, rule.first_order_learning_rate, floats.slice(1, layout.values_at, layout.vector_at),
          floats.slice(1, header_words, layout.values_at), gradient.slice(1, 0, first_order));
  descend(rule, rule.learning_rate, floats.slice(1, layout.vector_at, layout.state_at),
          floats.slice(1, layout.state_at), gradient.slice(1, first_order, layout.values()));

  const Tensor waiting = flags.bitwise_and(int{RowHeader::admitted}) == 0;
  const Tensor admitted = waiting & (total_score >= rule.admission_threshold);
  floats.slice(1, layout.vector_at).masked_fill_(waiting.unsqueeze(1), 0);
  flags.bitwise_or_(admitted.to(at::kByte) * int{RowHeader::admitted});
  rows.index_put_({admitted}, started(target, rows.index({admitted})));
  target.rows.index_copy_(0, target.places.to(at::kLong), rows);
}

void learn(const Target& target, const Bags& bags, const Feedback& feedback) {
  update(target, merge(bags, feedback));
}

}  // namespace
}  // namespace plain

const Operators plain_operators{plain::deduplicate, plain::pool, plain::merge, plain::update, plain::learn};

}  // namespace burnish::sparse
