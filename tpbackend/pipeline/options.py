"""Read and check the options, from `torch.compile` and from the environment."""

import difflib
import math
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..cost import profiles

_CHOICES = {"fuse": ("auto", "always"), "kernels": ("auto", "triton", "aten"), "codegen": ("inductor", "eager")}
_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
# For each number: what it must be, whether that includes zero, and its cap. The kernels count nanoseconds in 63 bits.
_NUMBERS = {
    "timeout_s": ("a positive, finite number of seconds", False, 1e9),
    "overlap_memory_mib": ("a finite number of MiB, 0 or more", True, 1e12),
    "workspace_mib": ("a positive, finite number of MiB", False, 1e12),
}


@dataclass(frozen=True)
class Options:
    passes: Mapping[str, bool] = field(default_factory=dict)
    fuse: str = "auto"
    kernels: str = "auto"
    codegen: str = "inductor"
    strict: bool = False
    verify: bool = False
    timeout_s: float | None = None  # by default, that of each process group
    profile: str | None = None  # the file's rates as text, so that the cache key covers them
    overlap_memory_mib: float = 512.0
    workspace_mib: float | None = None

    def is_on(self, switch: str | None) -> bool:
        return switch is None or self.passes.get(switch, True)


NAMES = tuple(option.name for option in fields(Options))


def _nearest(value: object, valid: Collection[str]) -> str:
    return difflib.get_close_matches(str(value).lower(), list(valid), n=1, cutoff=0)[0]


def unknown(what: str, value: object, valid: Collection[str]) -> ValueError:
    listed = f" (valid: {', '.join(valid)})" if len(valid) <= 10 else ""
    return ValueError(f"unknown {what} {value!r}; did you mean {_nearest(value, valid)!r}?{listed}")


def _from_text(name: str, text: str, variable: str) -> object:
    if name == "passes":
        switches = [switch.strip() for switch in text.split(",") if switch.strip()]
        if bare := next((switch for switch in switches if switch[0] not in "+-"), None):
            raise ValueError(f"{variable} has {bare!r}; write '+{bare}' for on or '-{bare}' for off")
        return {switch[1:]: switch[0] == "+" for switch in switches}
    if name in _NUMBERS:
        try:
            return float(text)
        except ValueError:
            return text
    return text if name in _CHOICES or name == "profile" else _TRUTH.get(text.lower(), text)


def _checked(name: str, value: Any, origin: str, pass_names: Collection[str]) -> Any:
    if name in _CHOICES:
        value = value.lower() if isinstance(value, str) else value
        if value not in _CHOICES[name]:
            raise unknown(f"value for {origin},", value, _CHOICES[name])
    elif name == "passes":
        if not isinstance(value, Mapping):
            raise ValueError(f"{origin} must map pass names to True or False, not be {value!r}")
        names = {each.lower(): each for each in pass_names}
        value = {key if key in pass_names else names.get(str(key).lower(), key): on for key, on in value.items()}
        for pass_name, on in value.items():
            if pass_name not in pass_names:
                raise unknown("pass" if origin.startswith("option") else f"pass in {origin},", pass_name, pass_names)
            _checked("strict", on, f"the switch of pass {pass_name!r}", pass_names)
    elif name == "profile":
        if not isinstance(value, str | os.PathLike | None):
            raise ValueError(f"{origin} must be the path of a file from 'tpbackend bench profile', not {value!r}")
        return None if value is None else str(profiles.load(value))
    elif name in _NUMBERS:
        what, may_be_zero, cap = _NUMBERS[name]
        if value is None and not may_be_zero:
            return None
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not 0 <= value < math.inf or not (value or may_be_zero):
            raise ValueError(f"{origin} must be {what}, not {value!r}")
        return min(float(value), cap)
    elif not isinstance(value, bool):
        raise ValueError(f"{origin} must be True or False, not {value!r}")
    return value


def _check_variables(pass_names: Collection[str]) -> None:
    """A variable whose name is close to an option's is a typo. Any other may be a plugin's, or another program's."""
    for variable in os.environ:
        prefix, _, name = variable.lower().partition("_")
        if prefix != "tpbackend" or (name in NAMES and variable.isupper()):
            continue
        if name in pass_names:
            raise ValueError(f"unknown variable {variable}; to switch that pass off, set TPBACKEND_PASSES=-{name}")
        begun = [each for each in NAMES if name and each.startswith(name)]
        if near := begun or difflib.get_close_matches(name, NAMES, n=1, cutoff=0.75):
            raise ValueError(f"unknown variable {variable}; did you mean TPBACKEND_{near[0].upper()}?")
        warnings.warn(f"tpbackend does not read {variable}; its options are {', '.join(NAMES)}", stacklevel=1)


def _check_key(key: Any, value: Any, pass_names: Collection[str], inductor_names: Collection[str]) -> None:
    if key != "mode" and str(key).replace("-", "_") not in inductor_names:
        if (nearest := _nearest(key, [*NAMES, "mode", *pass_names, *inductor_names])) in pass_names:
            switch = {"passes": {nearest: value if isinstance(value, bool) else False}}
            raise ValueError(f"unknown option {key!r}; a pass is switched under 'passes', as in options={switch}")
        raise unknown("option", key, [*NAMES, "mode", *inductor_names])


def parse(
    given: Mapping[str, Any], pass_names: Collection[str], inductor_names: Collection[str]
) -> tuple[Options, dict[str, Any]]:
    """Our options, and the rest, which are Inductor's. An option overrides its variable; `passes` does so by name."""
    _check_variables(pass_names)
    values: dict[str, Any] = {}
    switches: dict[str, bool] = {}
    for name in NAMES:
        variable = f"TPBACKEND_{name.upper()}"
        text = os.environ.get(variable, "").strip().strip("\"'")  # an env file keeps its quotes
        if text and (name == "passes" or name not in given):
            values[name] = _checked(name, _from_text(name, text, variable), variable, pass_names)
            switches.update(values.pop("passes", {}))
        if name in given:
            values[name] = _checked(name, given[name], f"option {name!r}", pass_names)
            switches.update(values.pop("passes", {}))
    rest = {key: value for key, value in given.items() if key not in NAMES}
    for key, value in rest.items():
        _check_key(key, value, pass_names, inductor_names)
    return Options(dict(sorted(switches.items())), **values), rest
