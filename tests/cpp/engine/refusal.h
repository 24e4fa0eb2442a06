#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "burnish/core/error.h"

namespace burnish {

/// Whether `attempt` throws the user's kind of error, with all of `words` in its message.
inline testing::AssertionResult refuses(const std::function<void()>& attempt,
                                        std::initializer_list<std::string_view> words) {
  try {
    attempt();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const auto is_said = [&](std::string_view word) { return message.find(word) != message.npos; };
    return testing::AssertionResult(std::all_of(words.begin(), words.end(), is_said)) << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace burnish
