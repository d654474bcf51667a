// Where each token of a step belongs: its request, its position and its cache slot. This arithmetic
// runs on the host and on the device, and no entry of the metadata is trusted to index with.
#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/interface/kernel.hpp"
#include "base/fault.hpp"
#include "base/request_rows.hpp"
#include "latentia/key_share.hpp"

namespace latentia::detail {

constexpr int kNoRequest = -1;
constexpr int kNoSlot = -1;

// The slot of a request's key, given that request's pages. A negative page gives a negative slot.
constexpr std::int64_t slot_of(const std::int32_t* pages, int page_size, int key) {
  return std::int64_t{pages[key / page_size]} * page_size + key % page_size;
}

struct StepTokens {
  const std::int32_t* q_indptr = nullptr;  // [requests + 1]
  const std::int32_t* kv_lens = nullptr;   // [requests], with the new tokens
  int requests = 0;
  int tokens = 0;

  [[nodiscard]] constexpr RequestRows rows(int request) const {
    return RequestRows::read(q_indptr, request, requests);
  }

  // Only a good request has tokens here: the rest of a bad one's rows could have any position.
  // `is_sound` says that every request's range lies within the tokens, so that q_indptr is sorted.
  [[nodiscard]] constexpr int request_of(int token, bool is_sound) const {
    int first = 0;
    for (int last = is_sound ? requests : 0; first < last;) {
      const int middle = first + (last - first) / 2;
      if (q_indptr[middle + 1] > token) {
        last = middle;
      } else {
        first = middle + 1;
      }
    }
    int claimed = 0;
    for (int request = first; request < requests; ++request) {
      const RequestRows range = rows(request);
      if (range.claim(tokens) > token) {
        return range.begin <= token && range.is_good(tokens, claimed) ? request : kNoRequest;
      }
      claimed = std::max(claimed, range.claim(tokens));
    }
    return kNoRequest;
  }

  // The token's place among its request's keys. It is negative if the request has too few.
  [[nodiscard]] constexpr int key_of(int token, int request) const {
    return std::max(kv_lens[request], 0) - (q_indptr[request + 1] - token);
  }
};

struct TokenPlace {
  int request = kNoRequest;
  int position = 0;
  std::int64_t slot = kNoSlot;
  FaultWord fault = 0;
};

// Kernels take it by value.
struct LocateArgs {
  StepTokens step;
  const std::int32_t* block_table = nullptr;
  std::int64_t table_stride = 0;
  int page_size = 1;
  int most_keys = 0;                         // What a row of the table and max_context allow.
  const std::uint64_t* tree_mask = nullptr;  // [tokens], or null
  KeyShare share;

  std::int32_t* requests = nullptr;   // [tokens], or null
  std::int32_t* positions = nullptr;  // [tokens]
  std::int64_t* slots = nullptr;      // [tokens]

  [[nodiscard]] constexpr FaultWord range_fault(int request) const {
    const RequestRows range = step.rows(request);
    if (range.lies_within(step.tokens)) return 0;
    return Fault{FaultKind::q_indptr, request, range.end}.pack();
  }

  // Writes one token's results, and returns its fault, if it has one.
  [[nodiscard]] constexpr FaultWord locate(int token, bool is_sound) const {
    const TokenPlace place = place_of(token, step.request_of(token, is_sound));
    if (requests != nullptr) requests[token] = place.request;
    positions[token] = place.position;
    slots[token] = place.slot;
    return place.fault;
  }

 private:
  [[nodiscard]] constexpr TokenPlace place_of(int token, int request) const {
    if (request == kNoRequest) return {};
    const int length = step.kv_lens[request];
    if (length < 0 || share.keys_held(length) > most_keys) {
      return {.fault = Fault{FaultKind::kv_len, request, length}.pack()};
    }
    const int key = step.key_of(token, request);
    if (key < 0) return {};

    TokenPlace place{.request = request, .position = key - hidden_tokens(token, request)};
    if (!share.holds(key)) return place;
    const std::int32_t* pages = block_table + request * table_stride;
    const int own_key = share.keys_held(key);
    if (const int page = pages[own_key / page_size]; page < 0) {
      place.fault = Fault{FaultKind::page, request, page}.pack();
    } else {
      place.slot = slot_of(pages, page_size, own_key);
    }
    return place;
  }

  // How many of the request's earlier new tokens lie on other branches of its tree.
  [[nodiscard]] constexpr int hidden_tokens(int token, int request) const {
    if (tree_mask == nullptr) return 0;
    const RequestRows range = step.rows(request);
    if (range.size() > kMaxTreeTokens) return 0;
    int count = 0;
    const std::uint64_t earlier = (std::uint64_t{1} << (token - range.begin)) - 1;
    for (std::uint64_t bits = earlier & ~tree_mask[token]; bits != 0; bits &= bits - 1) ++count;
    return count;
  }
};

}  // namespace latentia::detail
