"""Split a model's contributions into Information, Density and Missingness."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triad_mlflow import metrics, synthetic
    from triad_mlflow.data.reading import FileFormat
    from triad_mlflow.explain.explainer import TriadExplainer
    from triad_mlflow.explain.explanation import TriadExplanation
    from triad_mlflow.models.fitting import fit_lgbm, fit_lgbm_gam, is_additive
    from triad_mlflow.models.replicas import BaggedFit, fit_bagged
    from triad_mlflow.reasons.policy import Points, ReasonPolicy
    from triad_mlflow.reasons.table import ReasonCode
    from triad_mlflow.registry.approval import NotAllowedError, approve, reject, withdraw
    from triad_mlflow.registry.audit_log import history
    from triad_mlflow.registry.promotion import promote
    from triad_mlflow.tracking.batch import decision_records, spark_udf
    from triad_mlflow.tracking.flavor import load_model, log_model, save_model
    from triad_mlflow.tracking.gate import GateResult, evaluate
    from triad_mlflow.tracking.monitoring import MonitorResult, monitor

__version__ = "0.2.0"

__all__ = [
    "BaggedFit",
    "FileFormat",
    "GateResult",
    "MonitorResult",
    "NotAllowedError",
    "Points",
    "ReasonCode",
    "ReasonPolicy",
    "TriadExplainer",
    "TriadExplanation",
    "approve",
    "decision_records",
    "evaluate",
    "fit_bagged",
    "fit_lgbm",
    "fit_lgbm_gam",
    "history",
    "is_additive",
    "load_model",
    "log_model",
    "metrics",
    "monitor",
    "promote",
    "reject",
    "save_model",
    "spark_udf",
    "synthetic",
    "withdraw",
]

# Names load on first use, because MLflow imports this package in every evaluation of any model.
_NAMES_BY_MODULE = {
    "explain.explainer": ["TriadExplainer"],
    "explain.explanation": ["TriadExplanation"],
    "data.reading": ["FileFormat"],
    "models.replicas": ["BaggedFit", "fit_bagged"],
    "models.fitting": ["fit_lgbm", "fit_lgbm_gam", "is_additive"],
    "reasons.policy": ["Points", "ReasonPolicy"],
    "reasons.table": ["ReasonCode"],
    "registry.approval": ["NotAllowedError", "approve", "reject", "withdraw"],
    "registry.promotion": ["promote"],
    "registry.audit_log": ["history"],
    "tracking.flavor": ["load_model", "log_model", "save_model"],
    "tracking.gate": ["GateResult", "evaluate"],
    "tracking.batch": ["decision_records", "spark_udf"],
    "tracking.monitoring": ["MonitorResult", "monitor"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    return import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return __all__
