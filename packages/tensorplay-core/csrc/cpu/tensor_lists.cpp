#include "cpu/tensor_lists.h"

#include "cpu/copy.h"
#include "cpu/pool.h"
#include "cpu/workspace.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tp::cpu {
namespace {

// Only x86 pays for subnormals.
struct FlushSubnormals {
#if defined(__x86_64__)
  static constexpr unsigned kResults = 0x8000, kOperands = 0x40;
  const unsigned saved = _mm_getcsr();
  explicit FlushSubnormals(bool flush) { _mm_setcsr(saved | (flush ? kResults | kOperands : 0)); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#else
  explicit FlushSubnormals(bool) {}
#endif
};

// Whether some order of the dims is contiguous.
bool is_dense(const View& view) {
  if (view.contiguous) return true;
  for (i64 covered = 1; covered < view.numel;) {
    int dim = 0;
    while (dim < view.ndim && (view.shape[dim] == 1 || view.strides[dim] != covered)) ++dim;
    if (dim == view.ndim) return false;
    covered *= view.shape[dim];
  }
  return true;
}

bool is_like(const View& view, const View& model) {
  if (view.dtype != model.dtype || view.ndim != model.ndim) return false;
  for (int dim = 0; dim < view.ndim; ++dim) {
    if (view.shape[dim] != model.shape[dim]) return false;
    if (view.numel && view.shape[dim] > 1 && view.strides[dim] != model.strides[dim]) return false;
  }
  return true;
}

void update_range(const TensorLists& tensors, size_t index, i64 begin, i64 end,
                  const TensorLists::Update& body) {
  constexpr int kCount = TensorLists::kCount;
  const DType dtype = tensors.lists[0][index].dtype;
  const auto address = [&](int list, i64 at) {
    const std::span<const View> views = tensors.lists[list];
    return views.empty() ? nullptr : views[index].data + at * size_of(dtype);
  };
  void* data[kCount];
  if (arithmetic_dtype(dtype) == dtype) {
    for (int list = 0; list < kCount; ++list) data[list] = address(list, begin);
    return body(index, data, end - begin);
  }
  constexpr i64 kChunk = 1024, kStride = 1;
  alignas(64) float wide[kCount][kChunk];
  for (i64 at = begin; at < end; at += kChunk) {
    const i64 count = std::min(kChunk, end - at);
    const auto line = [&](void* first, DType type) {
      return View{static_cast<char*>(first), &count, &kStride, count, 1, type, true};
    };
    for (int list = 0; list < kCount; ++list) {
      data[list] = address(list, at) ? wide[list] : nullptr;
      if (data[list]) copy_view(line(data[list], DType::Float32), line(address(list, at), dtype));
    }
    body(index, data, count);
    for (int list = 0; list < kCount; ++list) {
      if (!data[list] || list == TensorLists::kGradients) continue;
      copy_view(line(address(list, at), dtype), line(data[list], DType::Float32));
    }
  }
}

}  // namespace

bool TensorLists::are_alike() const {
  const std::span<const View> params = lists[0];
  for (const std::span<const View> list : lists) {
    if (!list.empty() && list.size() != params.size()) {
      fail(ErrorKind::Runtime, "expected lists of ", params.size(), " tensors, but one has ",
           list.size());
    }
    for (size_t i = 0; i < list.size(); ++i) {
      if (!is_like(list[i], params[i])) return false;
    }
  }
  return std::all_of(params.begin(), params.end(),
                     [](const View& param) { return is_floating(param.dtype) && is_dense(param); });
}

void TensorLists::update(bool flush, const Update& body) const {
  // Work is counted in blocks, so that two threads never write one cache line.
  constexpr i64 kBlock = 64, kGrain = 8192 / kBlock;
  const std::span<const View> params = lists[0];
  const Workspace scratch((params.size() + 1) * sizeof(i64));
  i64* starts = scratch.as<i64>();
  starts[0] = 0;
  for (size_t i = 0; i < params.size(); ++i) {
    starts[i + 1] = starts[i] + (params[i].numel + kBlock - 1) / kBlock;
  }
  parallel_for(starts[params.size()], kGrain, [&](i64 begin, i64 end) {
    const FlushSubnormals mode(flush);
    size_t index = std::upper_bound(starts, starts + params.size(), begin) - starts - 1;
    for (; index < params.size() && starts[index] < end; ++index) {
      update_range(*this, index, std::max<i64>(begin - starts[index], 0) * kBlock,
                   std::min(params[index].numel, (end - starts[index]) * kBlock), body);
    }
  });
}

}  // namespace tp::cpu
