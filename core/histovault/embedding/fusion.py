"""Rewrites a network so that a convolution, its batch norm, a skip and a ReLU are one oneDNN call.

This is what `torch.compile` gains on a processor, without the compiler and its half minute.
"""

import operator

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse as fold_batch_norms

RELU_FUNCTIONS = (torch.relu, nn.functional.relu)
ADD_FUNCTIONS = (operator.add, operator.iadd, torch.add)


class FusedConvolution(nn.Module):
    """A convolution whose weights are kept in the order that oneDNN wants for each shape of input."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution
        self.geometry = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        self.activation = "none"
        self.overwrites_skip = False
        self._packed: dict[torch.Size, Tensor] = {}

    def forward(self, pixels: Tensor, skip: Tensor | None = None) -> Tensor:
        ops, bias = torch.ops.mkldnn, self.convolution.bias
        weight = self._packed.get(pixels.shape)
        if weight is None:
            weight = ops._reorder_convolution_weight(self.convolution.weight, *self.geometry, pixels.shape)
            self._packed[pixels.shape] = weight
        pixels = pixels.to(weight.dtype)
        if skip is None:
            return ops._convolution_pointwise(pixels, weight, bias, *self.geometry, self.activation, [], "")
        activation = None if self.activation == "none" else self.activation
        rest: tuple[object, ...] = (weight, bias, *self.geometry, "add", 1.0, activation, [], "")
        if self.overwrites_skip:
            return ops._convolution_pointwise_.binary(skip.to(weight.dtype), pixels, *rest)
        return ops._convolution_pointwise.binary(pixels, skip.to(weight.dtype), *rest)


class HalvingMaxPool(nn.Module):
    """The 3 × 3 pooling after a stem. torch's own also finds the indices, and takes twice as long."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2] % 2 or maps.shape[3] % 2:
            return nn.functional.max_pool2d(maps, 3, 2, 1)
        for _ in range(2):
            even, odd = maps[:, :, ::2], maps[:, :, 1::2]
            maps = torch.maximum(even, odd)
            torch.maximum(maps[:, :, 1:], odd[:, :, :-1], out=maps[:, :, 1:])
            maps = maps.transpose(2, 3)
        return maps


def _is_halving(layer: nn.Module | None) -> bool:
    if type(layer) is not nn.MaxPool2d:
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode) == (
        3,
        2,
        1,
        1,
        False,
    )


def fuse_convolutions(module: nn.Module) -> fx.GraphModule:
    """A fused copy. It raises where the module cannot be traced; its output must be checked."""
    traced = fold_batch_norms(module)
    assert isinstance(traced, fx.GraphModule)
    graph = traced.graph

    def layer(node: fx.Node) -> nn.Module | None:
        return traced.get_submodule(str(node.target)) if node.op == "call_module" else None

    def only_user(node: fx.Node) -> fx.Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    def absorb(node: fx.Node, into: fx.Node) -> None:
        node.replace_all_uses_with(into)
        graph.erase_node(node)

    for node in list(graph.nodes):
        if type(layer(node)) is nn.Identity:
            absorb(node, node.args[0])
        elif _is_halving(layer(node)):
            traced.add_submodule(node.target, HalvingMaxPool())
    for number, node in enumerate([node for node in graph.nodes if type(layer(node)) is nn.Conv2d]):
        convolution = layer(node)
        assert isinstance(convolution, nn.Conv2d)
        if convolution.padding_mode != "zeros" or isinstance(convolution.padding, str):
            continue
        fused = FusedConvolution(convolution)
        node.target = f"fused_{number}"
        traced.add_submodule(node.target, fused)
        user = only_user(node)
        if user and user.target in ADD_FUNCTIONS and len(user.all_input_nodes) == 2 and not user.kwargs:
            # The skip may be computed after the convolution, so the fused call takes the sum's place.
            user.prepend(node)
            node.args = (*node.args, next(each for each in user.all_input_nodes if each is not node))
            absorb(user, node)
            user = only_user(node)
        if user and (type(layer(user)) is nn.ReLU or user.target in RELU_FUNCTIONS):
            fused.activation = "relu"
            absorb(user, node)
    _reuse_skips(traced)
    traced.recompile()
    return traced


def stem_of(traced: fx.GraphModule) -> nn.Conv2d:
    """The convolution that alone sees the pixels. It raises where there is none."""
    (first,) = next(iter(traced.graph.nodes)).users
    return traced.get_submodule(f"{first.target}.convolution")  # type: ignore[return-value]


def _reuse_skips(traced: fx.GraphModule) -> None:
    """Write a sum over its skip, which is in the cache, where only earlier convolutions read that skip."""
    fused = {
        node: traced.get_submodule(node.target) for node in traced.graph.nodes if node.op == "call_module"
    }
    seen: set[fx.Node] = set()
    for node, layer in fused.items():
        if isinstance(layer, FusedConvolution):
            skip = node.args[-1]
            assert isinstance(skip, fx.Node)
            layer.overwrites_skip = len(node.all_input_nodes) == 2 and {skip, *skip.users} - {node} <= seen
            seen.add(node)
