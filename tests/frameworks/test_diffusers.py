"""FLUX under diffusers' own plan for context parallelism."""

import re
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh

from tests.parity.meshes import seeded
from tests.support.programs import assert_equal, observed
from tests.support.ranks import device
from tests.support.ulysses import calls_in

pytestmark = [
    pytest.mark.slow,
    pytest.mark.frameworks,
    pytest.mark.skipif(not find_spec("diffusers"), reason="needs diffusers"),
]


def _flux():
    from diffusers import ContextParallelConfig, FluxTransformer2DModel

    sizes = {"attention_head_dim": 8, "num_attention_heads": 4, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    layers = {"num_layers": 1, "num_single_layers": 1, "in_channels": 8, "axes_dims_rope": (2, 2, 4)}
    model = seeded(lambda: FluxTransformer2DModel(**sizes, **layers)).eval()
    shapes = {"hidden_states": (2, 12, 8), "encoder_hidden_states": (2, 6, 16), "pooled_projections": (2, 16)}
    shapes |= {"timestep": (2,), "img_ids": (12, 3), "txt_ids": (6, 3)}
    generator = torch.Generator().manual_seed(0)
    inputs = {name: torch.rand(shape, generator=generator).to(device()) for name, shape in shapes.items()}
    with torch.no_grad():
        expected = model(**inputs, return_dict=False)
        mesh = init_device_mesh(device().type, (1, dist.get_world_size()), mesh_dim_names=("ring", "ulysses"))
        with mock.patch.object(torch.accelerator, "device_count", return_value=1):  # by which diffusers divides
            model.enable_parallelism(config=ContextParallelConfig(ulysses_degree=mesh.size(), mesh=mesh))
        compiled = torch.compile(model, backend="tpbackend", fullgraph=True, options={"fuse": "always", "verify": True})
        with observed() as seen:
            actual, (source,) = run_and_get_code(lambda: compiled(**inputs, return_dict=False))
    assert_equal(actual, expected)
    return seen.outcomes, calls_in(source)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_flux_in_inference_is_one_graph_that_overlaps_its_exchanges(ranks, where):
    double = "mm mm start mm mm start mm mm start( mm)* wait wait wait attention start wait"
    # The feed-forward matmul, which needs no attention, hides the last exchange.
    single = "mm start mm start matmul_all_to_all wait wait attention start mm wait mm matmul_all_gather"
    for outcomes, calls in ranks(2, where).run(_flux):
        assert outcomes == [*["left"] * 6, "fused", "left", "fused"]
        assert re.fullmatch(f"(mm )*{double}( mm)* {single}", calls), calls
