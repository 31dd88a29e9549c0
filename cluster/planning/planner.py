"""From a workload and a profile to a printed plan, and the folder that holds its files."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from cluster.errors import BatonError
from cluster.planning import plot, report
from cluster.planning.blueprint import draw_up
from cluster.planning.demand import estimate, within_context
from cluster.planning.profile import Profile
from cluster.planning.search import Search
from cluster.planning.settings_file import settings_file
from cluster.planning.targets import Targets
from cluster.planning.trial import Result, Trial
from cluster.planning.workload import Workload
from cluster.settings.schema import Settings
from router.scaling.size import Size

logger = logging.getLogger("baton.cluster")


class PlanFolder:
    def __init__(self, folder: Path, config: Path | None) -> None:
        """Made at once, so that a long measurement is not lost to a folder that cannot be."""
        self.profile, self.plot, self.settings = (
            folder / name for name in ("profile.json", "plan.png", "baton.yaml")
        )
        if config and config.resolve() == self.settings.resolve():
            raise BatonError(
                f"The plan would overwrite {config}, which --config names. Choose another --out."
            )
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def keep(self, profile: Profile) -> None:
        with writing(self.profile):
            self.profile.write_text(profile.model_dump_json(indent=2) + "\n", "utf-8")
        logger.info("Saved the measurement. To use it again: --profile %s", shlex.quote(str(self.profile)))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatonError(f"Cannot write {path}: {error.strerror}.") from None


def make_plan(
    settings: Settings,
    profile: Profile,
    whole: Workload,
    targets: Targets,
    folder: PlanFolder,
    *,
    most_workers: int,
    link_gbit: float,
) -> None:
    blueprint = draw_up(settings, profile, link_gbit)
    workload = within_context(whole, blueprint.context_tokens)
    # Wide enough that Rich never shortens a figure.
    console = Console(width=1000, markup=False, highlight=False, emoji=False)
    console.print(f"Machine: {profile.machine}, with {profile.model}.")
    console.print(report.describe(workload, targets))
    if left_out := len(whole.arrivals) - len(workload.arrivals):
        console.print(
            f"Left out: {left_out:,} request(s) beyond the context of {blueprint.context_tokens:,} tokens."
        )
    if settings.adapters or any(pool.speculative_tokens for pool in settings.pools.values()):
        console.print("Left out: adapters and speculation, which are not simulated.")

    def simulate(size: Size) -> Result:
        result = Trial(blueprint, size, workload, targets).run()
        logger.info("Simulated %s: %.1f%% good.", report.name(size), 100 * result.good_share)
        return result

    findings = Search(simulate, estimate(blueprint, workload, targets), targets, most_workers).run()
    console.print("", report.table(findings), "", sep="\n")
    with writing(folder.plot):
        plot.draw(findings, targets, folder.plot)
    if findings.best is None:
        raise BatonError(report.failure(findings, most_workers))
    text = settings_file(settings, profile, blueprint, findings.best.size)
    with writing(folder.settings):
        folder.settings.write_text(text, "utf-8")
    console.print(*report.verdict(findings, most_workers), "", text, sep="\n")
    console.print(
        f"The plot is {folder.plot}. To serve: baton serve --config {shlex.quote(str(folder.settings))}"
    )
