#include "tools/trace.hpp"

#include <algorithm>
#include <array>
#include <string>

#include "latentia/error.hpp"

namespace latentia::detail {

Trace built_in_trace(std::int64_t requests) {
  constexpr std::int64_t kMostRequests = 1'000'000;
  if (requests < 1 || requests > kMostRequests) {
    throw Error("requests is " + std::to_string(requests) +
                "; the built-in workload has from 1 to " + std::to_string(kMostRequests));
  }
  constexpr int kSystemPromptBlocks = 2;
  constexpr int kLongestHistory = 1536;
  struct Conversation {
    std::uint64_t identity = 0;
    int length = kLongestHistory;
  };
  std::array<Conversation, 8> conversations;

  Trace trace{.block_size = 128};
  for (std::int64_t line = 1; line <= requests; ++line) {
    const auto draw = [line](int which, int bound) {
      return static_cast<int>(mix(line, which) % bound);
    };
    Conversation& conversation = conversations.at(draw(0, conversations.size()));
    if (conversation.length >= kLongestHistory) {
      conversation = {static_cast<std::uint64_t>(line), kSystemPromptBlocks * trace.block_size};
    }
    TraceRequest request{.line = line,
                         .input_length = conversation.length + 16 + draw(1, 600),
                         .output_length = 8 + draw(2, 56)};
    for (int block = 0; block < request.input_length / trace.block_size; ++block) {
      request.hash_ids.push_back(
          mix(block < kSystemPromptBlocks ? 0 : conversation.identity, block));
    }
    conversation.length = request.input_length + request.output_length;
    trace.requests.push_back(std::move(request));
  }
  return trace;
}

std::int32_t token_id(const TraceRequest& request, int block_size, int position, int vocabulary) {
  const int block = position / block_size;
  const bool named = position < request.input_length && block < std::ssize(request.hash_ids);
  const std::uint64_t source = named ? mix(0, request.hash_ids[block]) : mix(1, request.line);
  return static_cast<std::int32_t>(mix(source, position) % vocabulary);
}

}  // namespace latentia::detail
