// A plan that attends to shared keys once, for the stacked rows of all the requests that have them.
//
// A segment is a run of keys and the tokens that read it. A request reads up to kLevels segments
// with others, each with fewer of them, and then one of its own. A unit is as many of a segment's
// tokens as a block has rows for. Units are laid end to end by cost and cut into equal shares, so
// those that compute limits run beside those that memory limits.
//
// The units of one segment should meet each key at the same time, so that all but one find it in
// L2. They are therefore first cut at the same keys into whole shares, each pinned to a partition
// of its own. Only what is left of them joins the line.
#pragma once

#include <climits>

#include "backends/cuda/plan/piece.hpp"
#include "backends/cuda/plan/prefix_links.hpp"

namespace latentia::detail::gpu {

// A larger step keeps the plain plan.
struct StackLimits {
  static constexpr int kLevels = 4;
  static constexpr int kRequests = 1024;
  static constexpr int kTokens = 2048;
  static constexpr int kUnits = 2048;
  static constexpr int kKeys = 1 << 24;  // Of a request, so that costs add up in 32 bits.
};

// Microseconds that a partition takes for a tile, and the size of L2.
struct TileCosts {
  float read;     // While all partitions read from memory.
  float plain;    // The plain kernel's products.
  float stacked;  // The stacked kernel's.
  int l2_tiles;
};

struct StackParams {
  StepTables step;
  PlanView plan;  // It replaces the plain plan, if it is the quicker.
  PrefixLink* links;
  StackedToken* tokens;  // For each unit, `unit_tokens` of them.
  Divisor unit_tokens;
  Divisor merge_tokens;  // The most in a SplitPiece, and in a unit of the plain plan.
  int heads;
  int partitions;
  int max_tokens;
  int unit_capacity;
  int partial_capacity;  // In rows.
  TileCosts costs;
  bool causal;
  bool is_forced;  // Whether it need not be the quicker.
};

// All of a team's threads call run(). Each of the team's calls ends with a barrier:
//   each(count, body)         calls body(index) for every index.
//   any(count, holds)         likewise, and tells whether any held.
//   scan(count, value, keep)  calls keep(index, the sum of earlier values), and returns the total.
// Team::add and Team::lower are atomic.
template <class Team>
class StackPlanner : StackLimits {
  static constexpr int kTileKeys = 64;
  // Of the first level. It doubles with each, so that a few early forks cannot use them all up.
  static constexpr int kFewestKeys = 256;
  static constexpr int kPieceTiles = 3;  // What starting and ending a piece costs.
  static constexpr int kNoOwner = -1;

  struct Request {
    int first_token;
    int tokens;
    int kv_len;
    int shared_keys;
    PrefixLink link;
  };

  // It is kept at the index of its first request, which is its owner.
  struct Segment {
    int key_begin;
    int key_end;
    int tokens;
    int first_unit;
  };

  // Where a request's tokens stand at one level.
  struct Seat {
    std::int16_t owner;
    std::int16_t first_token;  // Among the segment's.
  };

  struct Unit {
    std::int16_t level;
    std::int16_t owner;
    std::int16_t pinned;  // Its first parts, which have a partition each.
    std::int16_t first_pinned;
    std::int16_t first_partition;  // Of its parts on the line.
    std::int16_t line_parts;
    int first_tile;  // Where those start on the line.
  };

  struct Token {
    std::int16_t request;
    std::int16_t parts;
    int partial_row;
  };

 public:
  struct Memory {
    Request requests[kRequests];
    Segment segments[kLevels + 1][kRequests];
    Seat seats[kLevels + 1][kRequests];
    Unit units[kUnits];
    Token tokens[kTokens];
    int first_units[WorkShape::kMaxPartitions];
  };

  LATENTIA_HOST_DEVICE StackPlanner(const StackParams& params, Memory& memory, Team& team)
      : params_(params), memory_(memory), team_(team), batch_(params.step.batch) {}

  // False if it has left the plain plan as it was.
  LATENTIA_HOST_DEVICE bool run() {
    if (!read_requests()) return false;
    while (levels_ < kLevels && find_segments(levels_)) ++levels_;
    if (levels_ == 0) return false;
    seat_requests();
    if (!list_units()) return false;
    const int cost = sum(unit_count_, [&](int unit) { return tiles_of(unit) + kPieceTiles; });
    if (!params_.is_forced && !is_quicker(cost)) return false;
    cut_units(cost);
    if (!place_partial_rows()) return false;
    write_tokens();
    write_pieces();
    write_merge();
    return true;
  }

 private:
  template <class Value>
  LATENTIA_HOST_DEVICE int sum(int count, Value value) {
    return team_.scan(count, value, [](int /*index*/, int /*before*/) {});
  }

  // Even no keys take a tile.
  LATENTIA_HOST_DEVICE static int tiles(int keys) { return max(keys - 1, 0) / kTileKeys + 1; }

  LATENTIA_HOST_DEVICE static int tiles(const Segment& segment) {
    return tiles(segment.key_end - segment.key_begin);
  }

  LATENTIA_HOST_DEVICE static int groups_of(const Divisor& size, int tokens) {
    return size.quotient(tokens + size.value() - 1);
  }

  LATENTIA_HOST_DEVICE const Segment& segment_of(int unit) const {
    return memory_.segments[memory_.units[unit].level][memory_.units[unit].owner];
  }

  LATENTIA_HOST_DEVICE int tiles_of(int unit) const { return tiles(segment_of(unit)); }

  LATENTIA_HOST_DEVICE bool has_several_units(const Segment& segment) const {
    return segment.tokens > params_.unit_tokens.value();
  }

  // Bad metadata is left to the plain plan, which repairs and reports it.
  LATENTIA_HOST_DEVICE bool read_requests() {
    const StepTables& step = params_.step;
    first_token_ = step.q_indptr[0];
    end_token_ = step.q_indptr[batch_];
    const bool is_bad = team_.any(batch_, [&](int index) {
      const int begin = step.q_indptr[index];
      const int end = step.q_indptr[index + 1];
      const int kv_len = step.kv_lens[index];
      PrefixLink link = params_.links[index];
      link.keys -= link.keys % kTileKeys;
      const bool is_good = 0 <= begin && begin <= end && end <= params_.max_tokens && 0 <= kv_len &&
                           kv_len <= min(step.max_keys, int{kKeys});
      memory_.requests[index] = {begin, is_good ? end - begin : 0, kv_len, 0, link};
      return !is_good;
    });
    return !is_bad && end_token_ - first_token_ <= kTokens;
  }

  // Requests that have the next few keys in common form a group, whose segment ends where the
  // first of them leaves it. False if there is no group.
  LATENTIA_HOST_DEVICE bool find_segments(int level) {
    Segment* const segments = memory_.segments[level];
    Seat* const seats = memory_.seats[level];
    team_.each(batch_, [&](int index) {
      segments[index] = {memory_.requests[index].shared_keys, INT_MAX, 0, 0};
    });
    const bool has_group = team_.any(batch_, [&](int index) {
      const int needed = memory_.requests[index].shared_keys + (kFewestKeys << level);
      int owner = index;
      int common = INT_MAX;
      for (PrefixLink link; (link = memory_.requests[owner].link).keys >= needed;) {
        common = min(common, link.keys);
        owner = link.parent;
      }
      seats[index].owner = static_cast<std::int16_t>(owner);
      if (owner != index) Team::lower(segments[owner].key_end, common);
      return owner != index;
    });
    if (!has_group) return false;
    team_.each(batch_, [&](int index) {
      const int end = segments[seats[index].owner].key_end;
      if (end == INT_MAX) {
        seats[index].owner = kNoOwner;
      } else {
        memory_.requests[index].shared_keys = end;
      }
    });
    return true;
  }

  // In the order of the requests, since a row's seat decides where its keys are cut, and so its
  // last bits. The level after the shared ones holds each request's own keys.
  LATENTIA_HOST_DEVICE void seat_requests() {
    constexpr int kRun = 32;  // Requests that take their seats at once.
    team_.each(batch_, [&](int index) {
      const Request& request = memory_.requests[index];
      memory_.segments[levels_][index] = {request.shared_keys, request.kv_len, request.tokens, 0};
      memory_.seats[levels_][index] = {static_cast<std::int16_t>(index), 0};
      for (int level = 0; level < levels_; ++level) {
        Seat* const seats = memory_.seats[level];
        const int owner = seats[index].owner;
        int before = 0;
        for (int other = index - index % kRun; other < index; ++other) {
          before += seats[other].owner == owner ? memory_.requests[other].tokens : 0;
        }
        seats[index].first_token = static_cast<std::int16_t>(before);
      }
    });
    for (int first = 0; first < batch_; first += kRun) {
      const auto each_seat = [&](auto visit) {
        team_.each(levels_ * kRun, [&](int index) {
          const int request = first + index % kRun;
          if (request >= batch_) return;
          Seat& seat = memory_.seats[index / kRun][request];
          if (seat.owner == kNoOwner) return;
          visit(seat, memory_.segments[index / kRun][seat.owner], memory_.requests[request]);
        });
      };
      each_seat([](Seat& seat, const Segment& segment, const Request& /*request*/) {
        seat.first_token = static_cast<std::int16_t>(seat.first_token + segment.tokens);
      });
      each_seat([](const Seat& /*seat*/, Segment& segment, const Request& request) {
        Team::add(segment.tokens, request.tokens);
      });
    }
  }

  LATENTIA_HOST_DEVICE bool list_units() {
    for (int level = 0; level <= levels_; ++level) {
      Segment* const segments = memory_.segments[level];
      const auto units = [&](int owner) {
        return groups_of(params_.unit_tokens, segments[owner].tokens);
      };
      const int earlier = unit_count_;
      unit_count_ += team_.scan(batch_, units, [&](int owner, int before) {
        const int first = segments[owner].first_unit = earlier + before;
        const int end = min(first + units(owner), params_.unit_capacity);
        for (int unit = first; unit < end; ++unit) {
          memory_.units[unit].level = static_cast<std::int16_t>(level);
          memory_.units[unit].owner = static_cast<std::int16_t>(owner);
        }
      });
    }
    return unit_count_ <= params_.unit_capacity;
  }

  // Of the first `units` units.
  LATENTIA_HOST_DEVICE int distinct_tiles(int units) {
    return sum(units,
               [&](int unit) { return unit == segment_of(unit).first_unit ? tiles_of(unit) : 0; });
  }

  // Either the products or the reads limit a plan. The plain one finds shared keys in L2 if they
  // all fit there, and otherwise about half of the time.
  LATENTIA_HOST_DEVICE bool is_quicker(int cost) {
    constexpr float kExtraMicroseconds = 8;  // For the later start and the longer merge.
    const TileCosts& costs = params_.costs;
    const int plain_tiles = sum(batch_, [&](int index) {
      const Request& request = memory_.requests[index];
      return groups_of(params_.merge_tokens, request.tokens) * tiles(request.kv_len);
    });
    const int reads = distinct_tiles(unit_count_);
    const bool fits = distinct_tiles(memory_.segments[levels_][0].first_unit) <= costs.l2_tiles;
    const auto time = [&](float products, int multiplied, int read) {
      return max(products * static_cast<float>(multiplied), costs.read * static_cast<float>(read));
    };
    return time(costs.stacked, cost, reads) +
               kExtraMicroseconds * static_cast<float>(params_.partitions) <
           time(costs.plain, plain_tiles + batch_, fits ? reads : (reads + plain_tiles) / 2);
  }

  LATENTIA_HOST_DEVICE int line_tiles(int unit) const {
    return tiles_of(unit) - memory_.units[unit].pinned * pinned_share_;
  }

  LATENTIA_HOST_DEVICE void cut_units(int cost) {
    Unit* const units = memory_.units;
    const int partitions = params_.partitions;
    pinned_share_ = ceil_div(cost, partitions);
    pinned_ = team_.scan(
        unit_count_,
        [&](int unit) {
          const bool pins = has_several_units(segment_of(unit));
          return units[unit].pinned =
                     static_cast<std::int16_t>(pins ? (tiles_of(unit) - 1) / pinned_share_ : 0);
        },
        [&](int unit, int before) {
          units[unit].first_pinned = static_cast<std::int16_t>(before);
        });
    // Every unit leaves something for the line, so the line has a partition.
    line_share_ = ceil_div(cost - pinned_ * pinned_share_, partitions - pinned_);
    team_.scan(
        unit_count_, [&](int unit) { return line_tiles(unit) + kPieceTiles; },
        [&](int unit, int before) {
          const int begin = units[unit].first_tile = before + kPieceTiles;
          const int first = begin / line_share_;
          const int last = (begin + line_tiles(unit) - 1) / line_share_;
          units[unit].first_partition = static_cast<std::int16_t>(pinned_ + first);
          units[unit].line_parts = static_cast<std::int16_t>(last - first + 1);
        });
  }

  // Calls visit(unit, the token's place in it, the unit's parts) for each unit that has the token.
  template <class Visit>
  LATENTIA_HOST_DEVICE void visit_units(int token, Visit visit) const {
    const int request = memory_.tokens[token].request;
    const int own = first_token_ + token - memory_.requests[request].first_token;
    for (int level = 0; level <= levels_; ++level) {
      const Seat seat = memory_.seats[level][request];
      if (seat.owner == kNoOwner) continue;
      const int within = params_.unit_tokens.quotient(seat.first_token + own);
      const int unit = memory_.segments[level][seat.owner].first_unit + within;
      visit(unit, seat.first_token + own - within * params_.unit_tokens.value(),
            memory_.units[unit].pinned + memory_.units[unit].line_parts);
    }
  }

  LATENTIA_HOST_DEVICE int token_count() const { return end_token_ - first_token_; }

  // The parts of a row lie side by side, whichever units they come from, as the merge expects.
  LATENTIA_HOST_DEVICE bool place_partial_rows() {
    Token* const tokens = memory_.tokens;
    team_.each(batch_, [&](int index) {
      const Request& request = memory_.requests[index];
      for (int own = 0; own < request.tokens; ++own) {
        tokens[request.first_token - first_token_ + own].request = static_cast<std::int16_t>(index);
      }
    });
    const int rows = team_.scan(
        token_count(),
        [&](int token) {
          int all = 0;
          visit_units(token, [&](int /*unit*/, int /*place*/, int parts) { all += parts; });
          tokens[token].parts = static_cast<std::int16_t>(all);
          return all > 1 ? all * params_.heads : 0;
        },
        [&](int token, int before) { tokens[token].partial_row = before; });
    return rows <= params_.partial_capacity;
  }

  LATENTIA_HOST_DEVICE void write_tokens() {
    team_.each(token_count(), [&](int token) {
      StackedToken entry{.first_row = (first_token_ + token) * params_.heads,
                         .partial_row = memory_.tokens[token].partial_row,
                         .parts = memory_.tokens[token].parts};
      visit_units(token, [&](int unit, int place, int parts) {
        params_.tokens[unit * params_.unit_tokens.value() + place] = entry;
        entry.partial_row += parts;
      });
    });
  }

  // A piece that is not the first of its partition is the start of a unit's run on the line, and is
  // kept at that unit's index.
  LATENTIA_HOST_DEVICE Piece piece_of(int index, int partition) const {
    const Unit unit = memory_.units[index];
    const Segment& segment = segment_of(index);
    const int skipped = (index - segment.first_unit) * params_.unit_tokens.value();
    Piece piece{};
    piece.table = params_.step.table(unit.owner);
    piece.request = unit.owner;
    piece.rows = min(params_.unit_tokens.value(), segment.tokens - skipped) * params_.heads;
    piece.first_stacked = index * params_.unit_tokens.value();
    piece.is_reread = has_several_units(segment) ? 1 : 0;
    piece.visible_offset = segment.key_end;
    piece.tree_begin = Piece::kNoTree;
    if (unit.level == levels_) {
      const Request& request = memory_.requests[unit.owner];
      piece.first_row = (request.first_token + skipped) * params_.heads;
      piece.set_mask(request.first_token, request.first_token + request.tokens, request.kv_len,
                     params_.causal);
    }

    int begin = 0;
    int end = 0;
    piece.next = Piece::kNone;
    if (partition < pinned_) {
      piece.part = partition - unit.first_pinned;
      begin = piece.part * pinned_share_;
      end = begin + pinned_share_;
    } else {
      piece.part = unit.pinned + partition - unit.first_partition;
      const int start = (partition - pinned_) * line_share_ - unit.first_tile;
      begin = unit.pinned * pinned_share_ + max(start, 0);
      end = unit.pinned * pinned_share_ + min(start + line_share_, line_tiles(index));
      if (index + 1 < unit_count_ && memory_.units[index + 1].first_partition == partition) {
        piece.next = index + 1;
      }
    }
    piece.key_begin = segment.key_begin + begin * kTileKeys;
    piece.key_end = min(segment.key_begin + end * kTileKeys, segment.key_end);
    piece.likely_page = Piece::kNone;
    return piece;
  }

  LATENTIA_HOST_DEVICE void write_pieces() {
    int* const first_units = memory_.first_units;
    team_.each(params_.partitions, [&](int partition) { first_units[partition] = INT_MAX; });
    team_.each(unit_count_, [&](int index) {
      const Unit unit = memory_.units[index];
      for (int part = 0; part < unit.pinned; ++part) first_units[unit.first_pinned + part] = index;
      for (int part = 0; part < unit.line_parts; ++part) {
        Team::lower(first_units[unit.first_partition + part], index);
      }
    });
    team_.each(params_.partitions + unit_count_, [&](int index) {
      const bool is_first = index < params_.partitions;
      const int unit = is_first ? first_units[index] : index - params_.partitions;
      Piece piece{};
      if (unit != INT_MAX) {
        piece = piece_of(unit, is_first ? index : memory_.units[unit].first_partition);
      }
      if (is_first && piece.key_begin < piece.key_end) {
        piece.likely_page = piece.table[params_.step.page_size.quotient(piece.key_begin)];
      }
      Team::store(is_first ? params_.plan.first_pieces + index : params_.plan.pieces + unit, piece);
    });
  }

  // Neighbouring tokens with as many parts are merged together.
  LATENTIA_HOST_DEVICE bool continues_run(int token) const {
    const int most = params_.merge_tokens.value();
    return token < token_count() && params_.merge_tokens.quotient(token) * most != token &&
           memory_.tokens[token].parts == memory_.tokens[token - 1].parts;
  }

  LATENTIA_HOST_DEVICE void write_merge() {
    const auto pieces = [&](int token) {
      const int parts = memory_.tokens[token].parts;
      return parts > 1 && !continues_run(token) ? parts : 0;
    };
    const int split_pieces = team_.scan(token_count(), pieces, [&](int token, int before) {
      const int parts = pieces(token);
      int end = token + 1;
      while (parts > 0 && continues_run(end)) ++end;
      for (int part = 0; part < parts; ++part) {
        Team::store(
            params_.plan.split_pieces + before + part,
            SplitPiece{(first_token_ + token) * params_.heads, memory_.tokens[token].partial_row,
                       parts, static_cast<std::uint16_t>(part),
                       static_cast<std::uint16_t>((end - token) * params_.heads)});
      }
    });
    team_.each(1, [&](int /*index*/) {
      *params_.plan.header = {params_.plan.signature, split_pieces, first_token_, end_token_};
    });
  }

  const StackParams& params_;
  Memory& memory_;
  Team& team_;
  const int batch_;
  int first_token_ = 0;
  int end_token_ = 0;
  int levels_ = 0;  // The shared ones.
  int unit_count_ = 0;
  int pinned_ = 0;        // The first partitions.
  int pinned_share_ = 0;  // In tiles.
  int line_share_ = 0;
};

}  // namespace latentia::detail::gpu
