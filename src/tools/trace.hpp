// Request traces. They hold lengths and prefix identities but no text, so token ids are made up
// from those.
#pragma once

#include <cstdint>
#include <vector>

namespace latentia::detail {

struct TraceRequest {
  std::int64_t line = 0;  // In the file, from 1. It also tells requests apart.
  int input_length = 0;
  int output_length = 0;
  std::vector<std::uint64_t> hash_ids;  // One for each block of the prompt, as far as they go.

  // The last output token is never fed back.
  [[nodiscard]] std::int64_t cached_length() const {
    return std::int64_t{input_length} + (output_length > 0 ? output_length - 1 : 0);
  }
};

struct Trace {
  std::vector<TraceRequest> requests;  // In order of arrival.
  int block_size = 512;                // Tokens under one hash id.
};

// Conversations that share a system prompt and come back with longer histories.
Trace built_in_trace(std::int64_t requests);

// Equal in two requests where they have the same hash id at the same position, and else unrelated.
std::int32_t token_id(const TraceRequest& request, int block_size, int position, int vocabulary);

// Combines two values into one whose bits all depend on both (SplitMix64's finaliser).
constexpr std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  const auto scramble = [](std::uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  };
  return scramble(scramble(state + 0x9e3779b97f4a7c15) + value);
}

}  // namespace latentia::detail
