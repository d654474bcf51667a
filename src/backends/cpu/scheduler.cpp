#include "backends/cpu/scheduler.hpp"

#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "backends/cpu/access.hpp"

namespace latentia::detail::cpu {
namespace {

constexpr int kPartKeys = 512;  // Fewer would not pay for packing the queries and merging.
constexpr int kMaxParts = 64;
constexpr int kWaveTasks = 2048;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// A tile's queries and outputs should fit in a core's L2 cache together with a block of keys.
int tile_rows(const HeadShape& shape) {
  const bool is_wide = shape.key_dim() + shape.value_dim > 512;
  return is_wide && !shape.in_pairs ? kMaxTileRows / 2 : kMaxTileRows;
}

std::ptrdiff_t partial_floats(const HeadShape& shape, int rows) {
  return round_up(rows, kMaxLanes) * (2 + shape.value_stride());
}

Partial partial_at(float* memory, int rows) {
  const std::ptrdiff_t padded = round_up(rows, kMaxLanes);
  return {.maximum = memory, .sum = memory + padded, .out = memory + 2 * padded};
}

// Offsets into one thread's memory, in floats. Its own partial result comes first.
struct ThreadLayout {
  explicit ThreadLayout(const HeadShape& shape)
      : queries(partial_floats(shape, tile_rows(shape))),
        keys(queries + tile_rows(shape) * shape.key_stride()),
        values(keys + kMaxBlockKeys * shape.key_stride()),
        scores(values + kMaxBlockKeys * shape.value_stride()),
        weights(scores + kMaxBlockKeys * padded_stride(tile_rows(shape))),
        end(weights + tile_rows(shape) * padded_stride(kMaxBlockKeys / 2)) {}

  std::ptrdiff_t queries, keys, values, scores, weights, end;
};

void write_empty_rows(const Step& step, std::int64_t first_token, std::int64_t end_token) {
  for (std::int64_t token = first_token; token < end_token; ++token) {
    for (std::int64_t head = 0; head < step.out.shape[1]; ++head) {
      std::memset(address(step.out, token, head), 0, row_bytes(step.out));
      element<float>(step.lse, token, head) = step.empty_lse;
    }
  }
}

}  // namespace

// Offsets into the scratch, in bytes. The tasks come first.
struct Scheduler::Layout {
  Layout(const HeadShape& shape, const DeviceInfo& device)
      : pool_floats(kMaxParts * partial_floats(shape, tile_rows(shape))),
        threads(pool + sizeof(float) * pool_floats),
        end(threads + sizeof(float) * ThreadLayout(shape).end * device.multiprocessors) {}

  std::size_t cut_tiles = sizeof(Task) * kWaveTasks;
  std::size_t pool = cut_tiles + sizeof(int) * kWaveTasks;
  std::size_t pool_floats, threads, end;
};

std::size_t Scheduler::scratch_bytes(const HeadShape& shape, const DeviceInfo& device) {
  return Layout(shape, device).end;
}

Scheduler::Scheduler(const InstructionSet& instructions, const HeadShape& shape,
                     const KernelContext& context)
    : instructions_(instructions),
      shape_(shape),
      heads_(context.config.heads),
      rows_per_token_(shape.value_is_content ? heads_ : 1),
      forced_parts_(shape.value_is_content ? context.config.force_splits : 0),
      max_threads_(context.device.multiprocessors),
      fault_(context.fault) {
  const Layout layout(shape, context.device);
  tasks_ = {reinterpret_cast<Task*>(context.scratch), kWaveTasks};
  cut_tiles_ = {reinterpret_cast<int*>(context.scratch + layout.cut_tiles), kWaveTasks};
  pool_ = {reinterpret_cast<float*>(context.scratch + layout.pool), layout.pool_floats};
  thread_memory_ = reinterpret_cast<float*>(context.scratch + layout.threads);
}

void Scheduler::run(const Step& step) {
  const int rows_per_tile = tile_rows(shape_);
  const std::ptrdiff_t thread_floats = ThreadLayout(shape_).end;
  Wave wave;
  while (!wave.is_last) {
    fill(step, wave);
#pragma omp parallel num_threads( \
    std::min(omp_get_max_threads(), max_threads_)) if (wave.task_count > 1)
    {
      float* memory = thread_memory_ + omp_get_thread_num() * thread_floats;
#pragma omp for schedule(dynamic)
      for (int task = 0; task < wave.task_count; ++task) attend(step, tasks_[task], memory);
#pragma omp for schedule(static, 1) nowait
      for (int i = 0; i < wave.cut_count * rows_per_tile; ++i) {
        const Task& task = tasks_[cut_tiles_[i / rows_per_tile]];
        if (i % rows_per_tile < task.rows) finish_row(step, task, task.partial, i % rows_per_tile);
      }
    }
  }
  write_empty_rows(step, wave.covered_tokens, step.out.shape[0]);
}

// Moves to the next request that owns tokens; false if there is none.
bool Scheduler::next_request(const Step& step, Wave& wave) const {
  Request& request = wave.request;
  const bool by_token = step.q_indptr.data == nullptr;
  while (++request.index < (by_token ? step.out.shape[0] : step.q_indptr.shape[0] - 1)) {
    const std::int64_t tokens = step.out.shape[0];
    const RequestRows range =
        by_token ? RequestRows{request.index, request.index + 1}
                 : checked_rows(step.q_indptr, request.index, tokens, FaultKind::q_indptr, fault_);
    const RequestRows owned = range.owned(tokens, wave.covered_tokens);
    write_empty_rows(step, wave.covered_tokens, owned.begin);
    request.keys = step.keys.count(request.index);
    request.first_token = owned.begin;
    request.tokens = owned.size();
    const bool is_tree = step.tree_mask.data != nullptr && request.tokens <= kMaxTreeTokens;
    request.first_tree_key = is_tree ? std::optional(request.keys - request.tokens) : std::nullopt;
    const std::int64_t rows = std::int64_t{request.tokens} * rows_per_token_;
    request.tiles = (rows + tile_rows(shape_) - 1) / tile_rows(shape_) * (heads_ / rows_per_token_);
    wave.covered_tokens = owned.end;
    wave.next_tile = 0;
    if (request.tiles > 0) return true;
  }
  return false;
}

void Scheduler::fill(const Step& step, Wave& wave) const {
  wave.task_count = wave.cut_count = 0;
  std::size_t pool_used = 0;
  for (; wave.next_tile < wave.request.tiles || next_request(step, wave); ++wave.next_tile) {
    Task task = cut_tile(step, wave.request, wave.next_tile);
    const int keys = visible_keys(step, task.request, task.first_row + task.rows - 1);
    const int part_keys = task.end_key;
    const std::size_t floats = task.parts > 1 ? partial_floats(shape_, task.rows) : 0;
    if (wave.task_count + task.parts > kWaveTasks) return;
    if (pool_used + floats * task.parts > pool_.size()) return;

    if (task.parts > 1) cut_tiles_[wave.cut_count++] = wave.task_count;
    for (int part = 0; part < task.parts; ++part, pool_used += floats) {
      task.first_key = part * part_keys;
      task.end_key = task.first_key + std::min(part_keys, keys - task.first_key);
      task.partial = task.parts > 1 ? &pool_[pool_used] : nullptr;
      tasks_[wave.task_count++] = task;
    }
  }
  wave.is_last = true;
}

// Returns the task for a tile's first part. A head's last rows see the most keys, so they go first.
Scheduler::Task Scheduler::cut_tile(const Step& step, const Request& request,
                                    std::int64_t tile) const {
  const std::int64_t tiles_per_head = request.tiles / (heads_ / rows_per_token_);
  const std::int64_t first_row = (tiles_per_head - 1 - tile % tiles_per_head) * tile_rows(shape_);
  const std::int64_t end_row =
      std::min(first_row + tile_rows(shape_), std::int64_t{request.tokens} * rows_per_token_);
  const int keys = visible_keys(step, request, end_row - 1);

  const int useful_parts = std::min(keys / kPartKeys, static_cast<int>(kMaxParts / request.tiles));
  const int parts = std::clamp(forced_parts_ > 0 ? forced_parts_ : useful_parts, 1, kMaxParts);
  const int part_keys = parts == 1 ? keys : round_up(ceil_div(keys, parts), kMaxLanes);
  return {.request = request,
          .first_head = static_cast<int>(tile / tiles_per_head),
          .first_row = first_row,
          .rows = static_cast<int>(end_row - first_row),
          .first_key = 0,
          .end_key = part_keys,
          .parts = keys == 0 ? 1 : ceil_div(keys, part_keys),
          .partial = nullptr};
}

int Scheduler::visible_keys(const Step& step, const Request& request, std::int64_t row) const {
  if (!step.causal) return request.keys;
  const int later_tokens = request.tokens - 1 - static_cast<int>(row / rows_per_token_);
  return std::max(request.keys - later_tokens, 0);
}

std::byte* Scheduler::row_of(const TensorView& tensor, const Task& task, int row) const {
  const std::int64_t index = task.first_row + row;
  return address(tensor, task.request.first_token + index / rows_per_token_,
                 task.first_head + index % rows_per_token_);
}

void Scheduler::attend(const Step& step, const Task& task, float* memory) const {
  const ThreadLayout layout(shape_);
  float* partial = task.parts > 1 ? task.partial : memory;
  Tile tile{.shape = shape_,
            .rows = task.rows,
            .first_tree_key = task.request.first_tree_key,
            .partial = partial_at(partial, task.rows),
            .queries = memory + layout.queries,
            .keys = memory + layout.keys,
            .values = memory + layout.values,
            .scores = memory + layout.scores,
            .weights = memory + layout.weights};
  std::fill(tile.partial.maximum, tile.partial.sum, kMinusInfinity);
  std::fill(tile.partial.sum, partial + partial_floats(shape_, task.rows), 0.0F);

  std::array<Row, kMaxTileRows> queries;
  for (int row = 0; row < task.rows; ++row) {
    tile.visible[row] = visible_keys(step, task.request, task.first_row + row);
    queries[row] = {row_of(step.q_content, task, row), row_of(step.q_rope, task, row), nullptr};
    if (tile.first_tree_key) {
      const std::int64_t token =
          task.request.first_token + (task.first_row + row) / rows_per_token_;
      tile.hidden[row] = ~element<std::uint64_t>(step.tree_mask, token);
    }
  }
  if (task.end_key > 0) instructions_.load_queries(tile, queries.data());

  const auto locate = [&](KeyBlock& block, int first) {
    block.first = first;
    block.count = std::min(instructions_.block_keys, task.end_key - first);
    block.end = first + block.count;
    block.scale = step.key_scale;
    step.keys.locate(task.request.index, task.first_head, block);
  };
  std::array<KeyBlock, 2> blocks;
  locate(blocks[0], task.first_key);
  for (int i = 0; blocks[i].first < task.end_key; i ^= 1) {
    locate(blocks[i ^ 1], blocks[i].end);
    if (blocks[i].count > 0) instructions_.attend(tile, blocks[i], blocks[i ^ 1]);
  }

  if (task.parts > 1) return;
  for (int row = 0; row < task.rows; ++row) finish_row(step, task, partial, row);
}

// `partials` holds the results of all the tile's parts, one after the other.
void Scheduler::finish_row(const Step& step, const Task& task, float* partials, int row) const {
  const std::ptrdiff_t stride = partial_floats(shape_, task.rows);
  const Partial first = partial_at(partials, task.rows);

  float maximum = kMinusInfinity;
  for (int part = 0; part < task.parts; ++part) {
    maximum = std::max(maximum, first.maximum[part * stride + row]);
  }
  const float base = maximum == kMinusInfinity ? 0 : maximum;
  std::array<float, kMaxParts> weights;
  float sum = 0;
  for (int part = 0; part < task.parts; ++part) {
    weights[part] = std::exp2((first.maximum[part * stride + row] - base) * shape_.scale);
    sum += weights[part] * first.sum[part * stride + row];
  }
  const float largest_logit = maximum * shape_.scale * std::numbers::ln2_v<float>;
  if (sum != 0) {
    // A sink takes its share of the softmax, and has no value.
    float total = sum;
    if (step.sinks.data != nullptr) {
      total +=
          std::exp(element<float>(step.sinks, (task.first_row + row) % heads_) - largest_logit);
    }
    for (int part = 0; part < task.parts; ++part) weights[part] /= total;
  }

  instructions_.combine(first.out + row * shape_.value_stride(), stride, weights.data(), task.parts,
                        shape_.value_dim, shape_.dtype, row_of(step.out, task, row));
  *reinterpret_cast<float*>(row_of(step.lse, task, row)) =
      sum == 0 ? step.empty_lse : largest_logit + std::log(sum);
  if (step.max_logits.data != nullptr) {
    *reinterpret_cast<float*>(row_of(step.max_logits, task, row)) = largest_logit;
  }
}

}  // namespace latentia::detail::cpu
