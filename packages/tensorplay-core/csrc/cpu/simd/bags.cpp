// Combining rows of a table into bags, without gathering them first.
#include <optional>

#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/simd/matrix_lanes.h"
#include "cpu/walk.h"

namespace tp::cpu::TP_ISA {
namespace {

// The checked arguments (table, rows, bags, kept): entry i puts row `rows[i]` in bag `bags[i]`.
class Entries {
 public:
  explicit Entries(const Call& call) : rows_(call[1].tensor()), bags_(call[2].tensor()) {
    const View &table = call[0].tensor(), &out = call.out();
    if (!is_floating(table.dtype)) {
      fail(ErrorKind::Unsupported, "does not support dtype ", table.dtype);
    }
    count = rows_.view().numel;
    require_fit(table.ndim == 2 && out.ndim == 2 && table.shape[1] == out.shape[1] &&
                bags_.view().numel == count);
    bag_count_ = out.shape[0], width = out.shape[1];
    ahead_ = std::clamp<i64>(2048 / std::max<i64>(width, 1), 4, 32);
    if (!call[3].is_none()) {
      const View& kept = call[3].tensor();
      require_fit(kept.dtype == DType::Bool && kept.contiguous && kept.numel == count);
      kept_ = kept.as<uint8_t>();
    }
    // The sign bit says whether anything is out of range, in a loop that vectorises.
    i64 outside = 0;
    const i64 *rows = rows_.data(), *bags = bags_.data(), last_row = table.shape[0] - 1;
    for (i64 i = 0; i < count; ++i) {
      outside |= rows[i] | (last_row - rows[i]) | bags[i] | (bag_count_ - 1 - bags[i]);
    }
    for (i64 i = 0; outside < 0 && i < count; ++i) {
      if (!is_kept(i)) continue;
      const i64 row = rows[i], bag = bags[i];
      if (row < 0 || row >= table.shape[0]) {
        fail(ErrorKind::Runtime, "index ", row, " is out of range for ", table.shape[0], " rows");
      }
      require_fit(bag >= 0 && bag < bag_count_);
    }
  }

  // Calls `body(first, end, start of the bag)` for each run of kept entries that share a bag. A bag
  // belongs to one thread, which takes its entries in order.
  template <class Body>
  void for_each_run(const Body& body) const {
    constexpr i64 kLongestRun = 64;
    const i64* bags = bags_.data();
    const i64 parts = count * width < 1 << 18 ? 1 : std::min<i64>(thread_count(), bag_count_);
    parallel_tasks(parts, [&](i64 part) {
      const i64 low = bag_count_ * part / parts, high = bag_count_ * (part + 1) / parts;
      InterruptPace pace;
      for (i64 first = 0, end; first < count; first = end) {
        const i64 bag = bags[first], limit = std::min(count, first + kLongestRun);
        end = first + 1;
        if (bag < low || bag >= high || !is_kept(first)) continue;
        while (end < limit && bags[end] == bag && is_kept(end)) ++end;
        body(first, end, bag * width);
        pace.count((end - first) * width);
      }
    });
  }

  // Where the entry's row starts.
  i64 row(i64 entry) const { return rows_.data()[entry] * width; }

  // Rows lie anywhere in a table far larger than the cache. So whoever reads part of one fetches
  // that part of a later one.
  template <int kBytes, class Element>
  TP_INLINE void fetch_ahead(const Element* column, i64 entry) const {
    const char* start =
        reinterpret_cast<const char*>(column + row(std::min(entry + ahead_, count - 1)));
#pragma GCC unroll 8
    for (int at = 0; at < kBytes; at += 64) __builtin_prefetch(start + at);
  }

  bool is_kept(i64 entry) const { return !kept_ || kept_[entry]; }

  i64 count, width;

 private:
  Dense<i64> rows_, bags_;
  const uint8_t* kept_ = nullptr;
  i64 bag_count_, ahead_;
};

// Reads the table where it lies if it can, as converting it could cost far more than the lookups.
template <class Body>
void with_table(const View& table, const Body& body) {
  if (table.dtype == DType::Float64) return body(Dense<double>(table).data(), double());
  if (table.dtype == DType::BFloat16) return body(Dense<BrainHalf>(table).data(), float());
  if (table.dtype == DType::Float16) return body(Dense<Half>(table).data(), float());
  body(Dense<float>(table).data(), float());
}

}  // namespace

TP_KERNEL(_bag_sums) {
  const Entries entries(call);
  const bool scaled = !call[5].is_none();
  require_fit(!scaled || call[5].tensor().numel == entries.count);
  with_table(call[0].tensor(), [&]<class T>(const auto* table, T) {
    const Dense<T> result(call.out(), Dense<T>::Use::Write);
    std::optional<Dense<T>> scales;
    if (scaled) scales.emplace(call[5].tensor());
    std::fill_n(result.data(), call.out().numel, T(0));
    const T* factors = scaled ? scales->data() : nullptr;
    entries.for_each_run([&, width = entries.width](i64 first, i64 end, i64 bag) {
      // Each block of columns stays in registers for the whole run.
      T* out = result.data() + bag;
      i64 column = 0;
      const auto add_blocks = [&]<int kVectors>() __attribute__((always_inline)) {
        for (; column + kVectors * kLanes<T> <= width; column += kVectors * kLanes<T>) {
          Vec<T> sums[kVectors] = {};
          for (i64 entry = first; entry < end; ++entry) {
            entries.fetch_ahead<kVectors * kLanes<T> * sizeof *table>(table + column, entry);
            const auto* values = table + entries.row(entry) + column;
            const T scale = factors ? factors[entry] : 1;
            for (int k = 0; k < kVectors; ++k)
              sums[k] += scale * load_widened<T>(values + k * kLanes<T>);
          }
          for (int k = 0; k < kVectors; ++k) {
            store(out + column + k * kLanes<T>, load(out + column + k * kLanes<T>) + sums[k]);
          }
        }
      };
      add_blocks.template operator()<8>();
      add_blocks.template operator()<4>();
      add_blocks.template operator()<1>();
      for (i64 entry = first; column < width && entry < end; ++entry) {
        entries.fetch_ahead<1>(table + column, entry);
        const auto* values = table + entries.row(entry);
        const T scale = factors ? factors[entry] : 1;
        for (i64 k = 0; k < width % kLanes<T>; ++k) {
          out[column + k] += scale * convert<T>(values[column + k]);
        }
      }
    });
    result.write_back();
  });
  return true;
}

TP_KERNEL(_bag_argmax) {
  const Entries entries(call);
  require_fit(call.out().dtype == DType::Int64 && call.out().contiguous);
  i64* winners = call.out().as<i64>();
  std::fill_n(winners, call.out().numel, -1);
  with_table(call[0].tensor(), [&]<class T>(const auto* table, T) {
    const Buffer<T> peaks(call.out().numel);
    entries.for_each_run([&, width = entries.width](i64 entry, i64 end, i64 bag) {
      for (; entry < end; ++entry) {
        const i64 row = entries.row(entry), index = row / width;
        entries.fetch_ahead<256>(table, entry);
        const bool first = winners[bag] < 0;
        for (i64 k = 0; k < width; ++k) {
          const T value = convert<T>(table[row + k]);
          if (first || value > peaks[bag + k]) peaks[bag + k] = value, winners[bag + k] = index;
        }
      }
    });
  });
  return true;
}

}  // namespace tp::cpu::TP_ISA
