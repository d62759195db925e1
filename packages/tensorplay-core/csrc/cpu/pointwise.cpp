// The driver of every pointwise kernel.
#include "cpu/pointwise.h"

#include <numeric>

#include "cpu/copy.h"
#include "cpu/pool.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace tp::cpu {
namespace {

// Few enough that all of a tile's operands stay in the first-level cache.
constexpr i64 kStagedElements = 1024;
// A row that broadcasts is staged if a tile holds it this many times.
constexpr i64 kRepeatedRows = 8;
// Operands no larger than this are likely to be in the second-level cache.
constexpr i64 kCachedElements = 1 << 17;

// The result is operand 0. Elements pass between an operand's own dtype and the loop's through
// `via`, where they round or wrap as they would have in the promoted dtype.
struct Job {
  const PointwiseLoop* loop;
  int count;
  i64 grain;
  View views[kMaxOperands];
  DType dtypes[kMaxOperands], via[kMaxOperands];
  bool casts[kMaxOperands];
};

constexpr i64 kOneRow[kMaxOperands] = {};

// Whether every operand is a dense array of the loop's type, or a single element.
bool is_flat(const Job& job) {
  const i64 numel = job.views[0].numel;
  for (int i = 0; i < job.count; ++i) {
    const View& view = job.views[i];
    if (i && view.numel == 1) continue;
    if (!view.contiguous || view.numel != numel || job.casts[i]) return false;
  }
  return true;
}

void run_flat(const Job& job, i64 begin, i64 end) {
  char* arrays[kMaxOperands];
  i64 sizes[kMaxOperands];
  unsigned fixed = 0;
  for (int i = 0; i < job.count; ++i) {
    sizes[i] = i && job.views[i].numel == 1 ? 0 : size_of(job.dtypes[i]);
    arrays[i] = job.views[i].data + begin * sizes[i];
    if (!sizes[i]) fixed |= 1 << (i - 1);
  }
  if (const RowLoop loop = job.loop->for_rows(fixed)) return loop(arrays, kOneRow, 1, end - begin);
  Stage stages[kMaxOperands - 1];
  const i64 chunk = fixed ? std::min(end - begin, Stage::kBytes / 16) : end - begin;
  for (int i = 1; i < job.count; ++i) {
    if (sizes[i]) continue;
    transfer(stages[i - 1].tile(job.dtypes[i], chunk), {arrays[i], 0, 0, job.dtypes[i]}, 1, chunk);
    arrays[i] = stages[i - 1].bytes;
  }
  for (; end - begin > chunk; begin += chunk) {
    job.loop->run(arrays, chunk);
    for (int i = 0; i < job.count; ++i) arrays[i] += chunk * sizes[i];
  }
  job.loop->run(arrays, end - begin);
}

#if defined(__SSE2__)
// A result too large for the cache is written around it, so that its old contents are not read.
bool suits_streaming(const Job& job) {
  const View& out = job.views[0];
  const auto is_dense_and_apart = [&](const View& view) {
    return view.numel == out.numel && view.data != out.data;
  };
  return out.numel * size_of(out.dtype) >= 32 << 20 && uintptr_t(out.data) % 64 == 0 &&
         std::all_of(job.views + 1, job.views + job.count, is_dense_and_apart);
}

void run_streaming(const Job& job) {
  constexpr i64 kBytes = 512;
  const i64 numel = job.views[0].numel, chunk = kBytes / size_of(job.dtypes[0]);
  parallel_for(numel / chunk, job.grain / chunk + 1, [&](i64 begin, i64 end) {
    alignas(64) __m128i staged[kBytes / 16];
    char* arrays[kMaxOperands] = {reinterpret_cast<char*>(staged)};
    for (; begin < end; ++begin) {
      for (int i = 1; i < job.count; ++i) {
        arrays[i] = job.views[i].data + begin * chunk * size_of(job.dtypes[i]);
      }
      job.loop->run(arrays, chunk);
      auto* to = reinterpret_cast<__m128i*>(job.views[0].data + begin * kBytes);
      for (const __m128i piece : staged) _mm_stream_si128(to++, piece);
    }
    _mm_sfence();
  });
  if (numel % chunk) run_flat(job, numel - numel % chunk, numel);
}
#endif

void run_tiles(const Job& job, const LoopNest& nest, const Tiling& tiling, i64 begin, i64 end) {
  // A repeated row is worth laying out once if enough tiles then run in a single call.
  const bool repeats_rows = tiling.columns <= kStagedElements / kRepeatedRows && end - begin >= 4;
  bool staged[kMaxOperands];
  for (int i = 0; i < job.count; ++i) {
    const i64 size = size_of(job.dtypes[i]), row_stride = tiling.row_loop.strides[i];
    const bool has_gaps = tiling.rows > 1 && row_stride != tiling.columns * size;
    staged[i] = job.casts[i] || tiling.column_loop.strides[i] != size ||
                (has_gaps && (tiling.columns < kShortRow || (repeats_rows && !row_stride)));
  }

  Stage stages[kMaxOperands];
  struct Contents {
    const char* source = nullptr;
    i64 rows = 0, columns = 0;
  } held[kMaxOperands];
  for (Cursor at(nest, begin); begin < end; ++begin, at.advance(nest)) {
    const i64 rows = tiling.rows_at(at), columns = tiling.columns_at(at);
    char* arrays[kMaxOperands] = {};
    i64 row_strides[kMaxOperands] = {};
    bool dense = true;
    for (int i = 0; i < job.count; ++i) {
      const Tile own = tiling.tile_at(at, i, job.views[i]);
      const Tile used = staged[i] ? stages[i].tile(job.dtypes[i], columns) : own;
      if (i && staged[i] &&
          (held[i].source != own.data || held[i].rows < rows || held[i].columns != columns)) {
        transfer_via(job.via[i], used, own, rows, columns);
        held[i] = {own.data, rows, columns};
      }
      arrays[i] = used.data, row_strides[i] = used.row_stride;
      dense = dense && used.is_dense(rows, columns);
    }
    if (dense) {
      job.loop->run(arrays, rows * columns);
    } else {
      for (i64 row = 0; row < rows; ++row) {
        job.loop->run(arrays, columns);
#pragma GCC unroll 8
        for (int i = 0; i < kMaxOperands; ++i) arrays[i] += row_strides[i];
      }
    }
    if (staged[0]) {
      transfer_via(job.via[0], tiling.tile_at(at, 0, job.views[0]),
                   stages[0].tile(job.dtypes[0], columns), rows, columns);
    }
  }
}

// For long rows in which each operand is dense or has one value. That value is laid out once, in a
// short run that serves the whole row.
void run_long_rows(const Job& job, const LoopNest& nest, const Tiling& tiling, i64 begin, i64 end) {
  const i64* strides = tiling.column_loop.strides;
  const bool spreads = std::count(strides, strides + job.count, 0);
  const i64 short_run = 1024 / size_of(job.dtypes[job.count - 1]);
  const i64 chunk = spreads ? std::min(tiling.columns, short_run) : tiling.columns;
  Stage stages[kMaxOperands];
  const char* held[kMaxOperands] = {};
  for (Cursor at(nest, begin); begin < end; ++begin, at.advance(nest)) {
    const i64 rows = tiling.rows_at(at), columns = tiling.columns_at(at);
    for (i64 row = 0; row < rows; ++row) {
      char* arrays[kMaxOperands];
      for (int i = 0; i < job.count; ++i) {
        arrays[i] = job.views[i].data + at.offsets[i] + row * tiling.row_loop.strides[i];
        if (strides[i]) continue;
        if (std::exchange(held[i], arrays[i]) != arrays[i]) {
          alignas(16) char value[16];
          Tile element{arrays[i], 0, 0, job.views[i].dtype};
          if (job.casts[i]) {
            const Tile source = std::exchange(element, {value, 0, 0, job.dtypes[i]});
            transfer_via(job.via[i], element, source, 1, 1);
          }
          transfer(stages[i].tile(job.dtypes[i], chunk), element, 1, chunk);
        }
        arrays[i] = stages[i].bytes;
      }
      for (i64 done = 0; done < columns; done += chunk) {
        job.loop->run(arrays, std::min(chunk, columns - done));
        for (int i = 0; i < job.count; ++i) arrays[i] += chunk * strides[i];
      }
    }
  }
}

// The loop that can read every operand where it lies, if there is one.
RowLoop find_row_loop(const Job& job, const LoopNest::Loop& row) {
  unsigned fixed = 0;
  for (int i = 0; i < job.count; ++i) {
    if (job.casts[i]) return nullptr;
    if (row.strides[i] == size_of(job.dtypes[i])) continue;
    if (!i || row.strides[i]) return nullptr;
    fixed |= 1 << (i - 1);
  }
  return row.extent >= 8 ? job.loop->for_rows(fixed) : nullptr;
}

void run_rows(RowLoop loop, const Job& job, const LoopNest& nest, const Tiling& tiling, i64 begin,
              i64 end) {
  for (Cursor at(nest, begin); begin < end; ++begin, at.advance(nest)) {
    char* arrays[kMaxOperands];
    for (int i = 0; i < job.count; ++i) arrays[i] = job.views[i].data + at.offsets[i];
    loop(arrays, tiling.row_loop.strides, tiling.rows_at(at), tiling.columns_at(at));
  }
}

// The commonest call: tensors of one size and of the loop's own dtypes, too small to share out.
bool try_plain(const Call& call, const PointwiseLoop& loop, int cost) {
  const View& out = call.out();
  if (out.numel >= 2 * kGrain || out.numel * cost >= 2 * kGrain || !out.contiguous ||
      out.dtype != loop.result || call.compute != loop.dtype) {
    return false;
  }
  char* arrays[kMaxOperands] = {out.data};
  float numbers[kMaxOperands];
  unsigned fixed = 0;
  for (int i = 0; i < loop.arity; ++i) {
    if (call[i].is_number() && loop.dtype == DType::Float32) {
      numbers[i] = call[i].scalar.as<float>();
      arrays[i + 1] = reinterpret_cast<char*>(numbers + i);
      fixed |= 1 << i;
      continue;
    }
    if (!call[i].is_tensor()) return false;
    const View& view = call[i].view;
    const DType dtype = i == 0 && loop.has_condition ? DType::Bool : loop.dtype;
    if (view.dtype != dtype || view.numel != out.numel || !view.contiguous) return false;
    arrays[i + 1] = view.data;
  }
  if (!fixed) return loop.run(arrays, out.numel), true;
  const RowLoop row_loop = out.numel ? loop.for_rows(fixed) : nullptr;
  if (row_loop) row_loop(arrays, kOneRow, 1, out.numel);
  return row_loop;
}

void run_tiled(const Job& job) {
  LoopNest nest({job.views, size_t(job.count)});
  const RowLoop by_rows = find_row_loop(job, nest.loops[0]);
  // Where no tile is staged, tiles can be as large as suits the threads.
  bool is_wide = false, is_direct = nest.loops[0].extent > kStagedElements / kRepeatedRows;
  for (int i = 0; i < job.count; ++i) {
    is_wide |= size_of(job.dtypes[i]) > 8 || size_of(job.views[i].dtype) > 8;
    const i64 stride = nest.loops[0].strides[i];
    is_direct &= (i && !stride) || (!job.casts[i] && stride == size_of(job.dtypes[i]));
  }
  const Tiling tiling(nest, by_rows || is_direct ? 8 * kStagedElements
                            : is_wide            ? kStagedElements / 2
                                                 : kStagedElements);
  const i64 grain = tiling.count == 1 ? 1 : pieces_of(job.grain, tiling.rows * tiling.columns);
  parallel_for(tiling.count, grain, [&](i64 begin, i64 end) {
    if (by_rows) return run_rows(by_rows, job, nest, tiling, begin, end);
    (is_direct ? run_long_rows : run_tiles)(job, nest, tiling, begin, end);
  });
}

// The dim whose elements lie closest together, if any lie apart.
int innermost_dim(const View& view) {
  int found = -1;
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.shape[dim] == 1 || !view.strides[dim]) continue;
    if (found < 0 || view.strides[dim] < view.strides[found]) found = dim;
  }
  return found;
}

// Small tiles of large operands are more streams than the processor can follow. So an operand that
// is laid out across the result is first copied into the result's order, in a pass of its own.
void run_after_transposing(Job job) {
  const View out = job.views[0];
  int order[kMaxDims];
  std::iota(order, order + out.ndim, 0);
  std::sort(order, order + out.ndim, [&](int a, int b) { return out.strides[a] < out.strides[b]; });
  i64 strides[kMaxDims];
  for (i64 at = 0, stride = 1; at < out.ndim; stride *= out.shape[order[at++]]) {
    strides[order[at]] = stride;
  }
  Buffer<char> copies[kMaxOperands];
  for (int i = 1; i < job.count; ++i) {
    View& view = job.views[i];
    const bool is_whole = std::ranges::equal(view.sizes(), out.sizes()) &&
                          !std::count(view.strides, view.strides + view.ndim, 0);
    if (!is_whole || innermost_dim(view) == innermost_dim(out)) continue;
    copies[i] = Buffer<char>(view.numel * size_of(view.dtype));
    const View source = view;
    view.data = copies[i].data(), view.strides = strides, view.contiguous = out.contiguous;
    copy_view(view, source);
  }
  run_tiled(job);
}

const PointwiseLoop* find_loop(std::span<const PointwiseLoop> loops, DType dtype, bool float8) {
  for (const PointwiseLoop& loop : loops) {
    if (loop.dtype == dtype) return &loop;
  }
  if (is_float8(dtype) && !float8) return nullptr;
  const DType widened = dtype == DType::Complex64 ? DType::Complex128 : arithmetic_dtype(dtype);
  const PointwiseLoop* same_size = nullptr;
  for (const PointwiseLoop& loop : loops) {
    if (loop.dtype == widened) return &loop;
    if (category_of(dtype) != Category::Integer || is_inexact(loop.dtype)) continue;
    if (!is_unsigned(loop.dtype) && size_of(loop.dtype) > size_of(dtype)) return &loop;
    if (same_bits(loop.dtype, dtype)) same_size = &loop;
  }
  return same_size;
}

}  // namespace

void run_pointwise(const Call& call, const PointwiseLoop& loop, PointwiseOptions options) {
  if (call.arg_count < loop.arity) {
    fail(ErrorKind::Type, "expected ", loop.arity, " operands, but got ", call.arg_count);
  }
  if (try_plain(call, loop, options.cost)) return;
  const DType dtype = same_bits(loop.dtype, call.compute) ? call.compute : loop.dtype;
  Job job;
  job.loop = &loop, job.count = loop.arity + 1, job.grain = int(kGrain) / options.cost;
  job.views[0] = call.out();
  job.dtypes[0] = loop.result == loop.dtype ? dtype : loop.result;
  job.via[0] = loop.result == loop.dtype ? call.compute : loop.result;
  const DType for_numbers = options.round_numbers ? call.compute : arithmetic_dtype(call.compute);
  for (int i = 1; i < job.count; ++i) {
    job.views[i] = call[i - 1].operand();
    job.dtypes[i] = dtype;
    job.via[i] = call[i - 1].is_number() ? for_numbers : call.compute;
  }
  if (loop.has_condition) job.dtypes[1] = job.via[1] = DType::Bool;
  for (int i = 0; i < job.count; ++i) {
    // Having the loop's dtype is not enough where the promoted dtype is narrower.
    job.casts[i] = job.views[i].dtype != job.dtypes[i] || job.via[i] != job.dtypes[i];
  }
  if (!job.views[0].numel) return;
  alignas(16) char singles[kMaxOperands][16];
  for (int i = 1; i < job.count; ++i) {
    View& view = job.views[i];
    if (view.numel != 1 || !job.casts[i]) continue;
    transfer_via(job.via[i], {singles[i], 0, 0, job.dtypes[i]}, {view.data, 0, 0, view.dtype}, 1,
                 1);
    view.data = singles[i], view.dtype = job.via[i] = job.dtypes[i], job.casts[i] = false;
  }
  if (!is_flat(job)) {
    return job.views[0].numel > kCachedElements ? run_after_transposing(job) : run_tiled(job);
  }
  if (job.views[0].numel < 2 * job.grain) return run_flat(job, 0, job.views[0].numel);
#if defined(__SSE2__)
  if (options.cost == 1 && suits_streaming(job)) return run_streaming(job);
#endif
  parallel_for(job.views[0].numel, job.grain,
               [&](i64 begin, i64 end) { run_flat(job, begin, end); });
}

bool try_pointwise(const Call& call, std::span<const PointwiseLoop> loops,
                   PointwiseOptions options) {
  const PointwiseLoop* loop = find_loop(loops, call.compute, options.float8);
  if (loop) run_pointwise(call, *loop, options);
  return loop;
}

void fail_unsupported(DType dtype) {
  fail(ErrorKind::Unsupported, "does not support dtype ", dtype);
}

void check_fits(const Number& number, DType dtype) {
  if (dtype == DType::Bool || number.dtype == DType::Bool) return;
  const Complex128 value = number.as<Complex128>();
  bool fits = is_complex(dtype) || value.imag() == 0;
  if (category_of(dtype) == Category::Integer) {
    const int bits = size_of(dtype) * 8 - !is_unsigned(dtype);
    const uint64_t largest = ~uint64_t(0) >> (64 - bits), integer = number.integer;
    if (is_inexact(number.dtype)) {
      const double lowest = is_unsigned(dtype) ? 0 : -double(largest) - 1;
      fits = fits && value.real() >= lowest && value.real() <= double(largest);
    } else if (number.dtype == DType::Int64 && number.integer < 0) {
      fits = -integer - !is_unsigned(dtype) <= largest;
    } else {
      fits = integer <= largest;
    }
  } else if (dtype != DType::Float64 && dtype != DType::Complex128 && !is_float8(dtype)) {
    const double largest = dtype == DType::Float16    ? 65504
                           : dtype == DType::BFloat16 ? 0x1.fep127
                                                      : std::numeric_limits<float>::max();
    for (double part : {value.real(), value.imag()}) {
      fits = fits && !(std::isfinite(part) && std::abs(part) > largest);
    }
  }
  if (fits) return;
  std::string text;
  number.dtype == DType::Int64 ? describe(text, number.integer) : describe(text, value.real());
  if (value.imag() != 0) describe(text += " + ", value.imag()), text += "j";
  fail(ErrorKind::Runtime, "value cannot be converted to type ", dtype,
       " without overflow: ", text);
}

}  // namespace tp::cpu
