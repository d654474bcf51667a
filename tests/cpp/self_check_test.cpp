// The self-check finds a kernel that gets any one of its declared features wrong. Barring is tested
// in dispatch_test.cpp.
#include <gtest/gtest.h>

#include "api/self_check/indexer_trial.hpp"
#include "backends/interface/host_ops.hpp"
#include "backends/reference/elements.hpp"
#include "backends/reference/kernels.hpp"
#include "dispatch/registry.hpp"
#include "latentia/attention.hpp"

namespace latentia::detail {
namespace {

constexpr Config kConfig{.heads = 4,
                         .softmax_scale = 0.2,
                         .latent_dim = 256,
                         .rope_dim = 8,
                         .nope_dim = 16,
                         .value_dim = 16};

// These run the reference on arguments that `spoil` has changed.
struct SpoiledDecode final : DecodeKernel {
  using Spoil = void (*)(Batch&, DecodeArgs&);
  SpoiledDecode(std::unique_ptr<Kernel> right, Spoil spoil)
      : right(std::move(right)), spoil(spoil) {}
  void plan(const Batch& /*batch*/, Stream /*stream*/) override {}
  void decode(const Batch& batch, const DecodeArgs& args, Stream stream) override {
    auto [own_batch, own_args] = std::pair(batch, args);
    spoil(own_batch, own_args);
    static_cast<DecodeKernel&>(*right).decode(own_batch, own_args, stream);
  }
  std::unique_ptr<Kernel> right;
  Spoil spoil;
};

struct SpoiledSparse final : SparseKernel {
  using Spoil = void (*)(SparseArgs&);
  SpoiledSparse(std::unique_ptr<Kernel> right, Spoil spoil)
      : right(std::move(right)), spoil(spoil) {}
  void sparse(const SparseArgs& args, Stream stream) override {
    SparseArgs own = args;
    spoil(own);
    static_cast<SparseKernel&>(*right).sparse(own, stream);
  }
  std::unique_ptr<Kernel> right;
  Spoil spoil;
};

struct SpoiledIndexer final : IndexerKernel {
  using Spoil = void (*)(IndexerBatch&, SelectArgs&);
  SpoiledIndexer(std::unique_ptr<Kernel> right, Spoil spoil)
      : right(std::move(right)), spoil(spoil) {}
  void plan(const IndexerBatch& /*batch*/, Stream /*stream*/) override {}
  void select(const IndexerBatch& batch, const SelectArgs& args, Stream stream) override {
    auto [own_batch, own_args] = std::pair(batch, args);
    spoil(own_batch, own_args);
    static_cast<IndexerKernel&>(*right).select(own_batch, own_args, stream);
  }
  std::unique_ptr<Kernel> right;
  Spoil spoil;
};

template <class Spoiled, class Entry>
Entry spoiled(Entry entry, typename Spoiled::Spoil spoil) {
  entry.traits.name = "spoiled";
  entry.create = [create = entry.create, spoil](const auto& context) {
    return std::make_unique<Spoiled>(create(context), spoil);
  };
  return entry;
}

// Why the self-check bars `entry`, which the reference then replaces.
std::string failure_of(const KernelEntry& entry, const Config& config = kConfig) {
  Registry registry{reference_entries(), builtin_registry().ops};
  registry.kernels.insert(registry.kernels.begin(), entry);
  std::string failures;
  for (const KernelCheck& check : Attention(registry, config, {}).self_check()) {
    EXPECT_TRUE(check.failure.empty() || check.name == "spoiled") << check.failure;
    failures += check.failure;
  }
  return failures;
}

bool contains(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

TEST(SelfCheck, FindsADecodeKernelThatIgnoresAFeature) {
  const auto failure = [](SpoiledDecode::Spoil spoil, const Config& config = kConfig) {
    return failure_of(spoiled<SpoiledDecode>(reference_entry(Operation::decode), spoil), config);
  };
  EXPECT_EQ(failure([](Batch&, DecodeArgs&) {}), "");
  EXPECT_PRED2(contains, failure([](Batch& batch, DecodeArgs&) { batch.tree_mask = {}; }),
               "with tree_mask");
  EXPECT_PRED2(contains,
               failure([](Batch&, DecodeArgs& args) { args.empty_lse = DecodeArgs().empty_lse; }),
               "an LSE of -inf");
  Config invariant = kConfig;
  invariant.batch_invariant = true;
  const auto drop_a_lone_requests_key = [](Batch& batch, DecodeArgs&) {
    if (batch.kv_lens.shape[0] == 1) --*static_cast<std::int32_t*>(batch.kv_lens.data);
  };
  EXPECT_PRED2(contains, failure(drop_a_lone_requests_key, invariant), "depend on its batch");
}

TEST(SelfCheck, AllowsTheErrorOfFp8ProductsOnlyWhereTheyAreDeclaredAndAskedFor) {
  // A cache scale that is off by 0.4% stands for rounding, and one off by 10% for a mistake.
  const SpoiledDecode::Spoil slightly = [](Batch&, DecodeArgs& args) {
    *const_cast<float*>(args.cache.scale) *= 1.004F;
  };
  const SpoiledDecode::Spoil badly = [](Batch&, DecodeArgs& args) {
    *const_cast<float*>(args.cache.scale) *= 1.1F;
  };
  const auto failure = [](SpoiledDecode::Spoil spoil, bool is_declared, bool is_asked_for) {
    KernelEntry entry = spoiled<SpoiledDecode>(reference_entry(Operation::decode), spoil);
    if (is_declared) entry.traits.features.insert(Feature::fp8_products);
    Config config = kConfig;
    config.cache_format = CacheFormat::fp8;
    config.fp8_products = is_asked_for;
    return failure_of(entry, config);
  };
  EXPECT_EQ(failure(slightly, true, true), "");
  EXPECT_NE(failure(slightly, true, false), "");
  EXPECT_NE(failure(slightly, false, true), "");
  EXPECT_NE(failure(badly, true, true), "");
}

TEST(SelfCheck, FindsASparseKernelThatIgnoresAFeature) {
  for (const SpoiledSparse::Spoil spoil : std::initializer_list<SpoiledSparse::Spoil>{
           [](SparseArgs& args) { args.lists[0].indices.shape[1] -= 20; },
           [](SparseArgs& args) { args.lists[0].lengths = {}; },
           [](SparseArgs& args) { args.lists[1].lengths = {}; },
           [](SparseArgs& args) { args.lists[1] = {}; }, [](SparseArgs& args) { args.sinks = {}; },
           [](SparseArgs& args) { args.max_logits = {}; }}) {
    Config config = kConfig;
    config.cache_format = CacheFormat::fp8_v4;
    config.rope_in_value = true;
    EXPECT_NE(failure_of(spoiled<SpoiledSparse>(reference_entry(Operation::sparse), spoil), config),
              "");
  }
}

TEST(SelfCheck, FindsAnIndexerThatIgnoresAnArgument) {
  const DeviceInfo cpu = reference_ops().info(0);
  checking::IndexerTrial trial({.heads = 4, .top_k = 16}, cpu, reference_ops());
  const auto failure = [&](SpoiledIndexer::Spoil spoil) {
    return trial.judge(spoiled<SpoiledIndexer>(reference_indexer_entry(), spoil)).failure;
  };
  EXPECT_EQ(failure([](IndexerBatch&, SelectArgs&) {}), "");
  EXPECT_NE(failure([](IndexerBatch& batch, SelectArgs&) { batch.ratio = 1; }), "");
  EXPECT_NE(failure([](IndexerBatch&, SelectArgs& args) { args.slots = false; }), "");
  EXPECT_NE(failure([](IndexerBatch&, SelectArgs& args) { args.weights.strides[0] = 0; }), "");
  EXPECT_NE(failure([](IndexerBatch&, SelectArgs& args) { --args.picked.shape[0]; }), "");
}

// The reference's operations, of which one does nothing.
class IdleOps final : public HostOps {
 public:
  explicit IdleOps(Operation idle) : idle_(idle) {}

  void locate(const LocateArgs& args, FaultWord* fault, Stream stream) const override {
    if (idle_ != Operation::locate) reference_ops().locate(args, fault, stream);
  }
  void append(const AppendArgs& args, FaultWord* fault, Stream stream) const override {
    if (idle_ != Operation::append) reference_ops().append(args, fault, stream);
  }
  void fused_append(const FusedAppendArgs& args, FaultWord* fault, Stream stream) const override {
    if (idle_ != Operation::fused_append) reference_ops().fused_append(args, fault, stream);
  }
  void gather(const GatherArgs& args, FaultWord* fault, Stream stream) const override {
    if (idle_ != Operation::gather) reference_ops().gather(args, fault, stream);
  }
  void keep_accepted(const KeepAcceptedArgs& args, FaultWord* fault, Stream stream) const override {
    if (idle_ != Operation::keep_accepted) reference_ops().keep_accepted(args, fault, stream);
  }
  void merge(const MergeArgs& args, Stream stream) const override {
    if (idle_ != Operation::merge) reference_ops().merge(args, stream);
  }

 private:
  Operation idle_;
};

TEST(SelfCheck, AWrongDeviceOperationIsAnErrorThatNamesIt) {
  using enum Operation;
  for (const Operation idle : {locate, append, fused_append, gather, keep_accepted, merge}) {
    const IdleOps ops(idle);
    const Registry registry{reference_entries(), {{"idle", DeviceType::cpu, &ops}}};
    try {
      Attention(registry, kConfig, {}).self_check();
      ADD_FAILURE() << name_of(idle) << " passed";
    } catch (const Error& error) {
      EXPECT_TRUE(
          std::string(error.what()).starts_with("idle_" + std::string(name_of(idle)) + " failed"))
          << error.what();
    }
  }
}

}  // namespace
}  // namespace latentia::detail
