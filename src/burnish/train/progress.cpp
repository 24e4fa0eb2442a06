#include "burnish/train/progress.h"

namespace burnish {

Observer synchronized_observer(Observer observer, const World& world) {
  if (world.size() == 1) return observer;
  return [observer = std::move(observer), world](Event event, Progress& progress, const Metrics& metrics) {
    constexpr std::string_view operation = "running callbacks";
    constexpr std::array flags{&Progress::should_log, &Progress::should_evaluate, &Progress::should_save,
                               &Progress::should_epoch_stop, &Progress::should_training_stop};
    const Progress before = progress;
    std::optional<double> plateau_metric;
    world.run_synchronized(
        operation, [&] { plateau_metric = observer ? observer(event, progress, metrics) : std::nullopt; });

    std::vector<double> votes;
    votes.reserve(flags.size() + 2);
    for (const auto flag : flags) votes.push_back(progress.*flag != before.*flag ? 1 : 0);
    const bool gives = world.rank() == 0 && plateau_metric.has_value();
    votes.insert(votes.end(), {gives ? 1.0 : 0, gives ? *plateau_metric : 0});
    votes = world.all().reduce(votes, operation, Reduction::sum);
    for (size_t index = 0; index < flags.size(); ++index)
      progress.*flags.at(index) = before.*flags.at(index) != (votes[index] > 0);
    return votes[flags.size()] > 0 ? std::optional(votes.back()) : std::nullopt;
  };
}

}  // namespace burnish
