#include "burnish/ops/head.h"

#include "ops/each_backend.h"

namespace burnish::ops {
namespace {

constexpr double entropy_weight = 0.3;

/// The gradients of Σ exp(log_prob) + entropy_weight * entropy, which need each chunk's own scores.
ScoreGradients loss_gradients(int64_t /*first*/, const TokenScores& scores) {
  return {scores.log_probs.exp(), at::full({1}, entropy_weight, test_device()).expand_as(scores.entropy)};
}

struct HeadByAutograd {
  TokenScores scores;
  Tensor hidden_gradient;
  Tensor weight_gradient;
};

/// In float64, on the CPU.
HeadByAutograd differentiate_head(const HeadInputs& inputs) {
  const Tensor hidden = leaf(inputs.hidden.cpu().to(at::kDouble));
  const Tensor weight = leaf(inputs.weight.cpu().to(at::kDouble));
  const Tensor targets = inputs.targets.cpu();
  const Tensor all = (hidden.mm(weight.t()) / inputs.temperature).log_softmax(1);
  const Tensor log_probs = all.gather(1, targets.unsqueeze(1)).squeeze(1);
  const Tensor entropy = -(all.exp() * all).sum(1);
  (log_probs.exp() + entropy_weight * entropy).sum().backward();
  const auto single = [](const Tensor& tensor) { return tensor.to(at::kFloat); };
  return {{single(log_probs), single(entropy), single(all.argmax(1) == targets)},
          single(hidden.grad()),
          single(weight.grad())};
}

class Head : public EachBackend {
 protected:
  /// Half of the targets are the likeliest token, and the others the last.
  HeadInputs random_inputs(int64_t vocabulary, int64_t chunk_tokens) const {
    const Tensor hidden = random.floats({13, 8});
    const Tensor weight = random.floats({vocabulary, 8});
    return {hidden, weight,
            hidden.mm(weight.t()).argmax(1).index_fill(0, at::arange(6, device), vocabulary - 1), 0.8F,
            chunk_tokens};
  }
};

TEST_P(Head, EqualsAutogradForAnyVocabularyAndChunk) {
  for (const int64_t vocabulary : {2, 31, 32, 33, 2049}) {
    for (const int64_t chunk_tokens : {1, 5, 512}) {
      const HeadInputs inputs = random_inputs(vocabulary, chunk_tokens);
      const HeadByAutograd expected = differentiate_head(inputs);
      const Tensor weight_gradient = at::zeros_like(inputs.weight);
      const HeadBackward actual = head_backward(backend, inputs, loss_gradients, weight_gradient);
      EXPECT_TRUE(agree(actual.scores.log_probs, expected.scores.log_probs));
      EXPECT_TRUE(agree(actual.scores.entropy, expected.scores.entropy));
      EXPECT_TRUE(at::equal(actual.scores.is_argmax.cpu(), expected.scores.is_argmax));
      EXPECT_TRUE(agree(actual.hidden_gradient, expected.hidden_gradient));
      EXPECT_TRUE(agree(weight_gradient, expected.weight_gradient));
    }
  }
}

TEST_P(Head, GradientReachesTheTrunkUnderAFrozenWeight) {
  const HeadInputs inputs = random_inputs(33, 5);
  EXPECT_TRUE(agree(head_backward(backend, inputs, loss_gradients, {}).hidden_gradient,
                    differentiate_head(inputs).hidden_gradient));
}

TEST_P(Head, AccumulatesOverMicroBatchesWhateverRanBetweenThem) {
  const HeadInputs inputs = random_inputs(33, 5);
  const Tensor weight_gradient = at::zeros_like(inputs.weight);
  for (const int64_t first : {0, 7}) {
    HeadInputs part = inputs;
    part.hidden = inputs.hidden.slice(0, first, first + 7);
    part.targets = inputs.targets.slice(0, first, first + 7);
    head_backward(backend, part, loss_gradients, weight_gradient);
    head_backward(backend == Backend::plain ? fused_backend() : Backend::plain, random_inputs(50, 3),
                  loss_gradients, {});
  }
  EXPECT_TRUE(agree(weight_gradient, differentiate_head(inputs).weight_gradient));
}

TEST_P(Head, RefusesAWeightThatIsStillAFlatShard) {
  HeadInputs inputs = random_inputs(32, 5);
  inputs.weight = inputs.weight.flatten().chunk(2)[0];
  EXPECT_THROW(head_scores(backend, inputs), Error);
}

TEST_P(Head, ThrowsForATargetBeyondTheVocabulary) {
  SKIP_ON_GPU("An operator cannot read a GPU's values, so it cannot throw for one.");
  const HeadInputs inputs = random_inputs(32, 5);
  inputs.targets[3] = 32;
  EXPECT_THROW(head_scores(backend, inputs), std::exception);
}

INSTANTIATE_TEST_SUITE_P(, Head, both_backends(), backend_name);

}  // namespace
}  // namespace burnish::ops
