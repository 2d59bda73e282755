"""The `report` command."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fn_parallel import InputError
from fn_parallel.core.errors import printable
from fn_parallel.core.settings import blame
from fn_parallel.train import metrics

PANELS = {
    "loss": "loss (dots: held out)",
    "grad_norm": "gradient norm",
    "tokens_per_second": "tokens a second",
    "expert_load": "expert load: busiest over mean, in the worst layer",
}


def draw(outs: list[Path]) -> Figure:
    """A panel for each of `PANELS` that any run has, with a line for each run."""
    runs = {}
    for out in outs:
        with blame(out / metrics.FILE):
            runs[out] = [line for line, _ in metrics.read(out)]
            if not runs[out]:
                raise InputError("has no steps yet.")
    keys = [key for key in PANELS if any(key in lines[-1] for lines in runs.values())]
    figure = Figure(figsize=(10, 2.8 * len(keys)), layout="constrained")
    panels = figure.subplots(len(keys), sharex=True, squeeze=False)[:, 0]
    curves = {}
    for key, panel in zip(keys, panels, strict=True):
        for i, (out, lines) in enumerate(runs.items()):
            (curves[out],) = panel.plot(*_series(lines, key), f"C{i}", linewidth=1)
            if key == "loss":
                panel.plot(*_series(lines, "eval_loss"), f"C{i}o", markeredgecolor="black")
        panel.set(title=PANELS[key], yscale="log" if key == "grad_norm" else "linear")
        panel.grid(alpha=0.3)
    # Names are set afterwards, as a legend leaves out a label that starts with "_".
    legend = panels[0].legend(list(curves.values()), ["-"] * len(curves))
    for text, out in zip(legend.get_texts(), curves, strict=True):
        text.set(text=printable(str(out)), parse_math=False, usetex=False)
    panels[-1].set_xlabel("step")
    panels[-1].locator_params("x", integer=True)
    return figure


def report(outs: list[Path], picture: Path) -> None:
    figure = draw(outs)
    kinds = figure.canvas.get_supported_filetypes()
    with blame(picture):
        if picture.suffix[1:].lower() not in kinds:
            raise InputError("give the picture a name that ends in .png, .svg or .pdf.")
        figure.savefig(picture)
    print(printable(f"Drew {picture}."))


def _series(lines: list[dict], key: str) -> tuple[list[int], list[float]]:
    """A vector counts as its largest value, and a null leaves a gap."""
    lines = [line for line in lines if key in line]
    return [line["step"] for line in lines], [np.array(line[key], float).max() for line in lines]
