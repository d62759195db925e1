// A sparse matrix times a dense one, and a dense product sampled at some positions. Each is the
// other's derivative. Entries come as coordinates in any order, so a transpose needs no sorting.
#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/simd/vec.h"

namespace tp::cpu::TP_ISA {
namespace {

// The dense rows that entries name are scattered over memory, so they are fetched this far ahead.
constexpr i64 kLookAhead = 16;
constexpr i64 kWorkPerTask = 32768;

struct Axis {
  Dense<i64> dense;
  const i64* at;
  bool sorted = true;

  Axis(const View& index, i64 count, i64 size) : dense(index), at(dense.data()) {
    if (index.numel != count) {
      fail(ErrorKind::Runtime, "expected ", count, " indices, but got ", index.numel);
    }
    i64 outside = 0, descents = 0;
    for (i64 i = 0; i < count; ++i) outside += uint64_t(at[i]) >= uint64_t(size);
    for (i64 i = 1; i < count; ++i) descents += at[i] < at[i - 1];
    for (i64 i = 0; outside && i < count; ++i) {
      if (uint64_t(at[i]) < uint64_t(size)) continue;
      fail(ErrorKind::Index, "index ", at[i], " is out of bounds for a dim of size ", size);
    }
    sorted = !descents;
  }
};

template <class T>
TP_INLINE void fetch(const T* row, i64 width) {
  const i64 bytes = std::min<i64>(width * sizeof(T), 256);
  for (i64 at = 0; at < bytes; at += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(row) + at);
  }
  __builtin_prefetch(row + width - 1);  // a row need not start on a cache line
}

template <class T>
struct Product {
  const i64 *rows, *columns;
  const T *values, *dense;
  T* out;
  i64 count, width;

  // Adds entries [begin, end), all of one row, to `kVectors` vectors of that row from `at` on.
  template <int kVectors>
  TP_INLINE void add_vectors(T* row, i64 at, i64 begin, i64 end) const {
    Vec<T> sums[kVectors];
    for (int v = 0; v < kVectors; ++v) sums[v] = load(row + at + v * kLanes<T>);
    for (i64 entry = begin; entry < end; ++entry) {
      const T* from = dense + columns[entry] * width + at;
      for (int v = 0; v < kVectors; ++v) sums[v] += values[entry] * load(from + v * kLanes<T>);
    }
    for (int v = 0; v < kVectors; ++v) store(row + at + v * kLanes<T>, sums[v]);
  }

  TP_INLINE void add_run(T* row, i64 begin, i64 end) const {
    i64 at = 0;
    for (; at + 4 * kLanes<T> <= width; at += 4 * kLanes<T>) add_vectors<4>(row, at, begin, end);
    for (; at + kLanes<T> <= width; at += kLanes<T>) add_vectors<1>(row, at, begin, end);
    for (; at < width; ++at) {
      T sum = row[at];
      for (i64 entry = begin; entry < end; ++entry) {
        sum += values[entry] * dense[columns[entry] * width + at];
      }
      row[at] = sum;
    }
  }

  // Fills rows [low, high) from those of entries [begin, end) that lie in them.
  void fill_rows(i64 low, i64 high, i64 begin, i64 end) const {
    std::fill(out + low * width, out + high * width, T(0));
    const auto is_ours = [&](i64 entry) { return rows[entry] >= low && rows[entry] < high; };
    for (i64 next = begin; (begin = next) < end;) {
      do {
        if (const i64 later = next + kLookAhead; later < end && is_ours(later)) {
          fetch(dense + columns[later] * width, width);
          if (rows[later] != rows[later - 1]) fetch(out + rows[later] * width, width);
        }
      } while (++next < end && rows[next] == rows[begin] && next - begin < kLookAhead);
      if (is_ours(begin)) add_run(out + rows[begin] * width, begin, next);
    }
  }

  // Each row belongs to one task and adds up in the entries' order, whatever the thread count.
  void run(i64 height, bool sorted) const {
    const i64 worthwhile = ((count + height) * (width + 8)) / kWorkPerTask + 1;
    const i64 tasks = std::min<i64>(worthwhile, thread_count() * (sorted ? 8 : 1));
    const auto first_row = [&](i64 task) {
      if (!task || task == tasks) return task ? height : 0;
      return sorted && count ? rows[count / tasks * task] : height / tasks * task;
    };
    const auto first_entry = [&](i64 row) {
      return std::lower_bound(rows, rows + count, row) - rows;
    };
    parallel_tasks(tasks, [&](i64 task) {
      const i64 low = first_row(task), high = first_row(task + 1);
      fill_rows(low, high, sorted ? first_entry(low) : 0, sorted ? first_entry(high) : count);
    });
  }
};

template <class T>
TP_INLINE T dot(const T* a, const T* b, i64 width) {
  Vec<T> even{}, odd{};
  i64 at = 0;
  for (; at + 2 * kLanes<T> <= width; at += 2 * kLanes<T>) {
    even += load(a + at) * load(b + at);
    odd += load(a + at + kLanes<T>) * load(b + at + kLanes<T>);
  }
  for (; at < width; at += kLanes<T>) {
    const i64 rest = std::min<i64>(kLanes<T>, width - at);
    even += load_first(a + at, rest) * load_first(b + at, rest);
  }
  return sum_lanes(even + odd);
}

void expect_equal_widths(const View& a, const View& b) {
  if (a.ndim == 2 && b.ndim == 2 && a.shape[1] == b.shape[1]) return;
  fail(ErrorKind::Runtime, "expected matrices of one width, but got shapes ", a.sizes(), " and ",
       b.sizes());
}

}  // namespace

// (out; rows, columns, values, dense, height). Integers and complex numbers are declined.
TP_KERNEL(_sparse_product) {
  const View &result = call.out(0), &matrix = call[3].tensor();
  return with_type_among<float, double>(arithmetic_dtype(result.dtype), [&]<class T> {
    expect_equal_widths(result, matrix);
    const i64 count = call[2].tensor().numel;
    const Axis rows(call[0].tensor(), count, result.shape[0]);
    const Axis columns(call[1].tensor(), count, matrix.shape[0]);
    const Dense<T> values(call[2].tensor()), dense(matrix), out(result, Dense<T>::Use::Write);
    Product<T>{rows.at, columns.at, values.data(), dense.data(), out.data(), count, result.shape[1]}
        .run(result.shape[0], rows.sorted);
    out.write_back();
  });
}

// (out; rows, columns, first, second): out[i] is first[rows[i]] . second[columns[i]].
TP_KERNEL(_sampled_product) {
  const View &result = call.out(0), &first = call[2].tensor(), &second = call[3].tensor();
  return with_type_among<float, double>(arithmetic_dtype(result.dtype), [&]<class T> {
    expect_equal_widths(first, second);
    const Axis rows(call[0].tensor(), result.numel, first.shape[0]);
    const Axis columns(call[1].tensor(), result.numel, second.shape[0]);
    const Dense<T> a(first), b(second), out(result, Dense<T>::Use::Write);
    const i64 width = first.shape[1];
    parallel_for(result.numel, kWorkPerTask / (width + 8) + 1, [&](i64 begin, i64 end) {
      for (i64 entry = begin; entry < end; ++entry) {
        if (const i64 later = entry + kLookAhead; later < end) {
          if (!rows.sorted) fetch(a.data() + rows.at[later] * width, width);
          if (!columns.sorted) fetch(b.data() + columns.at[later] * width, width);
        }
        out.data()[entry] =
            dot(a.data() + rows.at[entry] * width, b.data() + columns.at[entry] * width, width);
      }
    });
    out.write_back();
  });
}

}  // namespace tp::cpu::TP_ISA
