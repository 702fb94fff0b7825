"""The search's tuned numbers. Change one only if that wins on `scripts/population`.

Work is counted in nominal seconds on one core, so that no choice depends on a clock. A score is a
logarithm of the held-out error, so a difference of 0.03 in score is one of about 3% in error.
"""

# The budget.
# By log10 of the number of measured values: small records need a wide search, large ones epochs.
BUDGET_AT, BUDGET = (2, 3.1, 3.5, 4.3, 4.85, 5), (5, 27, 48, 58, 58, 100)
PACE = 1.3  # nominal seconds that two slow cores do in a second; it turns `time_limit` into work
SEARCH_SHARE = 0.72  # of the work and of a time limit; the rest fits the winner to all the data
LINEAR_SHARE = 0.3  # of the search, by which linear models have had their turn,
PAYING_FACTOR = 4  # or so many times that, while higher orders keep paying
SURVEY_SHARE = 0.6  # by which every family has had its first tries
IN_FLIGHT = 3  # jobs under way at once; fixed, so that the result does not depend on the cores

# The cost of work, fitted to timings.
EPOCH_WORK = 3e-3  # Python's overhead
SOLVE_WORK = 3e-11  # for each parameter³
SAMPLE_WORK = 4e-7  # for each sample, whatever the model's size
RECURSION_WORK = 2e-10  # for each sample × coupling × parameter
GRAM_WORK = 2.5e-11  # for each sample × output × parameter²
FILTERED_EXTRA = 5  # a modal core has states × (inputs + so many) signals in place of those columns
WHITENING_FACTOR = 1.4  # on all of that, with a disturbance model
SETUP_EPOCHS = 2  # what laying out a training costs
PIECE_WORK, PIECE_EPOCH_WORK = 2e-3, 1.5e-4  # for each piece's initial state: once, and each epoch
COPY_WORK, FAILURE_WORK = 0.015, 0.02  # of a start from another model, and of a failed job
SUBSPACE_WORK, ARX_WORK, KERNEL_WORK = 0.05, 0.01, 0.03  # of the other starts
MODES_EPOCHS = 30  # what the exchange of modes costs, in a linear start of high order
WIDTH_SEARCH_WORK, IV_SEARCH_WORK = 0.02, 0.3  # of a kernel's tuning, × terms ** 1.5; and of IV4's
ONE_STEP_ROWS = 4000  # that an RBFN's start trains on, about

# Holding out.
FOLDS = 4  # of a short record; more would cost more than their better estimate is worth
LONGEST_BLOCK = 6000  # held-out samples in a row; more do not change the ranking
EXCERPT, PIECE = 10_000, 2500  # samples of a long record that the search trains on, and of a piece
LONG_EXCERPT, LONG_PIECE = 30_000, 10_000  # the same for a model of many modes
HELD_OF_PERIOD = 5  # one part in so many of each period, where there is only one fold
WINDOW = 50  # measured samples that start a scored run, as in the public benchmarks
SHORTEST_CYCLE = 200  # samples; a shorter period of the input is not worth treating as the record
MOVES_KEPT = 10  # an input counts as still if holding out shrinks its range by more than this
RUN_UP = 300  # samples before a block, in which a run under disturbances forgets its start
RINGING_RUN_UP = 30_000  # the same for a nonlinear model of many modes to settle
FORECAST = 5  # steps ahead at which a model without inputs is scored

# Scoring.
CHARGE = 0.03  # it only breaks ties: twice the parameters must gain at least 1%
ROUND_OFF = 1e-5  # standard deviations of error, which should not outweigh simplicity
LOST = 100  # standard deviations of error, from which a model counts as failed
HOPELESS = 1.6  # times the leader's error on a fold, at which the other folds are not tried
STUCK = 0.7  # a fold restarts from a sibling whose error on unseen data is this share of its own
OVERDRIVE = 1.3  # times the training inputs, which a model must survive

# Disturbances.
NOISE_ORDER = 1  # of the model that the search trains with: white noise on a drift or a lag
PREDICTOR_ORDER = 6  # the highest, of the one that is fitted to the winner's errors
WHITENED_WEIGHT = 2.0  # on the log error; filtering hides more of a plant's error than of the noise
CHARGED_SHARE = 0.5  # of the work before it began again, which that search is then short of
PROBE_EPOCHS = 10  # of the best model with a disturbance model, to see whether it needs one
FORGOTTEN = 0.1  # the autocorrelation at which a model's run has forgotten its inputs
SHORTEST_LAG, LONGEST_LAG = 20, 0.2  # in samples, and as a share of the held-out ones
PERSISTENT = 0.4  # the errors' autocorrelation beyond that; without a drift it stayed under 0.25
COLOURED = 0.65  # of the errors, the most that whitening may leave for it to be worth the search
GAUSSIAN = 3.6  # the innovations' kurtosis; a model's own errors come in bursts, and have more

# Stopping early.
LEAST_SHARE = 0.4  # of the search, before which white errors do not end it
WHITE = 1.3  # the redundancy under which errors count as white noise
FLAT = 0.9  # the spectral flatness from which no resonance is left in them
EXACT = 1e-6  # standard deviations of error, which leave nothing to gain

# Linear models.
ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48, 64)
ALWAYS_TRIED = 4  # of those; the error can stall at first, and fall later
SAMPLES_PER_ORDER = 10  # with fewer, an order only fits noise
MOST_ARX_LAGS = 12  # of all outputs; beyond them, the state-space form is better conditioned
STALLED, KNEE, PAYING = 0.01, 0.03, 0.15  # gains in score: none, too small to keep, and large
HIDDEN_DELAY = 3  # samples; a state-space model holds so short a dead time in its own states
PLAIN_DELAY = 10  # samples after a step, beyond which no lag is mistaken for a dead time
DELAY_GAIN = 0.05  # in score, that a dead time must bring under a slow input
SIMPLE_ORDER = 3  # up to which a slow pole is the plant's, and not a spare one
MOST_INTEGRATING_ORDER = 6

# First tries.
LINEAR_EPOCHS, FIRST_EPOCHS = 6, 15  # enough to rank a model, not to finish it
ANY_ORDER_EPOCHS = 2  # after the linear engine, which has converged on the same data
CENTER_EPOCHS = {"short": 40, "long": 25}  # after centres are put on a linear model
MODES_MISSING = 0.2  # in score; no centres make up for so much, in a start that lacks modes
TAIL_EPOCHS = 50  # of a tail alone, which has few parameters but far to go
TAIL_DEGREE = 3  # a spring that hardens or softens
GRADUAL_ODDS = 0.4  # that feedback around a core starts on quiet data or on short runs
QUIET_ORDER, QUIET_EPOCHS = 24, 2  # the order that is tried on the quietest data, at the least
NEGLIGIBLE = 0.15  # of a linear model's error at all levels; weaker modes are not worth their cost
FIRST_TRY_SHARE = 0.25  # of the budget, that one job may plan to spend
WORTH_ENLARGING = 0.5  # in score, that small feedback around a core may be behind
# The centres, directions and channels that it then gets: with few modes, and with many.
ENLARGED_SHAPES, STRUCTURE_SHAPES = ((4, 2, 2), (8, 2, 3)), ((15, 3, 4), (12, 4, 3))
STAGE_EPOCHS = 10  # on each such stage
FIRST_CENTERS = {"short": 6, "long": 10}
ONE_STEP_EPOCHS = 15  # of an RBFN's start
GAUSSIAN_RANK, POLYNOMIAL_RANK = 60, 300  # centres of a kernel model; free-run training needs few
MAX_MONOMIALS, MAX_TERMS = 170, 8  # beyond them a kernel family costs too much to compete

# Variations.
MAX_CENTERS, MAX_PROJECTION, MAX_CHANNELS, MAX_DEGREE = 40, 6, 4, 5
PRIOR_STEP, PRIOR_RANGE = 5, (1e-2, 1e3)
# The odds of each change. Short records overfit and have many local minima; long ones need epochs.
ODDS: dict[str, dict[str, float]] = {
    "train": {"short": 2, "long": 4},
    "strengthen prior": {"short": 1.2, "long": 0.3},
    "weaken prior": {"short": 0.5, "long": 0.3},
    "add centres": {"short": 2, "long": 2},
    "remove centres": {"short": 1, "long": 0.2},
    "add direction": {"short": 1.5, "long": 1.5},
    "add state": {"short": 1.5, "long": 1.5},
    "add channel": {"short": 0.5, "long": 1},
    "add tail": {"short": 1, "long": 1},
    "restart": {"short": 5, "long": 2.5},
}
RESTRUCTURE_ODDS, NETWORK_RESTRUCTURE_ODDS = 4, 1.5  # a network has other ways to change
RESTART_ORDERS, RESTART_CENTERS = (-1, 0, 0, 1, 2), (3, 6, 10)  # the former are added to its own
RESTART_PROJECTIONS = (1, 1, 2, 2, 3)
RUNNER_UP = 0.6  # the odds of varying a leader, against those of the one before it
FOCUS = 2  # as the budget is spent, those odds also fall with this power of the leader's error
PATIENCE, IMPROVEMENT = 3, 0.02  # so many jobs without this gain in score cut them to a quarter
DRAWS = 200  # of a leader and a change, after which nothing is left to try
VARIATIONS = 20  # jobs that the budget should allow at least, which sets their epochs
FEWEST_EPOCHS, MOST_EPOCHS = 10, {"short": 20, "long": 40}

# The play-off on all of a long record.
FINALISTS, FINALIST_BEHIND = 4, 0.5  # leaders, and how far they may be behind in score
PLAY_OFF_SHARE, PLAY_OFF_EPOCHS = 10, (2, 40)  # each gets one part in so many of the budget

# Linear or not.
BLOCKS = 12  # of the held-out errors; each is long enough to be nearly independent of the next
STANDARD_ERRORS = 2.0  # by which the mean gain over the blocks must exceed zero
FAILING = 0.2  # standard deviations of coloured error, from which a linear model is no safe choice
FEW_LEVELS = 6  # of an input; so few cannot show a curve
EVIDENT = 1.2  # a ratio of errors beyond which, on random plants, the nonlinear model was right

# The checks at other amplitudes.
LOUDEST = 0.1  # the share of the held-out samples on which a tail must beat every model without one
TAIL_BEHIND = 0.05  # in score, that a model with a tail may be behind if that alone nearly suffices
MOST_GAIN = 0.8  # of the gain over a linear model; if a tail alone brings that, none are averaged
SWEEP_SAMPLES = 30_000
PEERS, FEWEST_PEERS, PEER_BEHIND = 9, 3, 0.3  # the last in score
ODD = 6  # times the peers' median distance from their median run

# Averaging, on short records.
MEMBERS, MEMBER_BEHIND = 8, 0.5  # candidates, and how far they may be behind in score
ALIKE = 0.25  # of the best error: two candidates that differ by less add nothing to each other
WORTH_AVERAGING = 0.97  # of the best error, which the average must be under
AS_GOOD = 1.02  # times the best average's error, within which more members are preferred
CHANCE_FACTOR = 1.5  # the best few owe this many standard errors of their lead to chance
MEMBER_SHARE, MEMBER_EPOCHS, FEWEST_MODELS = 0.5, 20, 8  # on all the data
FRESH_SHARE, FRESH_EPOCHS = 0.4, 40  # for models that share no ancestor with the members
FRESH_PROJECTIONS = (1, 2, 3) * 5
TRAINING_RUNS, CHECKING_RUNS = 8, 3  # simulated records to train on, and to choose by
DISTILLED_CENTERS, DISTILLED_PROJECTION = 12, 3  # the room that it needs to imitate the others
DISTILLING_SHARE, CHOOSING_EPOCHS, DISTILLING_EPOCHS = 0.25, 25, 80
DISTILLED_GAIN = 0.4  # of the nearest member's distance, which it must be under to earn its size
AVERAGING_DEADLINE = 0.8  # of a time limit

# The final fit.
FINAL_EPOCHS = 150
FINAL_PERIODS = 2  # of a costly fit; over just one, a first state could stand in for a resonance
FINAL_DEADLINE = 0.9  # of a time limit; the rest is for labelling the model
BASELINE_EPOCHS = 10  # for a linear model that has converged on most of the data already
RUNAWAY, RUNAWAY_SHARE = 30, 0.001  # so many standard deviations, so often, are a divergence
