#include "burnish/rollout/scheduler.h"

#include <algorithm>
#include <set>

#include "burnish/core/error.h"
#include "burnish/core/numbers.h"
#include "burnish/ops/heads.h"

namespace burnish {
namespace {

int64_t width_for(int64_t prompt_length, int64_t completion_tokens) {
  return divide_up(prompt_length, ops::page_tokens) + divide_up(completion_tokens, ops::page_tokens);
}

}  // namespace

Scheduler::Scheduler(int64_t page_count, int64_t max_running, PageLayout layout)
    : layout_(std::move(layout)), page_count_(page_count), max_running_(max_running) {
  for (int64_t page = page_count - 1; page > 0; --page) free_.push_back(page);
}

int64_t Scheduler::pages_needed(std::span<const int64_t> prompt_lengths, int64_t samples, int64_t max_running,
                                int64_t completion_tokens, const PageLayout& layout) {
  int64_t total = 0;
  int64_t longest = 0;
  for (const int64_t length : prompt_lengths) {
    total += layout.pages_for(length);
    longest = std::max(longest, length);
  }
  const int64_t running = std::min(std::ssize(prompt_lengths) * samples, max_running);
  const int64_t for_first_turns =
      std::min(total, running * layout.pages_for(longest)) + running * layout.pages_for(completion_tokens);
  // A later turn splits the same tokens at another point, which may take one more entry of the page table.
  return 1 + std::max(for_first_turns, layout.pages_for_any_split(width_for(longest, completion_tokens) + 1));
}

void Scheduler::add(int64_t prompt_length, int64_t completion_tokens, std::vector<SequenceId> sequences) {
  const int64_t needed = pages_for(prompt_length) + pages_for(completion_tokens);
  require(needed < page_count_,
          "The memory plan leaves {} pages for the KV cache, but a prompt and its completion of {} tokens "
          "need {}. "
          "Lower max_completion_length or max_prompt_length, or raise memory_budget.",
          std::max<int64_t>(page_count_ - 1, 0), prompt_length + completion_tokens + 1, needed);
  queued_.push_back(make_prompt(prompt_length, completion_tokens, std::move(sequences)));
}

std::vector<std::vector<SequenceId>> Scheduler::schedule_prefills() {
  std::vector<std::vector<SequenceId>> scheduled;
  for (; !queued_.empty() && started_count() + std::ssize(prefilled_) < max_running_; queued_.pop_front()) {
    Prompt& prompt = *queued_.front();
    int64_t needed = pages_for(prompt.length) + expected_pages(prompt);
    for (const SequenceId waiting : prefilled_) needed += expected_pages(*sequences_.at(waiting).prompt);
    const bool is_idle = started_count() == 0 && prefilled_.empty();
    if (!is_idle && (spare_pages() < needed || !leaves_room_to_finish(prompt))) break;
    prompt.pages = allocate(pages_for(prompt.length));
    prompt.waiting = std::ssize(prompt.sequences);
    prompt.state_slot = allocate_slot();
    prefilled_.insert(prefilled_.end(), prompt.sequences.begin(), prompt.sequences.end());
    scheduled.push_back(prompt.sequences);
  }
  return scheduled;
}

Scheduler::StateCopies Scheduler::schedule_decodes() {
  StateCopies copies;
  if (prefilled_.empty()) return copies;
  for (int64_t spare = spare_pages(); !prefilled_.empty() && started_count() < max_running_;
       prefilled_.pop_front()) {
    Allocation& allocation = sequences_.at(prefilled_.front());
    Prompt& prompt = *allocation.prompt;
    spare -= expected_pages(prompt);
    if (spare < 0 && started_count() > 0) break;
    running_.push_back(prefilled_.front());
    allocation.state_slot = --prompt.waiting == 0 ? prompt.state_slot : allocate_slot();
    if (prompt.waiting == 0) continue;
    copies.from.push_back(prompt.state_slot);
    copies.to.push_back(allocation.state_slot);
  }
  return copies;
}

std::vector<SequenceId> Scheduler::append_slots(int64_t tokens) {
  std::vector<SequenceId> preempted;
  for (size_t index = 0; index < running_.size();) {
    if (grow(sequences_.at(running_[index]), tokens)) {
      ++index;
      continue;
    }
    const SequenceId newest = preempted.emplace_back(running_.back());
    const Allocation earlier = sequences_.at(newest);
    remove(newest);
    // Its last token was sampled, but is not stored yet.
    const int64_t sampled = earlier.tokens + 1;
    queued_.push_front(
        make_prompt(earlier.prompt->length + sampled, earlier.prompt->completion_tokens - sampled, {newest}));
  }
  return preempted;
}

void Scheduler::pause(SequenceId sequence, int64_t tokens, bool can_rewind) {
  Allocation& allocation = sequences_.at(sequence);
  const int64_t own = tokens - allocation.prompt->length;
  if ((own < allocation.tokens && !can_rewind) || std::erase(running_, sequence) == 0)
    return finish(sequence);
  paused_.push_back(sequence);
  allocation.tokens = own;
  for (; std::ssize(allocation.pages) > pages_for(own); allocation.pages.pop_back())
    free_.push_back(allocation.pages.back());
}

bool Scheduler::resume(SequenceId sequence, int64_t tokens) {
  std::erase(paused_, sequence);
  running_.insert(std::ranges::find_if(running_, [&](SequenceId other) { return other > sequence; }),
                  sequence);
  if (grow(sequences_.at(sequence), tokens)) return true;
  remove(sequence);
  return false;
}

/// Gives a running sequence pages for more tokens, if need be those of paused sequences.
bool Scheduler::grow(Allocation& allocation, int64_t tokens) {
  const int64_t lacking = pages_for(allocation.tokens + tokens) - std::ssize(allocation.pages);
  while (lacking > std::ssize(free_) && !paused_.empty()) remove(std::ranges::max(paused_));
  if (lacking > std::ssize(free_)) return false;
  for (const int64_t page : allocate(lacking)) allocation.pages.push_back(page);
  allocation.tokens += tokens;
  decoded_tokens_ += tokens;
  return true;
}

std::vector<SequenceId> Scheduler::started() const {
  std::vector<SequenceId> all = running_;
  all.insert(all.end(), paused_.begin(), paused_.end());
  return all;
}

void Scheduler::finish(SequenceId sequence) {
  ++finished_sequences_;
  remove(sequence);
}

std::shared_ptr<Scheduler::Prompt> Scheduler::make_prompt(int64_t length, int64_t completion_tokens,
                                                          std::vector<SequenceId> sequences) {
  table_width_ = std::max(table_width_, width_for(length, completion_tokens));
  auto prompt = std::make_shared<Prompt>(Prompt{length, completion_tokens, std::move(sequences)});
  for (const SequenceId sequence : prompt->sequences) sequences_[sequence] = {prompt};
  return prompt;
}

/// The pages that a sequence is expected to reach. It is taken to go on for as many tokens as have been
/// decoded for each finished sequence. One more of full length is counted, so that a few early stops mislead
/// little.
int64_t Scheduler::expected_pages(const Prompt& prompt, int64_t stored_tokens) const {
  const int64_t more = divide_up(decoded_tokens_ + prompt.completion_tokens, finished_sequences_ + 1);
  return pages_for(std::min(stored_tokens + more, prompt.completion_tokens));
}

/// The free pages that the running and paused sequences are not expected to need.
int64_t Scheduler::spare_pages() const {
  int64_t spare = std::ssize(free_);
  for (const SequenceId sequence : started()) {
    const Allocation& allocation = sequences_.at(sequence);
    spare -= expected_pages(*allocation.prompt, allocation.tokens) - std::ssize(allocation.pages);
  }
  return spare;
}

/// Whether, with this prompt in the cache too, any one sequence could reach its full length. Then only
/// running and paused sequences need ever be preempted.
bool Scheduler::leaves_room_to_finish(const Prompt& prompt) const {
  std::set<const Prompt*> prompts{&prompt};
  for (const SequenceId sequence : started()) prompts.insert(sequences_.at(sequence).prompt.get());
  for (const SequenceId sequence : prefilled_) prompts.insert(sequences_.at(sequence).prompt.get());
  int64_t shared = 0;
  int64_t longest = 0;
  for (const Prompt* one : prompts) {
    shared += pages_for(one->length);
    longest = std::max(longest, pages_for(one->completion_tokens));
  }
  return shared + longest < page_count_;
}

void Scheduler::remove(SequenceId sequence) {
  const Allocation allocation = std::move(sequences_.extract(sequence).mapped());
  if (std::erase(running_, sequence) + std::erase(paused_, sequence) > 0) {
    free_slots_.push_back(allocation.state_slot);
  } else if (std::erase(prefilled_, sequence) > 0 && --allocation.prompt->waiting == 0) {
    free_slots_.push_back(allocation.prompt->state_slot);
  }
  deallocate(allocation.pages);
  std::erase(allocation.prompt->sequences, sequence);
  if (!allocation.prompt->sequences.empty()) return;
  deallocate(allocation.prompt->pages);
  std::erase(queued_, allocation.prompt);
}

PageLists Scheduler::pages(SequenceId sequence) const {
  const Allocation& allocation = sequences_.at(sequence);
  return layout_.lists(allocation.prompt->pages, allocation.prompt->length, allocation.pages,
                       allocation.tokens);
}

int64_t Scheduler::state_slot(SequenceId sequence) const {
  const Allocation& allocation = sequences_.at(sequence);
  return allocation.state_slot > 0 ? allocation.state_slot : allocation.prompt->state_slot;
}

int64_t Scheduler::allocate_slot() {
  if (free_slots_.empty()) return ++slots_used_;
  const int64_t slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

std::vector<int64_t> Scheduler::allocate(int64_t count) {
  std::vector<int64_t> pages(free_.rbegin(), free_.rbegin() + count);
  free_.resize(free_.size() - count);
  return pages;
}

}  // namespace burnish
