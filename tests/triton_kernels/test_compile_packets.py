"""Build the low-latency kernels, on a machine with no GPU."""

import pytest
import torch

from tests.triton_kernels.test_compile import A100, B200, CALL, H100, name
from tpbackend.triton_kernels.transports import packets
from tpbackend.triton_kernels.transports.packets import Exchange


def _built(chip, exchange, normalizes=False, dtype=torch.bfloat16):
    rows, norm = torch.empty(0, dtype=dtype), (0, 0, 0, 1e-5) if normalizes else ()
    return packets.exchanging(chip, CALL._replace(rank=1), exchange, rows, rows, norm).compile(chip.capability)


@pytest.mark.versions
def test_packets_have_system_scope_and_wait_for_the_previous_kernel():
    ptx = _built(H100, Exchange.all_reduce(4, 64, 4096, False), normalizes=True).asm["ptx"]
    # In each of two shots, a packet goes to each peer, is looked for twice in the code, and is cleared.
    assert ptx.count("st.relaxed.sys.global.v2.b64") == ptx.count("ld.relaxed.sys.global.v2.b64") == 2 * 3 * 2
    assert ptx.rindex("atom.global") < ptx.index("griddepcontrol.wait") < ptx.index("st.relaxed.sys")
    assert ptx.index("griddepcontrol.wait") < ptx.index("griddepcontrol.launch_dependents")


@pytest.mark.slow
@pytest.mark.parametrize("chip", [A100, H100, B200], ids=name)
def test_every_way_compiles(chip):
    exchanges = Exchange.gather(8, 1, 64), Exchange.scatter(7, 2, 8192, True), Exchange.all_reduce(2, 1, 16384, True)
    built = [_built(chip, exchange, exchange.ranks == 2, torch.float16) for exchange in exchanges]
    built.append(packets.normalizing([0] * 5, 1e-5, 1, 1024, torch.float32).compile(chip.capability))
    assert all(kernel.metadata.shared <= 4096 for kernel in built)
