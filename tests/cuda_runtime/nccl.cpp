// NCCL between processes. No operation ends before all of its ranks have started it, not even a send, and
// ranks that disagree on an operation or its size end the process.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <sstream>
#include <vector>

#include "mailbox.h"

namespace stand_in {
namespace {

enum Result { nccl_success = 0, invalid_argument = 4 };

// Of ncclDataType_t and ncclRedOp_t.
constexpr std::array<size_t, 10> type_bytes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr int float32_type = 7;
constexpr int sum_operation = 0;
constexpr int no_color = -1;  // NCCL_SPLIT_NOCOLOR

struct UniqueId {
  char folder[128];
};

struct Communicator {
  std::filesystem::path folder;
  int size;
  int rank;
  int64_t collectives = 0;
  int64_t splits = 0;
  std::vector<int64_t> sends = std::vector<int64_t>(size);
  std::vector<int64_t> receives = std::vector<int64_t>(size);

  std::filesystem::path file(const std::string& operation, int from, int to) const {
    return folder / (operation + "-" + std::to_string(from) + "-" + std::to_string(to));
  }
};

/// One operation: this rank sends `sent` to each of `peers`, and `finish` is given what they sent.
struct Exchange {
  std::string id;           ///< The same on all of its ranks.
  std::string description;  ///< They must agree on this.
  std::vector<int> peers;
  std::string_view sent;
  std::function<void(const std::vector<std::string>&)> finish;
};

thread_local int group_depth = 0;
thread_local std::vector<std::function<void()>> after_group;

bool try_to_finish(const Exchange& exchange, const std::vector<std::filesystem::path>& files) {
  if (std::count_if(files.begin(), files.end(), has_arrived) < std::ssize(files)) return false;
  std::vector<std::string> payloads;
  for (const std::filesystem::path& file : files) {
    const std::string message = receive(file);
    const std::string description = message.substr(0, message.find('\n'));
    if (description != exchange.description) {
      reject(cudaSuccess, "NCCL's " + exchange.description + ", since a peer started " + description);
      std::_Exit(EXIT_FAILURE);
    }
    payloads.push_back(message.substr(description.size() + 1));
  }
  if (settings().has_values && exchange.finish) exchange.finish(payloads);
  return true;
}

/// `own` and `theirs` tell the two directions apart where a rank may be its own peer.
Result start(const Communicator& comm, cudaStream_t stream, const Exchange& exchange,
             const std::string& own = "", const std::string& theirs = "") {
  enqueue(stream, "NCCL", nullptr);
  std::vector<std::filesystem::path> files;
  for (const int peer : exchange.peers) {
    send_later(stream, comm.file(exchange.id + own, comm.rank, peer), [exchange] {
      return exchange.description + "\n" + std::string(settings().has_values ? exchange.sent : "");
    });
    files.push_back(comm.file(exchange.id + theirs, peer, comm.rank));
  }
  // A group's operations all start before any of them is waited for.
  const auto wait = [=] { enqueue(stream, nullptr, [=] { return try_to_finish(exchange, files); }); };
  group_depth > 0 ? after_group.push_back(wait) : wait();
  return nccl_success;
}

Result collective(Communicator& comm, cudaStream_t stream, const std::string& name, std::string_view sent,
                  decltype(Exchange::finish) finish) {
  std::vector<int> everyone(comm.size);
  std::iota(everyone.begin(), everyone.end(), 0);
  return start(comm, stream,
               {"collective" + std::to_string(comm.collectives++),
                name + " of " + std::to_string(sent.size()) + " bytes", everyone, sent, std::move(finish)});
}

/// Sums `size` of each rank's `total` floats, from `first`.
Result reduce(Communicator& comm, cudaStream_t stream, const std::string& name, const char* input,
              size_t total, float* output, size_t first, size_t size) {
  return collective(comm, stream, name, {input, total * sizeof(float)}, [=](const auto& payloads) {
    std::fill_n(output, size, 0);
    for (const std::string& payload : payloads) {
      const float* terms = reinterpret_cast<const float*>(payload.data()) + first;
      std::transform(output, output + size, terms, output, std::plus());
    }
  });
}

/// Blocks the host until all ranks have called it, and returns each one's message.
std::vector<std::string> gather_on_host(const Communicator& comm, const std::string& operation,
                                        const std::string& message) {
  for (int peer = 0; peer < comm.size; ++peer) send_now(comm.file(operation, comm.rank, peer), message);
  std::vector<std::string> messages;
  for (int peer = 0; peer < comm.size; ++peer) {
    const std::filesystem::path file = comm.file(operation, peer, comm.rank);
    wait_until([&] { return has_arrived(file); });
    messages.push_back(receive(file));
  }
  return messages;
}

bool can_reduce(int type, int operation) {
  if (type == float32_type && operation == sum_operation) return true;
  reject(cudaSuccess, "an NCCL reduction other than a sum of float32, which it cannot compute");
  return false;
}

}  // namespace

extern "C" {

Result ncclGetUniqueId(UniqueId* id) {
  const std::string pattern = std::filesystem::temp_directory_path() / "nccl-XXXXXX";
  *id = {};
  pattern.copy(id->folder, sizeof(id->folder) - 1);
  return mkdtemp(id->folder) ? nccl_success : invalid_argument;
}

/// Like the real one, it blocks until all ranks have called it.
Result ncclCommInitRankConfig(Communicator** comm, int size, UniqueId id, int rank) {
  *comm = new Communicator{id.folder, size, rank};
  gather_on_host(**comm, "init", "");
  return nccl_success;
}

/// All of the parent's ranks must call it. Those of one color form a communicator, in the order of their
/// keys.
Result ncclCommSplit(Communicator* parent, int color, int key, Communicator** comm) {
  const std::string name = "split" + std::to_string(parent->splits++);
  const auto messages = gather_on_host(*parent, name, std::to_string(color) + " " + std::to_string(key));
  *comm = nullptr;
  if (color == no_color) return nccl_success;
  int size = 0;
  int rank = 0;
  for (int peer = 0; peer < parent->size; ++peer) {
    int its_color = 0;
    int its_key = 0;
    std::istringstream(messages[peer]) >> its_color >> its_key;
    if (its_color != color) continue;
    ++size;
    if (std::pair(its_key, peer) < std::pair(key, parent->rank)) ++rank;
  }
  *comm = new Communicator{parent->folder / (name + "-color" + std::to_string(color)), size, rank};
  create_directory((*comm)->folder);
  return nccl_success;
}

Result ncclCommGetAsyncError(Communicator* /*comm*/, Result* error) {
  return *error = nccl_success;
}

Result ncclCommCount(const Communicator* comm, int* size) {
  *size = comm->size;
  return nccl_success;
}

Result ncclCommUserRank(const Communicator* comm, int* rank) {
  *rank = comm->rank;
  return nccl_success;
}

Result ncclCommAbort() {
  return nccl_success;
}

/// torch registers the memory of CUDA graphs with every communicator.
Result ncclCommRegister(Communicator* /*comm*/, void* /*buffer*/, size_t /*bytes*/, void** handle) {
  *handle = new_handle();
  return nccl_success;
}

Result ncclCommDeregister() {
  return nccl_success;
}

Result ncclCommFinalize() {
  return nccl_success;
}

Result ncclCommDestroy() {
  return nccl_success;
}

Result ncclGroupStart() {
  ++group_depth;
  return nccl_success;
}

Result ncclGroupEnd() {
  if (--group_depth > 0) return nccl_success;
  for (const auto& wait : after_group) wait();
  after_group.clear();
  return nccl_success;
}

Result ncclAllReduce(const char* input, float* output, size_t size, int type, int operation,
                     Communicator* comm, cudaStream_t stream) {
  if (!can_reduce(type, operation)) return invalid_argument;
  return reduce(*comm, stream, "all-reduce", input, size, output, 0, size);
}

Result ncclReduceScatter(const char* input, float* output, size_t size, int type, int operation,
                         Communicator* comm, cudaStream_t stream) {
  if (!can_reduce(type, operation)) return invalid_argument;
  return reduce(*comm, stream, "reduce-scatter", input, size * comm->size, output, size * comm->rank, size);
}

Result ncclAllGather(const char* input, char* output, size_t size, int type, Communicator* comm,
                     cudaStream_t stream) {
  const size_t bytes = size * type_bytes.at(type);
  return collective(*comm, stream, "all-gather", {input, bytes}, [=](const auto& payloads) {
    for (size_t rank = 0; rank < payloads.size(); ++rank) payloads[rank].copy(output + rank * bytes, bytes);
  });
}

Result ncclAlltoAll(const char* input, char* output, size_t size, int type, Communicator* comm,
                    cudaStream_t stream) {
  const size_t bytes = size * type_bytes.at(type);
  return collective(*comm, stream, "all-to-all", {input, bytes * comm->size}, [=](const auto& payloads) {
    for (size_t rank = 0; rank < payloads.size(); ++rank)
      payloads[rank].copy(output + rank * bytes, bytes, comm->rank * bytes);
  });
}

Result ncclBroadcast(const char* input, char* output, size_t size, int type, int root, Communicator* comm,
                     cudaStream_t stream) {
  const size_t bytes = size * type_bytes.at(type);
  return collective(*comm, stream, "broadcast from rank " + std::to_string(root),
                    {comm->rank == root ? input : output, bytes},
                    [=](const auto& payloads) { payloads[root].copy(output, bytes); });
}

Result ncclBcast(char* buffer, size_t size, int type, int root, Communicator* comm, cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, size, type, root, comm, stream);
}

Result ncclSend(const char* input, size_t size, int type, int peer, Communicator* comm, cudaStream_t stream) {
  const size_t bytes = size * type_bytes.at(type);
  return start(*comm, stream,
               {std::to_string(comm->sends[peer]++),
                "message of " + std::to_string(bytes) + " bytes",
                {peer},
                {input, bytes}},
               "send", "receive");
}

Result ncclRecv(char* output, size_t size, int type, int peer, Communicator* comm, cudaStream_t stream) {
  const size_t bytes = size * type_bytes.at(type);
  return start(*comm, stream,
               {std::to_string(comm->receives[peer]++),
                "message of " + std::to_string(bytes) + " bytes",
                {peer},
                {},
                [=](const auto& payloads) { payloads.front().copy(output, bytes); }},
               "receive", "send");
}

}  // extern "C"
}  // namespace stand_in
