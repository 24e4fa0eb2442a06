#include "burnish/program/sequence.h"

#include <numeric>

#include "burnish/core/error.h"
#include "burnish/core/random.h"

namespace burnish {

uint64_t Sequence::fingerprint() const {
  RandomKey key = tokens.size();
  for (const Token token : tokens) key = derive_key(key, token);
  for (const int32_t position : outputs) key = derive_key(key, position);
  return key;
}

Sequence continued(const Tokens& prompt, const Tokens& completion) {
  Sequence sequence{.tokens = prompt, .outputs = std::vector<int32_t>(completion.size())};
  sequence.tokens.insert(sequence.tokens.end(), completion.begin(), completion.end());
  std::iota(sequence.outputs.begin(), sequence.outputs.end(), prompt.size() - 1);
  return sequence;
}

Sequence classified(Tokens tokens, std::optional<int64_t> pad_token) {
  require(!tokens.empty(), "A classifier cannot score a text that has no tokens.");
  auto last = static_cast<int32_t>(tokens.size() - 1);
  while (last > 0 && tokens[last] == pad_token) --last;
  return {.tokens = std::move(tokens), .outputs = {last}};
}

Ragged outputs_by_sequence(std::span<const Sequence> sequences, at::Device device) {
  std::vector<int64_t> lengths(sequences.size());
  for (size_t index = 0; index < sequences.size(); ++index)
    lengths[index] = std::ssize(sequences[index].outputs);
  return Ragged(lengths, device);
}

}  // namespace burnish
