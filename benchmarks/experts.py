"""An expert layer beside all-to-all, permutes and `grouped_mm`.

The unfused chain is given more than it could have: it knows all counts without asking the host, gets its permutations
for the price of one sort, and sums a token's rows without gathering or weighting them.
"""

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from tpbackend import functional, ops
from tpbackend.compat.tensors import current_stream
from tpbackend.triton_kernels.launch.products import Epilogue, multiply_in_turn
from tpbackend.triton_kernels.local import routing, rows

from .operators import Problem, settings_of, transfer
from .rigs import DTYPE, Loopback, Rig, random
from .shapes import Shape
from .timing import Run


def _router(shape: Shape, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    """If it is skewed, the `i`-th most popular expert is drawn in proportion to `1 / i`, and rank 0 has the first."""
    places = torch.arange(1.0, shape.experts + 1).view(-1, ranks).T.flatten()
    popularity = (1 / places if shape.skewed else places * 0 + 1).expand(shape.tokens, -1)
    generator = torch.Generator().manual_seed(rank)
    choices = torch.multinomial(popularity, shape.top_k, generator=generator)
    choices[0, 0] = choices[0].min() if choices[0].min() == 0 else 0  # so that rank 0 has work, however few the tokens
    return choices.cuda(), (torch.rand(choices.shape, generator=generator) + 0.5).to("cuda", DTYPE)


class _Layer:
    def __init__(self, rig: Rig, shape: Shape) -> None:
        (k,), (n,), local = shape.depths, shape.widths, shape.experts // rig.ranks
        self.rig, self.shape, self.router = rig, shape, _router(shape, rig.rank, rig.ranks)
        self.x, self.gate_up, self.down = (
            random(shape.tokens, k),
            random(local, 2 * n, k).mT * k**-0.5,
            random(local, k, n).mT * n**-0.5,
        )
        route = ops.Route(settings_of(rig.group)._replace(path="auto"), *self.router, shape.experts, shape.tokens)
        if isinstance(rig, Loopback):
            routers = [_router(shape, peer, rig.ranks) for peer in range(1, rig.ranks)]
            rig.start_slots_with([routing.list_choices(*each, route.sizes, None) for each in routers])
        self.list_bytes, tables = 4 * route.sizes.words, routing.Tables(*ops.call(route))
        self.ends, self.places = tables.summary[:-2], tables.places
        self.sources, self.row_weights = tables.sources[: int(self.ends[-1])], tables.row_weights
        senders = self.sources // route.sizes.choices
        self.sent, self.received = (
            each.bincount(minlength=rig.ranks).tolist() for each in (self.places % rig.ranks, senders)
        )
        self.to_experts, self.to_ranks = self.sources.argsort().argsort(), self.sources.argsort()

    def fused(self, **options: str) -> Tensor:
        x, gate_up, down, weights = operands = [
            each.detach().requires_grad_(self.shape.backward)
            for each in (self.x, self.gate_up, self.down, self.router[1])
        ]
        y = functional.swiglu_experts(x, self.router[0], weights, gate_up, down, self.rig.group, options=options)
        if self.shape.backward:
            torch.autograd.grad(y, operands, self.x)
        return y.detach()

    def _dispatch(self, tokens: Tensor, order: Tensor) -> Tensor:
        return self.rig.all_to_all(tokens.index_select(0, order), self.sent, self.received).index_select(
            0, self.to_experts
        )

    def _combine(self, product: Tensor) -> Tensor:
        return self.rig.all_to_all(product.index_select(0, self.to_ranks), self.received, self.sent)

    def _sum(self, terms: Tensor) -> Tensor:
        return terms.view(len(self.x), self.shape.top_k, -1).sum(1)

    def unfused(self) -> None:
        (choices, _), ends, stream = self.router, self.ends, current_stream(self.x.device)
        order = choices.flatten().argsort(stable=True) // self.shape.top_k
        self.rig.all_to_all(self.ends.new_empty(self.rig.ranks, len(ends) * 4))  # the counts
        x = self._dispatch(self.x, order)
        gate_up = grouped_mm(x, self.gate_up, offs=ends)
        hidden = rows.swiglu([gate_up], ends, stream)
        self._sum(terms := self._combine(grouped_mm(hidden, self.down, offs=ends)))
        if self.shape.backward:
            terms.sum(1)  # for the router's gradient
            grad = self._dispatch(self.x, order)
            grouped_mm(grad.T, hidden, offs=ends)
            (grad,) = rows.swiglu_backward(grouped_mm(grad, self.down.mT, offs=ends), [gate_up], ends, stream)
            grouped_mm(grad.T, x, offs=ends)
            self._sum(self._combine(grouped_mm(grad, self.gate_up.mT, offs=ends)))

    def matmuls(self) -> Run:
        operands = [
            (random(len(self.sources), w.shape[1]), w, random(len(self.sources), w.shape[2]))
            for w in (self.gate_up, self.down)
        ]
        pairs = [[(a, w), (grad, w.mT), (grad.T, a)][: 3 if self.shape.backward else 1] for a, w, grad in operands]
        return lambda: [grouped_mm(a, b, offs=self.ends) for each in pairs for a, b in each]

    def transfer(self) -> Run:
        remote = sum(self.sent) + sum(self.received) - self.sent[self.rig.rank] - self.received[self.rig.rank]
        return transfer(self.rig, remote * self.x[0].nbytes * (1 + self.shape.backward))

    def repeated_bytes(self) -> int:
        """Of the peers' tokens that have chosen several of this rank's experts."""
        tokens = self.sources // self.shape.top_k
        remote = tokens[tokens // len(self.x) != self.rig.rank]
        return (len(remote) - len(remote.unique())) * self.x[0].nbytes * (1 + self.shape.backward)

    def _in_turn(self, a: Tensor, weight: Tensor) -> Tensor:
        out = a.new_empty(len(a), weight.shape[2], dtype=torch.float32)
        return multiply_in_turn([(a, weight)], Epilogue(torch.float32), self.ends.tolist(), out)

    def results(self, exact: bool) -> list[Tensor]:
        """The first product and the layer's result. The peers' slots start with their lists, which are no numbers."""
        rig, (count, k), top_k = self.rig, self.x.shape, self.shape.top_k
        if not isinstance(rig, Loopback):
            return [self.fused(kernels="aten").float() if exact else self.fused()]
        tokens, owners, theirs = self.sources // top_k, self.places % rig.ranks, self.places // rig.ranks
        clean = (tokens < count) | (tokens % count * self.x[0].nbytes >= self.list_bytes)
        all_clean = ((owners == 0) | (theirs * self.x[0].nbytes >= self.list_bytes)).view(count, top_k).all(1)
        if exact:
            rig.skip_packets()
            product = self._in_turn(rig.exact_gather(self.x)[tokens], self.gate_up)
            own = self._in_turn(rows.swiglu([product.to(DTYPE)], self.ends, None), self.down)
            terms = own[theirs.where(owners == 0, 0)] * self.row_weights[theirs.where(owners == 0, 0), None]
            for peer in range(1, rig.ranks):
                slot = rig.slots[peer].view(DTYPE)
                terms[owners == peer] = slot[: len(slot) // k * k].view(-1, k)[theirs[owners == peer]].float()
            y = self._sum(terms)
        else:
            product, y = functional.dispatch_matmul(self.x, *self.router, self.gate_up, rig.group)[0], self.fused()
        return [each for each in (product[: len(clean)][clean], y[all_clean]) if len(each)]


def problem(rig: Rig, shape: Shape) -> Problem:
    rig.hold(DTYPE)
    layer = _Layer(rig, shape)
    runs = {
        "tpbackend": layer.fused,
        "no fusion": layer.unfused,
        "matmul": layer.matmuls(),
        "transfer": layer.transfer(),
    }
    return Problem(runs, lambda: layer.results(exact=True), lambda: layer.results(exact=False), layer.repeated_bytes())
