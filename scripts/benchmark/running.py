"""Using a fitted model: simulate, predict, step and validate."""

from collections.abc import Callable
from functools import partial
from typing import Any

import plain
import torch
from harness import Bench, Peer, growth
from inputs import Plant, nrmse
from peers import Frols, JaxModel

import torchsysid as tsi
from torchsysid.kernels import Gaussian


def network(data: tsi.IOData, lags: int = 2, centers: int = 12) -> tsi.NARX:
    """An RBFN model of the start of a record."""
    return tsi.NARX(tsi.RBFN(n_centers=centers, epochs=30), tsi.Lags(lags, lags)).fit(data[:3000])


def _against(data: tsi.IOData) -> Callable[[Any], float]:
    return lambda y: nrmse(data.y[len(data) - len(y) :], y)


def _frols(data: tsi.IOData, verb: str, *arguments: Any) -> Peer:
    def prepare() -> Callable[[], Any]:
        return partial(getattr(Frols(data[:3000], 2, 3, 12), verb), *arguments)

    return Peer("SysIdentPy, 12 cubic terms", "sysidentpy", prepare)


def _torch(call: Callable[[], Any]) -> Peer:
    return Peer("plain torch", "torch", lambda: call)


def simulate(bench: Bench) -> None:
    """Free runs: long, wide, batched and with gradients."""
    data = Plant.draw(1_000_000, device=bench.device).train
    model, timings = network(data), []
    for samples in bench.sizes(300, 100_000, 1_000_000):
        part = data[:samples]
        peer = _frols(data, "simulate", part.u, part.y[:2]) if samples < 1e6 else None
        run = partial(model.simulate, part.u, part.y[:2])
        timings.append(
            bench.compare(f"12 centres, {samples:,} steps", run, _against(part), peer)[0]
        )
    growth(timings)

    u, y = (signal.view(1000, 1000, 1) for signal in (data.u, data.y))
    run, by_hand = (
        partial(f, u, y[:, :2]) for f in (model.simulate, partial(plain.rollout, model))
    )
    with torch.no_grad():
        bench.compare("1,000 runs of 1,000 steps", run, peer=_torch(by_hand))

    def gradient(run: Any) -> Any:
        loss = (run(u[:16], y[:16, :2]) - y[:16, 2:]).square().mean()
        return torch.autograd.grad(loss, list(model.parameters()))

    peer = _torch(partial(gradient, partial(plain.rollout, model)))
    bench.compare("Gradient of 16 such runs", partial(gradient, model.simulate), peer=peer)
    if bench.quick:
        return

    part = data[:100_000]
    run = partial(tsi.StateSpace(4, 12, epochs=10).fit(data[:2000]).simulate, part.u, part.y[:4])
    peer = Peer(
        "jax-sysid", "jax_sysid", lambda: partial(JaxModel(data[:2000], 4, 12, 300).run, part.u)
    )
    bench.compare("State space, order 4, 100,000 steps", run, _against(part), peer)
    kernels = tsi.NARX(tsi.LSSVM(Gaussian(1.5), 100, max_rank=500), tsi.Lags(2, 2)).fit(data[:3000])
    run = partial(kernels.simulate, part.u, part.y[:2])
    bench.compare("500 centres, 100,000 steps", run, _against(part))
    wide = Plant.draw(100_000, 5, 5, bench.device).train
    run = partial(network(wide, 10).simulate, wide.u, wide.y[:10])
    bench.compare("100 regressors, 5 outputs, 100,000 steps", run, _against(wide))


def predict(bench: Bench) -> None:
    """Rolling prediction, single steps and validation."""
    data = Plant.draw(100_000, device=bench.device).train
    model = network(data)
    for samples in bench.sizes(300, 100_000):
        part = data[-samples:]
        job, peer = f"ahead, {samples:,} samples", _frols(data, "predict", part)
        bench.compare(f"1 step {job}", partial(model.predict, part), _against(part), peer)
        bench.compare(f"10 steps {job}", partial(model.predict, part, 10), _against(part))
        bench.compare(f"`validate`, {samples:,} samples", partial(tsi.validate, model, part))
    now = model.initial_state(data[:2])[None], data.u[2:3]
    with torch.no_grad():
        peer = _torch(partial(plain.stepper(model), *now))
        bench.compare("`step`", partial(model.step, *now), peer=peer)


CASES = simulate, predict
