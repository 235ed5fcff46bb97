"""Styles for `parallelize_module` whose linear layers call `tpbackend.functional`, and so fuse with no compiler.

They shard parameters as PyTorch's styles do. A module or a layout that no function covers runs as it would under those.
"""

import math
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module, parallel

from ..functional import dense

Layouts = tuple[Placement, ...]


def _finished(layouts: Layouts, use_local_output: bool, module: nn.Module, output: DTensor, mesh: DeviceMesh) -> Tensor:
    """PyTorch's styles return an `AsyncCollectiveTensor` here, and we wait.

    A compiled module that gets one as its input fails in backward, or gives it a gradient of zero.
    """
    if output.placements != layouts:
        output = output.redistribute(placements=layouts)
    return output.to_local() if use_local_output else output


def _is_plain_linear(module: nn.Module) -> bool:
    """A forward of the module's own may do more than multiply."""
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward and "forward" not in vars(module)


def _sharded_dim(placement: Placement, x: Tensor) -> int | None:
    return placement.dim % x.dim() if type(placement) is Shard else None


def _placement(x: Tensor, assumed: Layouts, mesh: DeviceMesh) -> Placement | None:
    if not isinstance(x, DTensor):
        return assumed[0] if assumed else None
    return x.placements[0] if x.device_mesh == mesh else None


def local_part(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _distributed(local: Tensor, mesh: DeviceMesh, placement: Placement, shape: tuple[int, ...]) -> DTensor:
    """The whole's shape must be given, since shards may be uneven."""
    stride = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
    return DTensor.from_local(local, mesh, (placement,), run_check=False, shape=torch.Size(shape), stride=stride)


class _UnevenColumns(torch.autograd.Function):
    """`to_local` gives the gradient the strides of even shards, and torch 2.11 then replicates it to change them."""

    @staticmethod
    def forward(ctx: Any, weight: DTensor) -> Tensor:
        ctx.whole = weight.device_mesh, weight.placements[0], tuple(weight.shape)
        return weight.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> DTensor:
        return _distributed(grad.contiguous(), *ctx.whole)


def _replace_forward(style: Any, module: Any, mesh: DeviceMesh, fused: Callable[..., Tensor | None]) -> nn.Module:
    """`fused` takes the module, its input and its local weight. It returns None for a layout that it leaves."""
    layouts = (style.input_layouts, style.desired_input_layouts)
    outputs, prepare = (style.output_layouts, style.use_local_output), style._prepare_input_fn
    by_rows = isinstance(style, RowwiseParallel)
    uneven = by_rows and module.weight.shape[1] % mesh.size() != 0
    sharded = (Shard(1), Replicate()) if by_rows else (Shard(0), Shard(0))  # the weight, and the bias

    def forward(self: nn.Linear, input: Tensor) -> Tensor:
        # After the style, a parameter may be tied to one in another layout, or become a subclass with its own matmul.
        whole, bias = self.weight, self.bias
        if _placement(whole, (), mesh) == sharded[0] and (bias is None or _placement(bias, (), mesh) == sharded[1]):
            weight = _UnevenColumns.apply(whole) if uneven else local_part(whole)
            if not hasattr(weight, "__tensor_flatten__") and (result := fused(self, input, weight)) is not None:
                return result
        output: Any = nn.Linear.forward(self, prepare(*layouts, self, (input,), mesh))
        return _finished(*outputs, self, output, mesh)

    distribute_module(module, mesh, style._partition_linear_fn)
    module.forward = types.MethodType(forward, module)
    return module


class ColwiseParallel(parallel.ColwiseParallel):
    """Fuses the gather of an input that is sharded by rows, or in backward the all-reduce for a replicated one.

    `regather` and `options` are those of `all_gather_matmul`.
    """

    _prepare_output_fn = staticmethod(_finished)  # type: ignore[assignment]

    def __init__(self, *, regather: bool = False, options: Mapping[str, Any] | None = None, **layouts: Any) -> None:
        super().__init__(**layouts)
        self.regather, self.options = regather, options

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not _is_plain_linear(module):
            return super()._apply(module, device_mesh)
        inputs, outputs, local = self.input_layouts, self.output_layouts, self.use_local_output
        mesh, ranks, regather, options = device_mesh, device_mesh.size(), self.regather, self.options

        def fused(linear: nn.Linear, x: Tensor, weight: Tensor) -> Tensor | None:
            placement, is_local = _placement(x, inputs, mesh), not isinstance(x, DTensor)
            dim, last = None if placement is None else _sharded_dim(placement, x), x.dim() - 1
            gathers = dim is not None and dim < last and (is_local or x.shape[dim] % ranks == 0)
            # A replicated DTensor takes its gradient unreduced, so that the layers which share it reduce only once.
            if not (gathers or (is_local and isinstance(placement, Replicate))):
                return None
            weight, bias = weight.T, local_part(linear.bias)
            if dim is None:
                y = dense.replicated_matmul(x, weight, mesh, bias=bias, options=options)
            else:
                y = dense.all_gather_matmul(
                    local_part(x), weight, mesh, dim, bias=bias, regather=regather, options=options
                )
            if local and _sharded_dim(outputs[0], y) == last:
                return y
            whole = _distributed(y, mesh, Shard(last), (*y.shape[:-1], linear.weight.shape[0]))
            return _finished(outputs, local, linear, whole, mesh)

        return _replace_forward(self, module, mesh, fused)


class RowwiseParallel(parallel.RowwiseParallel):
    """Fuses the reduce-scatter of an output that is sharded by rows, or the all-reduce of a replicated one.

    `options` are those of `matmul_reduce_scatter`.
    """

    _prepare_output_fn = staticmethod(_finished)  # type: ignore[assignment]

    def __init__(self, *, options: Mapping[str, Any] | None = None, **layouts: Any) -> None:
        super().__init__(**layouts)
        self.options = options

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not _is_plain_linear(module):
            return super()._apply(module, device_mesh)
        self.desired_input_layouts = (Shard(-1),)
        inputs, output, local = self.input_layouts, self.output_layouts[0], self.use_local_output
        mesh, ranks, options = device_mesh, device_mesh.size(), self.options

        def fused(linear: nn.Linear, x: Tensor, weight: Tensor) -> Tensor | None:
            placement, dim, last = _placement(x, inputs, mesh), _sharded_dim(output, x), x.dim() - 1
            scatters = dim is not None and dim < last and x.shape[dim] % ranks == 0
            if placement is None or not (scatters or isinstance(output, Replicate)):
                return None
            if _sharded_dim(placement, x) != last:
                x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, inputs, run_check=False)
                x = x.redistribute(placements=(Shard(last),))
            weight, bias = weight.T, local_part(linear.bias)
            if dim is None:
                y = dense.matmul_all_reduce(local_part(x), weight, mesh, bias=bias, options=options)
            else:
                y = dense.matmul_reduce_scatter(local_part(x), weight, mesh, dim, bias=bias, options=options)
            return y if local else DTensor.from_local(y, mesh, (output,), run_check=False)

        return _replace_forward(self, module, mesh, fused)
