"""A model as a CasADi function."""

from typing import Any

from torchsysid.export.extras import needs
from torchsysid.export.formula import Algebra, Formula
from torchsysid.models.base import DynamicModel


def to_casadi(model: DynamicModel) -> Any:
    """`model.step` as a native `casadi.Function`: `(state, u) -> (y, next_state)`, all columns.

    It takes numbers, `SX` and `MX`, has derivatives of every order, and never calls Python.
    """
    with needs("casadi", "casadi"):
        import casadi

    formula = Formula.of(model)
    algebra = Algebra(casadi.exp, casadi.hcat, lambda row, columns: row[0, columns.tolist()])
    state, u = casadi.SX.sym("state", formula.order), casadi.SX.sym("u", model.n_u)
    results = [casadi.densify(casadi.vec(row)) for row in formula(state.T, u.T, algebra)]
    return casadi.Function("step", [state, u], results, ["state", "u"], ["y", "next_state"])
