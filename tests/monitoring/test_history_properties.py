"""Monitoring runs that are split, repeated and reordered, against a model made of sets of rows."""

import json
from dataclasses import dataclass
from functools import cache

import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.monitoring.helpers import MONTH, RUN, YEAR, build_config, build_result
from triad_mlflow.monitoring.accumulators import accumulate_periods

pytestmark = pytest.mark.slow

BLOCK_ROW_COUNT = 150
# Per month, the blocks whose feed is broken. One such block breaches the limit in any run.
BROKEN_BLOCKS = {1: set(), 2: {0}, 3: {1, 2}, 4: set()}
POLICY = {"features": {"experience": {"oov_rate": {"max": 0.1}}}}
BLOCK_SETS = st.frozensets(st.integers(0, 2), min_size=1)


@dataclass(frozen=True)
class Part:
    """One run's rows of one month, as blocks."""

    month: int
    blocks: frozenset
    labelled: frozenset

    @property
    def is_breach(self):
        return bool(self.blocks & BROKEN_BLOCKS[self.month])


@cache
def accumulate_part(part):
    frames = []
    for block in part.blocks:
        frame = YEAR[part.month == MONTH][block * BLOCK_ROW_COUNT :][:BLOCK_ROW_COUNT].copy()
        if block in BROKEN_BLOCKS[part.month]:
            frame["experience"] += 1000
        frames.append(frame if block in part.labelled else frame.assign(bad=None))
    return accumulate_periods(build_config(policy=POLICY), [pd.concat(frames)])


class MonitoringHistory(RuleBasedStateMachine):
    """`submitted` holds every part that the history has accepted and not been told to drop."""

    def __init__(self):
        super().__init__()
        self.submitted = {}
        self.result = None
        self.run_count = 0

    def get_submitted_blocks(self, month):
        parts = self.submitted.get(month, [])
        blocks = frozenset().union(*(part.blocks for part in parts))
        return blocks, frozenset().union(*(part.labelled for part in parts))

    def is_complete(self, part):
        blocks, labelled = self.get_submitted_blocks(part.month)
        return part.blocks >= blocks and part.labelled >= labelled

    def is_repeat_without_outcomes(self, part):
        return part.blocks == self.get_submitted_blocks(part.month)[0] and not part.labelled

    @rule(
        months=st.dictionaries(
            st.sampled_from(list(BROKEN_BLOCKS)),
            st.tuples(BLOCK_SETS, BLOCK_SETS | st.just(frozenset())),
            min_size=1,
            max_size=2,
        ),
        on_conflict=st.sampled_from(["ask", "ask", "keep", "replace"]),
    )
    def run_monitor(self, months, on_conflict):
        parts = [
            Part(month, blocks, blocks & labelled) for month, (blocks, labelled) in months.items()
        ]
        accumulator = accumulate_part(parts[0])
        for part in parts[1:]:
            accumulator += accumulate_part(part)
        self.run_count += 1
        run = RUN | {"id": str(self.run_count), "time": self.run_count}
        earlier = [json.loads(json.dumps(self.result.summary))] if self.result else []
        config = build_config(policy=POLICY, on_conflict=on_conflict)
        try:
            self.result = build_result(config, accumulator, earlier, run)
        except ValueError as error:
            assert on_conflict == "ask", error  # noqa: PT017
            assert not all(map(self.is_complete, parts)), error  # noqa: PT017
            return
        assert self.result.passed == (not any(part.is_breach for part in parts))
        for part in parts:
            is_complete = self.is_complete(part)
            if on_conflict == "ask":
                assert is_complete or self.is_repeat_without_outcomes(part)
            if is_complete or on_conflict == "replace":
                self.submitted[part.month] = [part]
                assert self.result.periods["run_id"][f"2026-0{part.month}"] == run["id"]
            else:
                self.submitted[part.month].append(part)

    @invariant()
    def check_no_breach_is_lost(self):
        for month, parts in self.submitted.items():
            period = self.result.periods.loc[f"2026-0{month}"]
            is_breach = any(part.is_breach for part in parts)
            assert period["status"] == ("breach" if is_breach else "pass")
            largest = max(len(part.blocks) for part in parts if part.is_breach == is_breach)
            assert period["rows"] == largest * BLOCK_ROW_COUNT

    @invariant()
    def check_status_is_of_the_latest_period(self):
        if not self.submitted:
            return
        since = None
        for month in sorted(self.submitted):
            is_breach = any(part.is_breach for part in self.submitted[month])
            since = (since or f"2026-0{month}") if is_breach else None
        status = self.result.summary["status"]
        assert (status["period"], status["since"]) == (f"2026-0{max(self.submitted)}", since)
        assert self.result.status == ("breach" if since else "pass")


TestMonitoringHistory = MonitoringHistory.TestCase
TestMonitoringHistory.settings = settings(max_examples=30, stateful_step_count=12)
