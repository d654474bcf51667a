// Cuts a step into tasks for the threads, and merges their results.
//
// A task is a tile of query rows and a range of its keys. Both depend only on the request, and the
// ranges are merged in order, so the result's bits depend on neither the batch nor the threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>

#include "backends/cpu/instruction_set.hpp"
#include "backends/interface/kernel.hpp"

namespace latentia::detail::cpu {

// Where a step's keys lie.
class KeySource {
 public:
  virtual ~KeySource() = default;
  // The request's keys. If its metadata is bad, records a fault and returns 0.
  [[nodiscard]] virtual int count(int request) const = 0;
  // Fills `block.rows` from `block.first` to `block.end`, and lowers `block.count` if it skips any.
  virtual void locate(int request, int head, KeyBlock& block) const = 0;
};

struct Step {
  TensorView q_content;  // [T, H, content]
  TensorView q_rope;     // [T, H, rope]
  TensorView q_indptr;   // [B + 1]; without data, each token is a request.
  TensorView out;        // [T, H, value]
  TensorView lse;        // [T, H]
  bool causal;
  const KeySource& keys;
  TensorView tree_mask{};
  float key_scale = 1;
  float empty_lse = -std::numeric_limits<float>::infinity();
  TensorView sinks{};       // [H], or without data
  TensorView max_logits{};  // [T, H], or without data
};

class Scheduler {
 public:
  static std::size_t scratch_bytes(const HeadShape& shape, const DeviceInfo& device);

  Scheduler(const InstructionSet& instructions, const HeadShape& shape,
            const KernelContext& context);

  void run(const Step& step);

 private:
  // A request's rows run over its tokens and, where heads share their keys, over the heads too.
  struct Request {
    int index = -1;
    int first_token = 0;
    int tokens = 0;
    int keys = 0;
    std::int64_t tiles = 0;
    std::optional<int> first_tree_key;
  };

  struct Task {
    Request request;
    int first_head;
    std::int64_t first_row;
    int rows;
    int first_key, end_key;
    int parts;       // Of its tile.
    float* partial;  // In the pool; null if the tile is not cut.
  };

  // What the threads work on between two barriers. The cursor carries over to the next wave.
  struct Wave {
    Request request;
    std::int64_t next_tile = 0;
    int covered_tokens = 0;
    int task_count = 0;
    int cut_count = 0;
    bool is_last = false;
  };

  struct Layout;

  bool next_request(const Step& step, Wave& wave) const;
  void fill(const Step& step, Wave& wave) const;
  [[nodiscard]] Task cut_tile(const Step& step, const Request& request, std::int64_t tile) const;
  [[nodiscard]] int visible_keys(const Step& step, const Request& request, std::int64_t row) const;
  [[nodiscard]] std::byte* row_of(const TensorView& tensor, const Task& task, int row) const;
  void attend(const Step& step, const Task& task, float* memory) const;
  void finish_row(const Step& step, const Task& task, float* partials, int row) const;

  const InstructionSet& instructions_;
  HeadShape shape_;
  int heads_;
  int rows_per_token_;
  int forced_parts_;
  int max_threads_;
  FaultWord* fault_;
  std::span<Task> tasks_;
  std::span<int> cut_tiles_;  // The first task of each tile that has several.
  std::span<float> pool_;
  float* thread_memory_;
};

}  // namespace latentia::detail::cpu
