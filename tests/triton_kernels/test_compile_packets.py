"""Build the low-latency kernels, on a machine with no GPU."""

import pytest
import torch

from tests.triton_kernels.test_compile import A100, B200, CALL, H100, name
from tpbackend.triton_kernels.transports import packets
from tpbackend.triton_kernels.transports.packets import Exchange, NormArguments


def _built(chip, exchange, norm=None, dtype=torch.bfloat16):
    rows = torch.empty(0, dtype=dtype)
    return packets.exchanging(chip, CALL._replace(rank=1), exchange, rows, rows, norm).compile(chip.capability)


@pytest.mark.versions
def test_packets_have_system_scope_and_wait_for_the_previous_kernel():
    ptx = _built(H100, Exchange.all_reduce(4, 64, 4096, False), NormArguments()).asm["ptx"]
    # In each of two shots, a packet goes to each peer, is looked for twice in the code, and is cleared.
    assert ptx.count("st.relaxed.sys.global.v2.b64") == ptx.count("ld.relaxed.sys.global.v2.b64") == 2 * 3 * 2
    assert ptx.rindex("atom.global") < ptx.index("griddepcontrol.wait") < ptx.index("st.relaxed.sys")
    assert ptx.index("griddepcontrol.wait") < ptx.index("griddepcontrol.launch_dependents")


@pytest.mark.slow
@pytest.mark.parametrize("chip", [A100, H100, B200], ids=name)
def test_every_way_compiles(chip):
    exchanges = Exchange.gather(8, 1, 64), Exchange.scatter(7, 2, 8192, True), Exchange.all_reduce(2, 1, 16384, True)
    bare = NormArguments(weight_dtype=torch.float32, adds=False)
    built = [_built(chip, exchange, bare if exchange.ranks == 2 else None, torch.float16) for exchange in exchanges]
    for norm, dtype in ((NormArguments(), torch.float32), (bare, torch.bfloat16)):
        built.append(packets.normalizing(0, norm, 1, 1024, dtype).compile(chip.capability))
    assert all(kernel.metadata.shared <= 4096 for kernel in built)
