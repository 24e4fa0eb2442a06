#include "environment.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/functional.h>

#include <future>

#include "burnish/ops/threads.h"
#include "dataset.h"

namespace burnish {

namespace py = pybind11;

PythonEnvironment::PythonEnvironment(py::handle object, at::Device device)
    : object_(object), device_(device) {
  const py::gil_scoped_acquire with_gil;
  is_multi_turn_ = object.attr("is_multi_turn").cast<bool>();
}

std::vector<Tokens> PythonEnvironment::reset(const std::vector<int64_t>& rows, Range own) {
  const auto candidates = call_python<Tokens>(object_, "stop_candidates");
  stop_candidates_ = {candidates.begin(), candidates.end()};
  return call_python<std::vector<Tokens>>(object_, "reset", rows, own.first, own.end);
}

void PythonEnvironment::step(const Turn& turn, const std::shared_ptr<ObservationQueue>& replies) {
  const std::function<void(std::optional<Tokens>)> reply =
      [replies, index = turn.index](std::optional<Tokens> tokens) {
        replies->push({index, std::move(tokens)});
      };
  call_python<void>(object_, "step", turn.index, Tokens(turn.tokens.begin(), turn.tokens.end()),
                    turn.episode.stopped, turn.room, reply);
}

bool PythonEnvironment::ends_turn(std::span<const Token> tokens) {
  return stop_candidates_.contains(tokens.back()) &&
         call_python<bool>(object_, "ends_turn", Tokens(tokens.begin(), tokens.end()));
}

/// Users' tools and graders may need signals, which only the main thread has. So generation moves to another.
void PythonEnvironment::run(const std::function<void()>& generation, ObservationQueue& replies) {
  ops::release_worker_threads();
  std::future<void> done = std::async(std::launch::async, [&, state = at::ThreadLocalState()] {
    const auto stop = c10::make_scope_exit([&] { call_python<void>(object_, "stop_serving"); });
    const at::ThreadLocalStateGuard same_state(state);
    const c10::DeviceGuard same_device(device_);
    at::init_num_threads();
    generation();
  });
  try {
    call_python<void>(object_, "serve");
  } catch (const std::exception&) {
    replies.cancel();
    done.wait();
    throw;
  }
  done.get();
}

std::vector<Episode> PythonEnvironment::rollouts(const std::vector<int64_t>& rows) {
  using Given = std::tuple<Tokens, Tokens, std::vector<bool>, bool>;
  std::vector<Episode> episodes;
  for (const auto& [prompt, completion, is_sampled, stopped] :
       call_python<std::vector<Given>>(object_, "rollouts", rows)) {
    Episode& episode = episodes.emplace_back(Episode{
        .tokens = prompt, .prompt_length = std::ssize(prompt), .is_sampled = is_sampled, .stopped = stopped});
    episode.tokens.insert(episode.tokens.end(), completion.begin(), completion.end());
  }
  return episodes;
}

}  // namespace burnish
