"""Fourier transforms and windows."""

from typing import Any

import tensorplay as tp
from tensorplay.testing._table import FULL, T, call, case, positive

ONE_DIM = (call(T(3, 6)), call(T(5, 2), 7, 0, "ortho"), call(T(7), 4, norm="forward"))
TWO_DIMS = (call(T(2, 3, 4)), call(T(3, 2, 5), (4, 5), (2, 0), "ortho"))
ANY_DIMS = (call(T(2, 3, 4)), call(T(3, 4), (3,), norm="forward"), call(T(3, 4), (-1, 2), (1, 0)))
SIGNALS = (*FULL, "complex128")

for suffix, calls in (("", ONE_DIM), ("2", TWO_DIMS), ("n", ANY_DIMS)):
    for name in ("fft", "ifft", "irfft", "hfft", "rfft", "ihfft"):
        dtypes = FULL if name in ("rfft", "ihfft") else (*SIGNALS, "complex64")
        case(f"fft.{name}{suffix}", *calls, dtypes=(*dtypes, "int32"), tolerance=4)

case("fft.fftshift fft.ifftshift", call(T(3, 4)), call(T(5, 3), 0), dtypes=("float64", "int64"))
ONCE = {"dtypes": ("float32",)}
case("fft.fftfreq fft.rfftfreq", call(5), call(4, 0.3, dtype=tp.float64), call(1), **ONCE)

case(
    "stft",
    call(T(2, 20), 8, window=T(8), return_complex=True),
    call(T(19), 6, 3, 4, T(4), False, normalized=True, onesided=False, return_complex=True),
    call(T(12), 6, 2, 4, T(4), False, return_complex=False, align_to_window=True),
    call(T(12), 4, pad_mode="constant", return_complex=True),
    dtypes=SIGNALS,
    tolerance=10,
)
case(
    "istft",
    call(T(2, 5, 6), 8, window=T(8, low=0.5, high=1, dtype="float32")),
    call(T(6, 5), 6, 2, 5, normalized=True, length=7),
    call(T(4, 5), 4, 2, window=positive(4), center=False, return_complex=True),
    dtypes=("complex64", "complex128"),
    tolerance=1e3,
)

case(
    "bartlett_window blackman_window hamming_window hann_window kaiser_window",
    *(call(length) for length in (0, 1, 2, 7)),
    call(8, False, dtype=tp.float64),
    **ONCE,
)
case("hamming_window", call(6, True, 0.6, 0.3), **ONCE)
case("kaiser_window", call(6, False, 4.5), **ONCE)

WINDOWS: dict[str, Any] = {
    **{name: {} for name in ("bartlett", "blackman", "cosine", "hamming", "hann", "nuttall")},
    **{"exponential": {"tau": 2}, "gaussian": {"std": 1.5}, "kaiser": {"beta": 5}},
    **{"general_cosine": {"a": [0.5, 0.3, 0.1]}, "general_hamming": {"alpha": 0.6}},
}
for name, options in WINDOWS.items():
    sizes = [call(M, sym=sym, **options) for M in (0, 1, 5, 6) for sym in (True, False)]
    case(f"signal.windows.{name}", *sizes, call(4, dtype=tp.float64, **options), **ONCE)
case("signal.windows.exponential", call(5, center=1, sym=False), **ONCE)
