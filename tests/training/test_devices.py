"""What GPUs would refuse, checked without one."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import torchsysid as tsi
from torchsysid.support import ranks

# From the documentation of `torch.use_deterministic_algorithms`: these raise on CUDA.
NOT_DETERMINISTIC = {"median.dim", "nanmedian.dim", "histc.default", "put_.default"}
NOT_DETERMINISTIC_ON_FLOATS = {"cumsum.default"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.refused = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        if name in NOT_DETERMINISTIC or (
            name in NOT_DETERMINISTIC_ON_FLOATS and args[0].is_floating_point()
        ):
            self.refused.add(name)
        return operation(*args, **kwargs or {})


def test_training_uses_no_operation_that_deterministic_cuda_refuses(tanh_plant):
    data, model = tanh_plant(100), tsi.NARX(tsi.RBFN(n_centers=2, epochs=2), tsi.Lags(2, 2))
    with Operations() as seen:
        tsi.refine(model.fit(data), data, epochs=2)
    assert not seen.refused


@pytest.mark.parametrize(
    ("configuration", "device"),
    [("cpu:gloo,cuda:gloo", "cpu"), ("meta:nccl,cpu:gloo", "cpu"), ("meta:nccl", "meta")],
)
def test_sums_go_to_a_device_that_the_backend_serves(configuration, device, monkeypatch):
    """The meta device stands for the GPU."""

    def all_reduce(values):
        raise LookupError(values.device.type)

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda: configuration)
    monkeypatch.setattr(dist, "all_reduce", all_reduce)
    with tsi.across_ranks(), pytest.raises(LookupError, match=device):
        ranks.total(torch.ones(2))
