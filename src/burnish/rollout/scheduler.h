#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "burnish/rollout/page_layout.h"

namespace burnish {

using SequenceId = int64_t;

/// Decides which sequences are prefilled and decoded, and which pages of the KV cache they hold. It touches
/// no device.
///
/// The samples of a prompt share its pages, and each gets pages of its own as it grows. Sequences start while
/// there are pages for what all are expected to need, by the lengths of those that have finished. If pages
/// run out even so, the newest sequence is preempted: it gives its pages up, and is prefilled again later.
/// Between its turns a sequence is paused. It keeps its pages and its place among the running ones, but is
/// the first to give them up.
///
/// Page 0 is never allocated, because rows that pad a batch write to it.
///
/// For recurrent layers, a prefilled prompt and each running sequence also have a slot for their state. The
/// slots go from 1 to `max_running + 1`.
class Scheduler {
 public:
  Scheduler(int64_t page_count, int64_t max_running, PageLayout layout = PageLayout());

  /// The fewest pages with which `samples` sequences of each prompt never wait for a page, and
  /// any one of them can be extended.
  static int64_t pages_needed(std::span<const int64_t> prompt_lengths, int64_t samples, int64_t max_running,
                              int64_t completion_tokens, const PageLayout& layout = PageLayout());

  /// Queues sequences that share a prompt, and that each store at most `completion_tokens` beyond it. Throws
  /// if the cache cannot hold the prompt with one completion.
  void add(int64_t prompt_length, int64_t completion_tokens, std::vector<SequenceId> sequences);

  /// Queues a sequence again, with all its tokens as its prompt. Splitting them there may take a page more
  /// than the cache has, and it is then preempted once more.
  void requeue(SequenceId sequence, int64_t length, int64_t completion_tokens) {
    queued_.push_back(make_prompt(length, completion_tokens, {sequence}));
  }

  /// Allocates pages for as many queued prompts as can start soon, and returns the sequences of each.
  std::vector<std::vector<SequenceId>> schedule_prefills();

  /// The slots whose states must be copied before the next decode step, and where to.
  struct StateCopies {
    std::vector<int64_t> from;
    std::vector<int64_t> to;
  };

  /// Moves prefilled sequences to `running` while there is room. The last of a prompt's takes over its slot.
  StateCopies schedule_decodes();

  /// Gives the running sequences pages for `tokens` more, at most a page of them. Returns those that it
  /// preempted, each of which is now a queued prompt of all its tokens.
  std::vector<SequenceId> append_slots(int64_t tokens);

  /// Stops decoding a sequence whose first `tokens` are stored, and keeps those. If it has not begun to run,
  /// or if decoding past them has overwritten some and it cannot rewind, it is finished instead.
  void pause(SequenceId sequence, int64_t tokens, bool can_rewind);

  /// Lets a paused sequence run again, with pages for `tokens` more. If there are too few, it removes the
  /// sequence and returns false.
  bool resume(SequenceId sequence, int64_t tokens);

  /// Removes a sequence in any state, and frees its pages.
  void finish(SequenceId sequence);

  bool contains(SequenceId sequence) const { return sequences_.contains(sequence); }
  bool is_paused(SequenceId sequence) const { return std::ranges::count(paused_, sequence) > 0; }

  /// Whether it has no sequences other than paused ones.
  bool empty() const { return sequences_.size() == paused_.size(); }

  /// In the order in which they were added, so the samples of a prompt are adjacent.
  const std::vector<SequenceId>& running() const { return running_; }

  /// The pages of the sequence's prompt and then, if it is running, its own.
  PageLists pages(SequenceId sequence) const;

  /// The slot of the sequence's state or, until it is running, of its prompt's.
  int64_t state_slot(SequenceId sequence) const;

  /// The longest list of pages that any sequence added so far can have.
  int64_t table_width() const { return table_width_; }

 private:
  struct Prompt {
    int64_t length = 0;
    int64_t completion_tokens = 0;      ///< The most that each of its sequences stores.
    std::vector<SequenceId> sequences;  ///< Those that are not finished.
    std::vector<int64_t> pages;
    int64_t waiting = 0;  ///< Its sequences that are prefilled but not running.
    int64_t state_slot = 0;
  };

  struct Allocation {
    std::shared_ptr<Prompt> prompt;
    std::vector<int64_t> pages;
    int64_t tokens = 0;  ///< In its own pages.
    int64_t state_slot = 0;
  };

  std::shared_ptr<Prompt> make_prompt(int64_t length, int64_t completion_tokens,
                                      std::vector<SequenceId> sequences);
  int64_t pages_for(int64_t tokens) const { return layout_.pages_for(tokens); }
  int64_t expected_pages(const Prompt& prompt, int64_t stored_tokens = 0) const;
  std::vector<SequenceId> started() const;
  int64_t started_count() const { return std::ssize(running_) + std::ssize(paused_); }
  bool grow(Allocation& allocation, int64_t tokens);
  int64_t spare_pages() const;
  bool leaves_room_to_finish(const Prompt& prompt) const;
  void remove(SequenceId sequence);
  int64_t allocate_slot();
  std::vector<int64_t> allocate(int64_t count);
  void deallocate(const std::vector<int64_t>& pages) {
    free_.insert(free_.end(), pages.rbegin(), pages.rend());
  }

  PageLayout layout_;
  int64_t page_count_;
  int64_t max_running_;
  int64_t table_width_ = 0;
  int64_t decoded_tokens_ = 0;
  int64_t finished_sequences_ = 0;
  int64_t slots_used_ = 0;
  std::vector<int64_t> free_slots_;
  std::vector<int64_t> free_;
  std::map<SequenceId, Allocation> sequences_;
  std::deque<std::shared_ptr<Prompt>> queued_;
  std::deque<SequenceId> prefilled_;
  std::vector<SequenceId> running_;
  std::vector<SequenceId> paused_;
};

}  // namespace burnish
