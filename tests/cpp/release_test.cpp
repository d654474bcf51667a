// A program written against release 0.1.0. It uses every public name of that release, and fills
// each struct both by position and by name, so a new field must come last. Do not update it.
#include <gtest/gtest.h>

#include <latentia/attention.hpp>
#include <latentia/model.hpp>
#include <latentia/page_pool.hpp>
#include <latentia/sizing.hpp>
#include <latentia/step.hpp>
#include <type_traits>

namespace {

namespace lt = latentia;

template <class Enum, class... Rest>
constexpr bool numbered_from_zero(Enum first, Rest... rest) {
  int expected = 0;
  return static_cast<int>(first) == 0 && ((static_cast<int>(rest) == ++expected) && ...);
}

static_assert(numbered_from_zero(lt::DType::bfloat16, lt::DType::float16, lt::DType::float32,
                                 lt::DType::int32, lt::DType::int64, lt::DType::uint8));
static_assert(numbered_from_zero(lt::DeviceType::cpu, lt::DeviceType::cuda));
static_assert(numbered_from_zero(lt::CacheFormat::native, lt::CacheFormat::fp8,
                                 lt::CacheFormat::fp8_block));
static_assert(numbered_from_zero(lt::RotaryStyle::none, lt::RotaryStyle::interleaved,
                                 lt::RotaryStyle::half_split));
static_assert(numbered_from_zero(lt::Operation::decode, lt::Operation::prefill));
static_assert(numbered_from_zero(lt::Verdict::chosen, lt::Verdict::slower, lt::Verdict::excluded,
                                 lt::Verdict::unsupported));
static_assert(numbered_from_zero(lt::LayerKind::other, lt::LayerKind::mla,
                                 lt::LayerKind::mla_with_indexer));
static_assert(numbered_from_zero(lt::Form::absorbed, lt::Form::expanded));
static_assert(std::is_base_of_v<std::runtime_error, lt::Error> &&
              std::is_base_of_v<lt::Error, lt::PoolFull>);
static_assert(std::is_nothrow_move_constructible_v<lt::Attention> &&
              std::is_nothrow_move_assignable_v<lt::Attention>);
static_assert(lt::element_bytes(lt::DType::int64) == 8 && lt::TensorView::kMaxRank >= 4);

// The fields that the library fills in, and that a program reads.
template <class... Fields>
constexpr bool exist(Fields... /*fields*/) {
  return true;
}

using lt::CacheSize, lt::Chunk, lt::KernelCheck, lt::KernelReport, lt::Model, lt::PoolSize,
    lt::StepPlan, lt::StepWorkspace;
static_assert(exist(&KernelReport::name, &KernelReport::backend, &KernelReport::operation,
                    &KernelReport::verdict, &KernelReport::reason, &KernelReport::slowdown));
static_assert(exist(&KernelCheck::name, &KernelCheck::operation, &KernelCheck::error,
                    &KernelCheck::failure));
static_assert(exist(&Model::name, &Model::layers, &Model::total_layers, &Model::draft_layers,
                    &Model::layer_kinds, &Model::heads, &Model::latent_dim, &Model::rope_dim,
                    &Model::nope_dim, &Model::value_dim, &Model::softmax_scale, &Model::max_context,
                    &Model::dtype, &Model::hidden_size, &Model::q_lora_rank, &Model::norm_epsilon,
                    &Model::attention_bias, &Model::rotary_style, &Model::rope_type,
                    &Model::rope_theta, &Model::rope_factor, &Model::original_context,
                    &Model::inverse_frequencies, &Model::rotary_scale, &Model::indexer_layers,
                    &Model::indexer_dim, &Model::indexer_top_k, &Model::layer_refusal));
static_assert(exist(&PoolSize::name, &PoolSize::layers, &PoolSize::row_bytes, &PoolSize::pages,
                    &PoolSize::bytes));
static_assert(exist(&CacheSize::budget_bytes, &CacheSize::workspace_bytes,
                    &CacheSize::activation_bytes, &CacheSize::pools, &CacheSize::unused_bytes,
                    &CacheSize::bytes_per_token, &CacheSize::pages, &CacheSize::tokens,
                    &CacheSize::request_length, &CacheSize::requests));
static_assert(exist(&StepWorkspace::chunk_tokens, &StepWorkspace::bytes, &StepWorkspace::positions,
                    &StepWorkspace::slots, &StepWorkspace::query, &StepWorkspace::output,
                    &StepWorkspace::lse, &StepWorkspace::latent_query,
                    &StepWorkspace::latent_output, &StepWorkspace::latent, &StepWorkspace::rope,
                    &StepWorkspace::keys_values, &StepWorkspace::chunk_output,
                    &StepWorkspace::chunk_lse));
static_assert(exist(&Chunk::first_request, &Chunk::first_query, &Chunk::q_indptr, &Chunk::kv_indptr,
                    &Chunk::starts));
static_assert(exist(&StepPlan::forms, &StepPlan::token_requests, &StepPlan::token_keys,
                    &StepPlan::absorbed_rows, &StepPlan::expanded_rows, &StepPlan::q_indptr,
                    &StepPlan::kv_lens, &StepPlan::max_q_len, &StepPlan::chunks));

constexpr lt::Device kCpu{lt::DeviceType::cpu, 0};
constexpr lt::Config kConfig{1, 0.5, 2, 2,  2,    2, lt::DType::float32, lt::CacheFormat::native,
                             4, 3,   8, 16, true, 0};

class Release : public testing::Test {
 protected:
  lt::TensorView floats(std::initializer_list<std::int64_t> shape, float value = 0) {
    return lt::dense_view(floats_.emplace_back(64, value).data(), lt::DType::float32, kCpu, shape);
  }

  lt::TensorView integers(std::vector<std::int32_t> values,
                          std::initializer_list<std::int64_t> shape) {
    return lt::dense_view(integers_.emplace_back(std::move(values)).data(), lt::DType::int32, kCpu,
                          shape);
  }

  static float first(const lt::TensorView& view) { return *static_cast<float*>(view.data); }

 private:
  std::vector<std::vector<float>> floats_;
  std::vector<std::vector<std::int32_t>> integers_;
};

TEST_F(Release, StructsKeepTheirOrder) {
  EXPECT_EQ(kConfig, (lt::Config{.heads = 1,
                                 .softmax_scale = 0.5,
                                 .latent_dim = 2,
                                 .rope_dim = 2,
                                 .nope_dim = 2,
                                 .value_dim = 2,
                                 .dtype = lt::DType::float32,
                                 .cache_format = lt::CacheFormat::native,
                                 .page_size = 4,
                                 .max_batch = 3,
                                 .max_tokens = 8,
                                 .max_context = 16,
                                 .batch_invariant = true,
                                 .force_splits = 0}));
  EXPECT_EQ(lt::Config{}, (lt::Config{0, 0, 512, 64, 128, 128, lt::DType::bfloat16,
                                      lt::CacheFormat::native, 64, 256, 8192, 163840, false, 0}));
  EXPECT_EQ(kCpu, (lt::Device{.type = lt::DeviceType::cpu, .index = 0}));
  const lt::TensorView view{nullptr, lt::DType::int32, kCpu, 1, {5}, {2}};
  EXPECT_TRUE(view.data == nullptr && view.dtype == lt::DType::int32 && view.device == kCpu &&
              view.rank == 1 && view.shape[0] == 5 && view.strides[0] == 2);
  const lt::Dispatch dispatch{"a", "b", "c", "d"};
  EXPECT_EQ(
      dispatch.backend + dispatch.decode_backend + dispatch.prefill_backend + dispatch.tuning_table,
      "abcd");
  const lt::BatchShape shape{2, 3};
  EXPECT_TRUE(shape.requests == 2 && shape.max_q_len == 3);
  const lt::PlanOptions plan{2, false, view};
  EXPECT_TRUE(plan.max_q_len == 2 && !plan.causal && plan.tree_mask.has_value());
  const lt::SizingOptions sizing{1, 2, 3, true, 4, 5, 6, {7}};
  EXPECT_TRUE(sizing.workspace_bytes == 1 && sizing.activation_bytes == 2 && sizing.layers == 3 &&
              sizing.draft && sizing.pipeline_parallel == 4 && sizing.context_parallel == 5 &&
              sizing.average_length == 6 && sizing.pool_ratios.size() == 1);
  const lt::StepOptions step{{1, 2, 3, 4, 5, 6, 7, 8}, lt::Form::expanded, 9};
  const lt::FormCosts& costs = step.costs;
  EXPECT_TRUE(costs.absorbed_launch == 1 && costs.absorb_flop == 2 && costs.decode_flop == 3 &&
              costs.expanded_launch == 4 && costs.gather_byte == 5 && costs.expand_flop == 6 &&
              costs.prefill_flop == 7 && costs.prefill_tile == 8 &&
              step.form == lt::Form::expanded && step.chunk_tokens == 9);
}

TEST_F(Release, AttentionTakesTheSameCalls) {
  const lt::Stream stream = nullptr;
  lt::validate(kConfig);
  EXPECT_GT(lt::workspace_bytes(kConfig, kCpu), 0);
  lt::Attention attention(kConfig, kCpu, {}, std::nullopt);
  EXPECT_TRUE(attention.config() == kConfig && attention.device() == kCpu);
  const lt::Tensor rows = attention.new_cache(1);
  const lt::CacheView cache(rows, std::nullopt);
  EXPECT_TRUE(rows.memory && cache.rows.data == rows.data && !cache.scale);

  const auto zero = integers({0}, {1});
  const auto indptr = integers({0, 1}, {2});
  const auto table = integers({0}, {1, 1});
  const lt::NormAndRotary steps{
      floats({1, 1, 2}),          zero, floats({2}, 1), floats({1}, 1), 0.5F, 2,
      lt::RotaryStyle::half_split};
  EXPECT_TRUE(steps.q_rope.rank == 3 && steps.positions.data == zero.data &&
              steps.norm_weight.shape[0] == 2 && steps.inverse_frequencies.shape[0] == 1 &&
              steps.norm_epsilon == 0.5F && steps.rotary_scale == 2 &&
              steps.rotary_style == lt::RotaryStyle::half_split);
  attention.fused_append(cache, floats({1, 2}), floats({1, 2}), zero, steps, stream);
  attention.append(cache, floats({1, 2}, 3), floats({1, 2}), zero, stream);
  std::int64_t accepted = 1;
  attention.keep_accepted(rows, table, zero, lt::dense_view(&accepted, lt::DType::int64, kCpu, {1}),
                          stream);
  const auto gathered = floats({1, 2});
  attention.gather(cache, table, zero, indptr, gathered, floats({1, 2}), stream);
  EXPECT_EQ(first(gathered), 3);

  const auto query = floats({1, 1, 2});
  const auto output = [this] { return lt::Output{floats({1, 1, 2}), floats({1, 1})}; };
  const lt::Output decoded = output();
  const lt::Output picked = output();
  const lt::Output prefilled = output();
  const lt::Output merged = output();
  attention.plan(indptr, integers({1}, {1}), table, {.max_q_len = 1, .causal = true}, stream);
  attention.decode(query, query, cache, decoded, stream);
  attention.sparse(query, query, cache, table, picked, stream);
  attention.prefill(floats({1, 1, 4}), query, floats({1, 2}), floats({1, 1, 2}, 5), indptr, indptr,
                    prefilled, true, stream);
  lt::merge(decoded, prefilled, merged, stream, "auto");
  attention.check();
  EXPECT_FLOAT_EQ(first(picked.out), 3);
  EXPECT_FLOAT_EQ(first(merged.out), 4);
  EXPECT_NEAR(first(merged.lse), 0.693147, 1e-5);

  // The same without the arguments that have defaults, and with a braced output.
  attention.plan(indptr, integers({1}, {1}), table);
  attention.decode(query, query, rows, {decoded.out, decoded.lse});
  attention.sparse(query, query, rows, table, {picked.out, picked.lse});
  attention.sparse(query, query, rows, table, {picked.out, picked.lse}, nullptr);
  lt::merge(decoded, picked, merged);
  EXPECT_FLOAT_EQ(first(merged.out), 3);
  for (const KernelCheck& check : attention.self_check()) EXPECT_EQ(check.failure, "");
  EXPECT_FALSE(attention.decode_kernel().empty() || attention.sparse_kernel().empty() ||
               attention.prefill_kernel().empty() || attention.explain().empty());
  EXPECT_FALSE(lt::explain(kConfig, kCpu).empty() || lt::explain(kConfig, kCpu, {}, {}).empty());
}

TEST_F(Release, ModelsSizingAndStepsTakeTheSameCalls) {
  const Model model = Model::from_config("deepseek-v3");
  EXPECT_FALSE(Model::presets().empty());
  EXPECT_THROW(Model::from_json("{}"), lt::Error);
  EXPECT_EQ(model.cache_bytes_per_token(), 61 * lt::cache_row_bytes(model.config()));
  EXPECT_EQ(model.cache_bytes_per_token(lt::CacheFormat::fp8_block), 61 * 656);
  EXPECT_EQ(lt::size_cache(model, model.config(8), 1 << 30).pages, 238);
  EXPECT_EQ(lt::size_cache(model, model.config(8), 1 << 30, {.layers = 122}).pages, 119);

  lt::PagePool pool(2);
  const lt::PagePool::Allocation taken = pool.allocate(1);
  const std::vector<lt::PagePool::Key> keys{9};
  pool.publish(taken.pages[0], keys[0]);
  pool.retain(taken.pages);
  pool.release(taken.pages);
  EXPECT_EQ(pool.allocate(1, keys).shared, 1);
  EXPECT_TRUE(pool.pages() == 2 && pool.used() == 1 && pool.peak_used() == 1 &&
              pool.available() == 1);

  const lt::FormCosts costs = lt::measured_form_costs(lt::DeviceType::cpu);
  EXPECT_GT(lt::form_seconds(kConfig, costs, lt::Form::absorbed, 1, 4), 0);
  EXPECT_GE(lt::step_workspace(kConfig).bytes, lt::step_workspace(kConfig, 8).bytes);
  const std::vector<std::int64_t> q_lens{2};
  const std::vector<std::int64_t> kv_lens{5};
  const StepPlan plan = lt::plan_step(kConfig, {costs, lt::Form::absorbed}, q_lens, kv_lens);
  EXPECT_EQ(plan.token_requests, (std::vector<std::int32_t>{0, 0}));
  EXPECT_EQ(plan.token_keys, (std::vector<std::int32_t>{3, 4}));
}

TEST_F(Release, ValuesKeepTheirNames) {
  EXPECT_EQ(lt::name_of(lt::DType::bfloat16), "bfloat16");
  EXPECT_EQ(lt::name_of(kCpu), "cpu");
  EXPECT_EQ(lt::name_of(lt::CacheFormat::fp8_block), "fp8_block");
  EXPECT_EQ(lt::name_of(lt::RotaryStyle::half_split), "half_split");
  EXPECT_EQ(lt::name_of(lt::Operation::prefill), "prefill");
  EXPECT_EQ(lt::name_of(lt::Verdict::excluded), "excluded");
}

}  // namespace
