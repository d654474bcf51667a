// With few tokens a product takes as long as reading its weights, so they go straight from memory
// into mma.sync's larger operand. A sum's terms may come in any order, so a lane uses the 16 bytes
// that it loads as they are, and takes the same columns of the tokens' rows.
//
// The kernels start early, and bring their first weights into L2 while the kernels before them run.
// They load nothing until those have finished, since one of them may be updating the weights.
#include "backends/cuda/decode_params.cuh"
#include "backends/cuda/ptx/launch.cuh"
#include "backends/cuda/ptx/prefetch.cuh"
#include "backends/cuda/ptx/strided.cuh"
#include "backends/portable/attend.cuh"
#include "backends/portable/projection.hpp"

namespace latentia::detail {
namespace gpu::portable {
namespace {

constexpr int kTileTokens = 8;
// A lane has this many chunks of a row in flight.
constexpr int kSteps = 4;
constexpr int kWarpChunks = kQuadLanes * kSteps;
constexpr int kUsualWarps = 8;
constexpr int kMostWarps = 12;
// What is fetched early of each row. More slows the running kernel by more than it saves.
constexpr int kEarlyBytes = 512;
constexpr int kChunkPairs = kChunkColumns / 2;
constexpr int kTransposedWarps = 4;
constexpr int kTransposedOutputs = 64;

struct Matrix {
  Strided<const Chunk> weights;  // By head and stored row.
  const void* bias;
  Strided<void> out;
  int outputs;
};

struct Params {
  Strided<const Chunk> rows;
  Matrix matrices[2];
  const Chunk* norm_weight;
  float norm_epsilon;
  int tokens;
  int chunks;        // Of a token's row.
  int first_blocks;  // Those of the first matrix.
};

__device__ inline Chunk load_if(bool exists, const Chunk* source) {
  __builtin_assume(__isGlobal(source));
  return exists ? *source : Chunk{};
}

// Weights are read once, and must not push code and small tensors out of L2.
__device__ inline Chunk load_weights(bool exists, const Chunk* source) {
  Chunk chunk{};
  asm volatile(
      "{ .reg .pred go; setp.ne.b32 go, %5, 0;\n"
      "@go ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
      : "l"(source), "r"(int{exists}), "l"(CachePolicy::read_once().bits));
  return chunk;
}

// A block makes 16 outputs of `kTiles` x 8 tokens. Its warps take turns along the rows, and their
// sums are added in a fixed order.
template <class Element, int kTiles, bool kNormalises>
class RowProduct {
  static constexpr int kTokens = kTiles * kTileTokens;

 public:
  struct Shared {
    float sums[kMostWarps][kTokens][kSquare];
    float squares[kMostWarps][kTokens];
  };

  __device__ RowProduct(const Params& params, Shared& shared) : params_(params), shared_(shared) {
    // Lanes past the last output or token repeat it, and their sums are dropped.
    for (int half = 0; half < 2; ++half) {
      const int output = min(first_output_ + row_of_half(half), matrix_.outputs - 1);
      weights_[half] = opaque(matrix_.weights.at(blockIdx.y, output) + quad_lane());
    }
    for (int tile = 0; tile < kTiles; ++tile) {
      const int token = min(first_token_ + row_of_half(tile), params.tokens - 1);
      tokens_[tile] = opaque(params.rows.at(token, blockIdx.y) + quad_lane());
    }
  }

  __device__ void prefetch() const {
    if (thread_lane() != 0) return;
    const int row_bytes = params_.chunks * static_cast<int>(sizeof(Chunk));
    if (kNormalises && threadIdx.x == 0 && blockIdx.x == 0)
      prefetch_early(params_.norm_weight, row_bytes);
    const int end = min(first_output_ + kSquare, matrix_.outputs);
#pragma unroll 1
    for (int output = first_output_ + warp_; output < end; output += warps_)
      prefetch_early(matrix_.weights.at(blockIdx.y, output), min(row_bytes, kEarlyBytes));
  }

  __device__ void run() {
    float sums[kTiles][4] = {};
#pragma unroll 1
    for (int first = warp_ * kWarpChunks; first < params_.chunks; first += warps_ * kWarpChunks) {
      Chunk weights[kSteps][2];
      load(weights, first);
      // Every warp has a first turn, and its weights are on their way meanwhile.
      if (kNormalises && first == warp_ * kWarpChunks) find_factors();
      multiply(sums, weights, first);
    }
    write(sums);
  }

 private:
  // `first` is the warp's first chunk of this turn.
  __device__ bool exists(int first, int step) const {
    return first + quad_lane() < params_.chunks - step * kQuadLanes;
  }

  __device__ void load(Chunk (&weights)[kSteps][2], int first) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights[step][half] =
            load_weights(exists(first, step), weights_[half] + first + step * kQuadLanes);
      }
    }
  }

  // The lane's chunks of a token's row, or of the norm's weight.
  __device__ void load(Chunk (&values)[kSteps], const Chunk* row, int first) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      values[step] = load_if(exists(first, step), row + first + step * kQuadLanes);
  }

  __device__ void find_factors() {
    float squares[kTiles] = {};
#pragma unroll 1
    for (int first = warp_ * kWarpChunks; first < params_.chunks; first += warps_ * kWarpChunks) {
      const int own = min(first + thread_lane() % kWarpChunks, params_.chunks - 1);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(params_.norm_weight + own));
      Chunk values[kTiles][kSteps];
      for (int tile = 0; tile < kTiles; ++tile) load(values[tile], tokens_[tile], first);
#pragma unroll
      for (int i = 0; i < kSteps * kTiles; ++i) {
        const Unpacked<Element> row(values[i / kSteps][i % kSteps]);
        for (const float value : row.values) squares[i / kSteps] += value * value;
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float sum = sum_over_row(squares[tile]);
      if (quad_lane() == 0) shared_.squares[warp_][row_of_half(tile)] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kMostWarps / kQuadLanes; ++i) {
        const int warp = i * kQuadLanes + quad_lane();
        if (warp < warps_) sum += shared_.squares[warp][row_of_half(tile)];
      }
      const auto width = static_cast<float>(params_.chunks * kChunkColumns);
      factors_[tile] = rsqrtf(__fdividef(sum_over_row(sum), width) + params_.norm_epsilon);
    }
  }

  __device__ static float sum_over_row(float value) {
    value += __shfl_xor_sync(kAllLanes, value, 1);
    return value + __shfl_xor_sync(kAllLanes, value, 2);
  }

  // Rounds once, as PyTorch's RMSNorm does.
  __device__ static Chunk normalised(Chunk values, float factor, Chunk norm_weight) {
    const Unpacked<Element> weight(norm_weight);
    Unpacked<Element> row(values);
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i)
      row.values[i] = row.values[i] * factor * weight.values[i];
    return row.pack();
  }

  __device__ void multiply(float (&sums)[kTiles][4], const Chunk (&weights)[kSteps][2],
                           int first) const {
    Chunk values[kTiles][kSteps], norm_weight[kSteps];
    for (int tile = 0; tile < kTiles; ++tile) load(values[tile], tokens_[tile], first);
    if constexpr (kNormalises) {
      load(norm_weight, params_.norm_weight + quad_lane(), first);
    } else {
      __syncwarp();  // Or ptxas would hold some loads back until the first have arrived.
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto& [upper, lower] = weights[step];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        Chunk own = values[tile][step];
        if constexpr (kNormalises) own = normalised(own, factors_[tile], norm_weight[step]);
        multiply_add<Element>(sums[tile], {upper.x, lower.x, upper.y, lower.y}, own.x, own.y);
        multiply_add<Element>(sums[tile], {upper.z, lower.z, upper.w, lower.w}, own.z, own.w);
      }
    }
  }

  __device__ void write(const float (&sums)[kTiles][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int token = i / 4 * kTileTokens + 2 * quad_lane() + i % 2;
      shared_.sums[warp_][token][row_of_half(i / 2 % 2)] = sums[i / 4][i % 4];
    }
    __syncthreads();
    const int row = threadIdx.x % kSquare;
    const int output = first_output_ + row;
    if (output >= matrix_.outputs) return;
    const int tokens = min(kTokens, params_.tokens - first_token_);
#pragma unroll 1
    for (int token = threadIdx.x / kSquare; token < tokens; token += blockDim.x / kSquare) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kMostWarps; ++warp) {
        if (warp < warps_) sum += shared_.sums[warp][token][row];
      }
      if (matrix_.bias != nullptr)
        sum += static_cast<float>(static_cast<const Element*>(matrix_.bias)[output]);
      static_cast<Element*>(matrix_.out.at(first_token_ + token, blockIdx.y))[output] = sum;
    }
  }

  const Params& params_;
  Shared& shared_;
  const int warp_ = warp_index();
  const int warps_ = static_cast<int>(blockDim.x / kWarpThreads);
  const bool is_second_ = static_cast<int>(blockIdx.x) >= params_.first_blocks;
  const Matrix& matrix_ = params_.matrices[is_second_];
  const int first_output_ =
      (static_cast<int>(blockIdx.x) - (is_second_ ? params_.first_blocks : 0)) * kSquare;
  const int first_token_ = static_cast<int>(blockIdx.z) * kTokens;
  const Chunk* weights_[2];
  const Chunk* tokens_[kTiles];
  float factors_[kTiles] = {};
};

template <class Element, int kTiles, bool kNormalises>
__global__ void __launch_bounds__(kMostWarps* kWarpThreads, kTiles == 1 ? 2 : 1)
    project_rows(const __grid_constant__ Params params) {
  using Product = RowProduct<Element, kTiles, kNormalises>;
  __shared__ typename Product::Shared shared;
  Product product(params, shared);
  product.prefetch();
  fetch_parameters(params);
  wait_for_previous_kernel();
  let_next_kernel_start();
  product.run();
}

// A lane has the same 8 outputs' weights from 8 stored rows, and pairs them up across those rows.
// Of each two outputs, the first is a row of the operand's upper half, and the second of the lower.
template <class Element>
__device__ void multiply_transposed(float (&sums)[kChunkPairs][4],
                                    const Chunk (&weights)[kChunkColumns], Chunk values) {
  std::uint32_t words[kChunkColumns][kChunkPairs];
  memcpy(words, weights, sizeof(words));
#pragma unroll
  for (int pair = 0; pair < kChunkPairs; ++pair) {
    const auto across = [&](int row, bool is_second) {
      return __byte_perm(words[row][pair], words[row + 1][pair], is_second ? 0x7632 : 0x5410);
    };
    const auto add = [&](int row, std::uint32_t low, std::uint32_t high) {
      const Fragment square{across(row, false), across(row, true), across(row + 2, false),
                            across(row + 2, true)};
      multiply_add<Element>(sums[pair], square, low, high);
    };
    add(0, values.x, values.y);
    add(4, values.z, values.w);
  }
}

// A block makes 64 outputs of 8 tokens, and its warps take turns at 32 stored rows each.
template <class Element>
__global__ void __launch_bounds__(kTransposedWarps* kWarpThreads, 4)
    project_transposed(const __grid_constant__ Params params) {
  __shared__ float2 shared[kTransposedWarps][kTileTokens][kWarpThreads + 1];
  const Matrix& matrix = params.matrices[0];
  const int warp = warp_index();
  const unsigned head = blockIdx.y;
  if (blockIdx.z == 0 && thread_lane() == 0) {
#pragma unroll 1
    for (int row = blockIdx.x * kTransposedWarps + warp; row < params.chunks * kChunkColumns;
         row += gridDim.x * kTransposedWarps) {
      prefetch_early(matrix.weights.at(head, row), matrix.outputs * sizeof(Element));
    }
  }
  const int first_output = static_cast<int>(blockIdx.x) * kTransposedOutputs;
  const int own = first_output / kChunkColumns + row_of_half(0);
  const int first_token = static_cast<int>(blockIdx.z) * kTileTokens;
  const int tokens = min(kTileTokens, params.tokens - first_token);
  const Chunk* const row = params.rows.at(first_token + min(row_of_half(0), tokens - 1), head);
  fetch_parameters(params);
  wait_for_previous_kernel();
  let_next_kernel_start();

  float sums[kChunkPairs][4] = {};
#pragma unroll 1
  for (int first = warp * kQuadLanes; first < params.chunks;
       first += kTransposedWarps * kQuadLanes) {
    const int chunk = first + quad_lane();
    const bool exists = chunk < params.chunks;
    const Chunk values = load_if(exists, row + chunk);
    Chunk weights[kChunkColumns];
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      weights[i] = load_weights(exists && own * kChunkColumns < matrix.outputs,
                                matrix.weights.at(head, chunk * kChunkColumns + i) + own);
    }
    __syncwarp();
    multiply_transposed<Element>(sums, weights, values);
  }
#pragma unroll
  for (int i = 0; i < 2 * kChunkPairs; ++i) {
    const int pair = i / 2;
    shared[warp][2 * quad_lane() + i % 2][row_of_half(0) * kChunkPairs + pair] = {
        sums[pair][i % 2], sums[pair][i % 2 + 2]};
  }
  __syncthreads();
  const int output = first_output + 2 * thread_lane();
  if (output >= matrix.outputs) return;
#pragma unroll 1
  for (int token = warp; token < tokens; token += kTransposedWarps) {
    float2 sum{};
    for (const auto& part : shared)
      sum = {sum.x + part[token][thread_lane()].x, sum.y + part[token][thread_lane()].y};
    static_cast<std::uint32_t*>(matrix.out.at(first_token + token, head))[output / 2] =
        pack_pair<Element>(sum.x, sum.y);
  }
}

using Kernel = void (*)(Params);

// By the tiles of tokens less one, and whether it normalises.
template <class Element>
constexpr Kernel kRowKernels[2][2] = {
    {project_rows<Element, 1, false>, project_rows<Element, 1, true>},
    {project_rows<Element, 2, false>, project_rows<Element, 2, true>}};

// All ask for the same small share of shared memory. They run side by side, and the rest of L1
// holds their loads in flight.
template <class Element>
void load_for(const DeviceInfo& device) {
  constexpr std::size_t kSharedBytes = 32 * 1024;
  const auto percent = static_cast<int>(100 * kSharedBytes / device.shared_bytes_per_block);
  const auto& rows = kRowKernels<Element>;
  const Kernel transposed = project_transposed<Element>;
  for (const Kernel kernel : {rows[0][0], rows[0][1], rows[1][0], rows[1][1], transposed}) {
    require(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent),
            "load a kernel");
  }
}

Matrix matrix_of(const Projection& projection) {
  TensorView stored = projection.weights;
  if (projection.is_transposed()) stored.strides[1] = stored.strides[2];
  return {Strided<const Chunk>(stored), projection.bias ? projection.bias->data : nullptr,
          Strided<void>(projection.out), static_cast<int>(stored.shape[1])};
}

template <class Element>
void launch_for(const ProjectionArgs& args, const DeviceInfo& device, Stream stream) {
  const Matrix first = matrix_of(args.first);
  const int tokens = static_cast<int>(args.rows.shape[0]);
  const int heads = static_cast<int>(args.rows.shape[1]);
  const Params params{
      .rows = Strided<const Chunk>(args.rows),
      .matrices = {first, args.second ? matrix_of(*args.second) : first},
      .norm_weight = args.norm_weight ? static_cast<const Chunk*>(args.norm_weight->data) : nullptr,
      .norm_epsilon = args.norm_epsilon,
      .tokens = tokens,
      .chunks = row_chunks(args.rows),
      .first_blocks = ceil_div(first.outputs, kSquare)};
  LaunchShape shape{.start_early = can_start_early(device)};
  if (args.first.is_transposed()) {
    shape.blocks =
        dim3(ceil_div(first.outputs, kTransposedOutputs), heads, ceil_div(tokens, kTileTokens));
    shape.threads = kTransposedWarps * kWarpThreads;
    return launch(project_transposed<Element>, shape, params, stream);
  }
  const int tiles = tokens > kTileTokens ? 2 : 1;
  const int blocks =
      params.first_blocks + (args.second ? ceil_div(params.matrices[1].outputs, kSquare) : 0);
  // Few blocks need more warps each to keep enough loads in flight.
  const int most_warps = blocks * heads <= 2 * device.multiprocessors ? kMostWarps : kUsualWarps;
  const int turns = ceil_div(params.chunks, kWarpChunks);
  shape.blocks = dim3(blocks, heads, ceil_div(tokens, tiles * kTileTokens));
  shape.threads = ceil_div(turns, ceil_div(turns, most_warps)) * kWarpThreads;
  launch(kRowKernels<Element>[tiles - 1][args.norm_weight.has_value()], shape, params, stream);
}

}  // namespace
}  // namespace gpu::portable

void load_projection_kernels(const DeviceInfo& device) {
  gpu::portable::load_for<__nv_bfloat16>(device);
  gpu::portable::load_for<__half>(device);
}

void launch_projection(const ProjectionArgs& args, const DeviceInfo& device, Stream stream) {
  const auto launch = args.rows.dtype == DType::bfloat16 ? gpu::portable::launch_for<__nv_bfloat16>
                                                         : gpu::portable::launch_for<__half>;
  launch(args, device, stream);
}

}  // namespace latentia::detail
