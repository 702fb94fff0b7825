"""A model or an estimator as a CasADi function."""

from typing import Any

from torchsysid.export.extras import needs
from torchsysid.export.methods import Exportable, Exported
from torchsysid.support.algebra import Algebra


def to_casadi(model: Exportable, method: str = "step") -> Any:
    """A native `casadi.Function`, whose arguments and results are columns.

    It takes numbers, `SX` and `MX`, has derivatives of every order, and never calls Python.

    Args:
        model: A fitted model, or its estimator.
        method: `"step"` is `(state, u) -> (y, next_state)`. An estimator also has `"update"`,
            which is `(state, u, y) -> next_state`.
    """
    with needs("casadi", "casadi"):
        import casadi

    def pick(row: Any, columns: Any) -> Any:
        return casadi.reshape(row[0, columns.tolist()], 1, len(columns))  # also if there are none

    algebra = Algebra(casadi.exp, casadi.hcat, pick, casadi.if_else)
    arguments, results, evaluate = Exported.of(model).method(method, algebra)
    symbols = [casadi.SX.sym(name, size) for name, size in arguments.items()]
    rows = evaluate(*(symbol.T for symbol in symbols))
    columns = [casadi.densify(casadi.vec(row)) for row in rows]
    return casadi.Function(method, symbols, columns, list(arguments), list(results))
