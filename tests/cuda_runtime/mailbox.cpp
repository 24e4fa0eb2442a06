#include "mailbox.h"

#include <chrono>
#include <fstream>
#include <map>
#include <sstream>
#include <thread>

namespace stand_in {
namespace {

using Unsent = std::map<std::filesystem::path, Position>;

std::filesystem::path request_for(std::filesystem::path file) {
  return file += ".wanted";
}

/// A real device goes on while its host is busy or waits for Gloo, so this runs in a thread of its own.
void serve_requests() {
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    auto lock = lock_state();
    const Unsent unsent = process_wide<Unsent>();
    lock.unlock();
    std::error_code ignored;
    for (const auto& [file, position] : unsent) {
      if (exists(request_for(file), ignored)) try_to_reach(position);
    }
  }
}

}  // namespace

void send_later(cudaStream_t stream, const std::filesystem::path& file,
                std::function<std::string()> message) {
  static std::once_flag has_server;
  std::call_once(has_server, [] { std::thread(serve_requests).detach(); });
  const auto lock = lock_state();
  enqueue(stream, nullptr, [file, message = std::move(message)] {
    send_now(file, message());
    const auto lock = lock_state();
    process_wide<Unsent>().erase(file);
    return true;
  });
  process_wide<Unsent>()[file] = end_of(stream);
}

void send_now(const std::filesystem::path& file, const std::string& message) {
  const std::filesystem::path partial = file.string() + ".partial";
  std::ofstream(partial, std::ios::binary) << message;
  rename(partial, file);
}

bool has_arrived(const std::filesystem::path& file) {
  if (exists(file)) return true;
  const std::ofstream request(request_for(file));
  return false;
}

std::string receive(const std::filesystem::path& file) {
  std::ostringstream message;
  message << std::ifstream(file, std::ios::binary).rdbuf();
  remove(file);
  remove(request_for(file));
  return message.str();
}

}  // namespace stand_in
