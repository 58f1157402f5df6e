"""The structure of monitor.json. Every key is a stored name, which later runs read back."""

from typing import Any, Literal, TypedDict

from triad_mlflow.evaluation.summary_types import CheckRecord, CommonSummary, ConfigSummary, Record

# The most severe first. "thin" means too few rows to assess, and "absent" no rows.
STATUSES = ("breach", "warn", "not assessed", "pass", "no policy", "thin", "absent")
# The order of the values in `PeriodResult.features`.
FEATURE_COLUMNS = (
    "shift", "shift_I", "shift_D", "shift_M", "psi", "missing_rate", "oov_rate", "importance",
    "mass_I", "mass_D", "mass_M",
)  # fmt: skip

RowSet = Literal["rows", "labelled_rows"]


class PoolSummary(CommonSummary):
    """The metrics of one period, or of several small ones. Not stored."""

    mature: bool


class Coverage(TypedDict):
    """A set of rows, as its size and a signature from which no row can be recovered."""

    count: int
    signature: str | None


class Signal(TypedDict):
    """A finding in one period. Those with the same `key` in consecutive periods are merged."""

    key: str
    section: str
    feature: str | None
    channel: str | None
    text: str
    weight: float  # The severity.


class PeriodResult(TypedDict, total=False):
    """One run's result for one period. Thin and absent periods have only some of the keys."""

    period: str  # A label that sorts as text.
    number: int  # The pandas ordinal.
    name: str  # The form that is used in sentences.
    start: str
    days: list[str] | None  # The first and the last date in the data.
    run_id: str | None
    rows: int
    status: str
    metrics: Record
    checks: list[CheckRecord]
    coverage: dict[RowSet, Coverage]
    settings: Record
    pool: list[str]  # The periods whose rows were combined to compute the metrics.
    mature: bool
    awaits_outcomes: bool
    ranges: dict[str, list[float | None]]  # The metrics' 95% confidence intervals.
    signals: list[Signal]
    features: dict[str, list[float | None]]
    reasons: dict[str, list[float]]  # By factor: `cited_rate` and `first_rate`.
    groups: list[Record]
    data_digest: str
    other_view: Record  # Another run's result for this period, which is not displayed.


class MonitorStatus(TypedDict):
    """A version's monitoring status."""

    status: str
    period: str  # The latest period with enough rows.
    last_day: str
    assessed_period: str | None  # The latest period whose performance was assessed.
    since: str | None  # The first period of the current breach.
    breach_period: str | None  # Its latest period.


class MonitorFinding(TypedDict):
    """A signal over the periods in which it occurs."""

    text: str
    period: str
    last_period: str
    ongoing: bool
    feature: str | None
    channel: str | None
    section: str


class MonitorSummary(ConfigSummary):
    """The content of monitor.json."""

    verdict: str  # Of the latest run's periods, whereas `status` is of the whole history.
    status: MonitorStatus
    findings: list[MonitorFinding]
    evaluated_at: str
    unit: str
    mature: float
    outcome_months: float
    thin_rows: int
    label: Any  # A classifier's adverse class.
    training: Record
    feature_figures: list[str]
    runs: list[Record]
    periods: list[PeriodResult]
    set_aside: list[PeriodResult]  # The latest run's results that `periods` does not include.
    lost_runs: list[str]  # Earlier runs whose artifacts are missing.


def get_outcome_metric_names(is_classifier: bool) -> tuple[str, str, str]:
    """Return the names of the mean prediction (all rows, labelled rows) and the mean outcome."""
    suffix = "bad_rate" if is_classifier else "mean"
    return f"expected_{suffix}", f"predicted_{suffix}", f"observed_{suffix}"
