"""One block's posterior density, in unconstrained and roughly standardised coordinates."""

from itertools import combinations_with_replacement
from math import comb

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.progress import progress
from bayes_sens._estimation.blocks import Block, Solution, standard_errors
from bayes_sens._inference.prior_set import Entry, PriorSet
from bayes_sens._inference.proposal import Mixture
from bayes_sens._inference.supports import Supports
from bayes_sens._numerics.newton import Derivatives, covariance_root, differentiate, maximise
from bayes_sens._priors.priors import Fixed

POLYNOMIAL_ABOVE = 4e7  # Array elements in one pass over the proposals.
MANY_PIECES = 150  # Fewer are weighed too soon to need a progress bar.
HELD_OUT = 60
FLOPS_PER_ELEMENT = 30  # Of least squares, that take as long as one element of a likelihood.
# With more coordinates than this, standardising is trusted to have made them uncorrelated.
MOST_MIXED = 70
# The SD of its error in the log likelihood on held-out points. This bounds the shift of any
# posterior mean, in posterior SDs, at about the Monte Carlo error of 4,000 draws.
POLYNOMIAL_TOLERANCE = 0.015


class Target:
    """The posterior of a block's variables and of the sensitivity parameters that it informs."""

    def __init__(self, block: Block, priors: PriorSet, rng: np.random.Generator) -> None:
        self.block = block
        names = [variable.name for variable in block.variables]
        entries = priors.covering([*names, *block.depends_on])
        self.free = [entry for entry in entries if not isinstance(entry.prior, Fixed)]
        for entry in self.free:
            entry.prior.require_density("a parameter that the data inform")
        self.fixed: Values = {}
        for entry in (entry for entry in entries if entry not in self.free):
            self.fixed |= entry.split(entry.prior.draw(rng, 1))
        low = np.concatenate([[], *(entry.prior.low.ravel() for entry in self.free)])
        high = np.concatenate([[], *(entry.prior.high.ravel() for entry in self.free)])
        self.size = len(low)
        self.supports = Supports(low, high, np.ones(len(low)))
        self.origin = np.zeros(self.size)
        self.basis = np.eye(self.size)
        self._all_default = all(entry.default for entry in entries) and not block.depends_on
        self._parameters = [name for entry in entries for name in entry.names if name not in names]
        self._priors = priors
        self._rng = rng

    def _parts(self, natural: Array) -> list[tuple[Entry, Array]]:
        cuts = np.cumsum([entry.prior.low.size for entry in self.free])[:-1]
        parts = zip(self.free, np.split(natural, cuts, axis=1), strict=False)
        return [(entry, part.reshape(len(part), *entry.prior.shape)) for entry, part in parts]

    def _flatten(self, values: Values) -> Array:
        columns = [values[name] for entry in self.free for name in entry.names]
        count = max(len(column) for column in columns)
        shaped = [column.reshape(len(column), -1) for column in columns]
        return np.hstack([np.broadcast_to(c, (count, c.shape[1])) for c in shaped])

    def values(self, z: Array) -> Values:
        """Name the natural values at standardised points."""
        values = {name: np.repeat(v, len(z), axis=0) for name, v in self.fixed.items()}
        for entry, part in self._parts(self.supports.constrain(self.origin + z @ self.basis.T)[0]):
            values |= entry.split(part)
        return values

    def log_prior(self, z: Array) -> Array:
        """Return the prior's log density at standardised points."""
        natural, log_slope = self.supports.constrain(self.origin + z @ self.basis.T)
        return log_slope.sum(1) + sum(e.prior.log_density(x) for e, x in self._parts(natural))

    def log_likelihood(self, z: Array) -> Array:
        """Return the block's log likelihood at standardised points."""
        values = self.values(z)
        pieces = xp.chunks(len(z), self.block.cost, 7e4)
        pieces = progress(pieces, "Weighing proposals") if len(pieces) > MANY_PIECES else pieces
        return np.concatenate([self.block.log_likelihood(xp.take(values, c)) for c in pieces])

    def log_density(self, z: Array) -> Array:
        """Return the log posterior at standardised points, up to a constant."""
        with np.errstate(all="ignore"):
            costly = len(z) * self.block.cost > POLYNOMIAL_ABOVE
            likelihood = self._interpolated(z) if costly else self.log_likelihood(z)
            density = self.log_prior(z) + likelihood
        return np.where(np.isfinite(density), density, -np.inf)

    def _interpolated(self, z: Array) -> Array:
        """Evaluate a large sample's likelihood through a polynomial, where that proves exact.

        A quadratic, or else a cubic, is fitted to some points, checked on others, and used only
        within the distance checked.
        """
        centred = z - np.median(z, axis=0)
        distance = (centred**2).sum(1)
        near = np.flatnonzero(distance <= np.quantile(distance, 0.95))
        result = np.full(len(z), np.nan)
        exact = np.zeros(0)
        for degree in (2, 3):
            count = comb(self.size + degree, degree)
            fitted = int(1.4 * count) + 20
            solving = fitted * count**2 / FLOPS_PER_ELEMENT / self.block.cost  # In evaluations.
            if fitted + HELD_OUT + solving > 0.7 * len(z):
                break
            exact = np.append(exact, self.log_likelihood(z[near[len(exact) : fitted + HELD_OUT]]))
            if not np.isfinite(exact).all():
                break
            terms = np.array(list(combinations_with_replacement(range(self.size + 1), degree)))
            features = np.column_stack([np.ones(len(z)), centred])[near][:, terms].prod(2)
            slopes = np.linalg.lstsq(features[:fitted], exact[:fitted] - exact[0])[0]
            curve = features @ slopes + exact[0]
            if np.std(curve[fitted : len(exact)] - exact[fitted:]) <= POLYNOMIAL_TOLERANCE:
                result[near] = curve
                break
        result[near[: len(exact)]] = exact
        rest = np.isnan(result)
        result[rest] = self.log_likelihood(z[rest])
        return result

    def _starts(self) -> tuple[Array, Solution]:
        """Return points from which to look for modes, and the estimates behind them.

        The likelihood may have several modes in the sensitivity parameters. A stated prior may
        have several too, or make one of its own far from the data.
        """
        draws = self._priors.draw(self._parameters, self._rng, 201)
        middle = {name: np.median(v) for name, v in draws.items()}
        anchors = [{k: v for k, v in p.items() if k not in self.fixed} for p in self.block.peaks()]
        pulls: list[Values] = []
        for entry in (entry for entry in self.free if not entry.default):
            peaks = [entry.split(peak) for peak in entry.prior.peaks(self._rng)]
            if entry.names[0] not in middle:
                pulls += peaks
            elif len(peaks) > 1:
                anchors += peaks
        points = [middle, *(middle | anchor for anchor in anchors if anchor)]
        eta = {name: np.array([point[name] for point in points]) for name in middle}
        solution = self.block.solve(eta)
        values = self.block.unpack(solution.centre) | eta
        pulled = [xp.take(values, slice(1)) | xp.batched(pull) for pull in pulls]
        return np.vstack([self._flatten(start) for start in (values, *pulled)]), solution

    def laplace(self) -> Mixture:
        """Standardise the coordinates, and approximate the posterior around its modes."""
        starts, solution = self._starts()
        unknown = {name: np.zeros(solution.root.shape[2]) for name in self._parameters}
        root = self._flatten(self.block.unpack(solution.root[0].T) | unknown).T
        spread = self._flatten(self._priors.draw(self._free_names, self._rng, 200))
        below, middle, above = np.quantile(spread, [0.16, 0.5, 0.84], axis=0)
        self.supports = self.supports.centred(middle)
        prior_sd = (above - below) / 2
        se = standard_errors(root)
        typical = np.where(se > 0, np.minimum(se, prior_sd), prior_sd)
        x = self.supports.unconstrain(starts, typical / 2)
        slope = np.exp(self.supports.constrain(x[:1])[1][0])
        # Coordinates that the likelihood leaves loose start from the prior's width instead.
        loose = (se == 0) | (se > prior_sd)
        root = np.hstack([root * ~loose[:, None], np.diag(typical)[:, loose]]) / slope[:, None]
        bounded = np.isfinite(self.supports.low) | np.isfinite(self.supports.high)
        root /= np.where(bounded, np.maximum(standard_errors(root), 1), 1)[:, None]
        self.origin = x[0]
        self.basis = np.linalg.qr(root.T, mode="r").T
        self.basis = self.basis * np.where(np.diag(self.basis) < 0, -1, 1)
        if self._all_default and not loose.any():
            # Default priors cancel the estimates' bias, which says where the posterior lies.
            shift = np.zeros(self.size) if solution.drift is None else root @ -solution.drift[0]
            centre = np.linalg.solve(self.basis, shift)
            return Mixture(np.ones(1), centre[None], np.eye(self.size)[None])
        return self._modes(np.linalg.solve(self.basis, (x - self.origin).T).T)

    @property
    def _free_names(self) -> list[str]:
        return [name for entry in self.free for name in entry.names]

    def _height(self, z: Array, _: object = None) -> Array:
        flat = z.reshape(-1, self.size)
        return (self.log_prior(flat) + self.log_likelihood(flat)).reshape(z.shape[:2])

    @property
    def _derivatives(self) -> Derivatives:
        return differentiate(self._height, mixed=self.size <= MOST_MIXED)

    def local_root(self, z: Array) -> Array:
        """Return a covariance root from the curvature at a point, which follows any ridge."""
        with np.errstate(all="ignore"):
            hessian = self._derivatives(z[None], np.zeros(1))[2][0]
        return covariance_root(-np.nan_to_num(hessian, posinf=0, neginf=0), floor=0.05)

    def _modes(self, starts: Array) -> Mixture:
        modes, heights, hessians = maximise(
            self._height, starts, self._derivatives, tolerance=0.02, radius=8.0, most=60
        )
        roots = covariance_root(-hessians, floor=1e-3)
        mass = heights + np.linalg.slogdet(roots)[1]
        kept: list[int] = []
        for k in np.argsort(-mass):
            apart = (np.linalg.norm(np.linalg.solve(roots[j], modes[k] - modes[j])) for j in kept)
            if not kept or (mass[k] > mass.max() - 12 and min(apart) > 1):
                kept.append(int(k))
        weights = xp.softmax(np.nan_to_num(mass[kept]), axis=0) + 0.05
        return Mixture(weights / weights.sum(), modes[kept], roots[kept])
