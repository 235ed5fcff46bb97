"""Print, store and plot a table of times."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import triton

FORMAT_VERSION = 1
COLOURS = {"tpbackend": "#1b6ca8", "functional": "#7fb3d9", "async-TP": "#e08a1e", "no fusion": "#a5a5a5"}

Row = dict[str, Any]


def hardware() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}"


def rig_title(rig: str) -> str:
    return "scale rig (a model of NVLink)" if rig == "scale" else f"{rig} rig"


def floor(row: Row) -> float:
    return max(row["device_us"]["matmul"], row["device_us"]["transfer"])


def contenders(row: Row) -> list[str]:
    return [name for name in COLOURS if name in row["device_us"]]


def header(row: Row) -> str:
    names = "".join(f"{name:>11}" for name in contenders(row))
    held = "  times as long with SMs held" if "held_us" in row else ""
    return f"{'':38}{'floor us':>9}{names}{'matmul':>11}{'host us':>9}{contenders(row)[1]:>10}{'MiB':>6}{held}"


def ratios(row: Row) -> list[float]:
    """Of each contender, and last of the matmul alone, as if communication were free."""
    return [row["device_us"][name] / floor(row) for name in (*contenders(row), "matmul")]


def line(row: Row) -> str:
    times = "".join(f"{ratio:>9.2f} x" for ratio in ratios(row))
    host = "{:>9.0f}{:>10.0f}".format(*row["host_us"].values())
    workspace = f"{row['workspace_bytes'] / 2**20:>6.0f}" if "workspace_bytes" in row else ""
    names = (*contenders(row), "matmul") if "held_us" in row else ()
    held = "".join(f"  {name} {row['held_us'][name] / row['device_us'][name]:.2f}" for name in names)
    return f"{row['shape']:38}{floor(row):>9.0f}{times}{host}{workspace}{held}"


def summary(rows: list[Row]) -> str:
    """Geometric means for each number of tokens that several rows have, and of all rows."""
    groups = {f", {row['tokens']} tokens": [each for each in rows if each["tokens"] == row["tokens"]] for row in rows}
    groups = {name: group for name, group in groups.items() if 1 < len(group) < len(rows)} | {"": rows}
    lines = []
    for name, group in groups.items():
        means = [statistics.geometric_mean(column) for column in zip(*map(ratios, group), strict=True)]
        lines.append(f"{'geometric mean' + name:47}" + "".join(f"{mean:>9.2f} x" for mean in means))
    return "\n".join(lines)


def save(path: Path, run: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": FORMAT_VERSION, **run}, indent=1) + "\n")


def new_figure(path: Path, inches: tuple[float, float]) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print(f"{path} was not drawn, since matplotlib is not installed.", file=sys.stderr)
        return None
    return Figure(figsize=inches, layout="constrained")


def plot(path: Path, title: str, rows: list[Row]) -> None:
    if (figure := new_figure(path, (8, 1.2 + 0.36 * len(rows)))) is None:
        return
    axes = figure.subplots()
    for index, name in enumerate(contenders(rows[0])):
        positions = [number + (index - 1) * 0.27 for number in range(len(rows))]
        axes.barh(positions, [ratios(row)[index] for row in rows], 0.27, label=name, color=COLOURS[name])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["shape"] for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="time ÷ floor (lower is better)")
    axes.set_title(title, fontsize=10)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
