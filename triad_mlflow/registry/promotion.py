"""Moving an alias, consistently with the audit log.

MLflow has no transaction over a run and an alias. So a promotion opens its run, moves the alias,
reads the audit log again, and only then finishes the run. On failure it rolls back its own move.
"""

import re
import time
from contextlib import suppress
from dataclasses import replace

from mlflow import MlflowException

from triad_mlflow.registry.approval import NotAllowedError, build_decision, copy_policy
from triad_mlflow.registry.audit_log import AuditLog
from triad_mlflow.registry.entries import Entry, resolve_actor
from triad_mlflow.registry.version_status import VersionStatus
from triad_mlflow.registry.versions import resolve_version, verify_model_files

_ALIAS_PATTERN = re.compile(r"(?!(?:latest|v\d+)$)[\w-]{1,255}", re.IGNORECASE)
_MAX_CAUSE_LENGTH = 1000
_MAX_ROLLBACK_ATTEMPTS = 3


def promote(model_uri: str, alias: str, *, by: str | None = None) -> str:
    """Move an alias to a version, if the audit log allows that now.

    Args:
        model_uri: A registered version, such as `models:/credit/3`.
        alias: The alias to move.
        by: Who promotes; by default the tracking server's user, or else the system's.

    Returns:
        The id of the promotion's run.

    Raises:
        NotAllowedError: The version lacks a pass or approvals, a breach or a rejection is open,
            its baseline alias has moved, or a concurrent promotion to `alias` took precedence.
    """
    validate_alias(alias)
    version = resolve_version(model_uri)
    audit_log = AuditLog(version, verify_model_files(version.uri), alias)
    audit_log.read()
    return Promotion(audit_log).run(resolve_actor(by))


def validate_alias(alias: object) -> None:
    """Raise ValueError for an alias name that MLflow would reject."""
    if not isinstance(alias, str) or not _ALIAS_PATTERN.fullmatch(alias):
        raise ValueError(
            f"Invalid alias {alias!r}. Use 1 to 255 letters, digits, underscores and hyphens; "
            "'latest' and names like 'v1' are reserved."
        )


class Promotion:
    """One attempt to move the alias of `audit_log`. Create it directly after `audit_log.read()`."""

    def __init__(self, audit_log: AuditLog) -> None:
        assert audit_log.alias is not None
        self._audit_log = audit_log
        self._version = audit_log.version
        self._alias = audit_log.alias
        self._initial_status = audit_log.status
        self._initial_promotions = self._get_promotions()
        self._initial_target = self._fetch_target()

    def run(self, actor: str) -> str:
        """Move the alias, and return the id of the promotion's run."""
        gate = self._require_allowed(self._initial_status)
        entry = self._build_entry(gate, actor)
        if self._initial_target not in ("", self._version.number):
            self._audit_log.include_version(replace(self._version, number=self._initial_target))
        has_moved = False
        try:
            with self._audit_log.add_entry(entry, near=gate) as added:
                copy_policy(gate, added.run_id)
                self._audit_log.validate_version()
                if self._has_concurrent_change():
                    self._require_still_allowed(added)
                has_moved = True  # Also if the call fails, since the server may have applied it.
                self._set_target(self._version.number)
                self._require_still_allowed(added)
        except BaseException as error:
            if has_moved:
                self._roll_back_alias(error)
            self._record_failure(entry, gate, error)
            raise
        # An earlier promotion that lost to this one may have moved the alias since.
        if self._fetch_target() != self._version.number:
            self._audit_log.read()
            if not self._find_competing_promotions(added):
                self._set_target(self._version.number)
        self._audit_log.refresh_descriptions()
        return added.run_id

    def _build_entry(self, gate: Entry, actor: str) -> Entry:
        note = f"{self._alias}, which had no version"
        if self._initial_target:
            note = f"{self._alias}, replacing version {self._initial_target}"
        # Promotions are ordered by time, so a slow clock must not put this one first.
        min_timestamps = (other.timestamp + 1 for other in self._initial_promotions)
        return replace(
            build_decision("promotion", "allowed", actor, gate, self._initial_status.digest),
            note=note,
            alias=self._alias,
            replaced_version=self._initial_target,
            timestamp=max([time.time_ns() // 1_000_000, *min_timestamps]),
        )

    def _has_concurrent_change(self) -> bool:
        """Return whether there is a sign of another command, without reading the audit log."""
        return (
            self._audit_log.status.digest_entries != self._initial_status.digest_entries
            or self._audit_log.has_changed()
            or self._fetch_target() != self._initial_target
        )

    def _require_allowed(self, status: VersionStatus) -> Entry:
        """Return the passing gate, or raise NotAllowedError if there are obstacles."""
        if status.obstacles or status.passing_gate is None:
            raise self._build_error(status.obstacles)
        return status.passing_gate

    def _require_still_allowed(self, entry: Entry) -> None:
        self._audit_log.validate_version()
        self._require_allowed(self._audit_log.read())
        if competing := self._find_competing_promotions(entry):
            number = competing[-1].version_number
            raise self._build_error([f"version {number} was promoted to it concurrently"])

    def _build_error(self, obstacles: list[str]) -> NotAllowedError:
        message = f"{self._version.uri} cannot be promoted to {self._alias!r}"
        return NotAllowedError(message, obstacles)

    def _find_competing_promotions(self, entry: Entry) -> list[Entry]:
        """Return the promotions that finished during this one, or began later and still run."""
        return [
            other
            for other in self._get_concurrent_promotions()
            if other.run_id != entry.run_id
            if other.is_finished
            or (other.run_status == "RUNNING" and _get_order(other) > _get_order(entry))
        ]

    def _roll_back_alias(self, cause: BaseException) -> None:
        """Undo this promotion's move, and no other. The log can grow meanwhile, hence the loop."""
        last_target = self._version.number
        try:
            for _ in range(_MAX_ROLLBACK_ATTEMPTS):
                self._audit_log.read()
                expected_target = self._find_expected_target()
                if expected_target == last_target or self._fetch_target() != last_target:
                    return
                self._set_target(expected_target)
                last_target = expected_target
        except MlflowException as error:
            raise MlflowException(
                f"{cause} The alias {self._alias!r} may still point to {self._version.uri}, "
                f"because the rollback failed: {error}"
            ) from cause

    def _find_expected_target(self) -> str:
        """Return the version number that the alias would have without this promotion, or ""."""
        concurrent = self._get_concurrent_promotions()
        if finished := [other for other in concurrent if other.is_finished]:
            return finished[-1].version_number
        # The initial target may itself have been a move that was rolled back since.
        target = self._initial_target
        initial_ids = {other.run_id for other in self._initial_promotions}
        for other in reversed(concurrent):
            was_rolled_back = other.run_id in initial_ids and other.run_status == "FAILED"
            if was_rolled_back and other.version_number == target:
                target = other.replaced_version
        return target

    def _record_failure(self, entry: Entry, gate: Entry, error: BaseException) -> None:
        cause = "; ".join(getattr(error, "obstacles", [type(error).__name__]))[:_MAX_CAUSE_LENGTH]
        failure = replace(entry, verdict="not moved", note=f"{self._alias}: {cause}", timestamp=0)
        with suppress(MlflowException, OSError, ValueError):
            self._audit_log.read()
            with self._audit_log.add_entry(failure, near=gate) as added:
                copy_policy(gate, added.run_id)
            self._audit_log.refresh_pages()

    def _get_promotions(self) -> list[Entry]:
        """Return the alias's entries with the verdict "allowed" as last read, oldest first."""
        attempts = [entry for entry in self._audit_log.promotions if entry.verdict == "allowed"]
        return sorted(attempts, key=_get_order)

    def _get_concurrent_promotions(self) -> list[Entry]:
        """Return the attempts that had not ended when this one started."""
        ended_ids = {
            entry.run_id for entry in self._initial_promotions if entry.run_status != "RUNNING"
        }
        return [entry for entry in self._get_promotions() if entry.run_id not in ended_ids]

    def _fetch_target(self) -> str:
        """Return the version number that the alias points to, or "" if it does not exist."""
        return self._version.fetch_aliases().get(self._alias, "")

    def _set_target(self, number: str) -> None:
        version = self._version
        if number:
            version.client.set_registered_model_alias(version.name, self._alias, number)
        else:
            version.client.delete_registered_model_alias(version.name, self._alias)


def _get_order(entry: Entry) -> tuple[int, str]:
    return entry.timestamp, entry.run_id
