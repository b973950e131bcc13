"""Problems about a study's own data, which can be restated as a local misspecification."""

from bayes_sens._api.problem import Problem
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._families.local.geometry import Geometry
from bayes_sens._families.local.model import Misspecified
from bayes_sens._families.local.problem import LocalMisspecification


class StudyProblem(Problem):
    """A problem with a usual analysis."""

    def local(self) -> LocalMisspecification:
        """Restate the problem as a local misspecification of its usual analysis.

        Returns
        -------
        LocalMisspecification
            The same estimands, with ``epsilon`` as the only sensitivity parameter.
        """
        usual = self._family.ignorable()
        if (covariances := usual.remembered(usual.local_covariances)) is None:
            raise InputError(
                f"This {type(self).__name__} has no efficiency λ: the information in its complete "
                "data is not identified. State it yourself in bs.LocalMisspecification."
            )
        return self._local(*covariances)

    def _local(self, complete: Array, observed: Array) -> LocalMisspecification:
        family = self._family
        estimate = family.ignorable().usual.estimate[0]
        geometry = Geometry(
            tuple(family.estimands.values()), estimate, complete, observed, family.rows
        )
        return LocalMisspecification(Misspecified(geometry, dof=family.dof))
