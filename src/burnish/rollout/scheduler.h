#pragma once

#include <cstdint>
#include <deque>
#include <vector>

namespace burnish {

/// Decides which sequences decode, and which pages of the cache they hold. It touches no device.
///
/// Sequence `s` is sample `s % group` of prompt `s / group`. A group shares its prompt's pages. A sequence
/// takes pages for its longest completion when it starts, so none is ever stopped for want of room. Page 0 is
/// never given out: rows that pad a batch write there.
class Scheduler {
 public:
  struct Demand {
    std::vector<int64_t> prompt_lengths;
    int64_t group = 1;
    int64_t own_tokens = 0;  ///< The most that a sequence stores beyond its prompt.
  };

  /// `most_pages` must allow the longest prompt with one completion.
  Scheduler(Demand demand, int64_t most_live, int64_t most_pages);

  /// The size of the cache: `most_pages`, or fewer if they are enough.
  int64_t page_count() const { return page_count_; }

  /// The most pages that `pages` lists for any sequence.
  int64_t table_width() const { return longest_prompt_pages_ + own_pages_; }

  /// Gives pages to the next prompts, as many as can start soon. Their samples then wait.
  std::vector<int64_t> admit_prompts();

  /// Makes waiting sequences live while there is room.
  void start_waiting();

  /// Ends a sequence, live or waiting, and frees its pages.
  void finish(int64_t sequence);

  bool done() const { return next_prompt_ == std::ssize(prompts_) && waiting_.empty() && live_.empty(); }

  /// Ascending, so the samples of a prompt are adjacent.
  const std::vector<int64_t>& live() const { return live_; }

  const std::vector<int64_t>& prompt_pages(int64_t prompt) const { return prompts_[prompt].pages; }

  /// Its prompt's, then its own.
  std::vector<int64_t> pages(int64_t sequence) const;

 private:
  struct Prompt {
    std::vector<int64_t> pages;
    int64_t unfinished = 0;
  };

  std::vector<int64_t> take_pages(int64_t count);
  void free_pages(std::vector<int64_t>& pages);

  Demand demand_;
  int64_t most_live_;
  int64_t own_pages_;
  int64_t longest_prompt_pages_ = 0;
  int64_t page_count_ = 0;
  std::vector<int64_t> free_;
  std::vector<Prompt> prompts_;
  std::vector<std::vector<int64_t>> own_;
  int64_t next_prompt_ = 0;
  std::deque<int64_t> waiting_;
  std::vector<int64_t> live_;
};

}  // namespace burnish
