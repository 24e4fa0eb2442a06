#include "burnish/algo/trainers.h"

#include "burnish/algo/distillation.h"
#include "burnish/algo/dpo.h"
#include "burnish/algo/grpo.h"
#include "burnish/algo/kto.h"
#include "burnish/algo/ppo.h"
#include "burnish/algo/prime.h"
#include "burnish/algo/reference_free.h"
#include "burnish/algo/reward.h"
#include "burnish/algo/rloo.h"
#include "burnish/algo/sft.h"

namespace burnish {
namespace {

/// Reads the options of a kind of trainer, and hands them to `use`.
template <typename Use>
auto with_options(const std::string& kind, const Json& json, Use use) {
  require_one_of(
      "The trainer", kind,
      {"sft", "reward", "dpo", "kto", "orpo", "cpo", "grpo", "rloo", "ppo", "prime", "distillation"});
  if (kind == "sft") return use(OptionVisitor::read<SftOptions>(json));
  if (kind == "reward") return use(OptionVisitor::read<RewardOptions>(json));
  if (kind == "dpo") return use(OptionVisitor::read<DpoOptions>(json));
  if (kind == "kto") return use(OptionVisitor::read<KtoOptions>(json));
  if (kind == "orpo") return use(OptionVisitor::read<OrpoOptions>(json));
  if (kind == "cpo") return use(OptionVisitor::read<CpoOptions>(json));
  if (kind == "grpo") return use(OptionVisitor::read<GrpoOptions>(json));
  if (kind == "rloo") return use(OptionVisitor::read<RlooOptions>(json));
  if (kind == "distillation") return use(OptionVisitor::read<DistillationOptions>(json));
  if (kind == "ppo") return use(OptionVisitor::read<PpoOptions>(json));
  return use(OptionVisitor::read<PrimeOptions>(json));
}

}  // namespace

std::unique_ptr<Algorithm> checked_algorithm(const std::string& kind, const Json& options,
                                             const Models& models) {
  return with_options(kind, options, [&](const auto& typed) { return checked_algorithm(typed, models); });
}

Trainer make_trainer(const std::string& kind, const Json& options, const Models& models) {
  return Trainer(checked_algorithm(kind, options, models), models.mesh);
}

void check_options(const std::string& kind, const Json& options, int64_t replicas) {
  with_options(kind, options, [&](auto typed) {
    scale_batch_sizes(typed, replicas);
    typed.check();
  });
}

}  // namespace burnish
