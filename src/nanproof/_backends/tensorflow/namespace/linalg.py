"""The array API standard's linear algebra extension."""

from nanproof._backends.tensorflow.namespace._decompositions import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    matrix_rank,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)
from nanproof._backends.tensorflow.namespace._exports import publish
from nanproof._backends.tensorflow.namespace._matrices import (
    cross,
    diagonal,
    matrix_power,
    outer,
    trace,
)
from nanproof._backends.tensorflow.namespace._norms import matrix_norm, vector_norm
from nanproof._backends.tensorflow.namespace._products import (
    matmul,
    matrix_transpose,
    tensordot,
    vecdot,
)

__all__ = [
    "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh", "inv", "matmul",
    "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "outer", "pinv", "qr",
    "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

publish(globals(), __all__)
