// Dispatch, the workspace and the self-check, with kernels that the test registers.
#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <random>

#include "api/workspace.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "dispatch/dispatcher.hpp"
#include "latentia/attention.hpp"

namespace latentia::detail {
namespace {

using reference::at;

constexpr Config kConfig{.heads = 4,
                         .softmax_scale = 0.2,
                         .latent_dim = 32,
                         .rope_dim = 8,
                         .nope_dim = 16,
                         .value_dim = 16,
                         .max_batch = 2,
                         .max_tokens = 2};
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

using Damage = void (*)(const TensorView& out, const TensorView& lse);

void wrong_value(const TensorView& out, const TensorView& /*lse*/) {
  reference::set(at(out, 0, 3), 7, 9);
}
void nan_in_padding(const TensorView& out, const TensorView& /*lse*/) {
  reference::set(at(out, out.shape[0] - 1, 0), 0, kNan);
}
void base_two_lse(const TensorView& /*out*/, const TensorView& lse) {
  reference::set(at(lse, 0), 0, reference::get(at(lse, 0), 0) * 1.442695);
}
void failed_launch(const TensorView& /*out*/, const TensorView& /*lse*/) { throw Error("no code"); }

template <class Interface>
std::unique_ptr<Interface> reference_kernel(Operation operation, const KernelContext& context) {
  return std::unique_ptr<Interface>(
      dynamic_cast<Interface*>(reference_entry(operation).create(context).release()));
}

// The reference, with its result damaged.
class DamagedDecode final : public DecodeKernel {
 public:
  DamagedDecode(const KernelContext& context, Damage damage)
      : right_(reference_kernel<DecodeKernel>(Operation::decode, context)), damage_(damage) {}
  void plan(const Batch& batch, Stream stream) override { right_->plan(batch, stream); }
  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    right_->decode(batch, args, stream);
    damage_(args.out, args.lse);
  }

 private:
  std::unique_ptr<DecodeKernel> right_;
  Damage damage_;
};

class DamagedPrefill final : public PrefillKernel {
 public:
  DamagedPrefill(const KernelContext& context, Damage damage)
      : right_(reference_kernel<PrefillKernel>(Operation::prefill, context)), damage_(damage) {}
  void prefill(const PrefillArgs& args, Stream stream) override {
    right_->prefill(args, stream);
    damage_(args.out, args.lse);
  }

 private:
  std::unique_ptr<PrefillKernel> right_;
  Damage damage_;
};

KernelEntry entry(Operation operation, std::string_view name, std::string_view backend = "test",
                  int tile_rows = 0) {
  KernelEntry kernel = reference_entry(operation);
  kernel.traits.name = name;
  kernel.traits.backend = backend;
  kernel.traits.tile_rows = tile_rows;
  return kernel;
}

template <class Damaged>
KernelEntry damaged(std::string_view name, Damage damage) {
  const bool decodes = std::is_same_v<Damaged, DamagedDecode>;
  KernelEntry kernel = entry(decodes ? Operation::decode : Operation::prefill, name);
  kernel.create = [damage](const KernelContext& context) {
    return std::make_unique<Damaged>(context, damage);
  };
  return kernel;
}

KernelEntry refusing(Operation operation, std::string_view name) {
  KernelEntry kernel = entry(operation, name);
  kernel.limits = [](const Config&, const DeviceInfo&) -> Refusal {
    return "latent_dim is 32; it must be 512";
  };
  return kernel;
}

// These kernels, then the reference.
Registry registry_of(std::vector<KernelEntry> kernels) {
  std::ranges::copy(reference_entries(), std::back_inserter(kernels));
  return {std::move(kernels), builtin_registry().ops};
}

Registry tiled_registry() {
  std::vector<KernelEntry> kernels;
  for (const Operation operation : {Operation::decode, Operation::sparse}) {
    kernels.insert(kernels.end(), {entry(operation, "hopper_decode_16", "hopper", 16),
                                   entry(operation, "hopper_decode_32", "hopper", 32),
                                   entry(operation, "hopper_decode_64", "hopper", 64),
                                   entry(operation, "portable_decode_32", "portable", 32)});
  }
  return registry_of(kernels);
}

std::string_view choice(const Registry& registry, const Dispatcher& dispatcher, BatchShape shape) {
  return registry.kernels.at(dispatcher.choose(Operation::decode, shape).value_or(-1)).traits.name;
}

template <class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

testing::AssertionResult contains(const std::string& text, std::string_view part) {
  if (text.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "'" << part << "' is not in: " << text;
}

// Measurements at kConfig's sizes with pages of 64, each given as its own fields.
Dispatch with_table(std::initializer_list<std::string_view> rows,
                    std::string_view lengths = "[1024]") {
  const std::string path =
      testing::TempDir() + testing::UnitTest::GetInstance()->current_test_info()->name() + ".json";
  std::ofstream file(path);
  file << R"({"version": 1, "chip": ")" << builtin_registry().info({}).name
       << R"(", "measurements": [)";
  for (const std::string_view& row : rows) {
    file << (&row == rows.begin() ? "" : ",")
         << R"({"operation": "decode", "key_dim": 40, "value_dim": 32, "page_size": 64, )"
         << R"("lengths": )" << lengths << ", " << row << "}";
  }
  file << "]}";
  return {.tuning_table = path};
}

TEST(Rule, TakesTheSmallestTileThatHoldsTheRowsOfTheFirstBackEnd) {
  const Registry registry = tiled_registry();
  Dispatcher dispatcher(registry, kConfig, registry.info({}), {});
  EXPECT_EQ(choice(registry, dispatcher, {1, 0}), "hopper_decode_16");
  EXPECT_EQ(choice(registry, dispatcher, {1, 4}), "hopper_decode_16");
  EXPECT_EQ(choice(registry, dispatcher, {1, 5}), "hopper_decode_32");
  EXPECT_EQ(choice(registry, dispatcher, {1, 9}), "hopper_decode_64");
  EXPECT_EQ(choice(registry, dispatcher, {1, std::numeric_limits<int>::max()}), "hopper_decode_64");
  EXPECT_EQ(dispatcher.reachable(Operation::decode), (std::vector<std::size_t>{0, 1, 2}));
  dispatcher.bar(2, "wrong");
  EXPECT_EQ(choice(registry, dispatcher, {1, 9}), "hopper_decode_32");
}

TEST(Rule, TakesTheWideTileThatPadsLeastAmongThoseThatCanRun) {
  const Registry registry =
      registry_of({refusing(Operation::decode, "hopper_decode_16"),
                   entry(Operation::decode, "hopper_decode_64", "test", 64),
                   entry(Operation::decode, "hopper_decode_128", "test", 128),
                   entry(Operation::decode, "hopper_decode_192", "test", 192),
                   entry(Operation::decode, "hopper_decode_256", "test", 256)});
  Config config = kConfig;
  config.heads = 1;
  Dispatcher dispatcher(registry, config, registry.info({}), {});
  const auto expect_tiles = [&](std::initializer_list<std::pair<int, int>> rows_and_tiles) {
    for (const auto& [rows, tile] : rows_and_tiles) {
      EXPECT_EQ(choice(registry, dispatcher, {1, rows}), "hopper_decode_" + std::to_string(tile))
          << rows << " rows";
    }
  };
  expect_tiles({{1, 64}, {65, 128}, {129, 192}, {256, 256}, {257, 192}, {384, 192}});
  expect_tiles({{385, 256}, {512, 256}, {513, 128}, {768, 128}});
  dispatcher.bar(4, "wrong");
  expect_tiles({{200, 128}, {512, 128}});
  dispatcher.bar(2, "wrong");
  expect_tiles({{100, 192}, {200, 192}, {5000, 192}});
}

TEST(Table, OverrulesTheRuleOnlyWhereItMeasuredAClearWin) {
  const Registry registry = tiled_registry();
  const Dispatch dispatch = with_table({
      R"("rows": 16, "requests": 1, "microseconds": {"hopper_decode_16": [20], "portable_decode_32": [10]})",
      R"("rows": 16, "requests": 64, "microseconds": {"hopper_decode_16": [101], "hopper_decode_32": [100]})",
      R"("rows": 32, "requests": 1, "microseconds": {"hopper_decode_16": [1], "retired_kernel": [1]})",
  });
  const Dispatcher dispatcher(registry, kConfig, registry.info({}), dispatch);
  EXPECT_EQ(choice(registry, dispatcher, {4, 1}), "portable_decode_32");
  EXPECT_EQ(choice(registry, dispatcher, {16, 1}), "hopper_decode_16");
  EXPECT_EQ(choice(registry, dispatcher, {1, 8}), "hopper_decode_32") << "unmeasured is not slow";
  EXPECT_EQ(choice(registry, dispatcher, {1, 9}), "hopper_decode_64");
  EXPECT_EQ(dispatcher.report(Operation::decode, {1, 1})[0].slowdown, 2.0);
  EXPECT_TRUE(
      contains(dispatcher.describe({1, 1}), "hopper_decode_16 is slower: measured at up to 2"));

  Config other_pages = kConfig;
  other_pages.page_size = 32;
  EXPECT_EQ(choice(registry, Dispatcher(registry, other_pages, registry.info({}), dispatch), {}),
            "hopper_decode_16");
}

TEST(Table, TakesTheKernelThatLosesLeastAtItsWorstLength) {
  const Registry registry = tiled_registry();
  const Dispatch dispatch = with_table(
      {
          R"("rows": 16, "requests": 1, "microseconds": {"hopper_decode_16": [13, 100],
         "hopper_decode_32": [11, 110], "hopper_decode_64": [10, 120]})"},
      "[1024, 32768]");
  Dispatcher dispatcher(registry, kConfig, registry.info({}), dispatch);
  EXPECT_EQ(choice(registry, dispatcher, {}), "hopper_decode_32");
  EXPECT_EQ(dispatcher.report(Operation::decode, {})[0].slowdown, 13.0 / 11);
  dispatcher.bar(1, "wrong");
  EXPECT_EQ(choice(registry, dispatcher, {}), "hopper_decode_64");
}

TEST(Table, NeverMovesABatchInvariantStepToAnotherBackEnd) {
  const Registry registry = tiled_registry();
  const Dispatch dispatch = with_table({
      R"("rows": 16, "requests": 1, "microseconds": {"hopper_decode_16": [2], "portable_decode_32": [1]})",
  });
  Config config = kConfig;
  config.batch_invariant = true;
  const Dispatcher dispatcher(registry, config, registry.info({}), dispatch);
  EXPECT_EQ(choice(registry, dispatcher, {1, 1}), "hopper_decode_16");
  EXPECT_EQ(choice(registry, dispatcher, {1, 16}), "hopper_decode_64");
  EXPECT_EQ(dispatcher.reachable(Operation::decode), (std::vector<std::size_t>{0, 1, 2}));
}

TEST(Table, KeepsTimesWithFp8ProductsApart) {
  const Registry registry = tiled_registry();
  const Dispatch dispatch = with_table({
      R"("cache_format": "fp8", "rows": 16, "requests": 1,
         "microseconds": {"hopper_decode_16": [2], "hopper_decode_32": [1]})",
      R"("cache_format": "fp8", "fp8_products": true, "rows": 16, "requests": 1,
         "microseconds": {"hopper_decode_16": [2], "hopper_decode_64": [1]})",
  });
  Config config = kConfig;
  config.cache_format = CacheFormat::fp8;
  for (const bool products : {false, true}) {
    config.fp8_products = products;
    const Dispatcher dispatcher(registry, config, registry.info({}), dispatch);
    EXPECT_EQ(choice(registry, dispatcher, {}), products ? "hopper_decode_64" : "hopper_decode_32");
  }
}

TEST(Reports, SayWhichKernelsRunFp8Products) {
  Registry registry = tiled_registry();
  registry.kernels[2].traits.features.insert(Feature::fp8_products);
  Config config = kConfig;
  config.cache_format = CacheFormat::fp8;
  const auto reports = [&] {
    return Dispatcher(registry, config, registry.info({}), {}).report(Operation::decode, {});
  };
  EXPECT_EQ(reports()[2].error_bound, kExactErrorBound);
  config.fp8_products = true;
  EXPECT_EQ(reports()[0].reason, "first by the rule; it stays exact with fp8_products");
  EXPECT_EQ(reports()[0].error_bound, kExactErrorBound);
  EXPECT_TRUE(reports()[2].reason.ends_with("; it runs FP8 products"));
  EXPECT_EQ(reports()[2].error_bound, kFp8ProductsErrorBound);
}

TEST(Table, LeavesSparseAttentionToTheRule) {
  const Dispatch dispatch = with_table({
      R"("rows": 1024, "requests": 1, "microseconds": {"hopper_decode_16": [2], "portable_decode_32": [1]})",
  });
  const Registry registry = tiled_registry();
  const Attention attention(registry, kConfig, {}, dispatch);
  EXPECT_EQ(attention.decode_kernel(), "portable_decode_32");
  EXPECT_EQ(attention.sparse_kernel(), "hopper_decode_16");
  const Dispatcher dispatcher(registry, kConfig, registry.info({}), dispatch);
  EXPECT_EQ(dispatcher.reachable(Operation::decode), (std::vector<std::size_t>{1, 2, 3}));
  EXPECT_EQ(dispatcher.reachable(Operation::sparse), std::vector<std::size_t>{4});
}

TEST(Table, EveryChoiceIsAmongTheKernelsThatWereBuilt) {
  const Registry registry = tiled_registry();
  const Dispatch dispatch = with_table({
      R"("rows": 100, "requests": 9, "microseconds": {"hopper_decode_64": [3], "hopper_decode_16": [1]})",
      R"("rows": 200, "requests": 1, "microseconds": {"hopper_decode_64": [3], "reference_decode": [1]})",
      R"("rows": 200, "requests": 50, "microseconds": {"hopper_decode_64": [3], "portable_decode_32": [1]})",
  });
  for (Config config = kConfig; config.heads <= 256; config.heads += 7) {
    const Dispatcher dispatcher(registry, config, registry.info({}), dispatch);
    const std::vector<std::size_t> built = dispatcher.reachable(Operation::decode);
    for (int step = 0; step < 600; ++step) {
      const auto chosen = dispatcher.choose(Operation::decode, {step % 10 * 7, step / 10});
      ASSERT_EQ(std::ranges::count(built, chosen), 1) << config.heads << " heads, step " << step;
    }
  }
}

TEST(Forcing, AKernelThatCannotRunIsAnErrorWithItsReason) {
  const Registry registry = registry_of({refusing(Operation::decode, "picky")});
  EXPECT_EQ(Attention(registry, kConfig, {}).decode_kernel(), "reference_decode");
  for (const Dispatch& forced :
       {Dispatch{.backend = "test"}, Dispatch{.decode_backend = "picky"}}) {
    EXPECT_TRUE(contains(error_of([&] { Attention(registry, kConfig, {}, forced); }),
                         "picky: latent_dim is 32; it must be 512"));
  }
}

TEST(Forcing, DecodeWorksWhereOnlyPrefillCannot) {
  const Registry registry =
      registry_of({entry(Operation::decode, "fine"), refusing(Operation::prefill, "picky")});
  Attention attention(registry, kConfig, {}, {.backend = "test"});
  EXPECT_EQ(attention.decode_kernel(), "fine");
  EXPECT_EQ(attention.prefill_kernel(), "");
  EXPECT_TRUE(contains(error_of([&] { attention.prefill({}, {}, {}, {}, {}, {}, {}); }),
                       "picky: latent_dim"));
  EXPECT_TRUE(contains(error_of([&] { Attention(registry, kConfig, {}, {.backend = "picky"}); }),
                       "no prefill kernel"));
}

TEST(SelfCheck, BarsEachWrongKernelUntilARightOneTakesOver) {
  const Registry registry = registry_of({damaged<DamagedDecode>("value", wrong_value),
                                         damaged<DamagedDecode>("padding", nan_in_padding),
                                         damaged<DamagedDecode>("launch", failed_launch),
                                         entry(Operation::decode, "right"),
                                         damaged<DamagedPrefill>("lse", base_two_lse)});
  Attention attention(registry, kConfig, {});
  EXPECT_EQ(attention.decode_kernel(), "value");

  const std::vector<KernelCheck> checks = attention.self_check();
  ASSERT_EQ(checks.size(), 6);
  EXPECT_TRUE(contains(checks[0].failure, "relative error"));
  EXPECT_TRUE(contains(checks[1].failure, "NaN"));
  EXPECT_EQ(checks[2].failure, "no code");
  EXPECT_EQ(checks[3].failure, "");
  EXPECT_TRUE(contains(checks[4].failure, "LSE"));
  EXPECT_EQ(checks[5].failure, "");
  EXPECT_EQ(attention.decode_kernel(), "right");
  EXPECT_EQ(attention.prefill_kernel(), "reference_prefill");
  EXPECT_TRUE(contains(attention.explain(), "value is excluded: it failed the self-check"));
  EXPECT_EQ(Attention(registry, kConfig, {}).decode_kernel(), "value") << "a bar is not global";
}

TEST(SelfCheck, NothingTakesOverFromAForcedKernel) {
  const Registry registry = registry_of({damaged<DamagedDecode>("value", wrong_value)});
  Attention attention(registry, kConfig, {}, {.backend = "value"});
  EXPECT_TRUE(contains(error_of([&] { attention.self_check(); }), "failed the self-check"));
  std::int32_t zero = 0;
  const auto integers = [&](std::initializer_list<std::int64_t> shape) {
    return dense_view(&zero, DType::int32, {}, shape);
  };
  EXPECT_TRUE(contains(error_of([&] {
                         attention.plan(integers({1}), integers({0}), integers({0, 0}));
                       }),
                       "failed the self-check"));
}

TEST(SelfCheck, PassesEveryKernelOfThisCpu) {
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): seeded, to be repeatable.
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  for (int round = 0; round < 6; ++round) {
    const Config config{.heads = between(1, 20),
                        .softmax_scale = 0.1,
                        .latent_dim = 32 * between(1, 3),
                        .rope_dim = 32 * between(0, 1),
                        .nope_dim = 32,
                        .value_dim = 32 * between(1, 2),
                        .dtype = static_cast<DType>(round % 3),
                        .page_size = between(1, 70)};
    for (const KernelReport& kernel : explain(config, {})) {
      if (kernel.verdict == Verdict::unsupported || kernel.backend == "reference") continue;
      for (const KernelCheck& check :
           Attention(config, {}, {.backend = kernel.name}).self_check()) {
        EXPECT_EQ(check.failure, "") << check.name << " in round " << round;
      }
    }
  }
}

TEST(Workspace, HoldsEveryKernelsScratchAlignedAtAnyAddress) {
  const Registry& registry = builtin_registry();
  const DeviceInfo cpu = registry.info({});
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp): seeded, to be repeatable.
  const auto up_to = [&](int high) { return std::uniform_int_distribution(1, high)(random); };
  for (int round = 0; round < 50; ++round) {
    const Config config{.heads = up_to(64),
                        .softmax_scale = 1,
                        .latent_dim = 32 * up_to(16),
                        .page_size = up_to(256),
                        .max_batch = up_to(64),
                        .max_tokens = up_to(64),
                        .max_context = up_to(200000)};
    const WorkspaceLayout layout(registry.kernels, config, cpu);
    ASSERT_EQ(layout.bytes(), workspace_bytes(config, {}));
    const std::unique_ptr<std::byte[]> memory(new std::byte[layout.bytes() + 256]);
    std::byte* const start = memory.get() + up_to(256);
    EXPECT_GE(static_cast<void*>(WorkspaceLayout::fault(start)), start);
    const void* used = WorkspaceLayout::fault(start) + 1;
    for (const Operation operation : kAttentionOperations) {
      std::byte* const region = layout.scratch(start, operation);
      EXPECT_EQ(std::bit_cast<std::uintptr_t>(region) % 256, 0);
      EXPECT_LE(used, region);
      for (const KernelEntry& kernel : registry.kernels) {
        if (kernel.traits.operation != operation || kernel.refusal(config, cpu)) continue;
        used = std::max<const void*>(used, region + kernel.scratch_bytes(config, cpu));
      }
    }
    EXPECT_LE(used, start + layout.bytes());
  }
}

}  // namespace
}  // namespace latentia::detail
