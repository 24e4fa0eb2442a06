#include <cmath>

#include "burnish/core/random.h"
#include "burnish/ops/activation.h"
#include "burnish/ops/adamw.h"
#include "burnish/ops/dropout.h"
#include "burnish/ops/lora.h"
#include "burnish/ops/norm.h"
#include "burnish/ops/qk_norm.h"
#include "burnish/ops/rope.h"
#include "ops/each_backend.h"

namespace burnish::ops {
namespace {

using Tokenwise = EachBackend;

TEST_P(Tokenwise, NormsEqualAutograd) {
  for (const bool has_bias : {false, true}) {
    const Tensor residual = random.floats({70, 33}) + 2;
    const Tensor delta = random.floats({70, 33});
    const Tensor output_gradient = random.floats({2, 70, 33});
    const Norm norm{random.floats({33}), has_bias ? random.floats({33}) : Tensor(), 0.01F};
    const Tensor sum = leaf(residual + delta);
    const Tensor weight = leaf(norm.weight);
    const Tensor bias = leaf(has_bias ? norm.bias : norm.weight);
    const Tensor expected =
        has_bias ? at::layer_norm(sum, {33}, weight, bias, 0.01) : at::rms_norm(sum, {33}, weight, 0.01);
    (expected * output_gradient[0] + sum * output_gradient[1]).sum().backward();

    const NormOutput normed = add_norm(backend, residual, delta, norm);
    const NormGradients gradients{at::ones({33}, device), has_bias ? at::ones({33}, device) : Tensor()};
    EXPECT_TRUE(agree(normed.normed, expected));
    EXPECT_TRUE(
        agree(add_norm_backward(backend, output_gradient[0], output_gradient[1], normed.sum, norm, gradients),
              sum.grad()));
    EXPECT_TRUE(agree(gradients.weight, weight.grad() + 1));
    EXPECT_TRUE(!has_bias || agree(gradients.bias, bias.grad() + 1));
  }
}

TEST_P(Tokenwise, ActivationsEqualAutogradEvenFarFromZero) {
  for (const Activation activation : {Activation::swiglu, Activation::gelu_tanh}) {
    for (const double scale : {1.0, 300.0}) {
      const Tensor input = leaf(random.floats({5, 62}) * scale);
      const Tensor expected = activation == Activation::swiglu
                                  ? at::silu(input.narrow(1, 0, 31)) * input.narrow(1, 31, 31)
                                  : at::gelu(input, "tanh");
      const Tensor output_gradient = random.floats(expected.sizes());
      expected.backward(output_gradient);
      EXPECT_TRUE(agree(activate(backend, activation, input.detach()), expected));
      EXPECT_TRUE(
          agree(activate_backward(backend, activation, output_gradient, input.detach()), input.grad()));

      const Tensor& output = output_gradient;
      EXPECT_TRUE(agree(activate_backward(backend, activation, output_gradient, input.detach(), output),
                        input.grad()));
      EXPECT_TRUE(agree(output, expected));
    }
  }
}

TEST_P(Tokenwise, RopeIsAComplexProductWhoseBackwardPassEqualsAutograd) {
  const AttentionShape heads{4, 2, 6};
  const Tensor angles = random.floats({7, 3});
  const Tensor input = leaf(random.floats({7, heads.qkv_width()}));
  const auto halves = input.narrow(1, 0, 36).view({7, 6, 6}).chunk(2, 2);
  const Tensor rotated =
      at::complex(halves[0], halves[1]) * at::polar(at::ones({1}, device), angles).unsqueeze(1);
  const Tensor expected =
      at::cat({at::cat({at::real(rotated), at::imag(rotated)}, 2).flatten(1), input.slice(1, 36)}, 1);
  const Tensor gradient = random.floats(input.sizes());
  expected.backward(gradient.clone());

  const Tensor rotation = at::cat({angles.cos(), angles.sin()}, 1);
  const Tensor qkv = input.detach().clone();
  rope_and_store(backend, qkv, heads, rotation);
  rope_backward(backend, gradient, heads, rotation);
  EXPECT_TRUE(agree(qkv, expected));
  EXPECT_TRUE(agree(gradient, input.grad()));
}

TEST_P(Tokenwise, QkNormEqualsAutogradFollowedByRope) {
  const AttentionShape heads{4, 2, 22};
  const Tensor rotation = random.floats({19, 22});
  const Tensor input = leaf(random.floats({19, 8, 22}));
  const Tensor weights = leaf(random.floats({2, 22}));
  const Tensor normed =
      at::cat({at::rms_norm(input.slice(1, 0, 4), {22}, weights[0], 0.01),
               at::rms_norm(input.slice(1, 4, 6), {22}, weights[1], 0.2), input.slice(1, 6)},
              1)
          .flatten(1);
  const Tensor expected = normed.detach().clone();
  rope_and_store(Backend::plain, expected, heads, rotation);
  const Tensor gradient = random.floats(normed.sizes());
  const Tensor normed_gradient = gradient.clone();
  rope_backward(Backend::plain, normed_gradient, heads, rotation);
  normed.backward(normed_gradient);

  const QkNorm norm{{weights[0].detach(), {}, 0.01F}, {weights[1].detach(), {}, 0.2F}};
  const Tensor qkv = input.detach().flatten(1).clone();
  const Tensor sums = at::ones({2, 22}, device);
  const Tensor unnormed = qk_norm_rope_and_store(backend, qkv, heads, norm, rotation);
  qk_norm_rope_backward(backend, gradient, unnormed, heads, norm, rotation, {sums[0], sums[1]});
  EXPECT_TRUE(at::equal(unnormed, input.slice(1, 0, 6).flatten(1)));
  EXPECT_TRUE(agree(qkv, expected));
  EXPECT_TRUE(agree(gradient, input.grad().flatten(1)));
  EXPECT_TRUE(agree(sums, weights.grad() + 1));

  const QkNorm with_bias{norm.query, {norm.key.weight, norm.key.weight}};
  EXPECT_THROW(qk_norm_rope_and_store(backend, qkv, heads, with_bias, rotation), Error);
}

TEST_P(Tokenwise, LoraExpandIsAProductWithABlockDiagonalMatrix) {
  const std::vector<Range> columns{{2, 33}, {40, 41}, {41, 74}};
  for (const int64_t rank : {1, 5}) {
    const Tensor low_rank = random.floats({7, 3 * rank});
    const Tensor up = random.floats({65, rank});
    const Tensor out = random.floats({7, 80});
    const Tensor blocks = at::zeros({80, 3, rank}, device);
    const auto matrices = up.split_with_sizes({31, 1, 33});
    for (int64_t adapter = 0; adapter < 3; ++adapter)
      columns[adapter].of(blocks).select(1, adapter).copy_(matrices[adapter]);
    const Tensor expected = out + 1.5 * low_rank.mm(blocks.flatten(1).t());
    lora_expand(backend, low_rank, up, columns, 1.5F, out);
    EXPECT_TRUE(agree(out, expected));
  }
}

TEST_P(Tokenwise, LoraExpandRefusesColumnsThatDoNotFit) {
  const auto expand = [&](const std::vector<Range>& columns) {
    lora_expand(backend, at::ones({2, std::ssize(columns)}, device), at::ones({5, 1}, device), columns, 1,
                at::ones({2, 8}, device));
  };
  EXPECT_NO_THROW(expand({{0, 2}, {5, 8}}));
  for (const auto& columns : std::vector<std::vector<Range>>{{},
                                                             {{0, 4}},
                                                             {{4, 9}},
                                                             {{0, 3}, {2, 4}},
                                                             {{5, 8}, {0, 2}},
                                                             {{0, 1}, {1, 2}, {2, 3}, {3, 4}, {4, 5}}}) {
    EXPECT_THROW(expand(columns), Error);
  }
}

TEST_P(Tokenwise, DropoutFollowsTheCounterBasedGenerator) {
  const std::vector<int64_t> keys{0, -1, INT64_MIN, 0x123456789abcdef};
  std::vector<float> expected;
  for (const int64_t key : keys) {
    for (uint32_t column = 0; column < 33; ++column) {
      expected.push_back(random_bits(derive_key(key, 9), column) < 0xc0000000U ? 0 : 4);
    }
  }
  EXPECT_EQ(to_vector<float>(dropout(backend, at::ones({4, 33}, device), to_tensor(keys, device), 9, 0.75F)),
            expected);
}

TEST_P(Tokenwise, AdamWEqualsLibTorchsOverSeveralSteps) {
  const AdamBuffers buffers{random.floats({67}),
                            on_device(at::zeros({67}, at::kBFloat16)),
                            at::zeros({67}, device),
                            {at::zeros({67}, device)},
                            {at::zeros({67}, device)}};
  const Tensor weights = buffers.master.clone();
  const Tensor moments = at::zeros({2, 67}, device);
  for (int64_t number = 1; number <= 4; ++number) {
    const Tensor gradient = random.floats({67});
    buffers.gradient.add_(gradient);
    EXPECT_TRUE(agree(sum_of_squares(backend, buffers.gradient), gradient.dot(gradient)));
    adamw(backend, buffers, {0.1, 0.8, 0.95, 1e-3, 0.2, 0.5, number});
    at::_fused_adamw_({weights}, {gradient * 0.5}, {moments[0]}, {moments[1]}, {},
                      {at::scalar_tensor(number, device)}, 0.1, 0.8, 0.95, 0.2, 1e-3, /*amsgrad=*/false,
                      /*maximize=*/false);
    EXPECT_TRUE(agree(buffers.master, weights));
    EXPECT_TRUE(at::equal(buffers.compute, buffers.master.to(at::kBFloat16)));
  }
}

TEST_P(Tokenwise, TensorsOfTheWrongShapeOrLayoutAreRefused) {
  const Norm norm{.weight = at::ones({4}, device)};
  EXPECT_THROW(add_norm(backend, at::ones({2, 5}, device), {}, norm), Error);
  EXPECT_THROW(add_norm(backend, at::ones({4, 2}, device).t(), {}, norm), Error);
  EXPECT_THROW(activate(backend, Activation::swiglu, at::ones({2, 5}, device)), Error);
}

INSTANTIATE_TEST_SUITE_P(, Tokenwise, both_backends(), backend_name);

}  // namespace
}  // namespace burnish::ops
