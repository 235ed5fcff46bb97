"""The file in which `tpbackend bench profile` keeps a machine's rates for the cost model."""

import json
import math
import os
from pathlib import Path
from typing import Any

from .rates import KINDS, PATHS, Rates

FORMAT_VERSION = 1
_OF_DEVICE = ("multiprocessors", "teraflops", "memory_gb_per_s")
_FIELDS = ("small_latency_us", "small_gb_per_s", "large_latency_us", "large_gb_per_s")


def save(rates: Rates, hardware: str, path: Path) -> None:
    lines = iter(rates.lines)
    paths = {kind: {each: dict(zip(_FIELDS, next(lines), strict=True)) for each in rates.paths} for kind in KINDS}
    device = dict(zip(_OF_DEVICE, (rates.multiprocessors, rates.teraflops, rates.memory), strict=True))
    profile = {"version": FORMAT_VERSION, "hardware": hardware, "device": rates.device, **device, "paths": paths}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(profile, indent=1) + "\n")


def load(path: str | os.PathLike[str]) -> Rates:
    try:
        return _parse(json.loads(Path(path).expanduser().read_bytes()))
    except json.JSONDecodeError as error:
        cause = f"not JSON from line {error.lineno}, column {error.colno} on" if error.doc.strip() else "empty"
        problem = f"it is {cause}; 'tpbackend bench profile' writes a whole one"
    except (OSError, ValueError) as error:
        problem = str(error)
    raise ValueError(f"cannot use the profile {os.fspath(path)!r}: {problem}")


def _field(profile: Any, *keys: str) -> Any:
    for depth, key in enumerate(keys, 1):
        if not isinstance(profile, dict) or key not in profile:
            raise ValueError(f"it has no {'.'.join(keys[:depth])!r}; 'tpbackend bench profile' writes a whole one")
        profile = profile[key]
    return profile


def _number(profile: Any, *keys: str) -> float:
    value, least = _field(profile, *keys), 0 if keys[-1].endswith("_us") else 1e-6
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < math.inf:
        raise ValueError(f"{'.'.join(keys)!r} must be a positive, finite number, not {value!r}")
    return float(value)


def _parse(profile: Any) -> Rates:
    if (version := _field(profile, "version")) != FORMAT_VERSION:
        raise ValueError(f"its version is {version!r}, and this tpbackend reads version {FORMAT_VERSION}")
    if (device := _field(profile, "device")) not in list(PATHS):
        raise ValueError(f"'device' must be 'cuda' or 'cpu', not {device!r}")
    rows = [("paths", kind, path) for kind in KINDS for path in PATHS[device]]
    lines: Any = tuple(tuple(_number(profile, *keys, field) for field in _FIELDS) for keys in rows)
    multiprocessors, teraflops, memory = (_number(profile, name) for name in _OF_DEVICE)
    return Rates("by the profile", device, math.ceil(multiprocessors), teraflops, memory, lines)
