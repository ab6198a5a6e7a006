"""With this folder on the path, each step of a worker lasts as long as it would on the hardware in `swings.py`."""

import sys
import time

if "baton.node.process" in sys.orig_argv:
    from swings import HARDWARE

    from baton.core.step import StepPlan, StepResult
    from baton.plan.costs import work_of
    from baton.runner import runner

    run_step = runner.run_step

    def paced_step(executor: runner.Executor, plan: StepPlan) -> StepResult:
        end_s = time.monotonic() + HARDWARE.costs.seconds(work_of((), plan))
        result = run_step(executor, plan)
        time.sleep(max(0, end_s - time.monotonic()))
        return result

    runner.run_step = paced_step
