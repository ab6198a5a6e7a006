"""Runs a range of seeds, or replays one with its trace."""

import argparse
import gc
import sys
from collections import Counter

from msgspec.structs import asdict

from baton.sim.checks import run_seed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m baton.sim", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--replay", type=int, metavar="SEED", help="print every action of one seed")
    arguments = parser.parse_args()
    if arguments.replay is not None:
        run_seed(arguments.replay, print)
        return 0
    # Little that a seed makes is garbage before it ends, so frequent collections only cost time.
    gc.set_threshold(200_000)
    failures = 0
    totals: Counter[str] = Counter()
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            cluster = run_seed(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
            continue
        totals.update(f"requests_{ending.finish}" for _, ending in cluster.clients.endings.values())
        totals.update(roles_moved=sum(front.moves for front in cluster.fronts))
        if employer := cluster.employer:
            totals.update(workers_added=employer.hires, workers_removed=employer.retirements)
        for node in cluster.nodes.values():
            totals.update(asdict(node.worker.status().counters), worker_deaths=int(not node.alive))
    print(", ".join(f"{name} {count:,}" for name, count in sorted(totals.items())))
    print(f"{arguments.seeds - failures:,} seeds held, {failures:,} broke a promise")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
