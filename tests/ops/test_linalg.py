"""Linear algebra and Fourier transforms: what the op table's rows cannot show."""

import math

import pytest
import torch
from oracle import assert_same

import tensorplay as tp
from tensorplay import linalg
from tensorplay.autograd import gradcheck, gradgradcheck

SINGULAR = [[1.0, 2.0], [2.0, 4.0]]


def random(*shape, dtype=tp.float64):
    return tp.randn(*shape, dtype=dtype, generator=tp.Generator().manual_seed(sum(shape)))


def assert_near(got, want, limit=1e-9):
    assert got.shape == want.shape
    assert (got - want).abs().max() <= limit * max(1, want.abs().max())


@pytest.mark.parametrize(
    "function",
    [
        linalg.inv,
        linalg.cholesky,
        linalg.lu_factor,
        linalg.ldl_factor,
        lambda A: linalg.solve(A, A),
        lambda A: linalg.matrix_power(A, -1),
        lambda A: linalg.inv_ex(A, check_errors=True),
    ],
)
def test_a_singular_matrix_is_named(function):
    with pytest.raises(linalg.LinAlgError, match=r"\(Batch element 1\)"):
        function(tp.stack((tp.eye(2), tp.tensor(SINGULAR))))


@pytest.mark.parametrize(
    "function",
    [
        lambda fw, A: fw.linalg.inv_ex(A).info,
        lambda fw, A: fw.linalg.cholesky_ex(A).info,
        lambda fw, A: fw.linalg.lu_factor_ex(A).info,
        lambda fw, A: fw.linalg.slogdet(A),
        lambda fw, A: fw.logdet(A),
        lambda fw, A: fw.linalg.cond(A, 1),
        lambda fw, A: fw.linalg.pinv(A),
        lambda fw, A: fw.linalg.matrix_rank(A),
        lambda fw, A: fw.linalg.lstsq(A, A + 1, driver="gelsd"),
    ],
)
def test_singular_matrices_match_pytorch(function):
    values = [SINGULAR, [[0.0, 0.0], [0.0, 0.0]], [[1.0, 3.0], [3.0, 1.0]]]
    assert_same(*(function(fw, fw.tensor(values, dtype=fw.float64)) for fw in (tp, torch)))


@pytest.mark.parametrize("dtype", [tp.float32, tp.complex128])
@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_matrix_raises_or_spoils_only_itself(bad, size, dtype):
    A = tp.eye(size, dtype=dtype).repeat(2, 1, 1)
    A[1, 2, 1] = A[1, 1, 2] = bad
    spoiled = [linalg.eigvalsh, linalg.matrix_exp]
    refused = [linalg.eig, linalg.eigvals, linalg.cholesky, lambda A: linalg.lstsq(A, A)]
    (spoiled if bad == math.inf else refused).extend([linalg.svdvals, lambda A: linalg.svd(A).U])
    for function in spoiled:
        result = function(A)
        assert result[0].isfinite().all() and result[1].isnan().all()
    for function in refused:
        with pytest.raises(linalg.LinAlgError, match="Batch element 1"):
            function(A)


def test_the_unread_triangle_may_hold_anything():
    A = tp.tensor([[2.0, math.nan], [0.0, 3.0]])
    assert linalg.eigvalsh(A).tolist() == [2, 3]
    assert_near(linalg.cholesky(A), tp.diag(tp.tensor([2.0, 3.0]).sqrt()), 1e-6)


@pytest.mark.parametrize("pivots", [[0, 2], [1, 3], [-1, 2], [2, -2], [2**31 - 1, 1]])
def test_bad_pivots_are_refused(pivots):
    A, pivots = tp.eye(2), tp.tensor(pivots, dtype=tp.int32)
    for function in (linalg.lu_solve, linalg.ldl_solve, lambda A, p, B: tp.lu_unpack(A, p)):
        with pytest.raises(RuntimeError, match="pivots must"):
            function(A, pivots, A)


@pytest.mark.parametrize("dtype", [tp.float32, tp.float64, tp.complex64, tp.complex128])
@pytest.mark.parametrize("shape", [(2, 150, 40), (40, 150), (70, 70)])
def test_matrices_large_enough_for_blocked_algorithms(shape, dtype):
    A, limit = random(*shape, dtype=dtype), 2000 * tp.finfo(dtype).eps
    k = min(shape[-2:])
    U, S, Vh = linalg.svd(A)
    assert_near((U[..., :k] * S.unsqueeze(-2)) @ Vh[..., :k, :], A, limit)
    assert_near(linalg.svdvals(A), S, limit)
    for factors in (linalg.qr(A), linalg.qr(A, "complete"), linalg.lu(A)):
        assert_near(
            factors[0] @ factors[1] @ factors[2] if factors[2:] else factors[0] @ factors[1],
            A,
            limit,
        )
    for driver in ("gels", "gelsy", "gelsd", "gelss"):
        assert_near(A @ linalg.lstsq(A, A, driver=driver).solution, A, limit)
    square = A[..., :k, :k]
    for matrix, decompose in ((square, linalg.eig), (square + square.mH, linalg.eigh)):
        values, V = decompose(matrix)
        assert_near(matrix.to(V.dtype) @ V, V * values.unsqueeze(-2), limit)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_the_determinant_is_smooth_at_a_singular_matrix(rank):
    A = random(3, 3)
    A[:, rank:] = 0
    assert gradcheck(linalg.det, [A.requires_grad_()])
    assert gradgradcheck(linalg.det, [A])


@pytest.mark.parametrize("dtype", [tp.float64, tp.complex128])
@pytest.mark.parametrize(
    "function",
    [
        linalg.pinv,
        lambda A: linalg.lstsq(A, random(4, 2, dtype=A.dtype)).solution,
        lambda A: linalg.cond(A.mH @ A + tp.eye(3), "fro"),
    ],
)
def test_gradients_among_matrices_of_low_rank(function, dtype):
    factors = [random(*shape, dtype=dtype).requires_grad_() for shape in ((4, 2), (2, 3))]
    assert gradcheck(lambda left, right: function(left @ right), factors, fast_mode=True)


def test_a_loss_that_depends_on_a_phase_has_no_gradient():
    A = random(3, 3, dtype=tp.complex128).requires_grad_()
    for vectors in (linalg.eigh(A)[1], linalg.eig(A)[1], linalg.svd(A)[0]):
        with pytest.raises(RuntimeError, match="phase"):
            vectors.imag.sum().backward()


def test_each_matrix_of_a_batch_is_exponentiated_at_its_own_scale():
    angles = tp.tensor([1e-9, 0.5, 30, 1000], dtype=tp.float64)
    turn = tp.tensor([[0.0, -1.0], [1.0, 0.0]], dtype=tp.float64)
    rotations = linalg.matrix_exp(angles.view(-1, 1, 1) * turn)
    assert_near(rotations[:, :, 0], tp.stack((angles.cos(), angles.sin()), 1), 1e-12)


def test_multi_dot_takes_the_cheapest_order():
    column = tp.ones(1_000_000, 1)  # the other order needs 4 TB
    assert linalg.multi_dot([column, column.T, column])[0] == 1e6


@pytest.mark.parametrize("method", ["ortho", "basic"])
@pytest.mark.parametrize("dtype", [tp.float32, tp.float64])
def test_lobpcg_solves_a_generalised_problem(method, dtype):
    tp.manual_seed(0)
    A, weights = random(60, 60, dtype=dtype), tp.linspace(1, 2, 60, dtype=dtype)
    A, steps = A @ A.T + tp.eye(60), []
    exact = linalg.eigvalsh(A / weights.sqrt() / weights.sqrt().unsqueeze(1))
    track = lambda state: steps.append(state.ivars["istep"])
    options = {"B": tp.diag(weights), "method": method, "tracker": track}
    values, X = tp.lobpcg(A, 3, **options)
    assert_near(values, exact.flip(0)[:3], 1e-4)
    assert_near(X.T @ (weights.unsqueeze(1) * X), tp.eye(3, dtype=dtype), 1e-3)
    assert steps[-1] == len(steps) < 100
    assert_near(tp.lobpcg(A, 3, iK=A.inverse(), largest=False, **options)[0], exact[:3], 1e-2)


def test_lobpcg_has_the_gradient_of_the_exact_eigenpairs():
    A = random(9, 9).requires_grad_()
    values, X = tp.lobpcg(A + A.T, 2, tol=1e-12)
    exact, V = linalg.eigh(A + A.T)
    losses = values.sum() + X.pow(4).sum(), exact[-2:].sum() + V[:, -2:].pow(4).sum()
    assert_near(*(tp.autograd.grad(loss, A)[0] for loss in losses), 1e-7)


def test_iterative_methods_take_sparse_matrices():
    tp.manual_seed(0)
    A = random(30, 4).relu()
    assert_near(tp.svd_lowrank(A.to_sparse(), 4)[1], linalg.svdvals(A))
    assert_near(tp.pca_lowrank(A.to_sparse(), 4)[1], linalg.svdvals(A - A.mean(0)))
    assert_near(tp.lobpcg((A @ A.T).to_sparse())[0], linalg.svdvals(A)[:1] ** 2, 1e-7)


@pytest.mark.parametrize("dtype", [tp.float64, tp.complex128])
def test_istft_undoes_stft(dtype):
    signal, options = random(2, 1000, dtype=dtype), {"window": tp.hann_window(50, dtype=tp.float64)}
    spectra = tp.stft(signal, 64, 16, 50, return_complex=True, **options)
    restored = tp.istft(
        spectra, 64, 16, 50, length=1000, return_complex=dtype.is_complex, **options
    )
    assert_near(restored, signal)


def test_istft_refuses_a_window_that_loses_samples():
    spectra = tp.ones(5, 4, dtype=tp.complex64)
    with pytest.raises(RuntimeError, match="overlap add"):
        tp.istft(spectra, 8, 8, window=tp.hann_window(8))


def test_transforms_leave_their_input_alone_and_take_empty_batches():
    signal = random(4, 6, dtype=tp.complex128)
    before = signal.clone()
    for transform in (tp.fft.fft, tp.fft.ifft2, tp.fft.irfftn, tp.fft.hfft):
        transform(signal)
    assert signal.equal(before)
    assert tp.fft.rfft(tp.ones(0, 6)).shape == (0, 4)


def test_istft_undoes_stft_with_a_complex_window():
    signal, window = random(40, dtype=tp.complex128), random(8, dtype=tp.complex128)
    spectra = tp.stft(signal, 8, 2, window=window)
    assert_near(tp.istft(spectra, 8, 2, window=window, return_complex=True), signal)
