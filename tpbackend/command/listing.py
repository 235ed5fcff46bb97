"""`tpbackend passes`."""

import sys

from ..pipeline import plugins
from ..pipeline.options import parse
from .findings import printable, version_of


def list_passes() -> int:
    try:
        installed = plugins.discover()
        options = parse({}, plugins.switches(installed), ())[0]
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        print(f"tpbackend: {printable(str(error))}", file=sys.stderr)
        return 1
    rows = [["stage", "pass", "state", "origin", "what it does"]]
    for found in installed:
        rewrite, kind = found.rewrite, type(found.rewrite)
        summary = (kind.__doc__ or "").strip().partition("\n")[0]
        if summary.startswith(f"{kind.__name__}("):  # what a dataclass writes in place of a docstring
            summary = ""
        state = "always" if found.switch is None else "on" if options.is_on(found.switch) else "off"
        origin = f"{found.origin} {version_of(found.origin)}"
        rows.append([printable(cell) for cell in (rewrite.stage.name, rewrite.name, state, origin, summary)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0
