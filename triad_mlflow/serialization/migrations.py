"""Converts earlier formats to the current one in memory. The saved files never change."""

from dataclasses import replace
from typing import Any

from triad_mlflow.explain.reason_statistics import ensure_reason_statistics
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.serialization.manifest import Tables

Json = dict[str, Any]


def migrate_format(manifest: Json, tables: Tables) -> tuple[Json, Tables]:
    """Apply every migration from the manifest's format onwards."""
    for migrate in _MIGRATIONS[manifest["format_version"] - 1 :]:
        manifest, tables = migrate(manifest, tables)
    return manifest, tables


def flag_unverified_wording(state: ExplainerState) -> ExplainerState:
    """Keep the wording of a format 1 model, but flag what the current rules would not allow."""
    if state.profile.reason_statistics is not None or not state.policy or not state.codebook:
        return state
    statistics = ensure_reason_statistics(state).profile.reason_statistics or {}
    profile = replace(state.profile, review_statistics=statistics[state.policy.orientation])
    return replace(state, profile=profile)


def _migrate_from_1(old: Json, tables: Tables) -> tuple[Json, Tables]:
    """Add the fields of format 2, with the constants under which format 1 computed its weights."""
    manifest = dict(old)
    details = dict(old["model"])
    manifest |= {
        "format_version": 2,
        "target": {"guessed": False} | old["target"],
        "constants": {
            "prior_degrees": 4.0,
            **dict.fromkeys(["own_signal", "replica_share", "firmness", "locality"], 0.0),
            "windows_per_range": 80.0,
            "enough_rows": 10.0,
            "rows_per_enough": 250.0,
            "decay_per_range": 4.0,
            "combination_support": 1.0,
            "flip_variance": 2.0,
            "flip_prior_degrees": 4.0,
            "least_shortfall": 0.05,
        },
        "training": old["training"]
        | dict.fromkeys(["reference", "reference_rows", "score_variance", "cutoff_variance"])
        | {"pairs_searched": False, "cited_drawn": False, "outputs": None},
        "reason_policy": old["reason_policy"] and old["reason_policy"] | {"points": None},
        "recipe": details.pop("recipe"),
        "model": details,
        "inputs": [{"unit": "", "single": False} | column for column in manifest.pop("features")],
        "derived": [],
    }
    profile = [
        dict.fromkeys(["near_cutoff", "mass", "effects", "restored"]) | row
        for row in tables["profile"]
    ]
    terms = [dict.fromkeys(["r", "at", "slope", "within"]) | row for row in tables["terms"]]
    support = [
        dict.fromkeys(["shared", "decile_cuts", "decile_rows"]) | row for row in tables["support"]
    ]
    changed = {
        "profile": profile,
        "terms": terms,
        "support": support,
        "combinations": [],
        "citations": [],
    }
    return manifest, {"overlap": []} | tables | changed


def _migrate_from_2(old: Json, tables: Tables) -> tuple[Json, Tables]:
    """Drop the rank-based sides, but keep the citations against which the wording was approved."""
    support = [{key: row[key] for key in row if key != "high_from"} for row in tables["support"]]
    return old | {"format_version": 3}, tables | {"support": support}


_MIGRATIONS = [_migrate_from_1, _migrate_from_2]
