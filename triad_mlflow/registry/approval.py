"""Reviewers' decisions: approving and rejecting a model, and withdrawing a rejection."""

import tempfile
from dataclasses import replace

import mlflow
from mlflow import MlflowClient

from triad_mlflow.data.text import normalize_text
from triad_mlflow.registry.audit_log import AuditLog
from triad_mlflow.registry.entries import Entry, Kind, resolve_actor, validate_text
from triad_mlflow.registry.versions import resolve_version
from triad_mlflow.reporting.paths import ARTIFACT_DIRECTORY, POLICY_PATH

_VERDICTS = {"approval": "approved", "rejection": "rejected", "withdrawal": "withdrawn"}


class NotAllowedError(ValueError):
    """The audit log does not allow an approval, rejection, withdrawal or promotion.

    Attributes:
        obstacles: The reasons, as text.
    """

    def __init__(self, message: str, obstacles: list[str]) -> None:
        super().__init__(message, obstacles)
        self.obstacles = obstacles

    def __str__(self) -> str:
        return f"{self.args[0]}: {'; '.join(self.obstacles)}."


def approve(model_uri: str, note: str, *, by: str | None = None, run: str | None = None) -> str:
    """Approve a version's passing gate run. This also withdraws the approver's own rejection.

    Args:
        model_uri: A registered version, such as `models:/credit/3`.
        note: The reason, for the audit log.
        by: The approver; by default the tracking server's user, or else the system's.
        run: The id of the gate run that was reviewed. If a later run has replaced it, nothing is
            approved.

    Returns:
        The id of the approval's run.

    Raises:
        NotAllowedError: There is no pass, a breach is unresolved, or `by` ran the gate.
    """
    review = _Review("approval", model_uri, note, by)
    status = review.status
    if status.breaches or status.passing_gate is None:
        raise review.build_error(status.obstacles[0])
    if status.has_run_gate(review.actor):
        raise review.build_error(f"{review.actor} ran its gate, so someone else must approve it")
    return review.record_decision(review.require_gate(run), review.find_actor_rejections())


def reject(model_uri: str, note: str, *, by: str | None = None, run: str | None = None) -> str:
    """Block the promotion of every version with this model's digest. No alias is moved.

    Args:
        model_uri: A registered version, such as `models:/credit/3`.
        note: The reason, for the audit log.
        by: The reviewer; by default the tracking server's user, or else the system's.
        run: The id of the gate run that was reviewed.

    Returns:
        The id of the rejection's run. The rejection applies until a reviewer withdraws it.

    Raises:
        NotAllowedError: The version has no gate run, or `run` is not its current one.
    """
    review = _Review("rejection", model_uri, note, by)
    return review.record_decision(review.require_gate(run), review.find_actor_rejections())


def withdraw(model_uri: str, note: str, *, by: str | None = None, run: str | None = None) -> str:
    """Withdraw a rejection of a version's model, without approving it.

    Args:
        model_uri: A registered version that contains the rejected model.
        note: The reason, for the audit log.
        by: The reviewer; by default the tracking server's user, or else the system's.
        run: The id of the rejection's run; by default the rejection that `by` made.

    Returns:
        The id of the withdrawal's run.

    Raises:
        NotAllowedError: There is no such open rejection, or it is someone else's and `by` ran
            the gate.
    """
    review = _Review("withdrawal", model_uri, note, by)
    status = review.status
    rejections = review.find_actor_rejections()
    if run is None and not rejections:
        raise review.build_error(
            f"{review.actor} has no open rejection of it; to withdraw another reviewer's, pass "
            "its run id (--run)"
        )
    if run is not None:
        rejections = [entry for entry in status.rejections if entry.entry_id == run]
        if not rejections:
            raise review.build_error(
                f"run {run} is not an open rejection of it; pass the run id that `history` lists "
                "for the rejection"
            )
        if normalize_text(rejections[0].actor) != normalize_text(
            review.actor
        ) and status.has_run_gate(review.actor):
            raise review.build_error(
                f"{review.actor} ran its gate, so someone else must withdraw it"
            )
    return review.record_decision(status.current_gate or rejections[0], rejections)


class _Review:
    """One reviewer's pending decision on a version."""

    def __init__(self, kind: Kind, model_uri: str, note: str, by: str | None) -> None:
        self._kind = kind
        self._note = validate_text("note", note)
        self.actor = resolve_actor(by)
        self._audit_log = AuditLog(resolve_version(model_uri))
        self.status = self._audit_log.read()

    def build_error(self, obstacle: str) -> NotAllowedError:
        """Return the error for a decision that `obstacle` prevents."""
        subject = self._audit_log.version.uri
        if self._kind == "withdrawal":
            subject = f"The rejection of {subject}"
        return NotAllowedError(f"{subject} cannot be {_VERDICTS[self._kind]}", [obstacle])

    def require_gate(self, expected_run_id: str | None) -> Entry:
        """Return the version's current gate, which must be `expected_run_id` if that is set."""
        gate = self.status.current_gate
        if gate is None:
            raise self.build_error("it has not been evaluated")
        if expected_run_id not in (None, gate.entry_id):
            raise self.build_error(f"its gate run is now {gate.entry_id}, not {expected_run_id}")
        return gate

    def find_actor_rejections(self) -> list[Entry]:
        """Return this reviewer's open rejections."""
        return [
            entry
            for entry in self.status.rejections
            if normalize_text(entry.actor) == normalize_text(self.actor)
        ]

    def record_decision(self, gate: Entry, closed_rejections: list[Entry]) -> str:
        """Add the decision to the audit log, and return its run id."""
        entry = replace(
            build_decision(self._kind, _VERDICTS[self._kind], self.actor, gate, self.status.digest),
            note=self._note,
            resolved_ids=[rejection.entry_id for rejection in closed_rejections],
        )
        with self._audit_log.add_entry(entry, near=gate) as added:
            copy_policy(gate, added.run_id)
        self._audit_log.refresh_pages()
        return added.run_id


def build_decision(kind: Kind, verdict: str, actor: str, gate: Entry, model_digest: str) -> Entry:
    """Return the entry for a review or a promotion that is based on `gate`."""
    return Entry(
        kind=kind,
        verdict=verdict,
        actor=actor,
        model_digest=model_digest,
        gate_run_id=gate.entry_id,
        policy_name=gate.policy_name,
        policy_digest=gate.policy_digest,
        data_name=gate.data_name,
        data_digest=gate.data_digest,
    )


def copy_policy(gate: Entry, run_id: str) -> None:
    """Copy the policy file of `gate`, if it has one, to the run `run_id`."""
    if gate.policy_name and gate.is_finished:
        with tempfile.TemporaryDirectory() as directory:
            path = mlflow.artifacts.download_artifacts(
                run_id=gate.entry_id, artifact_path=POLICY_PATH, dst_path=directory
            )
            MlflowClient().log_artifact(run_id, path, ARTIFACT_DIRECTORY)
