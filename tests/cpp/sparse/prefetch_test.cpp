// Prefetching on background threads must not change any result. `make sanitize-threads` also runs this file.

#include <gtest/gtest.h>

#include "burnish/sparse/clicks/trainer.h"
#include "burnish/sparse/store/scratch_folder.h"
#include "burnish/sparse/table.h"

namespace burnish::sparse {
namespace {

ClickDataset skewed_clicks(int64_t blocks) {
  return [blocks] {
    return [blocks, block = int64_t{0}]() mutable -> std::shared_ptr<Examples> {
      if (block == blocks) return nullptr;
      auto examples = std::make_shared<Examples>(Examples{.slots = 3, .day = 1 + block / 8});
      const RandomKey stream = derive_key(7, block++);
      for (uint64_t draw = 0; examples->size() < 250;) {
        for (int slot = 0; slot < 3; ++slot) {
          for (uint64_t count = derive_key(stream, draw++) % 3; count > 0; --count) {
            const uint64_t bits = derive_key(stream, draw++);
            examples->keys.push_back(derive_key(0, (bits >> 50) >> (bits % 14)));
          }
          examples->end_bag();
        }
        examples->labels.push_back(static_cast<float>(derive_key(stream, draw++) % 2));
      }
      return examples;
    };
  };
}

/// Returns every row and weight after a run that shrinks, exports, evaluates and saves in the middle of
/// passes.
std::vector<Tensor> trained(const std::function<void(TableOptions&, const std::string& folder)>& vary) {
  const ScratchFolder folder(testing::TempDir());
  ClickOptions options{.table = {.admission_threshold = 1.5F, .widths = {4, 9, 4}},
                       .hidden_sizes = {8},
                       .per_device_train_batch_size = 50,
                       .shuffle_rows = 300,
                       .logging_steps = 3,
                       .eval_steps = 37,
                       .save_steps = 41,
                       .export_steps = 29};
  vary(options.table, folder.path());
  ClickTrainer trainer(options, at::kCPU);
  trainer.train(
      skewed_clicks(20),
      {.evaluate = [&] { trainer.evaluate(skewed_clicks(1)); },
       .save = [&] { trainer.save("checkpoint", {folder.path() / "saved"}); },
       .export_rows = [&](const std::string& kind) { trainer.save(kind, {folder.path() / kind}); }});
  std::vector<Tensor> all{trainer.model().weights().detach()};
  for (int slot = 0; slot < 3; ++slot) {
    for (const auto& named : read_rows(trainer.table(), slot)) all.push_back(named.second);
  }
  return all;
}

void expect_same_as_without_prefetch(const std::function<void(TableOptions&, const std::string&)>& vary) {
  static const std::vector<Tensor> expected = trained([](TableOptions& options, const std::string&) {
    options.pass_steps = 1;
    options.prefetch = false;
  });
  const std::vector<Tensor> found = trained(vary);
  ASSERT_GT(expected.back().numel(), 1000);
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(found[i].equal(expected[i])) << i;
}

TEST(SparsePrefetch, InRam) {
  for (const int64_t steps : {1, 7}) {
    expect_same_as_without_prefetch(
        [&](TableOptions& options, const std::string&) { options.pass_steps = steps; });
  }
}

TEST(SparsePrefetch, WithPassesThatAreSplit) {
  expect_same_as_without_prefetch(
      [](TableOptions& options, const std::string&) { options.device_memory = 25'000; });
}

TEST(SparsePrefetch, WithDiskTier) {
  if (!has_disk_tier()) {
    ASSERT_EQ(std::getenv("BURNISH_REQUIRE_DISK_TIER"), nullptr);
    GTEST_SKIP() << "This build has no RocksDB.";
  }
  for (const int64_t bytes : {0, 20'000}) {
    expect_same_as_without_prefetch([&](TableOptions& options, const std::string& folder) {
      options.pass_steps = 3;
      options.host_memory = bytes;
      options.disk_path = folder;
    });
  }
}

}  // namespace
}  // namespace burnish::sparse
