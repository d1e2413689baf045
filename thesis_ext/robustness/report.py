"""What an evaluation returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from scipy.stats import binomtest
from torch import Tensor

from thesis_ext.robustness.attacks import ATTACKS


@dataclass(frozen=True)
class Accuracy:
    """The share of examples classified correctly, with its exact (Clopper–Pearson) confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, correct: Tensor, level: float = 0.95) -> "Accuracy":
        """From one boolean for each example."""
        test = binomtest(int(correct.sum()), len(correct))
        return cls(float(test.statistic), *map(float, test.proportion_ci(level)))

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The result of `evaluate`. Printing it gives a table, with the worst case first."""

    correct: Tensor  #: (examples,): whether the clean example is classified correctly.
    survived: Mapping[str, Tensor]  #: For each attack that ran, (examples,): correct, and not fooled by it.
    skipped: Mapping[str, str]  #: For each attack that cannot apply to this defence, the reason.
    adversarial: Tensor  #: Shaped like x: an allowed input that is misclassified where one was found, else x.
    epsilon: float
    norm: float
    level: float

    @property
    def robust(self) -> Tensor:
        """(examples,): whether the example survived every attack."""
        robust = self.correct
        for survived in self.survived.values():
            robust = robust & survived
        return robust

    @property
    def worst_case(self) -> Accuracy:
        """The figure to publish. A stronger attack can only lower it."""
        return Accuracy.of(self.robust, self.level)

    @property
    def attacks(self) -> dict[str, Accuracy]:
        """The accuracy under each attack alone."""
        return {name: Accuracy.of(survived, self.level) for name, survived in self.survived.items()}

    @property
    def clean(self) -> Accuracy:
        """The accuracy with no attack."""
        return Accuracy.of(self.correct, self.level)

    def __repr__(self) -> str:
        rows = {
            "worst case": self.worst_case,
            **{ATTACKS[name]: accuracy for name, accuracy in self.attacks.items()},
            **{ATTACKS[name]: f"skipped: {reason}" for name, reason in self.skipped.items()},
            "no attack": self.clean,
        }
        title = (
            f"Accuracy on {len(self.correct):,} examples within {self.epsilon:g} in the L{self.norm:g} norm, "
            f"with {100 * self.level:g}% intervals"
        )
        return "\n".join([title, *(f"  {name:<23}{value!s}" for name, value in rows.items())])
