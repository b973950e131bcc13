"""Estimates and their sampling errors as smooth functions of eta.

Estimates, small grids and the ends of bounds are worked out directly. Searches, large grids and
posteriors read polynomials in ``tanh(eta / scale)`` through a sparse grid of such values (Smolyak
1963), which holds the null and both infinities. Their cost does not then depend on the rows, and
they run in PyTensor too.

A posterior draw is the estimate at its eta, plus the error there that its variables imply: the
hazard model's whitened error, and ``sampling_noise`` for the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial, reduce
from operator import mul
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import LOG_REACH, Point
from bayes_sens._estimation.blocks import Block, Noise, standard_errors
from bayes_sens._estimation.estimator import Estimator
from bayes_sens._estimation.moments import Moments
from bayes_sens._families.censoring.followup import CENSORED
from bayes_sens._families.censoring.guesses import guessed_moves
from bayes_sens._families.censoring.hazard import HazardModel, Result
from bayes_sens._numerics.newton import matrix_root
from bayes_sens._numerics.search import rows_in
from bayes_sens._numerics.shares import moved_share

# Chebyshev's extrema, in the order in which doubling their number adds them, and at which doubling.
ANGLES = [[0], [-1, 1], *(np.arange(1 - 2**k, 2**k, 2) / 2**k for k in range(1, 5))]
NODES = np.sin(np.pi / 2 * np.concatenate(ANGLES))
LEVELS = [level for level, own in enumerate(ANGLES) for _ in own]
# By the number of arms, levels that keep a grid to some hundreds of nodes: usually, and if `FAR`.
TOGETHER = {2: (4, 6), 3: (4, 5), 4: (3, 4), 5: (3, 3)}
FAR = 12  # Dropouts over the root of the events: about how many standard errors eta can move.
MOST_DIRECT_ROWS = 150_000  # Over all the points of a batch, each with an overhead of 1,000 rows.
FEW_POINTS = 12  # So many are worked out directly however many the rows.
NEGLECTED = 2e-3  # The share of an estimate's sampling variance that the posterior may leave out.


class SparseGrid:
    """The nodes up to level ``alone`` on each axis, and to a total of ``together`` off the axes."""

    def __init__(self, size: int, scale: float, alone: int, together: int) -> None:
        self._scale = scale
        self._doublings = alone
        points: list[tuple[int, ...]] = [()]
        for _ in range(size):
            longer = ((*point, k) for point in points for k in range(2**alone + 1))
            levels = ((point, [LEVELS[k] for k in point]) for point in longer)
            points = [point for point, own in levels if sum(own) <= max(together, *own)]
        self._degrees = np.array(points, dtype=int).reshape(len(points), size)
        with np.errstate(divide="ignore"):
            self.eta = (scale * np.arctanh(NODES[self._degrees])).clip(
                -2 * LOG_REACH, 2 * LOG_REACH
            )
        self.solver = np.linalg.inv(np.atleast_2d(self.terms(list(self.eta.T))))

    def terms(self, eta: Sequence[Tensor]) -> Tensor:
        """Return products of Chebyshev's polynomials, by ``T[n + k] = 2 T[n] T[k] - T[n - k]``."""
        factors = []
        for value, degrees in zip(eta, self._degrees.T, strict=True):
            x = xp.column(xp.tanh(value / self._scale))
            own = xp.concatenate([0 * x + 1, x], axis=-1)
            for _ in range(self._doublings):
                higher = 2 * own[..., -1:] * own[..., 1:] - own[..., -2::-1]
                own = xp.concatenate([own, higher], axis=-1)
            factors.append(own[..., degrees])
        return reduce(mul, factors) if factors else np.ones(1)


@cache
def _grids(size: int, far: bool) -> tuple[SparseGrid, SparseGrid]:
    """Return grids for estimates and for errors, finer if eta can move the estimates ``far``."""
    if size <= 1:
        errors = SparseGrid(size, 4.0, 4, 0)
        return SparseGrid(size, 4.0, 5, 0) if far else errors, errors
    together = TOGETHER.get(size, (2, 2))[far]
    scale = 3.5 if together > 4 else 2.5
    errors = SparseGrid(size, scale, *((3, 2) if size <= 3 else (2, 0)))
    return SparseGrid(size, scale, 4 + far, together), errors


def _moved_amount(amount: Tensor, error: Tensor) -> Tensor:
    return amount * xp.exp(error / (amount + 1e-100))


def _moved_log(log: Tensor, error: Tensor) -> Tensor:
    return log + error


@dataclass(frozen=True)
class Part:
    """Some results, the arms whose eta can move them, and how an error is added to them."""

    evaluate: Callable[[HazardModel, Array, bool], Result]
    arms: list[int]
    moved: Callable[[Tensor, Tensor], Tensor]


def _arm(arm: int, model: HazardModel, eta: Array, errors: bool) -> Result:
    return model.arm(arm, eta[arm], errors)


def _ratios(model: HazardModel, eta: Array, errors: bool) -> Result:
    return model.ratios(eta)


def _amounts(model: HazardModel, eta: Array, errors: bool) -> Result:
    """Return each arm's share of the population, and any mean lifetimes."""
    data = model.data
    member = data.arm == np.arange(len(data.members))[:, None]
    shares = member @ data.sampling.shares
    lifetimes, influence = model.mean_lifetimes()
    of_shares = (member - shares[:, None]) / data.sampling.people
    return np.append(shares, lifetimes), np.vstack([of_shares, influence])


def _gathered(influences: list[Array], rows: Any) -> Array:
    return np.concatenate([own[:, rows] for own in influences])


class Surface(Estimator):
    """``combine(results, eta)`` forms the estimands from each arm's, the amounts and the ratios."""

    def __init__(
        self,
        model: HazardModel,
        names: Sequence[str],
        combine: Callable[[list[Tensor], list[Tensor]], Tensor],
    ) -> None:
        self.model = model
        self._names = names
        self._combine = combine
        self._known: dict[tuple[float, ...], tuple[Array, Array]] = {}
        data = model.data
        dropouts = data.count(data.dropout & data.unfinished)
        active = np.flatnonzero(dropouts).tolist()
        self._far = bool(dropouts.sum() > FAR * data.count(data.event).sum() ** 0.5)
        self._parts = [
            *(Part(partial(_arm, a), [a] * (a in active), moved_share) for a in range(len(names))),
            Part(_amounts, [], _moved_amount),
            *[Part(_ratios, active, _moved_log)] * bool(len(data.contrasts)),
        ]
        self.cost = 100 * len(names)
        self.point_cost = 30 * len(names)
        self.known = np.maximum(data.count(~data.unfinished), 1)
        """The number in each arm whose outcome at the horizon was seen."""
        failed = (data.ending != CENSORED) & (data.time <= data.horizon)
        outcomes = [failed & data.event, ~failed & ~data.unfinished]
        self._unseen = np.argwhere(np.transpose([data.count(own) == 0 for own in outcomes]))

    def _grids(self, part: Part) -> tuple[SparseGrid, SparseGrid]:
        return _grids(len(part.arms), self._far)

    @cached_property
    def usual(self) -> list[Result]:
        """Each part's results at the null."""
        return [part.evaluate(self.model, np.zeros(len(self._names)), True) for part in self._parts]

    def _spread(self, part: Part, grid: SparseGrid) -> Array:
        """Return a part's nodes with a column for every arm."""
        eta = np.zeros((len(grid.eta), len(self._names)))
        eta[:, part.arms] = grid.eta
        return eta

    def _tabulated(self, model: HazardModel, part: Part) -> tuple[Array, list[Array]]:
        """Return the estimates at one grid's nodes, and the influences at the other's."""
        nodes, wanted = (list(map(tuple, self._spread(part, own))) for own in self._grids(part))
        found = {eta: part.evaluate(model, np.array(eta), eta in wanted) for eta in nodes}
        return np.array([own for own, _ in found.values()]), [found[eta][1] for eta in wanted]

    def _guessed(self, model: HazardModel, part: Part) -> tuple[Array, list[Array]]:
        """Do the same with guesses, corrected by the fits that the influences need anyway."""
        grid, error_grid = self._grids(part)
        nodes = self._spread(part, grid)
        wanted = self._spread(part, error_grid)
        values, places = np.unique(nodes, return_inverse=True)
        moves = guessed_moves(*model.totals(values), places.reshape(nodes.shape))
        guesses = moves[rows_in(wanted, nodes)]
        logs, influences = zip(*map(model.ratios, wanted, guesses, strict=True), strict=True)
        missed = error_grid.solver @ (logs - guesses @ model.contrasts.T)
        corrections = error_grid.terms(list(grid.eta.T)) @ missed
        return moves @ model.contrasts.T + corrections, list(influences)

    @cached_property
    def _tables(self) -> tuple[Moments, list[Array], list[Array]]:
        """The noise, and each part's coefficients for estimates and for the roots of errors."""
        coarse = self.model.coarse()
        estimates = []
        influences = []
        for part, usual in zip(self._parts, self.usual, strict=True):
            tabulate = self._guessed if part.evaluate is _ratios else self._tabulated
            changes, found = tabulate(coarse, part)
            estimates.append(self._grids(part)[0].solver @ (changes - changes[0]))
            estimates[-1][0] += usual[0]
            shift = usual[1] - found[0]
            influences += [found.pop(0) + shift for _ in range(len(found))]
        block: Any = self.model.block
        noise = Moments(block, partial(_gathered, influences), False, NEGLECTED)
        influences.clear()  # They are large, and the noise has no more need of them.
        roots = []
        rest = noise.root
        for part, own in zip(self._parts, estimates, strict=True):
            solver = self._grids(part)[1].solver
            root, rest = np.split(rest, [len(solver) * own.shape[1]])
            roots.append(np.tensordot(solver, root.reshape(len(solver), own.shape[1], -1), 1))
        return noise, estimates, roots

    @property
    def blocks(self) -> tuple[Block, ...]:
        unseen = [Noise("unseen_noise", len(self._unseen))] if len(self._unseen) else []
        return self.model.block, self._tables[0], *unseen

    def interpolated(self, values: Values, rank: int | None = None) -> list[tuple[Tensor, Tensor]]:
        """Return each part's estimates, and the first columns of the root of their covariance."""
        results = []
        for part, estimates, roots in zip(self._parts, *self._tables[1:], strict=True):
            grid, error_grid = self._grids(part)
            eta = [values[self._names[a]] for a in part.arms]
            terms = [grid.terms(eta)]
            terms.append(terms[0] if error_grid is grid else error_grid.terms(eta))
            roots = roots[..., :rank]
            root = xp.split_last(xp.dot(terms[1], roots.reshape(len(roots), -1)), roots.shape[1:])
            estimate = xp.dot(terms[0], estimates)
            if part.moved is moved_share:  # An arm's results lie between those at infinite eta.
                ends = np.array([[1], [-1]]) ** np.arange(len(estimates)) @ estimates
                estimate = xp.clip(estimate, *np.sort(ends, axis=0).clip(0, 1))
            results.append((estimate, root))
        return results

    def __call__(self, values: Values) -> Tensor:
        noise = self._tables[0]
        scores = noise.scores(values)[..., None, :]
        found = self.interpolated(values, noise.shared + noise.size)
        results = [
            part.moved(estimate, xp.row_dots(root, scores))
            for part, (estimate, root) in zip(self._parts, found, strict=True)
        ]
        # An outcome that nobody in an arm was seen to have gets Jeffreys's half of a person, whose
        # weight in the Bayesian bootstrap is Gamma(1/2): half a squared normal.
        for place, (arm, alive) in enumerate(self._unseen):
            weight = values["unseen_noise"][..., place : place + 1] ** 2 / (2 * self.known[arm])
            own = np.array([alive, (1 + alive) / 2, 1 - alive])[: len(self.model.measures)]
            results[arm] = (results[arm] + weight * own) / (1 + weight)
        return self._combine(results, [values[name] for name in self._names])

    def _direct(self, eta: Array) -> list[tuple[Array, Array]]:
        """Return the same as `interpolated`, at some values (point, arm)."""
        recent = lru_cache(2 * len(self._parts))(self._evaluate)
        known = [self._direct_at(tuple(point), recent) for point in eta]
        width = max(root.shape[1] for _, root in known) + 1
        estimates = np.array([estimate for estimate, _ in known])
        roots = np.array([np.pad(root, [(0, 0), (0, width - root.shape[1])]) for _, root in known])
        starts = np.cumsum([len(estimate) for estimate, _ in self.usual])[:-1]
        return list(zip(np.split(estimates, starts, 1), np.split(roots, starts, 1), strict=True))

    def _direct_at(self, eta: tuple[float, ...], evaluate: Callable) -> tuple[Array, Array]:
        if eta not in self._known:
            if len(self._known) * len(self._parts) ** 2 > MOST_DIRECT_ROWS:
                self._known.clear()
            found = [evaluate(k, *(eta[a] for a in p.arms)) for k, p in enumerate(self._parts)]
            influence = np.concatenate([own for _, own in found])
            covariance = self.model.data.sampling.covariance(lambda rows: influence[:, rows])
            self._known[eta] = np.concatenate([own for own, _ in found]), matrix_root(covariance)
        return self._known[eta]

    def _evaluate(self, place: int, *values: float) -> Result:
        if not any(values):
            return self.usual[place]
        eta = np.zeros(len(self._names))
        eta[self._parts[place].arms] = values
        return self._parts[place].evaluate(self.model, eta, True)

    def _linearised(self, values: Values, exact: bool = False) -> tuple[Array, Array]:
        eta = np.array([values[name] for name in self._names]).clip(-2 * LOG_REACH, 2 * LOG_REACH)
        most = max(FEW_POINTS, MOST_DIRECT_ROWS // (1000 + len(self.model.data.time)))
        direct = eta.shape[1] <= most and (exact or not eta.any())
        found = self._direct(eta.T) if direct and eta.size else self.interpolated(values)
        # A complex step differentiates `combine` exactly.
        steps = [
            estimate[..., None, :] + 1e-20j * root.swapaxes(-1, -2) for estimate, root in found
        ]
        combined = self._combine(steps, list(eta[..., None]))
        results: Any = np.broadcast_to(combined, (eta.shape[1], *combined.shape[-2:]))
        return results[:, 0].real.copy(), 1e20 * results.imag.swapaxes(1, 2)

    def point(self, eta: Values, exact: bool = False) -> Point:
        estimate, root = self._linearised(eta, exact)
        independent = self.model.data.sampling.independent
        loglik = np.full(len(estimate), self.model.loglik) if independent else None
        return Point(estimate, standard_errors(root), loglik)

    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        return self._linearised(eta)[1][:, columns]
