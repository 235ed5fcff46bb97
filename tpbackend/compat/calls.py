"""Calls of fused operators from a user's own code, which a compiler may be tracing."""

from torch.distributed.device_mesh import DeviceMesh


def only_group_name(mesh: DeviceMesh) -> str:
    """Dynamo takes this for a constant, and it is several times quicker than `get_group`."""
    return mesh._dim_group_names[0]
