"""Counters and histograms as plain numbers, which are quick to count and can be added up over processes."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

_BOUNDS_S = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 5, 7.5)]

# By a series' name and labels. A counter has one number. A histogram has one for each bucket, and then its sum.
Tally = dict[str, list[float]]


def added(*tallies: Tally) -> Tally:
    keys = {key for tally in tallies for key in tally}
    return {key: list(map(sum, zip(*(one[key] for one in tallies if key in one), strict=True))) for key in keys}


class Series:
    """For one thread. prometheus_client's own take a lock each time, and try a histogram's buckets one by one."""

    def __init__(self, model: str) -> None:
        self.tally: Tally = {}
        self.created_at = time.time()
        self._model = model
        # The text of each, and for a counter its further label with the values of that.
        self._counters: dict[str, tuple[str, str, tuple[str, ...]]] = {}
        self._histograms: dict[str, str] = {}

    def counter(self, name: str, text: str) -> Callable[[float], None]:
        return self.counters(name, text, "", ("",))[""]

    def counters(self, name: str, text: str, label: str, values: tuple[str, ...]) -> dict[str, Callable[[float], None]]:
        def adder(numbers: list[float]) -> Callable[[float], None]:
            def add(amount: float) -> None:
                numbers[0] += amount

            return add

        self._counters[name] = text, label, values
        return {value: adder(self.tally.setdefault(f"{name} {value}", [0])) for value in values}

    def seconds(self, name: str, text: str) -> Callable[[float], None]:
        def observe(duration_s: float) -> None:
            numbers[bisect_left(_BOUNDS_S, duration_s)] += 1
            numbers[-1] += duration_s

        self._histograms[name] = text
        numbers = self.tally[name] = [0.0] * (len(_BOUNDS_S) + 2)
        return observe

    def families(self, tally: Tally) -> Iterator[Metric]:
        for name, (text, label, values) in self._counters.items():
            counter = CounterMetricFamily(name, text, labels=["model_name", label] if label else ["model_name"])
            for value in values:
                counter.add_metric([self._model, value], tally[f"{name} {value}"][0], self.created_at)
            yield counter
        bounds = [*map(floatToGoString, _BOUNDS_S), "+Inf"]
        for name, text in self._histograms.items():
            histogram, (*counts, total_s) = HistogramMetricFamily(name, text, labels=["model_name"]), tally[name]
            histogram.add_metric([self._model], list(zip(bounds, accumulate(counts), strict=True)), total_s)
            histogram.add_sample(f"{name}_created", {"model_name": self._model}, self.created_at)
            yield histogram
