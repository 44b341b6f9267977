"""Each cure is advised for its formula, and applying it gives the exact value and gradient."""

from functools import partial
from math import inf, nan
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import pytest

import nanproof as nf
from nanproof._core import routes
from nanproof._diagnosis.reporting.cures import Cure

torch = pytest.importorskip("torch")
F = torch.nn.functional


class Case(NamedTuple):
    cure: Cure
    x: list
    broken: Any
    cured: Any
    exact: Any  # on mpmath numbers; where no derivative exists, the rules' constant is written in
    dtype: str = "float32"


def t(*values):
    return torch.tensor(values)


def length(*x):
    return mp.sqrt(mp.fsum(v * v for v in x))


def share(x, *others):
    return mp.exp(x) / mp.fsum(map(mp.exp, (x, *others)))


def standardized(*x):
    centred = [v - mp.fsum(x) / len(x) for v in x]
    return centred[0] / length(*centred) * mp.sqrt(len(x))


def rows(x):
    return x.reshape(2, -1)


def masked(x, keep):
    return x.masked_fill(~keep, -inf)


def of_eigenvalues(function, x):
    values, vectors = torch.linalg.eigh(rows(x))
    return (vectors @ torch.diag(function(values)) @ vectors.T)[0].sum()


def first_row(function, matrix):
    return mp.fsum(function(mp.matrix(matrix))[0, :]).real


def rodrigues(v):
    angle = v.norm()
    cross = torch.linalg.cross(torch.eye(3), (v / angle).expand(3, 3))
    return torch.eye(3) + angle.sin() * cross + (1 - angle.cos()) * cross @ cross


FIRST_ROW, FIRST_TWO = t([True, True], [False, False]), t(True, True, False)
TARGETS = t(1.0, nan, 3.0)
KNOWN = ~TARGETS.isnan()

CASES = {
    "small temperature": Case(
        Cure.TEMPERATURE,
        [11, 14, 9, 14],
        lambda x: (x / 2**-13).softmax(-1)[1],
        lambda x: nf.softmax(x, temperature=2**-13)[1],
        lambda a, b, c, d: share(*(v * 2**13 for v in (b, a, c, d))),
        "float16",
    ),
    "learned temperature and a mask": Case(
        Cure.TEMPERATURE,
        [1, 2, 3, 0.5],
        lambda x: (masked(x[:3], FIRST_TWO) / x[3]).softmax(-1)[0],
        lambda x: nf.softmax(masked(x[:3], FIRST_TWO), temperature=x[3])[0],
        lambda a, b, c, s: share(a / s, b / s),
    ),
    "softmax overflows": Case(
        Cure.SOFTMAX,
        [100, 101],
        lambda x: ((e := x.exp()) / e.sum())[0],
        lambda x: nf.softmax(x)[0],
        share,
    ),
    "softmax underflows": Case(
        Cure.SOFTMAX,
        [-200, -201],
        lambda x: ((e := x.exp()) / e.sum())[0],
        lambda x: nf.softmax(x)[0],
        share,
    ),
    "masked row": Case(
        Cure.SOFTMAX,
        [1, 2, 3, 4],
        lambda x: masked(rows(x), FIRST_ROW).softmax(-1)[:, 0].sum(),
        lambda x: nf.softmax(rows(x), where=FIRST_ROW)[:, 0].sum(),
        lambda a, b, c, d: share(a, b),
    ),
    "log of softmax": Case(
        Cure.LOG_SOFTMAX,
        [-200, 1],
        lambda x: x.softmax(-1).log()[0],
        lambda x: nf.log_softmax(x)[0] / 2 + nf.log_prob(x, 0) / 2,
        lambda a, b: mp.log(share(a, b)),
    ),
    "logsumexp": Case(
        Cure.LOGSUMEXP,
        [100, 101],
        lambda x: x.exp().sum().log(),
        nf.logsumexp,
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
    ),
    "logsumexp underflows": Case(
        Cure.LOGSUMEXP,
        [-200, -201],
        lambda x: x.exp().sum().log(),
        nf.logsumexp,
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
    ),
    "logsumexp of a masked row": Case(
        Cure.LOGSUMEXP,
        [1, 2, 3, 4],
        lambda x: (rows(x) + masked(torch.zeros(2, 2), FIRST_ROW)).logsumexp(-1)[0],
        lambda x: nf.logsumexp(rows(x), where=FIRST_ROW)[0],
        lambda a, b, c, d: mp.log(mp.exp(a) + mp.exp(b)),
    ),
    "logaddexp": Case(
        Cure.LOGADDEXP,
        [100, 101],
        lambda x: (x[0].exp() + x[1].exp()).log(),
        lambda x: nf.logaddexp(x[0], x[1]),
        lambda a, b: mp.log(mp.exp(a) + mp.exp(b)),
    ),
    "logcumsumexp": Case(
        Cure.LOGCUMSUMEXP,
        [100, 101],
        lambda x: x.exp().cumsum(0).log().sum(),
        lambda x: nf.logcumsumexp(x).sum(),
        lambda a, b: a + mp.log(mp.exp(a) + mp.exp(b)),
    ),
    "softplus": Case(
        Cure.SOFTPLUS,
        [100],
        lambda x: (1 + x.exp()).log(),
        nf.softplus,
        lambda a: mp.log(1 + mp.exp(a)),
    ),
    "inverse softplus": Case(
        Cure.INVERSE_SOFTPLUS,
        [100],
        lambda x: x.expm1().log(),
        nf.inverse_softplus,
        lambda a: mp.log(mp.exp(a) - 1),
    ),
    "log of softplus": Case(
        Cure.LOG_SOFTPLUS,
        [-120],
        lambda x: F.softplus(x).log(),
        nf.log_softplus,
        lambda a: mp.log(mp.log1p(mp.exp(a))),
    ),
    "sigmoid": Case(
        Cure.SIGMOID,
        [-100, 1],
        lambda x: (1 / (1 + (-x).exp())).sum(),
        lambda x: nf.log_sigmoid(x).exp().sum(),
        lambda a, b: share(a, 0) + share(b, 0),
    ),
    "log of sigmoid": Case(
        Cure.LOG_SIGMOID,
        [-200],
        lambda x: x.sigmoid().log(),
        nf.log_sigmoid,
        lambda a: mp.log(share(a, 0)),
    ),
    "log of one less sigmoid": Case(
        Cure.LOG_SIGMOID,
        [30],
        lambda x: (1 - x.sigmoid()).log(),
        lambda x: nf.log_sigmoid(-x),
        lambda a: mp.log(1 - share(a, 0)),
    ),
    "log1mexp": Case(
        Cure.LOG1MEXP,
        [-(2**-40)],
        lambda x: (-x.exp()).log1p(),
        nf.log1mexp,
        lambda a: mp.log(1 - mp.exp(a)),
    ),
    "log of cosh": Case(
        Cure.LOG_COSH, [100], lambda x: x.cosh().log(), nf.log_cosh, lambda a: mp.log(mp.cosh(a))
    ),
    "squashed Gaussian": Case(
        Cure.LOG_COSH,
        [12],
        lambda x: (1 - x.tanh() ** 2).log(),
        lambda x: -2 * nf.log_cosh(x),
        lambda a: mp.log(1 - mp.tanh(a) ** 2),
    ),
    "KL estimate": Case(
        Cure.KL_ESTIMATE,
        [-13, -1],
        lambda x: ((d := x[1] - x[0]).exp() - 1 - d) / 16,
        lambda x: nf.kl_estimate(x[0], x[1]) / 16,
        lambda p, q: (mp.exp(q - p) - 1 - (q - p)) / 16,
        "float16",
    ),
    "zero times its log": Case(
        Cure.XLOGY,
        [0, 0.25],
        lambda x: (x * x.log()).sum(),
        lambda x: (nf.xlogy(x, x) + nf.xlogx(x)).sum() / 2,
        lambda a, b: b * mp.log(b),
    ),
    "entropy with a mask": Case(
        Cure.ENTROPY,
        [1, 2, 3],
        lambda x: -((logs := masked(x, FIRST_TWO).log_softmax(-1)).exp() * logs).sum(),
        lambda x: nf.entropy_from_logits(x, where=FIRST_TWO),
        lambda a, b, c: -sum(p * mp.log(p) for p in (share(a, b), share(b, a))),
    ),
    "KL with a mask": Case(
        Cure.KL,
        [1, 2, 3],
        lambda x: (
            (p := masked(x, FIRST_TWO).log_softmax(-1)).exp()
            * (p - masked(2 * x, FIRST_TWO).log_softmax(-1))
        ).sum(),
        lambda x: nf.kl_divergence_from_logits(masked(x, FIRST_TWO), masked(2 * x, FIRST_TWO)),
        lambda a, b, c: sum(
            share(u, v) * mp.log(share(u, v) / share(2 * u, 2 * v)) for u, v in [(a, b), (b, a)]
        ),
    ),
    "soft targets with a mask": Case(
        Cure.CROSS_ENTROPY,
        [1, 2, 3],
        lambda x: F.cross_entropy(masked(x, FIRST_TWO), t(1.0, 0.0, 0.0)),
        lambda x: nf.cross_entropy(x, t(1.0, 0.0, 0.0), where=FIRST_TWO),
        lambda a, b, c: -mp.log(share(a, b)),
    ),
    "no target": Case(
        Cure.CROSS_ENTROPY,
        [1, 2],
        lambda x: F.cross_entropy(x[None], t(-100)) + x[0],
        lambda x: nf.cross_entropy(x[None], t(-100)) + x[0],
        lambda a, b: a,
    ),
    "zero times a mask": Case(
        Cure.MULTIPLY,
        [1, 2, 3],
        lambda x: (masked(x, FIRST_TWO) * t(2.0, 3.0, 0.0)).sum(),
        lambda x: nf.multiply_no_nan(masked(x, FIRST_TWO), t(2.0, 3.0, 0.0)).sum(),
        lambda a, b, c: 2 * a + 3 * b,
    ),
    "attention scores overflow": Case(
        Cure.ATTENTION,
        [300, 1, 300, 2],
        lambda x: ((rows(x) @ rows(x).T / 2).softmax(-1) @ rows(x))[0, 1],
        lambda x: nf.attention(rows(x), rows(x), rows(x), scale=0.5)[0, 1],
        lambda a, b, c, d: d + (b - d) * share((a * a + b * b) / 2, (a * c + b * d) / 2),
        "float16",
    ),
    "weights of inverse volume": Case(
        Cure.DIVIDE,
        [3, 0],
        lambda x: (1 / x**2 * x).sum(),
        lambda x: (nf.divide_no_nan(1.0, x**2) * x).sum(),
        lambda a, b: 1 / a,
    ),
    "mean of nothing": Case(
        Cure.MEAN,
        [1, 2, 3, 4],
        lambda x: ((rows(x) * FIRST_ROW).sum(-1) / FIRST_ROW.sum(-1)).sum(),
        lambda x: nf.mean(rows(x), where=FIRST_ROW).sum(),
        lambda a, b, c, d: (a + b) / 2,
    ),
    "missing targets": Case(
        Cure.MISSING_DATA,
        [2, 5, 7],
        lambda x: ((x - TARGETS) ** 2)[KNOWN].mean(),
        lambda x: nf.mean(
            nf.apply_where(KNOWN, lambda x, y: (x - y) ** 2, x, TARGETS), where=KNOWN
        ),
        lambda a, b, c: ((a - 1) ** 2 + (c - 3) ** 2) / 2,
    ),
    "unselected side": Case(
        Cure.APPLY_WHERE,
        [0, 2],
        lambda x: torch.where(x != 0, x.sin() / x, 1.0).sum(),
        lambda x: nf.apply_where(x != 0, lambda x: x.sin() / x, x, fill=1.0).sum(),
        lambda a, b: 1 + mp.sin(b) / b,
    ),
    "root of zero": Case(
        Cure.SQRT,
        [0, 4],
        lambda x: x.sqrt().sum(),
        lambda x: nf.sqrt(x).sum(),
        lambda a, b: mp.sqrt(b),
    ),
    "length underflows": Case(
        Cure.NORM, [3 * 2**-90, 4 * 2**-90], lambda x: x.square().sum().sqrt(), nf.norm, length
    ),
    "length overflows": Case(
        Cure.NORM, [300, 400], lambda x: (x * x).sum().sqrt(), nf.norm, length, "float16"
    ),
    "zero vector": Case(
        Cure.NORMALIZE,
        [3, 4, 0, 0],
        lambda x: F.normalize(rows(x))[:, 0].sum(),
        lambda x: nf.normalize(rows(x))[:, 0].sum(),
        lambda a, b, c, d: a / length(a, b),
        "float16",
    ),
    "RMS norm ends finite": Case(
        Cure.RMS_NORMALIZE,
        [300, -400, 50],
        lambda x: (x * torch.rsqrt((x * x).mean() + 1e-6))[0],
        lambda x: nf.rms_normalize(x, eps=1e-6)[0],
        lambda *x: x[0] / mp.sqrt(length(*x) ** 2 / 3 + 1e-6),
        "float16",
    ),
    "equal rewards": Case(
        Cure.STANDARDIZE,
        [1, 2, 4, 5, 5, 5],
        lambda x: (
            ((r := rows(x)) - r.mean(-1, keepdim=True)) / r.std(-1, correction=0, keepdim=True)
        )[:, 0].sum(),
        lambda x: (
            nf.standardize(r := rows(x))
            + nf.divide_no_nan(r - r.mean(-1, keepdim=True), nf.std(r, keepdims=True))
        )[:, 0].mean(),
        lambda *x: standardized(*x[:3]),
    ),
    "constant row": Case(
        Cure.STD,
        [1, 3, 5, 5],
        lambda x: rows(x).var(-1).sqrt().sum(),
        lambda x: nf.std(rows(x), correction=1).sum(),
        lambda a, b, c, d: (b - a) / mp.sqrt(2),
    ),
    "deviation of one entry": Case(
        Cure.ONE_ENTRY,
        [2],
        lambda x: (x + x.std()).sum(),
        lambda x: x + nf.std(x, correction=1),
        lambda a: a,
    ),
    "cosine of tiny vectors": Case(
        Cure.COSINE,
        [v * 2**-90 for v in (3, 4, 1, 2)],
        lambda x: ((a := x[:2].clone()) * (b := x[2:] + 0)).sum() / (a.norm() * b.norm()),
        lambda x: nf.cosine_similarity(x[:2], x[2:]),
        lambda a, b, c, d: (a * c + b * d) / length(a, b) / length(c, d),
    ),
    "small angle": Case(
        Cure.ANGLE,
        [1, 2**-20],
        lambda x: ((x * t(1.0, 0.0)).sum() / x.norm()).acos(),
        lambda x: nf.angle(x, t(1.0, 0.0)),
        lambda a, b: mp.atan(b / a),
    ),
    "atan2 near the origin": Case(
        Cure.ATAN2,
        [3 * 2**-70, 4 * 2**-70],
        lambda x: torch.atan2(x[0], x[1]),
        lambda x: nf.atan2(x[0], x[1]),
        mp.atan2,
    ),
    "a fractional power of 0": Case(
        Cure.POWER,
        [0, 16],
        lambda x: (x**0.25).sum(),
        lambda x: nf.power(x, 0.25),
        lambda a, b: b**0.25,
    ),
    "a normal tail": Case(
        Cure.LOG_NDTR,
        [-20],
        lambda x: torch.distributions.Normal(0, 1).cdf(x).log(),
        nf.log_ndtr,
        lambda x: mp.log(mp.ncdf(x)),
    ),
    "an interval in a normal tail": Case(
        Cure.LOG_NDTR_INTERVAL,
        [8, 9],
        lambda x: (torch.special.ndtr(x[1]) - torch.special.ndtr(x[0])).log(),
        lambda x: nf.log_ndtr_interval(x[0], x[1]),
        lambda a, b: mp.log(mp.ncdf(b) - mp.ncdf(a)),
    ),
    "a difference of lgamma": Case(
        Cure.LOG_RISING_FACTORIAL,
        [2**14, 3],
        lambda x: ((a := x[0]) + x[1]).lgamma() - a.lgamma(),
        lambda x: nf.log_rising_factorial(x[0], x[1]),
        lambda a, n: mp.log(mp.rf(a, n)),
        "float16",
    ),
    **{
        f"{cure.name} at repeated eigenvalues": Case(
            cure,
            [2, 0, 0, 2],
            partial(of_eigenvalues, function),
            lambda x, cured=cured: cured(rows(x))[0],
            lambda a, b, c, d, exact=exact: first_row(exact, [[a, (b + c) / 2], [(b + c) / 2, d]]),
        )
        for cure, function, cured, exact in [
            (Cure.MATRIX_SQRT, torch.sqrt, nf.matrix_sqrt, mp.sqrtm),
            (
                Cure.MATRIX_RSQRT,
                lambda x: 1 / x.sqrt(),
                nf.matrix_rsqrt,
                lambda a: mp.sqrtm(a) ** -1,
            ),
            (Cure.MATRIX_LOG, torch.log, nf.matrix_log, mp.logm),
        ]
    },
    "the nearest rotation": Case(
        Cure.POLAR,
        [2, 0, 0, 2],
        lambda x: ((f := torch.linalg.svd(rows(x))).U @ f.Vh)[0].sum(),
        lambda x: nf.polar(rows(x))[0],
        lambda a, b, c, d: (a + d + b - c) / length(a + d, b - c),
    ),
    "Rodrigues at no rotation": Case(
        Cure.ROTATION_MATRIX,
        [0, 0, 0],
        lambda v: rodrigues(v)[0].sum(),
        lambda v: nf.rotation_matrix(v)[0],
        lambda x, y, z: first_row(mp.expm, [[0, -z, y], [z, 0, -x], [-y, x, 0]]),
    ),
    "the angle of no rotation": Case(
        Cure.ROTATION_VECTOR,
        [1, 0, 0, 0, 1, 0, 0, 0, 1],
        lambda m: (a := ((m[::4].sum() - 1) / 2).acos()) / (2 * a.sin()) * (m[7] - m[5]),
        lambda m: nf.rotation_vector(m.reshape(3, 3))[0],
        lambda *m: (m[7] - m[5]) / 2,  # to first order
    ),
}


def advised(report):
    return [cure for cure in Cure if cure.value.partition("{fill}")[0] in str(report)]


@pytest.mark.parametrize("name", CASES)
def test_the_cure_is_advised_and_is_exact(name):
    cure, values, broken, cured, exact, dtype = CASES[name]
    x = torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=True)
    report = nf.explain(broken, x)
    assert cure in advised(report), str(report)
    assert set(advised(report)) <= {cure, Cure.SQRT if cure is Cure.STD else cure}, str(report)

    with routes.suspended():  # compiling a kernel for each would take a minute
        value = cured(x).sum()
        (gradient,) = torch.autograd.grad(value, x)
    with mp.workdps(120):
        point = [mp.mpf(v) for v in values]
        slopes = [mp.diff(exact, point, tuple(order)) for order in np.eye(len(point), dtype=int)]
        expected = [float(v) for v in (exact(*point), *slopes)]
    tolerance = 8 * torch.finfo(x.dtype).eps
    assert value.item() == pytest.approx(expected[0], rel=tolerance, abs=0)
    scale = max(map(abs, expected[1:]))
    assert gradient.tolist() == pytest.approx(expected[1:], abs=tolerance * scale)


def test_every_cure_has_a_test():
    assert {case.cure for case in CASES.values()} | {Cure.PATCH} == set(Cure)


NO_EXACT_CURE = {
    "a quotient with a limit": ([0.0], lambda x: x.sin() / x),
    "the same, as a product": ([0.0], lambda x: 1 / x * x.sin()),
    "a root with a limit": ([0.0], lambda x: x.sqrt().cos()),
    "a root of an underflow": ([1e-30], lambda x: (x * 1e-30).sqrt()),
    "a divisor that underflowed": ([-200.0], lambda x: 1e-30 / x.exp()),
    "a logarithm of an underflow": ([1e-30, 1e-30], lambda x: x.prod().log()),
    "a true infinity": ([100.0], lambda x: x.exp() * 2),
    "zero times an overflow": ([100.0], lambda x: x.exp() * (-2 * x).exp()),
    "a length beyond the dtype": ([3e38, 3e38], lambda x: (x * x).sum().sqrt()),
    "an overflow before a softmax": ([1e20, 1.0], lambda x: (x * x).softmax(-1)[0]),
    "tanh by hand": ([100.0], lambda x: ((e := x.exp()) - 1) / (e + 1)),
    "another norm": ([0.0, 0.0], lambda x: x / x.norm(p=1)),
    "a power with a limit": ([0.0], lambda x: (x**0.25) ** 4),
    "eigenvectors alone": ([1.0, 0, 0, 1], lambda x: torch.linalg.eigh(rows(x))[1][0, 1]),
    "a matrix made whole again": (
        [1.0, 0, 0, 1],
        lambda x: ((f := torch.svd(rows(x))).U * f.S @ f.V.T).sum(),
    ),
    "a logarithm of a negative": ([-1.0], lambda x: x * x.log()),
    "a cosine far out of range": ([1.0, 2.0], lambda x: x.sum().acos()),
}


@pytest.mark.parametrize("name", NO_EXACT_CURE)
def test_the_cause_alone_is_given_where_no_cure_is_exact(name):
    values, fn = NO_EXACT_CURE[name]
    report = nf.explain(fn, torch.tensor(values))
    assert not report.ok
    assert "Fix:" not in str(report), str(report)


EVERYWHERE = [
    (Cure.TEMPERATURE, [11, 14], lambda ops, x: ops.softmax(x / 1e-4)[1]),
    (Cure.LOG_SOFTMAX, [0, 40], lambda ops, x: ops.log(ops.softmax(x))[0]),
    (Cure.DIVIDE, [3, 0], lambda ops, x: ops.sum(1 / x**2 * x)),
    (Cure.RMS_NORMALIZE, [300, -400], lambda ops, x: x / ops.sqrt(ops.mean(x * x) + 1e-5)),
    (Cure.STANDARDIZE, [2, 2], lambda ops, x: (d := x - ops.mean(x)) / ops.sqrt(ops.mean(d**2))),
    (Cure.NORMALIZE, [0, 0], lambda ops, x: x / ops.sqrt(ops.sum(x**2))),
    (Cure.SOFTPLUS, [1, 20], lambda ops, x: ops.sum(ops.log(1 + ops.exp(x)))),
    (None, [0, 1], lambda ops, x: ops.sum((ops.exp(x) - 1) / x)),
]


@pytest.mark.parametrize(("cure", "x", "fn"), EVERYWHERE, ids=[str(case[0]) for case in EVERYWHERE])
def test_every_framework_gets_the_same_advice(ops, cure, x, fn):
    report = nf.explain(lambda x: fn(ops, x), ops.cast(ops.array(x), ops.float16))
    assert advised(report) == ([cure] if cure else []), str(report)


MASKED_TOTALS = {
    "a product": (True, lambda ops, x, ids, kept: x * ops.cast(kept, x.dtype)),
    "a selection": (True, lambda ops, x, ids, kept: ops.where(kept, x, 0)),
    "an exclusion": (True, lambda ops, x, ids, kept: ops.where(~kept, 0.0, x)),
    "the comparison again": (True, lambda ops, x, ids, kept: ops.where(ids > 0, x, 0.0)),
    "another comparison": (False, lambda ops, x, ids, kept: ops.where(ids > 1, x, 0.0)),
    "another fill": (False, lambda ops, x, ids, kept: ops.where(kept, x, 1.0)),
    "the other entries": (False, lambda ops, x, ids, kept: ops.where(kept, 0.0, x)),
}


@pytest.mark.parametrize("name", MASKED_TOTALS)
def test_a_mean_is_advised_just_where_one_mask_selects_and_counts(ops, name):
    is_mean, terms = MASKED_TOTALS[name]

    def loss(x, ids):
        kept = ids > 0
        return ops.sum(terms(ops, x, ids, kept)) / ops.sum(ops.cast(kept, x.dtype))

    report = nf.explain(loss, ops.array([1.0, 2.0]), ops.array([0, 0]))
    assert not report.ok
    assert (Cure.MEAN in advised(report)) == is_mean, str(report)


def test_a_mean_is_advised_for_masked_fill():
    def loss(x, kept):
        return x.masked_fill(~kept, 0).sum() / kept.sum()

    assert advised(nf.explain(loss, t(1.0, 2.0), t(False, False))) == [Cure.MEAN]


def test_a_patch_is_advised_inside_a_library_and_is_exact():
    from nanproof.torch import patch

    attention = torch.nn.MultiheadAttention(1, 1, bias=False, batch_first=True)
    for weight in attention.parameters():
        torch.nn.init.ones_(weight)
    x = t([[1.0], [2.0]], [[3.0], [4.0]]).requires_grad_()

    def loss(x):
        return attention(x, x, x, key_padding_mask=~FIRST_ROW)[0][:, 0].sum()

    assert advised(nf.explain(loss, x)) == [Cure.PATCH]
    patch(attention)
    with routes.suspended():
        assert nf.explain(loss, x).ok
        value = loss(x)
        (gradient,) = torch.autograd.grad(value, x)

    def exact(a, b):
        return b + (a - b) * share(a * a, a * b)

    slopes = [float(mp.diff(exact, (1, 2), order)) for order in [(1, 0), (0, 1)]]
    assert value.item() == pytest.approx(float(exact(1, 2)), rel=1e-6)
    assert gradient.flatten().tolist() == pytest.approx([*slopes, 0, 0], abs=1e-6)


def test_a_fault_that_a_patch_does_not_cure_is_still_found():
    from nanproof.torch import patch

    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Softmax(-1)).half()
    torch.nn.init.constant_(model[0].weight, 300)
    patch(model)
    report = nf.explain(model[0], t([300.0]).half())
    assert (report.op, advised(report)) == ("addmm", [])
    with routes.suspended():
        assert "Warning: addmm overflowed float16" in str(nf.explain(model, t([300.0]).half()))
