"""Attention with Ulysses' sequence parallelism, and experts of a fixed capacity, as people write them."""

import re

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.tensor  # registers the fake kernel of DTensor's all-to-all
import torch.nn.functional as F

from tests.support.programs import randn, world

HEAD = 8


def calls_in(source):
    """The matmuls, attention, collectives and waits of Inductor's code, in their order."""
    called = re.findall(r"^ +(?:\w+ = )?(?:extern_kernels|torch\.ops\.\w+)\.(\w+)", source, re.MULTILINE)
    short = {"addmm": "mm", "bias_addmm": "mm", "all_to_all_single": "start", "wait_tensor": "wait"}
    return " ".join("attention" if "attention" in name else short.get(name, name) for name in called)


def exchange(x):
    return funcol.all_to_all_single_autograd(x.contiguous(), None, None, dist.group.WORLD)


def by_hand(x, split_dim, join_dim):
    chunks = exchange(x.unflatten(split_dim, (dist.get_world_size(), -1)).movedim(split_dim, 0))
    return chunks.movedim(0, join_dim).flatten(join_dim, join_dim + 1)


class _AsDTensor(torch.autograd.Function):
    """DTensor calls this operator only on GPUs."""

    @staticmethod
    def forward(context, x, split_dim, join_dim):
        context.dims = split_dim, join_dim
        return torch.ops._dtensor.shard_dim_alltoall(x.contiguous(), join_dim, split_dim, world())

    @staticmethod
    def backward(context, gradient):
        return torch.ops._dtensor.shard_dim_alltoall(gradient.contiguous(), *context.dims, world()), None, None


def as_dtensor(x, split_dim, join_dim):
    return _AsDTensor.apply(x, split_dim, join_dim)


def rotated(x, cos, sin):
    """With a norm for each head first."""
    x = F.rms_norm(x, (HEAD,))
    return x * cos + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin


def attention(swap):
    def block(x, wq, wk, wv, wo, bias, *tables):
        q, k, v = (F.linear(x, weight, bias).unflatten(-1, (-1, HEAD)) for weight in (wq, wk, wv))
        if tables:
            q, k = rotated(q, *tables), rotated(k, *tables)
        out = F.scaled_dot_product_attention(*(swap(each, 2, 1).transpose(1, 2) for each in (q, k, v)))
        return F.linear(swap(out.transpose(1, 2), 1, 2).flatten(2), wo, bias)

    return block


def attention_inputs(batch=2, tokens=5, *, learns=True, tables=False):
    width = 2 * dist.get_world_size() * HEAD
    inputs = [randn(batch, tokens, width), *(randn(width, width) / width**0.5 for _ in range(4)), randn(width)]
    return [each.requires_grad_(learns) for each in inputs] + [randn(tokens, 1, HEAD) for _ in range(2 * tables)]


def experts(tokens, gate, up, down, bias):
    """`tokens` is `[experts, capacity, width]`, and the weights are those of this rank's experts."""
    ranks, width = dist.get_world_size(), tokens.shape[-1]
    own = exchange(tokens).view(ranks, len(up), -1, width).transpose(0, 1).flatten(1, 2)
    out = torch.baddbmm(bias, F.silu(torch.bmm(own, gate)) * torch.baddbmm(bias[..., :1] + up[:, :1], own, up), down)
    return exchange(out.view(len(up), ranks, -1, width).transpose(0, 1)).view(tokens.shape)


def expert_inputs(capacity=5):
    tokens, weights = randn(2 * dist.get_world_size(), capacity, 16), [randn(2, 16, 24) / 4 for _ in range(2)]
    return [each.requires_grad_() for each in (tokens, *weights, randn(2, 24, 16) / 4, randn(2, 1, 16))]
