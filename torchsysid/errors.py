"""Every error the package raises on purpose. Each also derives from the fitting built-in."""


class SysIdError(Exception):
    """Base of all torchsysid errors."""


class DataError(SysIdError, ValueError):
    """The data has the wrong shape, content, names or sample time."""


class SettingError(SysIdError, ValueError):
    """A setting is out of range or does not suit the model."""


class NotFittedError(SysIdError, RuntimeError):
    """A model was used before `fit`."""


class DivergenceError(SysIdError, OverflowError):
    """A free run overflowed."""


class SolverError(SysIdError, RuntimeError):
    """A numerical method found no answer."""


class NoSteadyStateError(SolverError):
    """A model does not settle under the constant input `u`."""

    def __init__(self, u: list[float]) -> None:
        super().__init__(u)
        self.cause = f"The model has no steady state at u = {u}; it may contain an integrator."

    def __str__(self) -> str:
        return f"{self.cause} Pass y0= to simulate, or state= to linearize."


class TooLargeError(SysIdError, MemoryError):
    """The problem is past a stated size limit."""


class PrecisionError(SysIdError, ValueError):
    """The model would be inaccurate in the requested floating-point type."""


class ModelFileError(SysIdError, ValueError):
    """A model file is damaged, foreign or from a newer release."""


class MissingFileError(ModelFileError, FileNotFoundError):
    """There is no model file at the given path."""


class MissingExtraError(SysIdError, ImportError):
    """An optional library is not installed."""
