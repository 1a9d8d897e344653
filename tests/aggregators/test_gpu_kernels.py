"""A training step as on a GPU in bfloat16, simulated: the branches for CUDA are taken on the processor."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from histovault.plugin import Bags, ModelShape
from histovault.plugin.catalogue import Catalogue

NAMES = ["abmil", "clam", "dsmil", "transmil", "toad", "tilewise", "slidegraph", "chief", "mlp"]
# Operators whose CUDA kernel, or that of their gradient, lacks bfloat16.
LACKING = re.compile("embedding_bag|linalg|cdist|pdist|fft|histc|sparse")


class Operators(TorchDispatchMode):
    """Collects the names of the operators that are given bfloat16."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(getattr(value, "dtype", None) == torch.bfloat16 for value in args):
            self.names.add(operator.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", NAMES)
def test_no_operator_gets_a_dtype_that_cuda_has_no_kernel_for(name, monkeypatch):
    torch.manual_seed(0)
    spec = Catalogue().aggregator(name)
    small = {"hidden": 16, "landmarks": 4}
    network = spec.build(
        ModelShape(8, 1, (1,)), {key: small.get(key, value) for key, value in spec.settings.items()}
    )
    mask = torch.arange(1 if spec.pooled else 50) < torch.tensor([[50], [9]])
    bags = Bags(torch.randn(*mask.shape, 8), mask, torch.rand(*mask.shape, 2) * 900, mask.long() * 0)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with Operators() as operators:
        with torch.autocast("cpu", torch.bfloat16):
            output = network(bags)
            loss = output.logits.float().sum()
            if hasattr(network, "auxiliary_loss"):
                loss = loss + network.auxiliary_loss(bags, output, torch.tensor([[1.0], [0.0]]))
        loss.backward()
    assert operators.names
    assert [operator for operator in operators.names if LACKING.search(operator)] == []
    assert all(weights.grad.isfinite().all() for weights in network.parameters() if weights.grad is not None)
