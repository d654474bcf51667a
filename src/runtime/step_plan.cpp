#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/interface/tokens.hpp"
#include "base/message.hpp"
#include "latentia/step.hpp"

namespace latentia {
namespace {

using detail::fail;

struct Request {
  int queries = 0;
  int keys = 0;
};

std::vector<Request> read_batch(const Config& config, std::span<const std::int64_t> q_lens,
                                std::span<const std::int64_t> kv_lens) {
  if (q_lens.size() != kv_lens.size()) {
    fail("q_lens has ", q_lens.size(), " requests; kv_lens has ", kv_lens.size());
  }
  if (std::ssize(q_lens) > config.max_batch) {
    fail("q_lens has ", q_lens.size(), " requests; max_batch is ", config.max_batch);
  }
  std::vector<Request> batch;
  std::int64_t tokens = 0;
  for (std::size_t index = 0; index < q_lens.size(); ++index) {
    const std::int64_t queries = q_lens[index];
    const std::int64_t keys = kv_lens[index];
    if (keys < 0 || keys > config.max_context) {
      fail("kv_lens[", index, "] is ", keys, "; it must be from 0 to max_context, ",
           config.max_context);
    }
    if (queries < 0 || queries > keys) {
      fail("q_lens[", index, "] is ", queries, "; it must be from 0 to kv_lens[", index, "], ",
           keys, ", which includes the new tokens");
    }
    tokens += queries;
    // Nothing reads the keys of a request without queries.
    batch.push_back({static_cast<int>(queries), queries > 0 ? static_cast<int>(keys) : 0});
  }
  if (tokens > config.max_tokens) {
    fail("q_lens add up to ", tokens, " tokens; max_tokens is ", config.max_tokens);
  }
  return batch;
}

// Each request takes its cheaper form. If the total saving is less than the cost of the added
// launches, the whole step stays absorbed.
std::vector<Form> choose_forms(const Config& config, const FormCosts& costs, int chunk_tokens,
                               const std::vector<Request>& batch) {
  std::vector<Form> forms;
  double saving = 0;
  std::int64_t expanded_keys = 0;
  bool any_absorbed = false;
  for (const auto [queries, keys] : batch) {
    const double gain = form_seconds(config, costs, Form::absorbed, queries, keys) -
                        form_seconds(config, costs, Form::expanded, queries, keys);
    forms.push_back(gain > 0 ? Form::expanded : Form::absorbed);
    if (gain > 0) {
      saving += gain;
      expanded_keys += keys;
    } else if (queries > 0) {
      any_absorbed = true;
    }
  }
  const std::int64_t chunks = (expanded_keys + chunk_tokens - 1) / chunk_tokens;
  saving -= static_cast<double>(chunks) * costs.expanded_launch;
  saving += any_absorbed ? 0 : costs.absorbed_launch;
  if (saving <= 0) std::ranges::fill(forms, Form::absorbed);
  return forms;
}

// Takes `counts[i]` keys from the end of what is left of each request.
Chunk take_chunk(std::vector<Request>& left, const std::vector<int>& counts) {
  std::size_t first = 0;
  std::size_t last = counts.size();
  Chunk chunk{.q_indptr = {0}, .kv_indptr = {0}, .starts = {}};
  for (; counts[first] == 0; ++first) chunk.first_query += left[first].queries;
  while (counts[last - 1] == 0) --last;
  chunk.first_request = static_cast<int>(first);
  for (std::size_t index = first; index < last; ++index) {
    left[index].keys -= counts[index];
    chunk.starts.push_back(left[index].keys);
    chunk.q_indptr.push_back(chunk.q_indptr.back() + left[index].queries);
    chunk.kv_indptr.push_back(chunk.kv_indptr.back() + counts[index]);
  }
  return chunk;
}

// The first chunk has the new keys, and as much context as fits. That is correct because the causal
// mask is aligned at the last key, and it means that a step whose keys all fit needs no merge.
std::vector<Chunk> cut_chunks(std::vector<Request> left, int chunk_tokens) {
  std::vector<Chunk> chunks;
  std::vector<int> counts(left.size());
  std::ranges::transform(left, counts.begin(), &Request::queries);
  while (std::ranges::any_of(left, [](const Request& request) { return request.keys > 0; })) {
    int room = chunk_tokens - std::reduce(counts.begin(), counts.end());
    for (std::size_t index = 0; index < left.size(); ++index) {
      const int more = std::min(room, left[index].keys - counts[index]);
      counts[index] += more;
      room -= more;
    }
    chunks.push_back(take_chunk(left, counts));
    std::ranges::fill(counts, 0);
  }
  return chunks;
}

void list_tokens(const std::vector<Request>& batch, StepPlan& plan) {
  plan.whole_q_indptr = {0};
  for (const auto [queries, keys] : batch) {
    plan.whole_q_indptr.push_back(plan.whole_q_indptr.back() + queries);
    plan.whole_kv_lens.push_back(keys);
  }
  const detail::StepTokens step{plan.whole_q_indptr.data(), plan.whole_kv_lens.data(),
                                static_cast<int>(batch.size()), plan.whole_q_indptr.back()};
  for (int request = 0; request < step.requests; ++request) {
    const detail::RequestRows rows = step.rows(request);
    for (int token = rows.begin; token < rows.end; ++token) {
      plan.token_requests.push_back(request);
      plan.token_keys.push_back(step.key_of(token, request));
    }
  }
}

// Plans the sparse requests, and returns the batch with those left empty.
std::vector<Request> take_sparse(const StepOptions& options, std::vector<Request> batch,
                                 StepPlan& plan) {
  const bool all = options.form == Form::sparse;
  plan.sparse_q_indptr = {0};
  for (std::size_t index = 0; index < batch.size(); ++index) {
    const bool sparse = all || (options.top_k && batch[index].keys > *options.top_k);
    const Request taken = sparse ? std::exchange(batch[index], {}) : Request{};
    for (int query = 0; query < taken.queries; ++query) {
      plan.sparse_rows.push_back(plan.whole_q_indptr[index] + query);
    }
    plan.sparse_q_indptr.push_back(plan.sparse_q_indptr.back() + taken.queries);
    plan.sparse_kv_lens.push_back(taken.keys);
    plan.sparse_max_q_len = std::max(plan.sparse_max_q_len, taken.queries);
  }
  return batch;
}

}  // namespace

StepPlan plan_step(const Config& config, const StepOptions& options,
                   std::span<const std::int64_t> q_lens, std::span<const std::int64_t> kv_lens) {
  const int chunk_tokens = step_workspace(config, options.chunk_tokens).chunk_tokens;
  const std::vector<Request> whole = read_batch(config, q_lens, kv_lens);

  StepPlan plan;
  list_tokens(whole, plan);
  const std::vector<Request> batch = take_sparse(options, whole, plan);
  plan.forms = options.form ? std::vector(batch.size(), *options.form)
                            : choose_forms(config, options.costs, chunk_tokens, batch);
  plan.q_indptr = {0};
  std::vector<Request> expanded(batch.size());
  for (std::size_t index = 0; index < batch.size(); ++index) {
    const Request& request = batch[index];
    if (plan.sparse_kv_lens[index] > 0) plan.forms[index] = Form::sparse;
    const bool absorbs = plan.forms[index] == Form::absorbed;
    auto& rows = absorbs ? plan.absorbed_rows : plan.expanded_rows;
    for (int query = 0; query < request.queries; ++query) {
      rows.push_back(plan.whole_q_indptr[index] + query);
    }
    plan.q_indptr.push_back(static_cast<std::int32_t>(plan.absorbed_rows.size()));
    plan.kv_lens.push_back(absorbs ? request.keys : 0);
    if (absorbs) {
      plan.max_q_len = std::max(plan.max_q_len, request.queries);
    } else {
      expanded[index] = request;
    }
  }
  plan.chunks = cut_chunks(std::move(expanded), chunk_tokens);
  return plan;
}

}  // namespace latentia
