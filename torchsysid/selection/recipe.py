"""What a candidate model is, in the terms that a user can read and pin."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from torchsysid.data.lags import Lags
from torchsysid.data.record import IOData
from torchsysid.estimation.resizing import Shape
from torchsysid.linear.fitting import LOW_ORDER
from torchsysid.models.base import DynamicModel


class Form(Enum):
    """What a family's equations read, and so which of a recipe's fields shape its models."""

    LAGS = auto()  # past samples: `order`, `delays` and `taps`
    STATES = auto()  # a hidden state: `order`, `delays` and `integrator`
    FIXED = auto()  # the equations are given, and the search varies only their training


class Setup(NamedTuple):
    """What a family may use to build the model of one fold.

    Attributes:
        records: The fold's training data, and `everything` all the data, for scaling.
        lags: For the form `LAGS`.
        sibling: The same recipe's model of another fold, if there is one yet.
        train: Trains a model on `records` for some epochs, and returns its error.
        stop: Says when to cut training short.
    """

    recipe: Recipe
    records: list[IOData]
    everything: Sequence[IOData]
    lags: Lags | None
    sibling: DynamicModel | None
    train: Callable[[DynamicModel, int], float]
    stop: Callable[[], bool]


class Start(NamedTuple):
    """A model before its training on the free-run error, and the work that it took."""

    model: DynamicModel
    work: float = 0.0


class Hints(NamedTuple):
    """What is known when the first nonlinear models are chosen.

    Attributes:
        lags: The lowest order at which an ARX model does well; `order` is a state-space model's.
        centers: A number of centres to suit the amount of data.
    """

    lags: int
    order: int
    centers: int


@dataclass(frozen=True, eq=False)
class Family:
    """One entry of the table in `families`.

    Attributes:
        name: As users pin it.
        start: Builds a model. Without one, centres are put on a linear state-space model.
        first_tries: Fields of the `Recipe`s to begin with, by their turn among all families'.
        size: What a recipe's `size` counts, if anything.
        usual: The fields that a recipe has unless it is told otherwise.
        affordable: Whether a recipe with so many features and outputs is cheap enough to compete.
    """

    name: str
    form: Form
    start: Callable[[Setup], Start] | None
    first_tries: Callable[[Hints], Mapping[float, Mapping[str, int]]] = lambda hints: {0: {}}
    size: Literal["centres", "degree"] | None = None
    usual: Mapping[str, int] = field(default_factory=dict)
    affordable: Callable[[Recipe, int, int], bool] = lambda recipe, features, outputs: True
    linear: bool = False
    needs_inputs: bool = False

    @property
    def network(self) -> bool:
        """Whether its models have centres that training moves."""
        return self.size == "centres"


@dataclass(frozen=True)
class Recipe:
    """The structure of a model.

    Attributes:
        order: The number of states, or of lags of each output.
        delays: The dead time of each input.
        taps: The number of consecutive lags of each input.
        size: The number of centres, or a polynomial's degree.
        projection: The number of directions in which an RBFN is nonlinear.
        channels: As in `StateSpace`, as is `tail`; 0 for an RBFN with a result for every equation.
        prior: The strength of the regularisation.
        or_less: Whether a linear start may lower the order to what the data supports.
        integrator: As in `StateSpace`.
        unstable: As in `Disturbance`.
        noise: The order of the disturbance model that is trained with the plant.
    """

    family: Family
    order: int
    delays: tuple[int, ...]
    taps: int = 0
    size: int = 0
    projection: int = 0
    channels: int = 0
    tail: int = 0
    prior: float = 1.0
    or_less: bool = False
    integrator: bool = False
    unstable: bool = False
    noise: int = 0

    @property
    def shape(self) -> Shape:
        """Of its RBFN."""
        return Shape(self.size, self.projection, self.channels, self.tail)

    @property
    def many_modes(self) -> bool:
        """Whether it is of an order at which the search keeps to the modal form."""
        return self.family.form is Form.STATES and self.order > LOW_ORDER

    @property
    def bounded(self) -> bool:
        """False if larger inputs than the data's may make its models overflow."""
        return self.family.size != "degree" and not self.tail

    @property
    def warmup(self) -> int:
        """As the model's."""
        delay = max(self.delays, default=0)
        if self.family.form is Form.LAGS:
            return max(self.order, delay + self.taps - 1)
        return self.order + delay

    def in_words(self, lags_pinned: bool) -> str:
        """As in the table of candidates."""
        parts = [f"order {self.order}"]
        if self.family.form is not Form.LAGS:
            parts += ["integrator"] if self.integrator else []
            parts += ["unstable"] if self.unstable else []
            parts += [f"delay {list(self.delays)}"] if any(self.delays) else []
        elif lags_pinned:
            parts = ["pinned lags"]
        else:
            inputs = ", ".join(f"{delay}..{delay + self.taps - 1}" for delay in self.delays)
            parts = [f"y lags {self.order}"] + ([f"u lags {inputs}"] if inputs else [])
        if self.family.size == "degree":
            parts.append(f"degree {self.size}")
        elif self.size or self.tail:
            parts.append(f"{self.size} centres in {self.projection}-D")
        parts += [f"tail {self.tail}"] if self.tail else []
        parts += [f"channels {self.channels}"] if self.channels else []
        return ", ".join(parts + ([f"noise {self.noise}"] if self.noise else []))
