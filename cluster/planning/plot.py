"""A plan as a picture: good requests by size, and by split at the chosen size."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from cluster.planning.report import name
from cluster.planning.search import Findings
from cluster.planning.targets import Targets

_SPLIT, _COLOCATED = "#d55e00", "#0072b2"


def draw(findings: Findings, targets: Targets, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), dpi=120, layout="constrained")
    by_size, by_split = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for label, colour, has_roles in (("Best split", _SPLIT, True), ("Colocated", _COLOCATED, False)):
        results = [each for each in findings.frontier() if bool(each.size.prefill) == has_roles]
        sizes, shares = [each.size.total for each in results], [each.good_share for each in results]
        by_size.plot(sizes, shares, "o-", color=colour, label=label)
    chosen = findings.best or findings.closest
    rivals = sorted(
        (each.size.prefill, each.good_share)
        for each in findings.tried
        if each.size.total == chosen.size.total
    )
    colours = [_SPLIT if prefill else _COLOCATED for prefill, _ in rivals]
    by_split.scatter([prefill for prefill, _ in rivals], [share for _, share in rivals], color=colours)
    by_size.set(xlabel="Workers", ylabel="Good requests")
    by_split.set(xlabel=f"Prefill workers, of {chosen.size.total}", xlim=(-0.5, chosen.size.total - 0.5))
    by_size.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    for axes, x in ((by_size, chosen.size.total), (by_split, chosen.size.prefill)):
        axes.axhline(targets.good_share, color="grey", linestyle=":", label="Target")
        axes.scatter(x, chosen.good_share, s=220, facecolors="none", edgecolors="black", zorder=3)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    by_size.legend(frameon=False)
    outcome = (
        "the smallest that meets the targets" if findings.best else "none meets the targets, and the closest"
    )
    figure.suptitle(f"Simulated clusters: {outcome} is {name(chosen.size)}")
    figure.savefig(path, format="png")
