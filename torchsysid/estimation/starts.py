"""The start of a state-space model's training: a linear model, then centres on top of it."""

from collections.abc import Sequence

import numpy as np

from torchsysid.data.feedback import find_feedback
from torchsysid.data.record import IOData
from torchsysid.dynamics.plant import NetworkPlant
from torchsysid.estimation.brief import train_briefly
from torchsysid.estimation.centers import with_centers
from torchsysid.estimation.distilling import SHORT, Average, well_fitted
from torchsysid.estimation.disturbances import is_unstable
from torchsysid.estimation.halving import best_of
from torchsysid.estimation.linear_start import Training, excerpt, linear_start, unstable_start
from torchsysid.estimation.prediction_error import criterion_for
from torchsysid.estimation.resizing import Shape
from torchsysid.support import ranks
from torchsysid.support.threads import spread, workers

ROUNDS = (15, 30)  # epochs before each cut of the worse starts

NEARLY_UNSTABLE = 0.98  # a pole's modulus
UNSTABLE_EPOCHS = 5
UNSTABLE_GAIN = 0.99  # of the stable model's error, which an unstable one must be under

MEMBER_EPOCHS = 40  # of each start that may go into an average
SIMULATED = 6  # records of that average
AGREEMENT = 0.03  # standard deviations, within which starts need no averaging


def best_start[P: NetworkPlant](
    blank: P,
    records: Sequence[IOData],
    shapes: Sequence[Shape],
    strength: float,
    seed: int,
) -> tuple[P, list[IOData]]:
    """The best of several briefly trained starts, and any simulated records to train it on too.

    Args:
        blank: A plant on the CPU that has its channels, but no equations yet.
        records: The training data, without spikes.
        shapes: Of the RBFN in each start; none for a linear model.
        strength: Of the prior.
        seed: For the starts.
    """
    # Every rank finds the same start, from the same excerpt of everyone's data.
    own = [IOData(u=p.u.cpu(), y=p.y.cpu()) for p in excerpt(blank, records)]
    pieces = [piece for share in ranks.each(own) for piece in share]

    def train(plant: P, epochs: int) -> float:
        return train_briefly(plant, pieces, epochs, strength).rmse()

    def train_on_part(plant: P, epochs: int) -> float:
        """On the first three quarters of each piece, so that fitted noise shows in the rest."""
        early = [piece[: len(piece) - (len(piece) - plant.lead_in) // 4] for piece in pieces]
        train_briefly(plant, early, epochs, strength)
        return criterion_for(plant, pieces).rmse()

    with workers(), ranks.alone():
        linear = linear_start(blank, pieces, train)
        if blank.disturbance.with_plant and _may_be_unstable(linear, pieces):
            linear = _unstable_if_better(linear, blank, pieces, train)
        if not shapes:
            return linear, []

        def start(attempt: int) -> P:
            rng = np.random.default_rng([seed, attempt])
            return with_centers(linear, pieces, shapes[attempt], rng)

        starts = list(spread(start, range(len(shapes))))
        if sum(map(len, pieces)) > SHORT or not blank.n_u or blank.disturbance.with_plant:
            return best_of(starts, train_on_part, ROUNDS), []
        return _most_typical(starts, train, pieces)


def _may_be_unstable(stable: NetworkPlant, pieces: Sequence[IOData]) -> bool:
    """An unstable plant is recorded under feedback, and pushes a stable fit to the unit circle."""
    linear = stable.transition().linear_part
    return bool(linear and linear.has_poles_beyond(NEARLY_UNSTABLE)) or bool(find_feedback(pieces))


def _unstable_if_better[P: NetworkPlant](
    linear: P, blank: P, pieces: Sequence[IOData], train: Training[P]
) -> P:
    """The stable model, or one that is free of that constraint."""
    free = unstable_start(blank, pieces, train)
    errors = [train(plant, UNSTABLE_EPOCHS) for plant in (linear, free)]
    return free if is_unstable(free, pieces) and errors[1] < UNSTABLE_GAIN * errors[0] else linear


def _most_typical[P: NetworkPlant](
    starts: list[P], train: Training[P], pieces: Sequence[IOData]
) -> tuple[P, list[IOData]]:
    """The start that is nearest to their average and, if they disagree, that average's runs."""
    errors = list(spread(lambda plant: train(plant, MEMBER_EPOCHS), starts))
    members = [starts[i] for i in well_fitted(errors)]
    window = min(50, max(map(len, pieces)) // 4)
    average = Average.of(members, pieces, window, SIMULATED, np.random.default_rng(0))
    disagree = np.median(average.distances) > len(average.records) * AGREEMENT**2
    return members[average.most_typical], average.records if disagree else []
