"""The `simulate` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import bench
from bench.registry.plugins import by_name
from bench.running.progress import progress
from bench.storage import figures, files

if TYPE_CHECKING:
    import pandas as pd

    from .config import Config

HISTORY = "history.csv"
_PLOTS = {
    "utility": ("Utility", ["net_utility", "gross_utility"]),
    "regret": (
        "Regret",
        ["allocation_regret", "estimation_regret", "overbid_regret", "underbid_regret"],
    ),
    "shading": ("Shading factor", ["mean_gamma"]),
}
_MOST_LINES = 8


def simulate(config: Path, /, *, out: Path | None = None) -> None:
    """Run the auctions of an AuctionGym config, and save their history and plots.

    Parameters
    ----------
    config
        A JSON config, as AuctionGym takes it.
    out
        The folder for history.csv and the plots. By default, the config's output_dir.
    """
    import pandas as pd

    from .config import load
    from .simulator import iterations

    settings = load(config)
    if out is None and settings.output_dir is not None:
        out = Path(settings.output_dir.replace("\\", "/"))
    out = files.new_folder(out, HISTORY, *(f"{plot}.png" for plot in _PLOTS))

    rows = []
    with progress("simulating", settings.num_runs * settings.num_iter) as advance:
        for done in iterations(settings):
            for agent, score in zip(done.agents, done.scores, strict=True):
                rows.append({"run": done.run, "iteration": done.index, "agent": agent.name} | score)
            advance()
    history = pd.DataFrame(rows)
    files.write(out / HISTORY, files.csv_text(history))
    for name, (title, columns) in _PLOTS.items():
        figures.write(_figure(name, title, columns, history, settings), out)

    last = history[history["iteration"] == settings.num_iter - 1].groupby("agent", sort=False)
    table = last[["net_utility", "gross_utility", "ctr_rmse", "mean_gamma"]].mean()
    print(f"The last iteration, averaged over runs ({settings.num_runs}):\n")
    print(by_name("bench.reports.tables:frame_text")(table.reset_index()))
    print(f"\nWrote {out / HISTORY} and {', '.join(f'{name}.png' for name in _PLOTS)}")


def _figure(
    name: str, title: str, columns: list[str], history: "pd.DataFrame", settings: "Config"
) -> bench.Figure:
    """A panel for each column, and a line for each agent: the mean and range over runs."""
    series, caption = history["agent"], "Mean and range over runs."
    if len(roster := settings.roster()) > _MOST_LINES:
        series = series.map({agent: entry.name for agent, entry in roster})
        caption = "Mean and range over runs and over copies of an agent."
    groups = history.groupby(
        [series.rename("series"), history["iteration"].rename("x")], sort=False
    )
    records: list[Any] = [
        record | {"panel": column.replace("_", " ")}
        for column in columns
        for record in groups[column]
        .agg(y="mean", low="min", high="max")
        .dropna()
        .reset_index()
        .to_dict("records")
    ]
    return bench.Figure(name, title, "lines", records, "iteration", caption=caption)
