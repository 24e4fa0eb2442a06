#include "cuda/host/block.h"

#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

namespace burnish::on_host {
namespace {

constexpr int lanes = 32;
constexpr int most_threads = 1024;
constexpr size_t stack_bytes =
    65536 + 320;  // Not a power of two, or all stacks would share their cache sets.

/// Where a thread has stopped.
struct Stop {
  enum Kind { at_end, at_barrier, at_exchange } kind = at_end;
  int site = 0;

  bool operator==(const Stop&) const = default;
};

/// What __builtin_setjmp keeps. Switching with it is many times quicker than with swapcontext or setjmp.
using Context = std::array<void*, 5>;

// The functions that switch are not sanitised, or each jump would clear all that is known about the stack.
[[noreturn, gnu::noinline, gnu::no_sanitize_address]] void jump_to(Context& context) {
  __builtin_longjmp(context.data(), 1);
}

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack;
  Stop stop;
  unsigned exchanges = 0;
};

struct Block {
  std::vector<Fiber> fibers = std::vector<Fiber>(most_threads);
  Context scheduler;
  const std::function<void()>* thread = nullptr;
  unsigned current = 0;
  uint64_t serial = 0;
  /// Double-buffered, since a lane may write again before the others have read. All warps share these.
  std::array<std::array<Offer, lanes>, 2> offers;
};

/// It is global because CUDA's built-ins have no argument to pass it in.
Block& block() {
  static Block running;
  return running;
}

[[gnu::no_sanitize_address]] void pause_at(Stop stop) {
  Fiber& fiber = block().fibers[block().current];
  fiber.stop = stop;
  if (__builtin_setjmp(fiber.context.data()) == 0) jump_to(block().scheduler);
}

void serve_blocks() {
  while (true) {
    (*block().thread)();
    pause_at({});
  }
}

[[gnu::no_sanitize_address]] void start(Fiber& fiber) {
  fiber.stack = std::make_unique_for_overwrite<char[]>(stack_bytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = stack_bytes;
  context.uc_link = nullptr;
  makecontext(&context, serve_blocks, 0);
  setcontext(&context);
}

[[gnu::no_sanitize_address]] void resume(int index) {
  block().current = index;
  if (__builtin_setjmp(block().scheduler.data()) != 0) return;
  Fiber& fiber = block().fibers[block().current];
  if (!fiber.stack) start(fiber);
  jump_to(fiber.context);
}

Stop common_stop(int first, int count) {
  const std::span<const Fiber> fibers(&block().fibers[first], count);
  const Stop stop = fibers.front().stop;
  if (std::all_of(fibers.begin(), fibers.end(), [&](const Fiber& fiber) { return fiber.stop == stop; })) {
    return stop;
  }
  block().fibers = std::vector<Fiber>(most_threads);
  throw std::logic_error("A kernel's threads diverged at a barrier or a shuffle.");
}

int in_turn(int index, int count) {
  return block().serial % 2 == 0 ? index : count - 1 - index;
}

void run_warp(int warp) {
  do {
    for (int lane = 0; lane < lanes; ++lane) resume(warp * lanes + in_turn(lane, lanes));
  } while (common_stop(warp * lanes, lanes).kind == Stop::at_exchange);
}

}  // namespace

void run_block(int threads, const std::function<void()>& thread) {
  block().thread = &thread;
  ++block().serial;
  const int warps = threads / lanes;
  do {
    for (int warp = 0; warp < warps; ++warp) run_warp(in_turn(warp, warps));
  } while (common_stop(0, threads).kind == Stop::at_barrier);
}

unsigned thread_index() {
  return block().current;
}

uint64_t block_serial() {
  return block().serial;
}

void wait_for_block(int site) {
  pause_at({Stop::at_barrier, site});
}

const std::array<Offer, lanes>& exchange_in_warp(int site, const Offer& offer) {
  auto& offers = block().offers[block().fibers[thread_index()].exchanges++ % 2];
  offers[thread_index() % lanes] = offer;
  pause_at({Stop::at_exchange, site});
  return offers;
}

}  // namespace burnish::on_host
