"""From a function's `group` and `options` to the settings of its operators.

A public function calls `name_of_group` and `frozen`, which Dynamo traces to constants. It hands those to a
`running.opaque` function, which asks `target_of`.
"""

import functools
import os
import weakref
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..compat import distributed, inductor
from ..compat.calls import only_group_name
from ..ops.declaration import FusedOp, Settings
from ..pipeline import direct_calls, plugins
from ..pipeline.options import NAMES, parse, unknown
from ..runtime import compile_options, obstacles

Group = dist.ProcessGroup | DeviceMesh | str
Frozen = tuple[tuple[str, Any], ...]

_OPTIONS = ("fuse", "kernels", "timeout_s", "profile", "workspace_mib")  # the others steer the passes
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class Target(NamedTuple):
    """Where a function's calls go, and how."""

    group: dist.ProcessGroup
    common: Settings
    caller: direct_calls.Line  # for the report

    def settings(self, kind: type[FusedOp], *, plain: bool = False) -> Settings:
        return _settings(self.common, kind.name, plain)


@functools.lru_cache(maxsize=4096)
def _settings(common: Settings, operator: str, plain: bool) -> Settings:
    """Calls with one id agree once, whatever their sizes, so that a new token count costs no plain run."""
    return common._replace(path="plain" if plain else common.path, call_id=f"{common.call_id} {operator}")


# Without the group itself, which they would keep alive.
_known: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[tuple[str, Frozen], Settings]] = weakref.WeakKeyDictionary()


def name_of_group(group: Group) -> str:
    if isinstance(group, str):
        return group
    if isinstance(group, dist.ProcessGroup):
        return group.group_name if torch.compiler.is_dynamo_compiling() else distributed.name_of(group)
    if not isinstance(group, DeviceMesh):
        raise TypeError(f"group must be a process group, a 1-D device mesh or a group's name, not {group!r}")
    if group.ndim != 1:
        raise ValueError(f'group is a mesh of {group.ndim} dimensions; pass one of them, as in mesh["tp"]')
    return only_group_name(group)


def frozen(options: Mapping[str, Any] | None) -> Frozen:
    if options is None:
        return ()
    if not isinstance(options, (dict, Mapping)):
        raise TypeError(f"options must map names to values, not be {options!r}")
    if options.get("profile") is not None:  # a graph holds strings, and no paths
        options = {**options, "profile": os.fspath(options["profile"])}
    return tuple(options.items())


def target_of(name: str, options: Frozen) -> Target:
    """The environment is read at a group's first call with these options."""
    if (group := distributed.find_group(name)) is None:
        raise ValueError(f"group is {name!r}, and no process group has that name")
    try:
        settings = _known[group][name, options]
    except (KeyError, TypeError):  # Dynamo may have made a number symbolic, and so unhashable
        options = tuple((key, guard_scalar(x) if isinstance(x, _SYMBOLIC) else x) for key, x in options)
        settings = _known.setdefault(group, {})[name, options] = _read(group, name, options)
    return Target(group, settings, direct_calls.users_line(2))


def check_option_names(options: Frozen) -> None:
    for key, _ in options:
        if key in NAMES and key not in _OPTIONS:
            raise ValueError(f"option {key!r} is for the compiler; a function takes {', '.join(_OPTIONS)}")
        if key not in _OPTIONS:
            raise unknown("option", key, _OPTIONS)


def _read(group: dist.ProcessGroup, name: str, given: Frozen) -> Settings:
    check_option_names(given)
    options, _ = parse(dict(given), plugins.switches(plugins.discover()), inductor.option_names())
    if obstacles.has_peers_to_meet(group):
        shown = {each: getattr(options, each) for each in ("passes", "fuse", "kernels", "workspace_mib")}
        shown["profile"] = options.profile and f"rates {zlib.crc32(options.profile.encode()):08x}"
        compile_options.post(group, shown)
    path = "auto" if options.fuse == "auto" else "overlapped"
    how = (options.kernels, options.timeout_s, path, options.profile, options.workspace_mib)
    call_id = f"{direct_calls.PREFIX}{zlib.crc32(repr(how).encode()):08x}"
    return Settings(name, group.size(), *how, call_id=call_id)
