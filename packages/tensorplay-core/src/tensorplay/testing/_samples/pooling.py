"""Pooling, interpolation, grid sampling and shuffles."""

from tensorplay.testing._table import ALL, FLOATS, FULL, T, call, case

F = "nn.functional."


def _forms(name: str, dims: int) -> str:
    return f"{F}{name}{dims}d" + f" {name}{dims}d" * (dims == 1)


for _dims, _plane in ((1, (11,)), (2, (7, 9)), (3, (4, 5, 6))):
    _batch, _single, _uneven = T(2, 3, *_plane), T(2, *_plane), (3, 2, 4)[:_dims]
    _windows = (
        call(_batch, 2),
        call(_single, 3, 2, 1, ceil_mode=True),
        call(_batch, _uneven, 1, 1),
        call(T(0, 2, *_plane), 2),
    )
    case(
        f"{F}max_pool{_dims}d max_pool{_dims}d {F}max_pool{_dims}d_with_indices",
        *_windows,
        call(_batch, 2, 1, 1, 2),
    )
    case(
        _forms("avg_pool", _dims),
        *_windows,
        call(_batch, 3, 2, 1, True, False),
        dtypes=(*(FLOATS if _dims < 3 else FULL), "int64"),
    )
    case(
        f"{_forms('adaptive_avg_pool', _dims)} {_forms('adaptive_max_pool', _dims)} "
        f"{F}adaptive_max_pool{_dims}d_with_indices",
        call(_batch, _uneven),
        call(_single, 8),
        call(_batch, 1),
        tolerance=2,
    )
    case(
        f"{F}lp_pool{_dims}d",
        call(_batch, 2, 2),
        call(T(2, *_plane, low=0.3), 1.5, 3, 2, True),
        call(_single, float("inf"), 2),
        dtypes=FULL,
    )
    case(
        f"{F}max_unpool{_dims}d",
        call(_batch),
        call(_single),
        run=lambda fw, x, dims=_dims: getattr(fw.nn.functional, f"max_unpool{dims}d")(
            *getattr(fw.nn.functional, f"max_pool{dims}d")(x, 2, return_indices=True),
            2,
            output_size=x.shape[-dims:],
        ),
    )
    case(
        F + "interpolate",
        *(
            call(_batch, mode=mode, **amount)
            for mode in ("nearest", "nearest-exact", "area")
            for amount in ({"size": _uneven}, {"scale_factor": 1.7})
        ),
        *(
            call(_batch, mode=("linear", "bilinear", "trilinear")[_dims - 1], **options)
            for options in (
                {"size": 8, "align_corners": True},
                {"scale_factor": 0.6},
                {"scale_factor": 1.7, "recompute_scale_factor": True},
            )
        ),
        tolerance=4,
    )
    if _dims == 1:
        continue
    _random = T(2, 3, _dims, low=0, high=0.99, constant=True)
    case(
        f"{F}fractional_max_pool{_dims}d {F}fractional_max_pool{_dims}d_with_indices",
        call(_batch, 2, (2, 3, 4)[:_dims], _random_samples=_random),
        call(_batch, 2, output_ratio=(0.5,) * _dims, _random_samples=_random),
        dtypes=FULL,
    )
    _grid = T(2, *_uneven, _dims, low=-1.6, high=1.6)
    case(
        F + "grid_sample",
        *(
            call(_batch, _grid, mode, padding, aligned)
            for mode in ("bilinear", "nearest", "bicubic")[: 5 - _dims]
            for padding, aligned in (("zeros", False), ("border", True), ("reflection", False))
        ),
        dtypes=FULL,
        tolerance=4,
    )
    case(f"grid_sampler grid_sampler_{_dims}d", call(_batch, _grid, 0, 2, True), dtypes=FULL)
    case(
        f"{F}affine_grid affine_grid_generator",
        *(call(T(2, _dims, _dims + 1), (2, 1, *_plane), aligned) for aligned in (False, True)),
        dtypes=FULL,
    )

_image = T(2, 3, 7, 9)
case(
    F + "max_pool2d", call(_image, 3, 2, 1, return_indices=True), dtypes=("int64", "int32", "uint8")
)
case(F + "avg_pool2d", call(_image, 2, divisor_override=3), dtypes=(*FLOATS, "int64"))
case(f"{F}adaptive_avg_pool2d {F}adaptive_max_pool2d", call(_image, (None, 4)), tolerance=2)
case(
    F + "interpolate",
    call(_image, (12, 5), mode="bicubic"),
    call(_image, (4, 13), mode="bicubic", align_corners=True),
    *(call(_image, (3, 11), mode=m, antialias=True) for m in ("bilinear", "bicubic", "lanczos")),
    dtypes=FULL,
    tolerance=4,
)
case(
    F + "interpolate",
    *(call(T(1, 3, 9, 8, high=256), (5, 13), mode=mode) for mode in ("nearest", "bicubic")),
    dtypes=("uint8",),
)
case(f"{F}upsample {F}upsample_nearest {F}upsample_bilinear", call(_image, (9, 4)), dtypes=FULL)
case("pixel_shuffle", call(T(2, 8, 3, 2), 2), call(T(9, 1, 2), 3), dtypes=ALL)
case("pixel_unshuffle", call(T(2, 3, 4, 6), 2), call(T(1, 2, 1, 3, 3), 3), dtypes=ALL)
case("channel_shuffle", call(T(2, 6, 3, 2), 2), call(T(1, 6, 4), 3), dtypes=ALL)
