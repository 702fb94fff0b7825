"""The search's first phase: linear models, which show the order, dead times and any integrator."""

from torchsysid.linear.fitting import LOW_ORDER
from torchsysid.selection import tuning
from torchsysid.selection.candidate import Candidate, within
from torchsysid.selection.families import ARX, LINEAR_STATES
from torchsysid.selection.recipe import Family, Recipe
from torchsysid.selection.state import Jobs, SearchState
from torchsysid.selection.tuning import ORDERS


def linear_jobs(state: SearchState) -> Jobs:
    """ARX and state-space models of rising order, while that keeps paying."""
    yield from state.new_jobs(_arx(0, state.delays))
    if any(delay > 1 for delay in state.delays):
        yield from _confirm_delays(state)
    delays = tuple(delay - 1 if delay > tuning.HIDDEN_DELAY else 0 for delay in state.delays)
    needs_states = LINEAR_STATES in state.families or any(f.start is None for f in state.families)
    for step, order in enumerate(ORDERS):
        few_lags = step == 0 or order * state.n_y <= tuning.MOST_ARX_LAGS
        if few_lags and _worth_trying(state, ARX, step):
            yield from state.new_jobs(_arx(order, state.delays))
        if needs_states and step and ORDERS[step - 1] == LOW_ORDER:
            yield from _many_modes(state, step, delays)
        if state.only_modes_and_noise:
            return
        if needs_states and _worth_trying(state, LINEAR_STATES, step):
            yield from state.new_jobs(Recipe(LINEAR_STATES, order, delays))
        if step + 1 >= tuning.ALWAYS_TRIED:
            yield None
    has_slow_mode = _has_slow_mode(state)
    if state.noise and (has_slow_mode or any(state.controlled)):
        for order in range(1, tuning.SIMPLE_ORDER + 1):
            yield from state.new_jobs(Recipe(LINEAR_STATES, order, delays, unstable=True))
        yield None
    if has_slow_mode:
        highest = min(lowest_good_order(state, LINEAR_STATES) + 1, tuning.MOST_INTEGRATING_ORDER)
        for order in range(2, highest + 1):
            yield from state.new_jobs(Recipe(LINEAR_STATES, order, delays, integrator=True))
        yield None


def lowest_good_order(state: SearchState, family: Family) -> int:
    """The lowest order whose score is nearly the family's best."""
    return _lowest_order(state.ranked(family), tuning.KNEE)


def _lowest_order(ranked: list[Candidate], margin: float) -> int:
    orders = [candidate.recipe.order for candidate in within(ranked, margin)]
    return max(min(orders, default=2), 1)


def _arx(order: int, delays: tuple[int, ...]) -> Recipe:
    return Recipe(ARX, order, delays, taps=order + 1)


def _worth_trying(state: SearchState, family: Family, step: int) -> bool:
    """Whether the family should go on to `ORDERS[step]`."""
    if step == 0:
        return True
    if tuning.SAMPLES_PER_ORDER * ORDERS[step] > state.samples:
        return False
    if step == 1:
        return True
    # A mode takes two states, so state-space models get one more step to show a gain.
    useless_steps = 1 if family is ARX else 2
    below = [c for c in state.ranked(family) if c.recipe.order < ORDERS[step]]
    good_enough = _lowest_order(below, tuning.STALLED)
    if step >= tuning.ALWAYS_TRIED and good_enough <= ORDERS[step - 1 - useless_steps]:
        return False
    paying = _lowest_order(below, tuning.PAYING) >= ORDERS[step - 1]
    return state.spent <= tuning.LINEAR_SHARE * (tuning.PAYING_FACTOR if paying else 1)


def _many_modes(state: SearchState, step: int, delays: tuple[int, ...]) -> Jobs:
    """A model of whatever order the data supports, if low orders are still gaining or fail."""
    best = next(iter(state.ranked(ARX, LINEAR_STATES)), None)
    if best is None or best.white or state.pins.order is not None:
        return
    if best.rmse.mean() > tuning.FAILING or _worth_trying(state, LINEAR_STATES, step):
        most = state.highest_order(delays)
        if most > ORDERS[step]:
            for job in state.new_jobs(Recipe(LINEAR_STATES, most, delays, or_less=True)):
                yield job._replace(epochs=tuning.ANY_ORDER_EPOCHS, alone=True)


def _confirm_delays(state: SearchState) -> Jobs:
    """Under a slow input, lag looks like dead time. Keep it only if it is clearly better."""
    u = max(state.holdout.sample, key=len).u
    moves_in_steps = ((u[1:] == u[:-1]).double().mean(0) > 0.5).tolist()
    prompt = tuple(
        delay if steps and delay > tuning.PLAIN_DELAY else min(delay, 1)
        for delay, steps in zip(state.delays, moves_in_steps, strict=True)
    )
    for order in range(1, tuning.SIMPLE_ORDER + 1):
        yield from state.new_jobs(_arx(order, prompt), _arx(order, state.delays))
    yield None
    tried = state.ranked(ARX)
    for candidate in tried:
        allowed = tried[0].score + tuning.DELAY_GAIN + candidate.standard_error
        if candidate.recipe.delays == prompt and candidate.score < allowed:
            state.delays = prompt


def _has_slow_mode(state: SearchState) -> bool:
    """Whether most simple linear models have a mode that outlasts half of the data."""
    simple = [c for c in state.ranked(LINEAR_STATES) if c.recipe.order <= tuning.SIMPLE_ORDER]
    parts = [model.transition().linear_part for candidate in simple for model in candidate.models]
    radius = 1 - 2 / max(map(len, state.holdout.sample))
    slow = [part is not None and part.has_poles_beyond(radius) for part in parts]
    return sum(slow) > len(slow) / 2
