"""From a function's `group` and `options` to the settings of its operators.

A public function calls `name_of_group` and `frozen`, which Dynamo traces to constants. It hands those to a function that
Dynamo does not enter, and that one asks `target_of`.
"""

import weakref
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..compat import distributed, inductor
from ..compat.calls import only_group_name
from ..ops.declaration import FusedOp, Settings
from ..pipeline import plugins
from ..pipeline.options import NAMES, parse, unknown
from ..runtime import compile_options, obstacles

Group = dist.ProcessGroup | DeviceMesh | str
Frozen = tuple[tuple[str, Any], ...]

_OPTIONS = ("fuse", "kernels", "timeout_s", "profile", "workspace_mib")  # the others steer the passes


class Target(NamedTuple):
    """Where a function's calls go, and how."""

    group: dist.ProcessGroup
    common: Settings

    def settings(self, kind: type[FusedOp], *, plain: bool = False) -> Settings:
        """Calls with one id agree once, whatever their sizes, so that a new token count costs no plain run."""
        path = "plain" if plain else self.common.path
        return self.common._replace(path=path, call_id=f"{self.common.call_id} {kind.name}")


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
    if not isinstance(options, Mapping):
        raise TypeError(f"options must map names to values, not be {options!r}")
    return tuple(options.items())


def target_of(name: str, options: Frozen) -> Target:
    """The environment is read at a group's first call with these options."""
    if (group := distributed.find_group(name)) is None:
        raise ValueError(f"group is {name!r}, and no process group has that name")
    try:
        return Target(group, _known[group][name, options])
    except (KeyError, TypeError):  # no valid option is unhashable
        settings = _read(group, name, dict(options))
    _known.setdefault(group, {})[name, options] = settings
    return Target(group, settings)


def _read(group: dist.ProcessGroup, name: str, given: dict[str, Any]) -> Settings:
    for key in given:
        if key in NAMES and key not in _OPTIONS:
            raise ValueError(f"option {key!r} is for the compiler; a function takes {', '.join(_OPTIONS)}")
        if key not in _OPTIONS:
            raise unknown("option", key, _OPTIONS)
    options, _ = parse(given, plugins.switches(plugins.discover()), inductor.option_names())
    if obstacles.has_peers_to_meet(group):
        shown = {each: getattr(options, each) for each in ("passes", "fuse", "kernels", "workspace_mib")}
        shown["profile"] = options.profile and f"rates {zlib.crc32(options.profile.encode()):08x}"
        compile_options.post(group, shown)
    path = "auto" if options.fuse == "auto" else "overlapped"
    how = (options.kernels, options.timeout_s, path, options.profile, options.workspace_mib)
    return Settings(name, group.size(), *how, call_id=f"functional {zlib.crc32(repr(how).encode()):08x}")
