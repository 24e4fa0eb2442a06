#pragma once

// Messages between ranks, as files. A rank whose message is missing asks for it, and only then does the
// sender run its stream that far.

#include <filesystem>
#include <optional>

#include "streams.h"

namespace stand_in {

/// Queues work that writes the message.
void send_later(cudaStream_t stream, const std::filesystem::path& file, std::function<std::string()> message);

void send_now(const std::filesystem::path& file, const std::string& message);

/// Whether the message has come. If it has not, this asks for it.
bool has_arrived(const std::filesystem::path& file);

/// Reads and removes a message that has come.
std::string receive(const std::filesystem::path& file);

}  // namespace stand_in
