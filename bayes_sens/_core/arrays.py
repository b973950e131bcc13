"""Array operations that take NumPy arrays or PyTensor variables.

A family writes each formula once with these. On PyTensor variables the formula builds the PyMC
model. On NumPy arrays it runs at once, with any leading batch axes, and nothing is compiled.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from numpy.typing import NDArray
from pymc.distributions.dist_math import normal_lcdf
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.scan.utils import until
from scipy import special

type Array = NDArray[Any]
type Tensor = Any  # An Array, a float or a PyTensor variable.
type Values = dict[str, Tensor]

INTERPRETED = Mode("py", None)  # pyright: ignore[reportArgumentType]
"""Runs a PyTensor graph without compiling it."""
LOG_ROOT_TWO_PI = 0.5 * float(np.log(2 * np.pi))

# Once glibc has freed a block this large, it keeps the pages of smaller temporaries for reuse
# instead of faulting them in anew for every chunk. The block itself is never touched.
# Without it, fits and bounds under logistic misclassification take half as long again.
np.empty(2**21)


def is_symbolic(*arguments: Any) -> bool:
    """Say whether any argument, or any item of a list among them, is a PyTensor variable."""
    for argument in arguments:
        kind = type(argument)
        if kind is not np.ndarray and (
            is_symbolic(*argument) if kind in (list, tuple) else isinstance(argument, Variable)
        ):
            return True
    return False


def _either(numeric: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Tensor]:
    def operation(*arguments: Any, **options: Any) -> Tensor:
        return (symbolic if is_symbolic(*arguments) else numeric)(*arguments, **options)

    return operation


def _softplus(x: Array) -> Array:
    # Several times faster than np.logaddexp.
    if np.max(x, initial=0) < 700:
        return np.log1p(np.exp(x))
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _expit(x: Array) -> Array:
    # In place, and several times faster than SciPy's.
    result = np.asarray(np.maximum(x, -700.0))
    np.exp(np.negative(result, out=result), out=result)
    result += 1
    return np.reciprocal(result, out=result)[()]


def _log_ndtr(x: Array) -> Array:
    # A third faster than SciPy's own, which is needed only where the probability underflows.
    if np.size(x) < 1000 or not np.min(x) > -35:
        return special.log_ndtr(x)
    return np.log(special.ndtr(x))


def _softmax(x: Array, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _as_rows(x: Array) -> Array:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _broadcast_matvec(matrix: Array, x: Array) -> Array:
    return np.asarray(matrix @ _as_rows(x).T).T.reshape(*x.shape[:-1], matrix.shape[0])


def _sparse_matvec(matrix: Any, x: Tensor) -> Tensor:
    entries = matrix.tocoo()
    return pt.inc_subtensor(pt.zeros(matrix.shape[0])[entries.row], entries.data * x[entries.col])


exp = _either(np.exp, pt.exp)
expm1 = _either(np.expm1, pt.expm1)
log = _either(np.log, pt.log)
log1p = _either(np.log1p, pt.log1p)
sqrt = _either(np.sqrt, pt.sqrt)
tanh = _either(np.tanh, pt.tanh)
where = _either(np.where, pt.where)
clip = _either(np.clip, pt.clip)
maximum = _either(np.maximum, pt.maximum)
minimum = _either(np.minimum, pt.minimum)
expit = _either(_expit, pt.sigmoid)
softplus = _either(_softplus, pt.softplus)
softmax = _either(_softmax, pt.special.softmax)
ndtr = _either(special.ndtr, lambda x: 0.5 * pt.erfc(-x / np.sqrt(2)))  # pyright: ignore
ndtri = _either(special.ndtri, lambda p: -np.sqrt(2) * pt.erfcinv(2 * p))
log_ndtr = _either(_log_ndtr, lambda x: normal_lcdf(0.0, 1.0, x))
concatenate = _either(np.concatenate, pt.concatenate)
as_array = _either(np.asarray, pt.as_tensor)
single = _either(lambda x: x.astype(np.float32), lambda x: x)
"""Round to single precision, which is ample for draws but not for differences."""
sparse_dot = _either(_broadcast_matvec, _sparse_matvec)
"""Multiply vectors on the last axis by a constant SciPy sparse matrix."""
solve = _either(
    lambda a, b: np.linalg.solve(a, b[..., None])[..., 0],
    lambda a, b: pt.linalg.solve(a, b, b_ndim=1),
)
determinant = _either(np.linalg.det, pt.linalg.det)
_broadcast = _either(np.broadcast_arrays, pt.broadcast_arrays)
_stack = _either(np.stack, pt.stack)


def dot(x: Tensor, matrix: Array) -> Tensor:
    """Multiply row vectors by a constant matrix, in one BLAS call whatever the batch axes."""
    if is_symbolic(x) or x.ndim < 3:
        return x @ matrix
    return (_as_rows(x) @ matrix).reshape(*x.shape[:-1], *matrix.shape[1:])


def row_dots(x: Tensor, y: Tensor) -> Tensor:
    """Return the inner products along the last axis."""
    return (x * y).sum(-1) if is_symbolic(x, y) else np.vecdot(x, y)


def polynomial(coefficients: Sequence[Tensor] | Array, x: Tensor) -> Tensor:
    """Evaluate a polynomial, given its coefficients from the constant upwards."""
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def stack(items: Sequence[Tensor]) -> Tensor:
    """Broadcast scalars against each other and lay them along a new last axis."""
    return _stack(list(_broadcast(*items)), axis=-1)


def column(x: Tensor) -> Tensor:
    """Give a scalar a last axis of length one, so that it broadcasts against vectors."""
    return as_array(x)[..., None]


def split_last(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape the last axis."""
    return x.reshape((*(x.shape[i] for i in range(x.ndim - 1)), *shape))


def logit(p: Tensor) -> Tensor:
    """Return the log odds of a probability."""
    return log(p) - log1p(-p)


def log_normal(z: Tensor) -> Tensor:
    """Return the standard normal log density."""
    return -0.5 * z * z - LOG_ROOT_TWO_PI


def mills(z: Tensor) -> Tensor:
    """Return the standard normal density over its distribution function."""
    return exp(log_normal(z) - log_ndtr(z))


def patched(usual: Tensor, rare: Tensor, formula: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Replace the ``rare`` elements of a fresh array by a costlier elementwise formula."""
    if is_symbolic(usual, rare, inputs):
        return pt.where(rare, formula(*inputs), usual)
    if rare.any():
        usual[rare] = formula(*(np.broadcast_to(x, rare.shape)[rare] for x in inputs))
    return usual


def iterate(step: Callable[..., tuple], start: Tensor, inputs: list[Tensor], most: int) -> Tensor:
    """Repeat ``x, settled = step(x, *inputs)`` on vectors until each has settled."""
    if is_symbolic(start, inputs):

        def scanned(x: Tensor, *fixed: Tensor) -> tuple:
            new, settled = step(x, *fixed)
            return pt.specify_shape(new, x.type.shape), until(settled)

        path: Any = pytensor.scan(
            scanned, None, pt.as_tensor(start), inputs, n_steps=most, return_updates=False
        )
        return path[-1]
    batch = np.broadcast_shapes(*(a.shape[:-1] for a in (start, *inputs)))
    x, *fixed = (
        np.broadcast_to(a, (*batch, a.shape[-1])).reshape(-1, a.shape[-1]) for a in (start, *inputs)
    )
    x = x.copy()
    active = np.arange(len(x))
    for _ in range(most):
        x[active], settled = step(x[active], *(a[active] for a in fixed))
        active = active[~settled]
        if not len(active):
            break
    return x.reshape(*batch, -1)


def chunks(count: int, cost: float, budget: float = 1e5) -> list[slice]:
    """Cut ``count`` items of ``cost`` array elements each into pieces that stay in the cache."""
    size = max(1, int(budget / max(cost, 1)))
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def batched(values: Values) -> Values:
    """Give every array a leading axis of length one."""
    return {name: np.asarray(v)[None] for name, v in values.items()}


def take(values: Values, index: Any) -> Values:
    """Index the leading axis of every array, leaving alone those that broadcast along it."""
    return {name: v if len(v) == 1 else v[index] for name, v in values.items()}
