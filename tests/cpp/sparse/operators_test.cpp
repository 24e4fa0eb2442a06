// Compares each kernel with its plain definition. The CUDA kernels are emulated on the host.

#include "burnish/sparse/operators.h"

#include <gtest/gtest.h>

#include "burnish/sparse/options.h"
#include "device.h"

namespace burnish::sparse {
namespace {

constexpr int64_t slot_count = 3;
constexpr std::array optimizers{"sgd", "adagrad", "std_adagrad", "adam", "shared_adam", "rowwise_adagrad"};

testing::AssertionResult is_near(const Tensor& found, const Tensor& expected) {
  if (found.sizes() == expected.sizes() && at::allclose(found, expected, 2e-5, 2e-5))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "off by " << (found - expected).abs().max().item<float>();
}

/// Random keys, one of which is frequent enough that its gradient is summed in chunks.
struct Sample {
  Tensor keys;
  std::vector<int64_t> bounds;
  Bags bags;
  PooledGradient grad_output;

  Sample(int64_t examples, int64_t values, bool is_ragged, bool mean_pooling) {
    const int64_t count = slot_count * examples;
    const Tensor lengths = is_ragged ? at::randint(4, {count}, at::kLong) : at::ones({count}, at::kLong);
    const Tensor offsets = at::constant_pad_nd(lengths.cumsum(0), {1, 0});
    for (int64_t slot = 0; slot <= slot_count; ++slot)
      bounds.push_back(offsets[slot * examples].item<int64_t>());
    keys = on_device((at::randint(-30, 11, {bounds.back()}, at::kLong).clamp_min(0) - 5) * (INT64_MAX / 5));
    const UniqueKeys unique = plain_operators.deduplicate(keys, bounds, slot_count);
    // The columns are in reverse slot order, with a gap between slots.
    const Tensor columns = on_device(at::arange(slot_count, at::kInt)).flip(0) * (values + 1);
    const Tensor bag_offsets = is_ragged ? on_device(offsets.to(at::kInt)) : Tensor();
    bags = {examples, values, mean_pooling, columns, bag_offsets, unique.index, unique.starts};
    grad_output = {on_device(at::randn({examples, slot_count * (values + 1)})),
                   on_device(at::randint(2, {examples}, at::kFloat)), 0.25F};
  }
};

Tensor blank_rows(int64_t count, const Layout& layout) {
  Tensor rows = at::zeros({count, layout.size}, at::kInt);
  for (int64_t row = 0; row < count; ++row)
    header_of(words_of(rows) + row * layout.size) = blank_header(row % 2, row * 77);
  return rows;
}

class SparseKernels : public testing::TestWithParam<ops::Backend> {
 protected:
  void SetUp() override {
    if (GetParam() == ops::Backend::cpu) {
      SKIP_ON_GPU("These are the CPU's kernels.");
    }
    at::manual_seed(0);
  }

  const Operators& kernels = operators_of(GetParam());
};

TEST_P(SparseKernels, DeduplicationFindsEachSlotsKeysOnce) {
  for (const int64_t examples : {0, 1, 33, 300}) {
    const Sample sample(examples, 1, /*is_ragged=*/true, false);
    // Two ranges per slot, as when several batches are joined.
    const Tensor keys = at::cat({sample.keys, sample.keys.flip(0)});
    std::vector<int64_t> bounds = sample.bounds;
    for (int64_t slot = 1; slot <= slot_count; ++slot)
      bounds.push_back(sample.bounds.back() + sample.bounds[slot]);
    const UniqueKeys found = kernels.deduplicate(keys, bounds, slot_count);
    EXPECT_EQ(found.starts, plain_operators.deduplicate(keys, bounds, slot_count).starts);
    EXPECT_TRUE(found.keys.index_select(0, found.index).equal(keys));
    for (int64_t run = 0; run < 2 * slot_count; ++run) {
      const Tensor index = found.index.slice(0, bounds[run], bounds[run + 1]);
      EXPECT_TRUE(((index >= found.starts[run % slot_count]) & (index < found.starts[run % slot_count + 1]))
                      .all()
                      .item<bool>());
    }
  }
}

TEST_P(SparseKernels, PoolingAndMergingEqualTheirDefinitions) {
  for (const int64_t values : {1, 16, 31, 33}) {
    for (const int64_t examples : {0, 5, 300}) {
      for (const int kind : {0, 1, 2}) {
        SCOPED_TRACE(fmt::format("{} values, {} examples, bags of kind {}", values, examples, kind));
        const Sample sample(examples, values, kind > 0, kind > 1);
        const Tensor source = on_device(at::randn({50, values + 9})).narrow(1, 7, values);
        const Tensor row_indices =
            on_device(at::randperm(50, at::kInt)).narrow(0, 0, sample.bags.num_unique());
        const Tensor found = at::full_like(sample.grad_output.gradient, 9);
        const Tensor expected = found.clone();
        kernels.pool(sample.bags, source, row_indices, found);
        plain_operators.pool(sample.bags, source, row_indices, expected);
        EXPECT_TRUE(is_near(found, expected));
        EXPECT_TRUE(is_near(kernels.merge_gradients(sample.bags, sample.grad_output),
                            plain_operators.merge_gradients(sample.bags, sample.grad_output)));
      }
    }
  }
}

TEST_P(SparseKernels, EveryOptimizerEqualsItsDefinition) {
  for (const char* optimizer : optimizers) {
    for (const int width : {0, 8, 33}) {
      SCOPED_TRACE(fmt::format("{}, width {}", optimizer, width));
      const TableOptions options{.sparse_optimizer = optimizer,
                                 .first_order_learning_rate = 0.02F,
                                 .gradient_reduction = width == 8 ? "sum" : "mean",
                                 .sparse_weight_decay = 0.1F,
                                 .weight_bound = 0.12F,
                                 .admission_threshold = 2.05F,
                                 .widths = {width},
                                 .first_order = width != 8};
      const Layout layout = options.layouts().front();
      UpdateTarget found{options.optimizer_args(), layout, on_device(blank_rows(40, layout))};
      UpdateTarget expected{options.optimizer_args(), layout, on_device(blank_rows(40, layout))};
      for (uint32_t step = 1; step <= 6; ++step) {
        const Sample sample(90, layout.values(), /*is_ragged=*/true, false);
        found.row_indices = expected.row_indices =
            on_device(at::randperm(40, at::kInt)).narrow(0, 0, sample.bags.num_unique());
        found.args.step = expected.args.step = step;
        plain_operators.backward_and_update(expected, sample.bags, sample.grad_output);
        if (step % 2 == 0) {
          kernels.backward_and_update(found, sample.bags, sample.grad_output);
        } else {
          kernels.update(found, kernels.merge_gradients(sample.bags, sample.grad_output));
        }
      }
      const Tensor whole_words = to_tensor<int64_t>({0, 1, 2, 3, 5, 6}, test_device());
      EXPECT_TRUE(found.rows.index_select(1, whole_words).equal(expected.rows.index_select(1, whole_words)));
      EXPECT_TRUE(
          is_near(found.rows.view(at::kFloat).slice(1, 2), expected.rows.view(at::kFloat).slice(1, 2)));
      EXPECT_GT(values_of(found.rows, layout).abs().max().item<float>(), 0.01);
    }
  }
}

TEST_P(SparseKernels, PaddlesAdagradMatchesAWorkedExample) {
  const TableOptions options{.sparse_optimizer = "adagrad", .widths = {2}};
  const Layout layout = options.layouts().front();
  const Tensor row = blank_rows(1, layout);
  header_of(words_of(row)).flags = RowHeader::admitted;
  const UpdateTarget target{options.optimizer_args(), layout, on_device(row),
                            on_device(at::zeros({1}, at::kInt))};
  // The two weights, and G.
  for (const std::vector<float>& expected : {std::vector{-0.05F, -0.1F, 2.5F}, {-0.086927F, -0.173855F, 5}}) {
    kernels.update(target, to_tensor<float>({1, 2, 1, 0}, test_device()).unsqueeze(0));
    const Tensor updated = target.rows.cpu();
    for (int i = 0; i < 3; ++i) EXPECT_NEAR(words_of(updated)[layout.vector_at + i], expected[i], 1e-6);
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, SparseKernels, testing::Values(ops::Backend::cpu, ops::Backend::cuda),
                         [](const auto& info) { return info.param == ops::Backend::cpu ? "cpu" : "cuda"; });

}  // namespace
}  // namespace burnish::sparse
