// multiply(): sums[64 x N] = (add ? sums : 0) + a[64 x 16] * b[16 x N], for each N in use.
// Inline PTX must name every register, so macros spell the lists out. Include wgmma.cuh instead.
#pragma once

// clang-format off
#define LATENTIA_SUMS_AT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LATENTIA_SUMS_16_AT(i) \
  LATENTIA_SUMS_AT(i), LATENTIA_SUMS_AT(i + 4), LATENTIA_SUMS_AT(i + 8), LATENTIA_SUMS_AT(i + 12)
#define LATENTIA_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define LATENTIA_SUMS_8 LATENTIA_SUMS_AT(0), LATENTIA_SUMS_AT(4)
#define LATENTIA_NAMES_16 LATENTIA_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LATENTIA_SUMS_16 LATENTIA_SUMS_16_AT(0)
#define LATENTIA_NAMES_32 LATENTIA_NAMES_16 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LATENTIA_SUMS_32 LATENTIA_SUMS_16, LATENTIA_SUMS_16_AT(16)
#define LATENTIA_NAMES_64 LATENTIA_NAMES_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LATENTIA_SUMS_64 LATENTIA_SUMS_32, LATENTIA_SUMS_16_AT(32), LATENTIA_SUMS_16_AT(48)
#define LATENTIA_NAMES_96 LATENTIA_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define LATENTIA_SUMS_96 LATENTIA_SUMS_64, LATENTIA_SUMS_16_AT(64), LATENTIA_SUMS_16_AT(80)
#define LATENTIA_NAMES_128 LATENTIA_NAMES_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LATENTIA_SUMS_128 LATENTIA_SUMS_96, LATENTIA_SUMS_16_AT(96), LATENTIA_SUMS_16_AT(112)

// p0 to p6 name the operands that follow the sums.
#define LATENTIA_FROM_SHARED(type, columns, count, p0, p1, p2, p3, p4)                            \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " p2 ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type              \
               " {" LATENTIA_NAMES_##count "}, " p0 ", " p1 ", add, 1, 1, " p3 ", " p4 "; }"      \
               : LATENTIA_SUMS_##count                                                            \
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}),                         \
                 "n"(int{kA == Summed::down_columns}), "n"(int{kB == Summed::down_columns}))

#define LATENTIA_FROM_REGISTERS(type, columns, count, p0, p1, p2, p3, p4, p5, p6)                 \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " p5 ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type              \
               " {" LATENTIA_NAMES_##count "}, {" p0 ", " p1 ", " p2 ", " p3 "}, " p4             \
               ", add, 1, 1, " p6 "; }"                                                           \
               : LATENTIA_SUMS_##count                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{add}),  \
                 "n"(int{kB == Summed::down_columns}))

#define LATENTIA_DEFINE_MULTIPLY(columns, count, p0, p1, p2, p3, p4, p5, p6)                      \
  template <class Element, Summed kA, Summed kB>                                                  \
  __device__ inline void multiply(float (&sums)[count], SharedOperand<kA> a,                      \
                                  SharedOperand<kB> b, bool add) {                                \
    if constexpr (std::is_same_v<Element, __nv_bfloat16>) {                                       \
      LATENTIA_FROM_SHARED("bf16", columns, count, p0, p1, p2, p3, p4);                           \
    } else {                                                                                      \
      LATENTIA_FROM_SHARED("f16", columns, count, p0, p1, p2, p3, p4);                            \
    }                                                                                             \
  }                                                                                               \
  template <class Element, Summed kB>                                                             \
  __device__ inline void multiply(float (&sums)[count], const std::uint32_t (&a)[4],              \
                                  SharedOperand<kB> b, bool add) {                                \
    if constexpr (std::is_same_v<Element, __nv_bfloat16>) {                                       \
      LATENTIA_FROM_REGISTERS("bf16", columns, count, p0, p1, p2, p3, p4, p5, p6);                \
    } else {                                                                                      \
      LATENTIA_FROM_REGISTERS("f16", columns, count, p0, p1, p2, p3, p4, p5, p6);                 \
    }                                                                                             \
  }

// multiply_e4m3() goes twice as far along the summed axis: a[64 x 32] * b[32 x N].
#define LATENTIA_DEFINE_MULTIPLY_E4M3(columns, count, p0, p1, p2, p3, p4, p5)                     \
  template <class Operand>                                                                        \
  __device__ inline void multiply_e4m3(float (&sums)[count], const std::uint32_t (&a)[4],         \
                                       Operand b, bool add) {                                     \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, " p5 ", 0;\n"                                \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3"                 \
                 " {" LATENTIA_NAMES_##count "}, {" p0 ", " p1 ", " p2 ", " p3 "}, " p4           \
                 ", add, 1, 1; }"                                                                 \
                 : LATENTIA_SUMS_##count                                                          \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()),               \
                   "r"(int{add}));                                                                \
  }

namespace latentia::detail::hopper {

LATENTIA_DEFINE_MULTIPLY(16, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14")
LATENTIA_DEFINE_MULTIPLY(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22")
LATENTIA_DEFINE_MULTIPLY(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38")
LATENTIA_DEFINE_MULTIPLY(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70")
LATENTIA_DEFINE_MULTIPLY(192, 96, "%96", "%97", "%98", "%99", "%100", "%101", "%102")
LATENTIA_DEFINE_MULTIPLY(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

LATENTIA_DEFINE_MULTIPLY_E4M3(16, 8, "%8", "%9", "%10", "%11", "%12", "%13")
LATENTIA_DEFINE_MULTIPLY_E4M3(32, 16, "%16", "%17", "%18", "%19", "%20", "%21")
LATENTIA_DEFINE_MULTIPLY_E4M3(64, 32, "%32", "%33", "%34", "%35", "%36", "%37")
LATENTIA_DEFINE_MULTIPLY_E4M3(128, 64, "%64", "%65", "%66", "%67", "%68", "%69")

__device__ inline void multiply_e4m3(float (&sums)[32], SharedOperand<Summed::along_rows> a,
                                     ByteOperand b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0;\n"
               "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3"
               " {" LATENTIA_NAMES_32 "}, %32, %33, add, 1, 1; }"
               : LATENTIA_SUMS_32
               : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{add}));
}

}  // namespace latentia::detail::hopper
// clang-format on
