// Combining rows of a table into bags, without gathering them first.
#include <optional>

#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/registry.h"
#include "cpu/walk.h"

namespace tp::cpu {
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
    if (!call[3].is_none()) {
      const View& kept = call[3].tensor();
      require_fit(kept.dtype == DType::Bool && kept.contiguous && kept.numel == count);
      kept_ = kept.as<uint8_t>();
    }
    for (i64 i = 0; i < count; ++i) {
      if (kept_ && !kept_[i]) continue;
      const i64 row = rows_.data()[i], bag = bags_.data()[i];
      if (row < 0 || row >= table.shape[0]) {
        fail(ErrorKind::Runtime, "index ", row, " is out of range for ", table.shape[0], " rows");
      }
      require_fit(bag >= 0 && bag < bag_count_);
    }
  }

  // Calls `body(entry, start of its row, start of its bag)`. A bag belongs to one thread, which
  // takes its entries in order.
  template <class Body>
  void for_each(const Body& body) const {
    const i64 parts = count * width < 32768 ? 1 : std::min<i64>(thread_count(), bag_count_);
    parallel_tasks(parts, [&](i64 part) {
      const i64 first = bag_count_ * part / parts, end = bag_count_ * (part + 1) / parts;
      for (i64 i = 0; i < count; ++i) {
        const i64 bag = bags_.data()[i];
        if (bag < first || bag >= end || (kept_ && !kept_[i])) continue;
        body(i, rows_.data()[i] * width, bag * width);
      }
    });
  }

  i64 count, width;

 private:
  Dense<i64> rows_, bags_;
  const uint8_t* kept_ = nullptr;
  i64 bag_count_;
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
    entries.for_each([&, width = entries.width](i64 entry, i64 row, i64 bag) {
      T* __restrict sums = result.data() + bag;
      const T scale = scaled ? scales->data()[entry] : 1;
      for (i64 k = 0; k < width; ++k) sums[k] += scale * convert<T>(table[row + k]);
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
    entries.for_each([&, width = entries.width](i64, i64 row, i64 bag) {
      const i64 index = row / width;
      const bool first = winners[bag] < 0;
      for (i64 k = 0; k < width; ++k) {
        const T value = convert<T>(table[row + k]);
        if (first || value > peaks[bag + k]) peaks[bag + k] = value, winners[bag + k] = index;
      }
    });
  });
  return true;
}

}  // namespace tp::cpu
