"""Identified log-linear models of nonresponse, fitted on or off the boundary."""

from collections.abc import Callable
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import optimize, special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import POSITIVE
from bayes_sens._estimation.blocks import Solution, Variable
from bayes_sens._families.tables.cells import FLOOR, Multinomial
from bayes_sens._families.tables.counts import Counts
from bayes_sens._families.tables.estimands import Summary
from bayes_sens._numerics.intervals import critical_value
from bayes_sens._numerics.newton import differentiate_finely, maximise, stencil
from bayes_sens._priors.priors import WeakNormal

CELLS = "complete_case_log_ratio"
PATTERNS = "nonresponse_log_odds"
ZERO = 1e-9  # A fitted weight below this is on the boundary.
POLE = np.log(1e4)  # A profile that runs this far on the log scale is heading for an empty cell.


class LogLinear(Multinomial):
    """Nonresponse on each variable depends on at most one answer.

    A complete cell with a pattern has probability proportional to the product of the cell's share
    of the complete cases, an effect of the pattern (main effects and pairs), and, for each
    missing variable that has a driver, a weight for the driver's answer.

    Parameters
    ----------
    table : Counts
        The data.
    drivers : dict
        From the name of a log odds ratio to two axes: the variable that goes missing, and the one
        on whose answer that depends.
    """

    def __init__(self, table: Counts, drivers: dict[str, tuple[int, int]]) -> None:
        self.drivers = {k: axes for k, axes in drivers.items() if table.patterns[:, axes[0]].any()}
        self._effects, effect_names = _pattern_effects(table)
        self._reference = int(table.counts[: table.size].argmax())
        labels = np.delete(table.labels(table.complete_answers), self._reference).tolist()
        variables = [Variable(CELLS, WeakNormal(np.zeros(len(labels)), 5.0), "other_cell")]
        coords: dict = {"other_cell": labels}
        for name, (_, axis) in self.drivers.items():
            levels = [str(level) for level in list(table.levels.values())[axis][1:]]
            if len(levels) == 1:
                variables.append(Variable(name, WeakNormal(0.0, 3.0)))
            else:
                coords[f"{name}_level"] = levels
                prior = WeakNormal(np.zeros(len(levels)), 3.0)
                variables.append(Variable(name, prior, f"{name}_level"))
        if effect_names:
            coords["missing"] = effect_names
            variables.append(
                Variable(PATTERNS, WeakNormal(np.zeros(len(effect_names)), 5.0), "missing")
            )
        super().__init__(table, tuple(variables), coords)
        self.cost = table.seen_as.size
        sizes = [table.size, *(table.shape[axis] for _, axis in self.drivers.values())]
        self._cuts = np.cumsum(sizes)
        self._bases = [self._reference, *[0] * len(self.drivers)]
        self.free_parameters = sum(variable.size for variable in variables)

    def _joint(self, simplexes: list[Tensor], effects: Tensor) -> Tensor:
        """Combine cell shares, each driver's weights and pattern effects: (..., pattern, cell)."""
        table = self.table
        joint = simplexes[0][..., None, :] * xp.exp(xp.dot(effects, self._effects.T))[..., None]
        for weights, (missing, axis) in zip(simplexes[1:], self.drivers.values(), strict=True):
            by_cell = table.shape[axis] * weights[..., table.complete_answers[:, axis]]
            joint = joint * xp.where(table.patterns[:, missing, None], by_cell[..., None, :], 1.0)
        return joint / joint.sum((-2, -1), keepdims=True)

    def joint(self, values: Values) -> Tensor:
        """Return the probability of each complete cell with each pattern."""
        simplexes = []
        for variable, base in zip(self.variables, self._bases, strict=False):
            ratios = values[variable.name]
            ratios = ratios if variable.prior.shape else xp.column(ratios)
            embed = np.delete(np.eye(variable.size + 1), base, axis=0)
            simplexes.append(xp.softmax(xp.dot(ratios, embed), axis=-1))
        return self._joint(simplexes, values.get(PATTERNS, np.zeros(0)))

    def _seen(self, joint: Tensor) -> Tensor:
        batch = (joint.shape[i] for i in range(joint.ndim - 2))
        return xp.sparse_dot(self.table.collapse, joint.reshape((*batch, self.cost)))

    def probabilities(self, values: Values) -> Tensor:
        return self._seen(self.joint(values))

    # The likelihood is maximised over the weights' square roots, where zero is an ordinary point.

    def _from_roots(self, x: Array) -> tuple[Array, Array]:
        """Return the joint table, and a penalty that fixes the scale of each set of roots."""
        *roots, effects = np.split(x, self._cuts, axis=-1)
        norms = [(root**2).sum(-1, keepdims=True) for root in roots]
        simplexes = [root**2 / norm for root, norm in zip(roots, norms, strict=True)]
        return self._joint(simplexes, effects), np.sum([(n[..., 0] - 1) ** 2 for n in norms], 0)

    def _height(self, x: Array, _: object = None) -> Array:
        """Return the log likelihood per person, below the saturated one, less the penalty."""
        joint, penalty = self._from_roots(x)
        filled = self.table.counts > 0
        shares = self.table.shares
        return (
            np.log(self._seen(joint)[..., filled] / shares[filled] + 1e-300) @ shares[filled]
            - penalty
        )

    @cached_property
    def _modes(self) -> tuple[Array, Array, Array]:
        """Climb from equal weights and from near each face; return the modes, best first."""
        table = self.table
        rng = np.random.default_rng(0)
        complete = table.counts[: table.size] + 0.5
        sizes = np.add.reduceat(table.counts, table.seen_as[:, 0])
        effects = np.linalg.lstsq(self._effects, np.log(sizes / sizes[0]))[0]
        starts = []
        for attempt in range(1 + 4 * len(self.drivers)):
            weights = [
                rng.dirichlet(np.full(size, 0.7)) + 0.01 if attempt else np.full(size, 1 / size)
                for size in np.diff(self._cuts)
            ]
            if attempt and attempt % 2 == 0:
                weights = [np.roll(w, 1) ** 2 for w in np.split(starts[-1], self._cuts)[1:-1]]
            starts.append(
                np.concatenate(
                    [np.sqrt(complete / complete.sum()), *map(np.sqrt, weights), effects]
                )
            )
        x = maximise(self._height, np.array(starts), tolerance=1e-13, radius=0.2)[0]
        finely = differentiate_finely(self._height, step=2e-4)
        x, heights, hessians = maximise(
            self._height, x, finely, tolerance=1e-15, radius=0.01, most=3
        )
        # Among equally good fits, the one from equal weights is kept.
        order = np.argsort(-np.round((heights - heights.max()) * table.total, 5), kind="stable")
        return x[order], heights[order], hessians[order]

    @cached_property
    def _error_root(self) -> Array:
        """A root of the covariance of the square roots, without the flat directions."""
        curvature, axes = np.linalg.eigh(-self._modes[2][0])
        return axes / np.sqrt(np.where(curvature > 1e-7, curvature * self.table.total, np.inf))

    @property
    def on_boundary(self) -> bool:
        """Whether a fitted probability or odds of nonresponse is zero."""
        return bool((self._modes[0][0, : self._cuts[-1]] ** 2 < ZERO).any())

    @property
    def undetermined(self) -> bool:
        """Whether the likelihood is flat in some direction at its maximum."""
        return not self._error_root.any(0).all()

    @cached_property
    def _solution(self) -> Solution:
        x = self._modes[0][0]
        root = self._error_root
        *roots, effects = np.split(x, self._cuts)
        *errors, effect_errors = np.split(root, self._cuts)
        centres = []
        slopes = []
        for own, error, base in zip(roots, errors, self._bases, strict=True):
            inside = own**2 >= ZERO
            logs = np.log(np.where(inside, own**2, FLOOR))
            slope = 2 * error * (inside / np.where(inside, own, 1))[:, None]
            slope -= np.outer(inside, slope[np.abs(own).argmax()])  # The common scale is arbitrary.
            centres.append(np.delete(logs - logs[base], base))
            slopes.append(np.delete(slope - slope[base], base, axis=0))
        loglik = self.loglik_of(self._seen(self._from_roots(x)[0]))
        centre = np.concatenate([*centres, effects])
        return Solution(centre[None], np.vstack([*slopes, effect_errors])[None], np.array([loglik]))

    def solve(self, eta: Values) -> Solution:
        return self._solution

    def profile_limits(self, summary: Summary, level: float) -> list[float]:
        """Return the range of a function of the complete table over the likelihood region."""
        if not summary.diverges or self.table.complete_counts.all():
            return self._profile(summary, level)
        # The region may hold a pole, so the search is on a bounded scale that is smooth there.
        near = self._from_roots(self._modes[0][0])[0].sum(-2) + 0.5 / self.table.total
        positive = summary.estimand.support == POSITIVE

        def unbounded(table: Array) -> Array:
            values = summary(np.maximum(table, FLOOR))
            return np.log(values) if positive else values

        centre = float(unbounded(near / near.sum()))
        ends = self._profile(lambda t: special.expit(unbounded(t) - centre), level, least_scale=0.2)
        ends = special.logit(ends)
        ends = centre + np.where(np.abs(ends) > POLE, np.copysign(np.inf, ends), ends)
        return list(np.exp(ends) if positive else ends)

    def _profile(
        self, summary: Callable[[Array], Array], level: float, least_scale: float = 1e-6
    ) -> list[float]:
        modes, heights, _ = self._modes
        drop = critical_value(level) ** 2 / 2 / self.table.total
        size = modes.shape[1]
        rng = np.random.default_rng(0)
        around = stencil(size, 1e-5, mixed=False)
        offsets = around.offsets
        slope = around.gradient(np.eye(len(around.offsets)))
        curvature, axes = np.linalg.eigh(-self._modes[2][0])
        basis = axes * np.sqrt(np.minimum(2 * drop / np.maximum(curvature, 1e-12), 0.25))

        def evaluate(z: Array) -> Array:
            x = modes[0] + (z + offsets) @ basis.T
            slack = (self._height(x) - heights[0]) / drop + 1
            return np.array([summary(self._from_roots(x)[0].sum(-2)), slack])

        centre = evaluate(np.zeros(size))[0]
        scale = max(float(np.linalg.norm(slope @ centre)), 1e-3 * abs(centre[0]), least_scale)
        rivals = np.linalg.solve(basis, (modes[heights > heights[0] - drop] - modes[0]).T).T
        rivals = rivals[np.unique(np.round([evaluate(z)[0, 0] for z in rivals], 4), True)[1]]
        limits = []
        for sign in (-1, 1):
            # Starts are jittered: on the boundary every gradient is zero.
            starts = [z + 0.3 * rng.normal(size=size) / size**0.5 for z in (*rivals[:3], rivals[0])]
            ends = [_furthest(evaluate, slope, start, sign / scale) for start in starts]
            limits.append(sign * max(sign * end for end in [centre[0], *ends] if np.isfinite(end)))
        return limits


def _furthest(evaluate: Callable, slope: Array, start: Array, weight: float) -> float:
    """Maximise a weight times the first output of ``evaluate``, keeping the second positive."""
    last: dict = {}

    def at(z: Array) -> Array:
        if z.tobytes() not in last:
            last.clear()
            last[z.tobytes()] = evaluate(z)
        return last[z.tobytes()]

    with np.errstate(all="ignore"):
        result = optimize.minimize(
            lambda z: -weight * at(z)[0, 0],
            start,
            jac=lambda z: -weight * (slope @ at(z)[0]),
            constraints={
                "type": "ineq",
                "fun": lambda z: at(z)[1, 0],
                "jac": lambda z: slope @ at(z)[1],
            },
            method="SLSQP",
            options={"ftol": 1e-7, "maxiter": 60},
        )
        value, slack = at(result.x)[:, 0]
    return float(value) if slack > -1e-3 else np.nan


def _pattern_effects(table: Counts) -> tuple[Array, list[str]]:
    """Return the main and pairwise effects of nonresponse that the patterns can tell apart."""
    names = [str(name) for name in table.levels]
    columns = np.zeros((len(table.patterns), 0))
    labels = []
    for size in (1, 2):
        for axes in combinations(range(len(names)), size):
            wider = np.column_stack([columns, table.patterns[:, axes].all(1)])
            if np.linalg.matrix_rank(wider) > len(labels):
                columns = wider
                labels.append(" and ".join(names[axis] for axis in axes))
    return columns, labels
