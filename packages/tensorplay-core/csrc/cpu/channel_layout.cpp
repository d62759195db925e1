#include "cpu/channel_layout.h"

#include "cpu/copy.h"

namespace tp::cpu {

ChannelLayout::ChannelLayout(const View& view, DType dtype, bool channels_last, Use use)
    : original_(view), dense_(view) {
  channels_last &= view.ndim > 2;
  bool matches = view.dtype == dtype;
  i64 stride = 1;
  const auto place = [&](int dim) {
    matches &= view.shape[dim] == 1 || view.strides[dim] == stride;
    strides_[dim] = stride, stride *= view.shape[dim];
  };
  if (channels_last) place(1);
  for (int dim = view.ndim; dim--;) {
    if (dim != 1 || !channels_last) place(dim);
  }
  if (matches || !view.numel) return;
  i64 bytes;
  if (__builtin_mul_overflow(view.numel, size_of(dtype), &bytes)) bytes = INT64_MAX;
  buffer_ = Buffer<char>(bytes);
  dense_ = {buffer_.data(), view.shape, strides_, view.numel, view.ndim, dtype, !channels_last};
  if (use == Use::Read) copy_view(dense_, view);
}

ChannelLayout::~ChannelLayout() = default;

void ChannelLayout::write_back() const {
  if (buffer_.data()) copy_view(original_, dense_);
}

}  // namespace tp::cpu
