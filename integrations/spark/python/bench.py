"""Gives each job in turn to stock Spark and to the plugin, and prints a table.

The arguments are a scratch folder, and then Spark settings for both, as name=value.
"""

import os
import signal
import sys
from contextlib import closing
from pathlib import Path
from statistics import median

from contestant import JOBS, Contestant, Run

WARM_UP_ROUNDS = 2
BOTH = {
    "spark.master": "local-cluster[2,1,1280]",
    # Tables this small would all be broadcast, and those of real size are not.
    "spark.sql.autoBroadcastJoinThreshold": "256k",
    # Each cluster is suspended while the other works.
    "spark.network.timeout": "1h",
    "spark.worker.timeout": "3600",
    "spark.ui.showConsoleProgress": "false",
}
# Stock Spark gets as heap what the plugin needs off it.
STOCK = {"spark.executor.memory": "1280m"}
PLUGIN = {
    "spark.executor.memory": "1024m",
    "spark.shuffle.manager": "blockyard.spark.BlockyardShuffleManager",
}
HEADING = "| Job | Map outputs | MB | Plugin, s | Stock, s | Ratio |\n|---|---|---|---|---|---|"


def race(job: str, plugin: Contestant, stock: Contestant, number: int) -> tuple[Run, Run]:
    """One round. They take turns to go first."""
    runs = {side: side.run(job) for side in ((plugin, stock) if number % 2 else (stock, plugin))}
    ours, theirs = runs[plugin], runs[stock]
    if ours.result != theirs.result:
        sys.exit(f"{job}: the plugin gave {ours.result}, and stock Spark {theirs.result}")
    return ours, theirs


def row(job: str, rounds: list[tuple[Run, Run]]) -> str:
    ratios = [ours.seconds / theirs.seconds for ours, theirs in rounds]
    first = rounds[0][0]
    cells = [
        job,
        str(first.map_outputs),
        f"{first.shuffled_bytes / 1e6:.0f}",
        *(f"{median(run.seconds for run in side):.2f}" for side in zip(*rounds, strict=True)),
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    # The clusters must be resumed, or they could never exit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    scratch, *arguments = sys.argv[1:]
    if not all("=" in argument for argument in arguments):
        sys.exit("Each argument must be a Spark setting, as name=value")
    given = dict(argument.split("=", 1) for argument in arguments)
    rounds, scale = int(os.getenv("ROUNDS", "7")), float(os.getenv("SCALE", "0.5"))
    jobs = [job for job in JOBS if os.getenv("ONLY", "").lower() in job.lower()]
    if not jobs or rounds < 1:
        sys.exit(f"ROUNDS must be 1 or more, and ONLY a part of one of {[*JOBS]}")
    tables = Path(scratch, "tables") if any("TPC-H" in job for job in jobs) else None
    with (
        closing(Contestant(BOTH | STOCK | given, tables, scale)) as stock,
        closing(Contestant(BOTH | PLUGIN | given, tables, scale)) as plugin,
    ):
        # All jobs warm up before any is timed, or the first would mostly time the JIT compiler.
        for number in range(WARM_UP_ROUNDS):
            for job in jobs:
                race(job, plugin, stock, number)
        print(HEADING, flush=True)
        for job in jobs:
            runs = [race(job, plugin, stock, number) for number in range(rounds)]
            print(row(job, runs), flush=True)


if __name__ == "__main__":
    main()
