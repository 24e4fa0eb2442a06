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

Scheduler::Scheduler(int64_t page_count, int64_t max_running)
    : page_count_(page_count), max_running_(max_running) {
  for (int64_t page = page_count - 1; page > 0; --page) free_.push_back(page);
}

int64_t Scheduler::pages_needed(std::span<const int64_t> prompt_lengths, int64_t samples, int64_t max_running,
                                int64_t completion_tokens) {
  int64_t total = 0;
  int64_t longest = 0;
  for (const int64_t length : prompt_lengths) {
    total += pages_for(length);
    longest = std::max(longest, pages_for(length));
  }
  const int64_t running = std::min(std::ssize(prompt_lengths) * samples, max_running);
  const int64_t for_first_turns = std::min(total, running * longest) + running * pages_for(completion_tokens);
  // A later turn splits the same tokens at another point, which may take one more page.
  return 1 + std::max(for_first_turns, longest + pages_for(completion_tokens) + 1);
}

void Scheduler::add(int64_t prompt_length, int64_t completion_tokens, std::vector<SequenceId> sequences) {
  const int64_t needed = pages_for(prompt_length) + pages_for(completion_tokens);
  require(needed < page_count_,
          "The memory plan leaves room to generate {} tokens, but a prompt and its completion need {}. "
          "Lower max_completion_length or max_prompt_length, or raise memory_budget.",
          std::max<int64_t>(page_count_ - 1, 0) * ops::page_tokens, needed * ops::page_tokens);
  table_width_ = std::max(table_width_, needed);
  const auto& prompt = queued_.emplace_back(
      std::make_shared<Prompt>(Prompt{prompt_length, pages_for(completion_tokens), std::move(sequences)}));
  for (const SequenceId sequence : prompt->sequences) sequences_[sequence] = {prompt};
}

std::vector<std::vector<SequenceId>> Scheduler::schedule_prefills() {
  std::vector<std::vector<SequenceId>> scheduled;
  for (; !queued_.empty(); queued_.pop_front()) {
    Prompt& prompt = *queued_.front();

    // Completion pages are left for every waiting sequence and for one of this prompt's, which prevents a
    // deadlock.
    int64_t needed = pages_for(prompt.length) + prompt.completion_pages;
    for (const SequenceId waiting : prefilled_) needed += completion_pages(waiting);
    if (std::ssize(running_) + std::ssize(prefilled_) >= max_running_ || std::ssize(free_) < needed) break;
    prompt.pages = allocate(pages_for(prompt.length));
    prefilled_.insert(prefilled_.end(), prompt.sequences.begin(), prompt.sequences.end());
    scheduled.push_back(prompt.sequences);
  }
  return scheduled;
}

void Scheduler::schedule_decodes() {
  while (!prefilled_.empty() && std::ssize(running_) < max_running_ &&
         std::ssize(free_) >= completion_pages(prefilled_.front())) {
    sequences_.at(prefilled_.front()).pages = allocate(completion_pages(prefilled_.front()));
    running_.push_back(prefilled_.front());
    prefilled_.pop_front();
  }
}

void Scheduler::finish(SequenceId sequence) {
  const Allocation allocation = std::move(sequences_.extract(sequence).mapped());
  if (std::erase(running_, sequence) == 0) std::erase(prefilled_, sequence);
  deallocate(allocation.pages);
  std::erase(allocation.prompt->sequences, sequence);
  if (!allocation.prompt->sequences.empty()) return;
  deallocate(allocation.prompt->pages);
  std::erase(queued_, allocation.prompt);
}

std::vector<int64_t> Scheduler::pages(SequenceId sequence) const {
  const Allocation& allocation = sequences_.at(sequence);
  std::vector<int64_t> all = allocation.prompt->pages;
  all.insert(all.end(), allocation.pages.begin(), allocation.pages.end());
  return all;
}

std::vector<int64_t> Scheduler::allocate(int64_t count) {
  std::vector<int64_t> pages(free_.rbegin(), free_.rbegin() + count);
  free_.resize(free_.size() - count);
  return pages;
}

}  // namespace burnish
