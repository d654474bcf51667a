// Barriers in shared memory, and the fences and warp roles that go with them.
#pragma once

#include <cstdint>

#include "backends/cuda/ptx/primitives.cuh"

namespace latentia::detail::gpu {

constexpr int kWarpgroupThreads = 128;
constexpr int kWarpgroupWarps = kWarpgroupThreads / kWarpThreads;

// An mbarrier. A phase ends when its arrivals and its expected bytes have all come.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Predicated, since a branch among running wgmma instructions would serialise them.
  __device__ void arrive_if(bool condition) {
    asm volatile(
        "{ .reg .pred go; setp.ne.b32 go, %1, 0; @go mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::
            "r"(address()),
        "r"(int{condition})
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Keeps the phase open until this thread's copy_async() calls so far have landed.
  __device__ void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier has just ended parity 1.
  __device__ void wait(std::uint32_t parity) {
#ifdef LATENTIA_BARRIER_TIMEOUT
    constexpr long long kPatienceCycles = 2'000'000'000;
    const long long start = clock64();
    while (!has_ended(parity)) {
      // A store to null ends the kernel. With a trap, ptxas would not use the raised register
      // limit.
      if (clock64() - start > kPatienceCycles) asm volatile("st.global.u32 [%0], 0;" ::"l"(0LL));
    }
#else
    while (!has_ended(parity)) {
    }
#endif
  }

  __device__ std::uint32_t address() const { return shared_address(&state_); }

 private:
  __device__ bool has_ended(std::uint32_t parity) {
    std::uint32_t ended;
    asm volatile(
        "{ .reg .pred ended;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
        "selp.b32 %0, 1, 0, ended; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  std::uint64_t state_;
};

// Orders ordinary shared-memory accesses before later ones by wgmma or the copy engine.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of a converged warp.
__device__ inline bool elect_one() {
  std::uint32_t elected;
  asm volatile(
      "{ .reg .pred elected; elect.sync _|elected, 0xffffffff; selp.b32 %0, 1, 0, elected; }"
      : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ inline void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace latentia::detail::gpu
