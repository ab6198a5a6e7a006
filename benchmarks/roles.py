"""Goodput of `--auto-roles` beside fixed splits, on simulated workers. It takes about 20 CPU-minutes."""

import itertools

from swings import LONG_PROMPTS, LONG_REPLIES, run_phases

LOAD, PHASE_S = 0.65, 300
KINDS = LONG_PROMPTS, LONG_REPLIES
# The numbers of prefill workers to try. Of 64, they lie closer together where each kind of traffic is best served.
SPLITS = {8: range(8), 64: (0, 8, 12, 16, 24, 32, 40, 48, 52, 56)}

for workers, splits in SPLITS.items():
    # Each phase begins on idle workers here, so a fixed split never pays for the queue that the last one left.
    fixed = {}
    for prefill in splits:
        fixed[prefill] = [run_phases([kind], workers, prefill, LOAD, PHASE_S, moves=False).good[0] for kind in KINDS]
        print(f"{prefill} + {workers - prefill}, fixed: {fixed[prefill]}", flush=True)
    # The first phase is not counted, so that each of the others begins with a swing.
    run = run_phases([LONG_REPLIES, *KINDS], workers, workers // 2, LOAD, PHASE_S, moves=True)
    good, offered = run.good[1:], run.offered[1:]
    for index, kind in enumerate(KINDS):
        best = max(one[index] for one in fixed.values())
        print(
            f"{workers} workers, {kind.name}: {good[index]} of {offered[index]}, {good[index] / best:.1%} of the best"
        )
    print(f"in all, {sum(good) / max(map(sum, fixed.values())):.2f} times the best single split")
    prefill, trail = workers // 2, []
    for at_s, moves in itertools.groupby(run.fleet.moves, lambda move: move[0]):
        prefill += sum(1 if move.role == "prefill" else -1 for _, move in moves)
        trail.append(f"{prefill} at {at_s:.0f} s")
    print(f"prefill workers: {', '.join(trail)}", flush=True)
