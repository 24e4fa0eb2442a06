#include "burnish/program/sharding.h"

#include <map>

namespace burnish {
namespace {

/// Consecutive actions that use one block's weights.
struct Visit {
  int64_t block = 0;
  size_t first = 0;
  size_t last = 0;
};

std::vector<Visit> visits_of(const Program& program, bool has_tied_head) {
  std::vector<Visit> visits;
  for (size_t index = 0; index < program.size(); ++index) {
    const Action& action = program[index];
    // The embedding's gradient does not depend on its weights.
    if (action.blocks.first == 0 && action.adds_gradients()) continue;
    for (const int64_t block : action.used_blocks(has_tied_head)) {
      if (visits.empty() || visits.back().block != block) visits.push_back({block, index});
      visits.back().last = index;
    }
  }
  return visits;
}

class ShardingBuilder {
 public:
  ShardingBuilder(const Program& program, const ShardingPolicy& policy)
      : program_(program), policy_(policy), before_(program.size()), after_(program.size()) {}

  Program build() {
    add_reductions();
    if (policy_.gathers) add_gathers();
    Program all;
    for (size_t index = 0; index < program_.size(); ++index) {
      append(all, before_[index]);
      all.push_back(program_[index]);
      append(all, after_[index]);
    }
    return all;
  }

 private:
  bool is_tied(int64_t block) const { return block == 0 && policy_.has_tied_head; }

  void add_gathers() {
    // A block that is needed again within this many visits stays gathered.
    constexpr size_t min_release_gap = 3;
    const std::vector<Visit> visits = visits_of(program_, policy_.has_tied_head);
    std::map<int64_t, size_t> latest;
    const auto release = [&](const Visit& visit) {
      after_[visit.last].push_back({ActionType::release, {visit.block, visit.block + 1}});
    };
    for (size_t index = 0; index < visits.size(); ++index) {
      const int64_t block = visits[index].block;
      const auto [found, is_first] = latest.try_emplace(block, index);
      const size_t earlier = std::exchange(found->second, index);
      if (!is_first && (policy_.keeps_weights || is_tied(block) || index - earlier < min_release_gap))
        continue;
      if (!is_first) release(visits[earlier]);
      before_[visits[index == 0 ? 0 : index - 1].first].push_back({ActionType::gather, {block, block + 1}});
    }
    for (const auto& [block, index] : latest) release(visits[index]);
  }

  void add_reductions() {
    std::map<int64_t, size_t> last_of_kept;
    for (size_t index = 0; index < program_.size(); ++index) {
      const Action& action = program_[index];
      if (!action.adds_gradients()) continue;
      for (const int64_t block : action.used_blocks(policy_.has_tied_head)) {
        if (policy_.keeps_gradients || is_tied(block)) {
          last_of_kept[block] = index;
        } else if (action.type == ActionType::weight_gradient) {
          after_[index].push_back({ActionType::reduce, action.blocks});
        }
      }
    }
    for (const auto& [block, index] : last_of_kept)
      after_[index].push_back({ActionType::reduce, {block, block + 1}});
  }

  const Program& program_;
  ShardingPolicy policy_;
  std::vector<Program> before_;
  std::vector<Program> after_;
};

}  // namespace

Program with_sharding(const Program& program, const ShardingPolicy& policy) {
  return ShardingBuilder(program, policy).build();
}

}  // namespace burnish
