"""Each class's part of a divergence, for formulas and closed forms alike.

Summed as they are defined, the terms cancel when the rows are close. Adding `sum(q - p)`, which is
0, makes each `p * (exp(d) - 1 - d)`, with `d = log(q / p)`, and none of those is negative.
"""

from typing import Any, Generic

from nanproof._core.graph import ArrayOrNode
from nanproof._core.series import EXP_REMAINDER, exp_remainder, polynomial

# Keeps the terms of a sum that is just in the normal range from being flushed to 0.
MAGNIFIED = 2.0**16


def kl_terms(
    xp: Any, dtype: str, p: ArrayOrNode, q: ArrayOrNode, d: ArrayOrNode, known: ArrayOrNode
) -> ArrayOrNode:
    """Where `d` is not `known`, it is 0 or `p` is."""
    small = known & (abs(d) <= 1)
    near = xp.where(small, d, 0.0)
    series = p * near * near * polynomial(near, EXP_REMAINDER[dtype])
    terms: ArrayOrNode = xp.where(small, series, q - p * (1.0 + d))
    return terms


class Mixture(Generic[ArrayOrNode]):
    """`m`, a weighted mean of `p` and `q`, where `d` is known in the classes that `both` have.

    Attributes
    ----------
    logs : `log(m / p)` and `log(m / q)`, which are finite even where those are 0
    terms : those of `KL(p, m)` and `KL(q, m)`, times `MAGNIFIED`
    """

    def __init__(
        self,
        xp: Any,
        dtype: str,
        probs: tuple[ArrayOrNode, ArrayOrNode],
        d: ArrayOrNode,
        both: ArrayOrNode,
        shares: tuple[ArrayOrNode, ArrayOrNode],
    ) -> None:
        (p, q), (p_share, q_share) = probs, shares
        p_leads = (both & (d < 0)) | (~both & (q < p))
        drop = xp.where(p_leads, d, -d)
        major, minor = xp.where(p_leads, p_share, q_share), xp.where(p_leads, q_share, p_share)
        # The mixture over the larger of the two is `1 + minor * expm1(drop)`.
        small, ratio = both & (drop >= -1), xp.where(both, xp.exp(drop), 0.0)
        small_drop = xp.where(small, drop, 0.0)
        loss = minor * xp.where(small, small_drop + exp_remainder(small_drop, dtype), ratio - 1.0)
        near = loss > -0.25
        lead = xp.where(near, xp.log1p(xp.where(near, loss, 0.0)), xp.log(major + minor * ratio))
        self.logs = xp.where(p_leads, lead, lead - drop), xp.where(p_leads, lead - drop, lead)
        p, q = p * MAGNIFIED, q * MAGNIFIED
        m = p_share * p + q_share * q
        self.terms: tuple[ArrayOrNode, ArrayOrNode] = (
            kl_terms(xp, dtype, p, m, self.logs[0], both | p_leads),
            kl_terms(xp, dtype, q, m, self.logs[1], both | ~p_leads),
        )
