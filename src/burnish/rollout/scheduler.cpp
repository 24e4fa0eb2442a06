#include "burnish/rollout/scheduler.h"

#include <algorithm>

#include "burnish/core/error.h"
#include "burnish/core/numbers.h"
#include "burnish/ops/heads.h"

namespace burnish {
namespace {

int64_t pages_for(int64_t tokens) {
  return divide_up(tokens, ops::page_tokens);
}

}  // namespace

Scheduler::Scheduler(Demand demand, int64_t most_live, int64_t most_pages)
    : demand_(std::move(demand)),
      most_live_(most_live),
      own_pages_(pages_for(demand_.own_tokens)),
      prompts_(demand_.prompt_lengths.size()),
      own_(prompts_.size() * demand_.group) {
  int64_t all_prompt_pages = 0;
  for (const int64_t length : demand_.prompt_lengths) {
    all_prompt_pages += pages_for(length);
    longest_prompt_pages_ = std::max(longest_prompt_pages_, pages_for(length));
  }
  require(
      most_pages > table_width(),
      "The memory plan leaves room to generate {} tokens, but the longest prompt and a completion need {}. "
      "Lower max_completion_length or max_prompt_length, or raise memory_budget.",
      std::max<int64_t>(most_pages - 1, 0) * ops::page_tokens, table_width() * ops::page_tokens);
  const int64_t at_once = std::min(std::ssize(own_), most_live_);
  const int64_t enough = std::min(all_prompt_pages, at_once * longest_prompt_pages_) + at_once * own_pages_;
  page_count_ = std::min(most_pages, 1 + enough);
  for (int64_t page = page_count_ - 1; page > 0; --page) free_.push_back(page);
}

std::vector<int64_t> Scheduler::admit_prompts() {
  std::vector<int64_t> admitted;
  for (; next_prompt_ < std::ssize(prompts_); ++next_prompt_) {
    const int64_t waiting = std::ssize(waiting_);
    const int64_t needed = pages_for(demand_.prompt_lengths[next_prompt_]);
    // Leaving room for all that wait, and one more, means that a waiting sequence can always start in the
    // end.
    if (std::ssize(live_) + waiting >= most_live_ || std::ssize(free_) < needed + (waiting + 1) * own_pages_)
      break;
    prompts_[next_prompt_] = {take_pages(needed), demand_.group};
    for (int64_t sample = 0; sample < demand_.group; ++sample) {
      waiting_.push_back(next_prompt_ * demand_.group + sample);
    }
    admitted.push_back(next_prompt_);
  }
  return admitted;
}

void Scheduler::start_waiting() {
  while (!waiting_.empty() && std::ssize(live_) < most_live_ && std::ssize(free_) >= own_pages_) {
    own_[waiting_.front()] = take_pages(own_pages_);
    live_.push_back(waiting_.front());
    waiting_.pop_front();
  }
}

void Scheduler::finish(int64_t sequence) {
  if (std::erase(live_, sequence) == 0) std::erase(waiting_, sequence);
  free_pages(own_[sequence]);
  Prompt& prompt = prompts_[sequence / demand_.group];
  if (--prompt.unfinished == 0) free_pages(prompt.pages);
}

std::vector<int64_t> Scheduler::pages(int64_t sequence) const {
  std::vector<int64_t> all = prompt_pages(sequence / demand_.group);
  all.insert(all.end(), own_[sequence].begin(), own_[sequence].end());
  return all;
}

std::vector<int64_t> Scheduler::take_pages(int64_t count) {
  std::vector<int64_t> taken(free_.rbegin(), free_.rbegin() + count);
  free_.resize(free_.size() - count);
  return taken;
}

void Scheduler::free_pages(std::vector<int64_t>& pages) {
  free_.insert(free_.end(), pages.rbegin(), pages.rend());
  pages = {};
}

}  // namespace burnish
