"""Goodput of `--auto-roles` beside fixed splits, on simulated workers. It takes about 15 CPU-minutes."""

import itertools
from functools import partial

from swings import KINDS, LOAD, LONG_REPLIES, PHASE_S, print_ratios, run_phases

# The numbers of prefill workers to try. Of 64, they lie closer together where each kind of traffic is best served.
SPLITS = {8: range(8), 64: (0, 8, 12, 16, 24, 32, 40, 48, 52, 56)}
# A small fleet's figures vary much with the draw of the arrivals.
DRAWS = {8: 10, 64: 1}


def compare(workers: int, draw: int) -> None:
    run_draw = partial(run_phases, workers=workers, load=LOAD, phase_s=PHASE_S, draw=draw)
    # Each phase begins on idle workers here, so a fixed split never pays for the queue that the last one left.
    fixed = {}
    for prefill in SPLITS[workers]:
        runs = (run_draw([kind], prefill=prefill, moves=False, gives_up=True) for kind in KINDS)
        fixed[prefill] = [run.good[0] for run in runs]
        print(f"{prefill} + {workers - prefill}, fixed: {fixed[prefill]}", flush=True)
    # The first phase is not counted, so that each of the others begins with a swing.
    run = run_draw([LONG_REPLIES, *KINDS], prefill=workers // 2, moves=True)
    print_ratios(workers, run.good[1:], list(fixed.values()), draw)
    print(f"the longest pause of a stream: {max(one.worst_gap_s for one in run.fleet.timings.values()):.1f} s")
    prefill, trail = workers // 2, []
    for at_s, moves in itertools.groupby(run.fleet.moves, lambda move: move[0]):
        prefill += sum(1 if move.role == "prefill" else -1 for _, move in moves)
        trail.append(f"{prefill} at {at_s:.0f} s")
    print(f"prefill workers: {', '.join(trail)}", flush=True)


for workers, draws in DRAWS.items():
    for draw in range(draws):
        compare(workers, draw)
