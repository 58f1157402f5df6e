"""The promotion rules: a version's verdict and its obstacles, computed from audit log entries.

Breaches, rejections and required approvals apply to the model's digest, in every version that
contains it. A pass and its approvals apply to one version.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from triad_mlflow.data.text import normalize_text
from triad_mlflow.registry.entries import REVIEW_KINDS, Entry


@dataclass(frozen=True)
class VersionStatus:
    """The state of one model version, according to the audit log."""

    # The entries of this version and of every other one with its digest, oldest first.
    digest_entries: Sequence[Entry] = ()
    version_id: str = ""
    digest: str = ""
    # The ids of the `alias_comparisons` whose alias has moved since.
    stale_comparison_ids: frozenset[str] = frozenset()

    @cached_property
    def entries(self) -> list[Entry]:
        """This version's entries."""
        return [entry for entry in self.digest_entries if entry.version_id == self.version_id]

    @property
    def next_sequence(self) -> int:
        """The sequence number for a new entry."""
        return 1 + max((entry.sequence for entry in self.digest_entries), default=0)

    @cached_property
    def monitor_entries(self) -> list[Entry]:
        """The finished monitoring runs of this version's current model."""
        return list(filter(self._is_about_current_model, self.select_entries("monitor")))

    @cached_property
    def breaches(self) -> list[Entry]:
        """The unresolved breaches."""
        return [
            gate
            for index, gate in enumerate(self._policy_gates)
            if gate.is_breach and gate.entry_id not in self._resolved_gate_ids
            if not (gate.is_inconclusive and _has_later_pass(gate, self._policy_gates[index:]))
        ]

    @cached_property
    def rejections(self) -> list[Entry]:
        """The open rejections. Only a review closes one, although gates of 0.2 list them too."""
        reviews = self.select_entries(*REVIEW_KINDS)
        closed_ids = {entry_id for review in reviews for entry_id in review.resolved_ids}
        return [
            review
            for review in reviews
            if review.kind == "rejection" and review.entry_id not in closed_ids
        ]

    @cached_property
    def alias_comparisons(self) -> list[Entry]:
        """Each policy's latest gate, if it passed against an alias and is not overridden."""
        return [
            gate
            for gate in self._latest_gates
            if gate.verdict == "passed" and gate.baseline_alias
            if gate.entry_id not in self._resolved_gate_ids
        ]

    @property
    def stale_comparisons(self) -> list[Entry]:
        """The `alias_comparisons` whose alias has moved since."""
        stale_ids = self.stale_comparison_ids
        return [gate for gate in self.alias_comparisons if gate.entry_id in stale_ids]

    @cached_property
    def passing_gate(self) -> Entry | None:
        """The pass that approvals apply to: the latest that requires any or is an override."""
        passes = list(filter(self._is_about_current_model, self._passes))
        reviewable = [gate for gate in passes if gate.required_approvals or gate.is_override]
        return (reviewable or passes)[-1] if passes else None

    @property
    def required_approvals(self) -> int:
        """The highest approval count that any policy has required for this digest."""
        return max((gate.required_approvals for gate in self._policy_gates), default=0)

    @cached_property
    def approvers(self) -> list[str]:
        """Those who approved `passing_gate`, have not rejected the model since, and ran no gate."""
        passing_id = self.passing_gate and self.passing_gate.entry_id
        latest_reviews = {
            normalize_text(review.actor): review
            for review in self.select_entries("approval", "rejection")
            if review.kind == "rejection" or review.gate_run_id == passing_id
        }
        return [
            review.actor
            for review in latest_reviews.values()
            if review.kind == "approval" and not self.has_run_gate(review.actor)
        ]

    @property
    def current_gate(self) -> Entry | None:
        """The gate whose verdict is the version's."""
        if self.breaches:
            return self.breaches[-1]
        gates = [gate for gate in self.select_entries("gate") if gate.version_id == self.version_id]
        candidates = [gate for gate in gates if gate.verdict != "no policy"] or gates
        return self.passing_gate or (candidates[-1] if candidates else None)

    @property
    def verdict(self) -> str | None:
        """One of "passed", "breached", "rejected" and "no policy", or None before any gate."""
        if self.rejections and not self.breaches:
            return "rejected"
        return self.current_gate.verdict if self.current_gate else None

    @property
    def obstacles(self) -> list[str]:
        """The reasons why the version cannot be promoted now."""
        obstacles = [
            *map(_describe_breach, self.breaches),
            *map(_describe_rejection, self.rejections),
            *map(_describe_stale_comparison, self.stale_comparisons),
        ]
        verifications = {gate.training_verification for gate in self._policy_gates}
        if "pending" in verifications and "verified" not in verifications:
            obstacles.append(
                "it was packaged without its training labels, and has not been evaluated on "
                "enough labelled rows; evaluate it on more, or rebuild it with X_ref and y_ref"
            )
        if self.passing_gate is None:
            if any(gate.version_id == self.version_id for gate in self._passes):
                obstacles.append(
                    "its passing run cannot be matched to this model's digest, so evaluate it again"
                )
            else:
                obstacles.append("it has not passed a policy")
        elif len(self.approvers) < self.required_approvals:
            strictest = max(self._policy_gates, key=lambda gate: gate.required_approvals)
            obstacles.append(
                f"run {self.passing_gate.entry_id} has {len(self.approvers)} of the "
                f"{self.required_approvals} approvals that {_describe_policy(strictest)} requires"
            )
        return obstacles

    def has_run_gate(self, actor: str) -> bool:
        """Return whether `actor` ran `passing_gate` or any policy's latest gate."""
        gates = filter(None, [self.passing_gate, *self._latest_gates])
        return any(normalize_text(gate.actor) == normalize_text(actor) for gate in gates)

    def find_resolved_ids(self, gate: Entry, sample_sizes: Mapping[str, int]) -> list[str]:
        """Return the ids of the entries that a new pass resolves, or a new breach supersedes.

        `sample_sizes` are the row counts of the pass, or those on which the breach failed.
        """
        if gate.is_override:
            return [entry.entry_id for entry in (*self.breaches, *self.stale_comparisons)]
        return [
            breach.entry_id
            for breach in self.breaches
            if breach.policy_digest == gate.policy_digest
            if breach.conditions.items() <= gate.conditions.items()
            if all(sample_sizes.get(key, -1) >= size for key, size in breach.sample_sizes.items())
        ]

    def select_entries(self, *kinds: str) -> list[Entry]:
        """Return the effective `digest_entries` of these kinds."""
        return [
            entry for entry in self.digest_entries if entry.kind in kinds and entry.is_effective
        ]

    def _is_about_current_model(self, entry: Entry) -> bool:
        return entry.version_id == self.version_id and entry.model_digest == self.digest

    @cached_property
    def _policy_gates(self) -> list[Entry]:
        return [gate for gate in self.select_entries("gate") if gate.verdict != "no policy"]

    @property
    def _passes(self) -> list[Entry]:
        return [gate for gate in self._policy_gates if gate.verdict == "passed"]

    @cached_property
    def _latest_gates(self) -> list[Entry]:
        return list({gate.policy_digest: gate for gate in self._policy_gates}.values())

    @cached_property
    def _resolved_gate_ids(self) -> set[str]:
        return {entry_id for gate in self._policy_gates for entry_id in gate.resolved_ids}


def _has_later_pass(breach: Entry, later_gates: Sequence[Entry]) -> bool:
    return any(
        gate.is_override or gate.policy_digest == breach.policy_digest
        for gate in later_gates
        if gate.verdict == "passed"
    )


def _describe_breach(breach: Entry) -> str:
    requirement = ""
    row_counts = [
        f"{size:,} {key.replace('labelled_', 'labelled ', 1)}"
        for key, size in breach.sample_sizes.items()
        if size
    ]
    if row_counts:
        requirement += f" on at least {' and '.join(row_counts)}"
    if breach.conditions:
        requirement += f" with the same {' and '.join(breach.conditions)}"
    return (
        f"the breach of {_describe_policy(breach)} in run {breach.entry_id} is unresolved until "
        f"that policy passes{requirement} or is overridden"
    )


def _describe_rejection(rejection: Entry) -> str:
    return (
        f"{rejection.actor} rejected it in run {rejection.entry_id}, and a reviewer must withdraw "
        "that rejection"
    )


def _describe_stale_comparison(gate: Entry) -> str:
    alias = gate.baseline_alias
    return (
        f"run {gate.entry_id} compared it with version {alias['version']}, which is no longer "
        f"{alias['model']}{alias['selector']}, so {_describe_policy(gate)} must pass again"
    )


def _describe_policy(gate: Entry) -> str:
    return f"the policy {gate.policy_name!r}" if gate.policy_name else "its policy"
