#include "burnish/ops/activation.h"
#include "burnish/ops/adamw.h"
#include "burnish/ops/check.h"
#include "burnish/ops/cuda/operators.h"
#include "burnish/ops/dropout.h"
#include "cuda/compare.h"

namespace burnish::ops {
namespace {

INSTANTIATE_TEST_SUITE_P(EachDtype, CudaTest, testing::Values(at::kFloat, at::kBFloat16, at::kHalf),
                         [](const auto& dtype) { return c10::toString(dtype.param); });

/// Narrower than one vector load, odd, aligned, and wider than a block's tile.
constexpr std::array<int64_t, 5> row_widths = {3, 33, 64, 1028, 1031};

TEST(CudaKernels, PassTheCheck) {
  const std::vector<TrialSizes> sizes = check_sizes(/*with_real_model=*/false);
  for (const TrialOperator& checked : trial_operators()) {
    for (const Comparison& row : compare_with_plain(checked, Backend::cuda, test_device(), sizes)) {
      EXPECT_LE(row.error, row.tolerance) << row.name;
    }
  }
}

TEST_P(CudaTest, MatmulWritesIntoSlicesOfEitherDtype) {
  const Tensor left = random({9, 5}).t();
  const Tensor right = random({9, 12}).narrow(1, 2, 7);
  const Tensor bias = random({7});
  for (const at::ScalarType dtype : {GetParam(), at::kFloat}) {
    const Tensor start = random_floats({5, 30}).to(dtype);
    expect_plain_results([&](Backend backend) {
      const Tensor out = start.clone();
      matmul(backend, left, right, out.narrow(1, 0, 7).fill_(NAN), Write::replace);
      matmul(backend, left, right, out.narrow(1, 7, 7), Write::add);
      linear(backend, left, right.t(), bias, out.narrow(1, 14, 7));
      linear(backend, left, right.t(), {}, out.narrow(1, 21, 7));
      return std::vector{out};
    });
  }
}

TEST_P(CudaTest, LoraExpandWritesOnlyItsColumns) {
  const std::vector<std::vector<Range>> layouts = {
      {{0, 288}}, {{0, 160}, {192, 224}}, {{1, 2}, {2, 133}, {135, 150}, {270, 287}}};
  for (const std::vector<Range>& columns : layouts) {
    int64_t rows = 0;
    for (const Range range : columns) rows += range.size();
    // The last has more tokens than the kernel takes.
    for (const auto& [tokens, rank] :
         std::vector<std::pair<int64_t, int64_t>>{{1, 1}, {17, 16}, {9, 35}, {513, 1}}) {
      const Tensor start = random({tokens, 288});
      const Tensor low_rank = random({tokens, std::ssize(columns) * rank});
      const Tensor up = random({rows, rank});
      expect_plain_results([&](Backend backend) {
        const Tensor out = start.clone();
        lora_expand(backend, low_rank, up, columns, 0.25F, out);
        return std::vector{out};
      });
    }
  }
}

void add_norm_results(std::vector<Tensor>& results, Backend backend, const Tensor& residual,
                      const Tensor& delta, const Norm& norm) {
  const NormOutput normed = add_norm(backend, residual, delta, norm);
  const Tensor accumulators = at::ones({2, residual.size(1)}, test_device());
  const NormGradients gradients = {accumulators[0], norm.bias.defined() ? accumulators[1] : Tensor()};
  results.insert(results.end(), {normed.sum, normed.normed, add_norm(backend, residual, {}, norm).normed,
                                 add_norm_backward(backend, delta, residual, normed.sum, norm, gradients),
                                 add_norm_backward(backend, delta, {}, normed.sum, norm, {}), accumulators});
}

TEST_P(CudaTest, NormsMatchInBothDirections) {
  // The last has more tokens than the backward kernel has blocks.
  for (const auto& sizes :
       std::vector<std::vector<int64_t>>{{0, 8}, {3, 3}, {3, 33}, {2, 1028}, {2, 2051}, {670, 6}}) {
    const Tensor residual = random_floats(sizes) + 0.5;
    const Tensor delta = random(sizes);
    const Norm norm = {random({sizes[1]}), random({sizes[1]}), 1e-3F};
    expect_plain_results([&](Backend backend) {
      std::vector<Tensor> results;
      add_norm_results(results, backend, residual, delta, norm);
      if (sizes[0] < 100)
        add_norm_results(results, backend, residual, delta, {norm.weight, {}, norm.epsilon});
      return results;
    });
  }
}

TEST_P(CudaTest, ActivationsMatchInBothDirections) {
  for (const int64_t width : row_widths) {
    for (const double spread : {2.0, 60.0}) {
      const Tensor input = random({3, 2 * width}) * spread;
      const Tensor narrow_gradient = random({3, width});
      const Tensor wide_gradient = random({3, 2 * width});
      expect_plain_results([&](Backend backend) {
        const Tensor narrow = narrow_gradient.clone();
        const Tensor wide = wide_gradient.clone();
        return std::vector{activate_backward(backend, Activation::swiglu, narrow, input, narrow),
                           activate_backward(backend, Activation::gelu_tanh, wide, input, wide),
                           narrow,
                           wide,
                           activate(backend, Activation::swiglu, input),
                           activate(backend, Activation::gelu_tanh, input),
                           activate_backward(backend, Activation::swiglu, narrow_gradient, input),
                           activate_backward(backend, Activation::gelu_tanh, wide_gradient, input)};
      });
    }
  }
}

TEST_P(CudaTest, DropoutDropsTheSameElements) {
  const Tensor keys = on_device(at::randint(INT64_MIN / 2, INT64_MAX / 2, {3}, at::kLong));
  for (const int64_t width : row_widths) {
    const Tensor input = random({3, width});
    expect_plain_results([&](Backend backend) {
      const Tensor output = dropout(backend, input, keys, 5, 0.3F);
      return std::vector{output, (output == 0).to(at::kFloat), dropout(backend, input, keys, 5, 0)};
    });
  }
}

TEST_P(CudaTest, RopeRotatesAndStoresOnlyItsSlots) {
  const Tensor slots = to_tensor<int64_t>({37, 0, 15, 16}, test_device());
  for (const AttentionShape heads : {AttentionShape{2, 1, 2}, {3, 3, 10}, {14, 2, 64}, {16, 4, 128}}) {
    const Tensor start = random({4, heads.qkv_width()});
    for (const Tensor& rotation : {on_device(at::rand({4, heads.head_dim})), Tensor()}) {
      expect_plain_results([&](Backend backend) {
        const Tensor caches =
            at::ones({2, 3, heads.num_kv_heads, page_tokens, heads.head_dim}, start.options());
        const Tensor qkv = start.repeat({3, 1, 1});
        rope_and_store(backend, qkv[0], heads, rotation, {caches[0], caches[1]}, slots);
        rope_and_store(backend, qkv[1], heads, rotation);
        rope_backward(backend, qkv[2], heads, rotation);
        return std::vector{qkv, caches};
      });
    }
  }
}

TEST_P(CudaTest, QkNormMatchesInBothDirections) {
  // The last has more tokens than the backward kernel has blocks.
  for (const auto& sizes : std::vector<std::pair<int64_t, AttentionShape>>{
           {3, {3, 3, 10}}, {3, {16, 8, 128}}, {2, {2, 1, 262}}, {530, {1, 1, 4}}}) {
    const int64_t tokens = sizes.first;
    const AttentionShape heads = sizes.second;
    const Tensor start = random({2, tokens, heads.qkv_width()});
    const Tensor rotation = on_device(at::rand({tokens, heads.head_dim}));
    const Tensor slots = on_device(at::randperm(34 * page_tokens, at::kLong).narrow(0, 0, tokens));
    const QkNorm norm = {{random({heads.head_dim}), {}, 1e-3F}, {random({heads.head_dim}), {}, 0.5F}};
    expect_plain_results([&](Backend backend) {
      const Tensor caches =
          at::ones({2, 34, heads.num_kv_heads, page_tokens, heads.head_dim}, start.options());
      const Tensor sums = at::ones({2, heads.head_dim}, test_device());
      const Tensor qkv = start[0].clone();
      const Tensor gradient = start[1].clone();
      const Tensor unnormed =
          qk_norm_rope_and_store(backend, qkv, heads, norm, rotation, {caches[0], caches[1]}, slots);
      qk_norm_rope_backward(backend, gradient, unnormed, heads, norm, rotation, {sums[0], sums[1]});
      return std::vector{qkv, unnormed, caches, gradient, sums};
    });
  }
}

TEST_P(CudaTest, AdamWWritesOnlyItsUnalignedSlices) {
  for (const int64_t size : row_widths) {
    const Tensor start = on_device(at::rand({4, size + 2}));
    expect_plain_results([&](Backend backend) {
      const Tensor state = start.clone();
      const Tensor compute = on_device(at::zeros({size + 2}, at::kBFloat16));
      const Tensor inner = state.narrow(1, 1, size);
      const Tensor squares = sum_of_squares(backend, inner[1]);
      adamw(backend,
            {inner[0],
             GetParam() == at::kFloat ? Tensor() : compute.narrow(0, 1, size),
             inner[1],
             {inner[2]},
             {inner[3]}},
            {.learning_rate = 0.1, .epsilon = 0.01, .weight_decay = 0.2, .gradient_scale = 0.7, .number = 3});
      return std::vector{squares, state, compute};
    });
  }
}

TEST(CudaKernels, SumOfSquaresCoversMoreTilesThanBlocks) {
  EXPECT_EQ(sum_of_squares(Backend::cuda, at::ones({4'500'001}, test_device())).item<float>(), 4'500'001);
  EXPECT_EQ(sum_of_squares(Backend::cuda, at::ones({0}, test_device())).item<float>(), 0);
}

TEST_P(CudaTest, HeadRowsMatchAutograd) {
  constexpr float temperature = 0.7F;
  for (const int64_t vocabulary : {1, 33, 4096, 9001}) {
    const Tensor logits = random_floats({4, vocabulary}) * 3;
    const Tensor targets = on_device(at::randint(vocabulary, {4}, at::kLong));
    targets[0] = logits[0].argmax();
    const ScoreGradients gradients = {random_floats({4}), random_floats({4})};

    const Tensor leaf = logits.to(at::kDouble).requires_grad_();
    const Tensor all = (leaf / temperature).log_softmax(1);
    const Tensor log_probs = all.gather(1, targets.unsqueeze(1)).squeeze(1);
    const Tensor entropy = -(all.exp() * all).sum(1);
    (log_probs * gradients.log_probs + entropy * gradients.entropy).sum().backward();

    expect_plain_results([&](Backend backend) {
      if (backend == Backend::plain) {
        return std::vector{log_probs.to(at::kFloat), entropy.to(at::kFloat),
                           (logits.argmax(1) == targets).to(at::kFloat), leaf.grad().to(GetParam())};
      }
      const RowScores rows = cuda::score_logits(logits, targets, temperature);
      const Tensor out = logits.to(GetParam());  // In float32, the logits themselves.
      cuda::logit_gradients(logits, targets, temperature, rows, gradients, out);
      return std::vector{rows.scores.log_probs, rows.scores.entropy, rows.scores.is_argmax, out};
    });
  }
}

TEST(CudaKernels, HeadRowsIgnoreImpossibleTokensButNotNan) {
  const Tensor logits = to_tensor<float>({-INFINITY, 2, 2, NAN, 2, 2}, test_device()).view({2, 3});
  const TokenScores scores = cuda::score_logits(logits, on_device(at::ones({2}, at::kLong)), 0.5F).scores;
  EXPECT_FLOAT_EQ(scores.log_probs[0].item<float>(), -std::log(2.0F));
  EXPECT_FLOAT_EQ(scores.entropy[0].item<float>(), std::log(2.0F));
  EXPECT_TRUE(std::isnan(scores.log_probs[1].item<float>()));
}

}  // namespace
}  // namespace burnish::ops
