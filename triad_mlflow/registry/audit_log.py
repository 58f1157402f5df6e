"""Reading and appending to the audit log, and keeping version pages consistent with it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

import mlflow
import pandas as pd
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from triad_mlflow import mlflow_compat
from triad_mlflow.evaluation.policy import compute_policy_digest
from triad_mlflow.registry import entries, version_page, versions
from triad_mlflow.registry.entries import Entry, format_entry_filter, search_entries
from triad_mlflow.registry.version_status import VersionStatus
from triad_mlflow.registry.versions import ModelIdentity, Version, raise_if_server_error
from triad_mlflow.reporting.paths import MONITOR_REPORT_PATH, REPORT_PATH, SUMMARY_PATH

_MAX_REFRESH_ATTEMPTS = 3
_RECOVERED_NOTE = "recovered from the version's tags"
_REPORT_PATHS = {"gate": REPORT_PATH, "monitor": MONITOR_REPORT_PATH}
# The attribute of `Entry` for each column of `history`.
_HISTORY_COLUMNS = {
    "time": "timestamp",
    "kind": "kind",
    "version": "version_number",
    "verdict": "effective_verdict",
    "policy": "policy_name",
    "policy_digest": "policy_digest",
    "data_digest": "data_digest",
    "actor": "actor",
    "note": "note",
    "run_id": "entry_id",
}


class AuditLog:
    """The audit log of one version, and of other versions whose pages a command also changes.

    One `read` covers all of them. Between reads, a concurrent command is detected by its changes
    to the version's tags.

    Args:
        version: The version that entries are added to.
        digest: The digest that the version's model must have, if any.
        alias: An alias whose promotions are read too, into `promotions`.
    """

    def __init__(
        self, version: Version, digest: str | None = None, alias: str | None = None
    ) -> None:
        if not version.supports_tags:
            raise ValueError(
                "This registry has no version tags or aliases, so it cannot show a verdict or "
                "promote. Evaluate with --trial, or use MLflow's own registry."
            )
        self.version = version
        self.alias = alias
        self.promotions: list[Entry] = []
        self._view = _VersionView(version, version.fetch_model_identity())
        actual_digest = self._view.model.digest
        if not actual_digest:
            raise ValueError(f"{version.uri} is not a triad model. Run `triad-mlflow wrap` first.")
        if digest not in (None, actual_digest):
            raise ValueError(
                f"Model digest mismatch for {version.uri}: expected {digest}, got {actual_digest}. "
                "Name a version that contains the evaluated model."
            )
        self._related_views: list[_VersionView] = []
        self._seen_version_ids = {self._view.version_id}
        self._updates_copies = False
        self._unindexed_experiment_ids: set[str] = set()

    @property
    def status(self) -> VersionStatus:
        """The version's status at the last `read`."""
        return self._view.status

    def read(self) -> VersionStatus:
        """Search the audit log, and return the version's current status."""
        if self._updates_copies:
            self._include_copies()
        views = [self._view, *self._related_views]
        # Earlier releases wrote entries to any experiment, without indexing it.
        uses_index = all(view.model.is_indexed for view in views)
        uses_index &= not self._unindexed_experiment_ids
        self._load_entries(views, uses_index)
        if uses_index and any(view.unlisted_entries for view in views):
            self._unindexed_experiment_ids = {
                entry.experiment_id for view in views for entry in view.unlisted_entries
            }
            self._load_entries(views, uses_index=False)
        return self.status

    def include_version(self, version: Version) -> None:
        """Maintain the page of `version` too, unless it is deleted or has another flavor."""
        model = version.find_model_identity()
        if model.digest:
            with _ignore_client_errors():
                view = _VersionView(version, model)
                if view.version_id not in {other.version_id for other in self._related_views}:
                    self._related_views.append(view)

    def has_changed(self) -> bool:
        """Return whether another command has changed the version's tags since the last read."""
        return self._view.fetch_tags() != self._view.tags

    def validate_version(self) -> None:
        """Raise ValueError if, after a rename, the URI refers to another version."""
        self._view.validate_version()

    @contextmanager
    def add_entry(self, entry: Entry, near: Entry | None = None) -> Iterator[Entry]:
        """Append `entry` after those of the last `read`, and yield it while its run is open.

        The run is created in the experiment of `near`, or else in the current experiment.
        """
        self.validate_version()
        if self.has_changed():
            self.read()
        experiment_id = _select_experiment(near)
        self._view.store_recovered_entries(experiment_id)
        self._repair_index()
        entry = replace(entry, sequence=self.status.next_sequence)
        entry = self._view.create_entry_run(entry, experiment_id)
        self._updates_copies |= entry.is_blocking or bool(entry.resolved_ids)
        client = MlflowClient()
        try:
            if entry.is_blocking:
                # The page must not show a pass while the evidence is being logged.
                self.version.set_tag("verdict", entry.verdict)
            model_id = versions.find_logged_model_id(self._view.model.model_id)
            entries.log_run_inputs(entry.run_id, entry, model_id)
            yield entry
            client.set_terminated(entry.run_id)
        except BaseException:
            with suppress(MlflowException):
                client.set_terminated(entry.run_id, "FAILED")
            raise
        others = [other for other in self.status.digest_entries if other.run_id != entry.run_id]
        self._view.status = replace(self.status, digest_entries=_sort_entries([*others, entry]))

    def write_pages(self) -> None:
        """Write the tags and descriptions from the last read. A later read must confirm them."""
        self._view.write_page()
        for view in self._related_views:
            with _ignore_client_errors():
                view.write_page()

    def confirm_pages(self) -> VersionStatus:
        """Read the log, and rewrite the pages while it differs from the previous read."""
        for _ in range(_MAX_REFRESH_ATTEMPTS):
            written = self._list_entries()
            self.read()
            if self._list_entries() == written:
                break
            self.write_pages()
        return self.status

    def refresh_pages(self) -> VersionStatus:
        """Make the pages show the log, even if it grows meanwhile, and return the status."""
        self.read()
        self.write_pages()
        return self.confirm_pages()

    def refresh_descriptions(self) -> None:
        """Like `refresh_pages`, after an entry that changes no tag. It reads only after a race."""
        views = [self._view, *self._related_views]
        for view in views:
            with _ignore_client_errors():
                view.write_description(view.version.fetch_entity())
        with _ignore_client_errors():
            if all(view.fetch_tags() == view.build_tags() for view in views):
                return
        self.refresh_pages()

    def _load_entries(self, views: list["_VersionView"], uses_index: bool) -> None:
        filters = {format_entry_filter(version_id=view.version_id) for view in views}
        filters |= {format_entry_filter(model_digest=view.model.digest) for view in views}
        model_prefix = f"{self._view.model_key}-"
        if self.alias:
            filters.add(format_entry_filter(version_id=f"{model_prefix}%", alias=self.alias))
        index_keys = {key for view in views for key in view.index_keys}
        listed = search_entries(sorted(filters), index_keys if uses_index else None)
        self.promotions = [
            entry
            for entry in listed
            if entry.alias == self.alias and entry.version_id.startswith(model_prefix)
        ]
        self._view.load_status(listed)
        for view in self._related_views:
            with _ignore_client_errors():
                view.load_status(listed)

    def _include_copies(self) -> None:
        """Include the other versions that have entries for this digest."""
        latest_entries = {entry.version_id: entry for entry in self.status.digest_entries}
        for version_id, entry in latest_entries.items():
            if version_id not in self._seen_version_ids:
                self._seen_version_ids.add(version_id)
                name = versions.parse_model_uri(entry.model_uri)[0].rpartition("/")[0]
                original = replace(self.version, name=name, number=entry.version_number)
                if copy := versions.find_renamed_version(original, version_id.partition("-")[0]):
                    self.include_version(copy)

    def _repair_index(self) -> None:
        """Index the experiments that the index missed, before the tags that revealed it change."""
        if self._unindexed_experiment_ids:
            for experiment_id in {entry.experiment_id for entry in self.status.digest_entries}:
                if experiment_id:
                    with _ignore_client_errors():  # It may be deleted or read-only.
                        entries.add_to_index(experiment_id, self._view.index_keys)

    def _list_entries(self) -> list[list[Entry]]:
        return [list(view.status.digest_entries) for view in (self._view, *self._related_views)]


class _VersionView:
    """One version's status and tags at the last read, and the writes to its page."""

    def __init__(self, version: Version, model: ModelIdentity) -> None:
        self.version = version
        self.model = model
        self.version_id = version.fetch_version_id()
        self.model_key = self.version_id.partition("-")[0]
        self.index_keys = (model.digest, self.model_key)
        self.status = VersionStatus((), self.version_id, model.digest)
        self.tags: dict[str, str] = {}
        self.unlisted_entries: list[Entry] = []  # Named by a tag, and missed by the search.

    def validate_version(self) -> None:
        """Raise ValueError if, after a rename, the URI refers to another version."""
        if self.version.fetch_version_id() != self.version_id:
            raise ValueError(
                f"{self.version.uri} refers to another version than when this command started, "
                "because the registered model was renamed or replaced. Run the command again."
            )

    def fetch_tags(self) -> dict[str, str]:
        """Return this package's current tags on the version."""
        return _get_tags(self.version, self.version.fetch_entity())

    def build_tags(self) -> dict[str, str]:
        """Return the tags that show `status`."""
        return version_page.build_version_tags(self.status, self.version.uri)

    def load_status(self, search_result: Iterable[Entry]) -> None:
        """Compute `status` from a search result and from the entries that the tags refer to."""
        listed = [
            entry
            for entry in search_result
            if entry.version_id == self.version_id or entry.model_digest == self.model.digest
        ]
        entity = self.version.fetch_entity()
        self.tags = _get_tags(self.version, entity)
        recovered = self._recover_entries(listed, entity.last_updated_timestamp or 0)
        self.unlisted_entries = [entry for entry in recovered if entry.run_id]
        # Two commands may have stored the same recovered entry.
        unique = {entry.entry_id: entry for entry in (*listed, *recovered)}
        status = VersionStatus(_sort_entries(unique.values()), self.version_id, self.model.digest)
        stale = filter(self._has_alias_moved, status.alias_comparisons)
        stale_ids = frozenset(gate.entry_id for gate in stale)
        self.status = replace(status, stale_comparison_ids=stale_ids)

    def create_entry_run(self, entry: Entry, experiment_id: str) -> Entry:
        """Create a run with all of the entry's tags in one call, and return the stored entry."""
        entry = self._assign_version(entry)
        entries.add_to_index(experiment_id, self.index_keys)
        run = MlflowClient().create_run(
            experiment_id,
            start_time=entry.timestamp or None,
            tags=mlflow_compat.resolve_run_tags(entry.to_tags()),
            run_name=f"{entry.kind} {self.version.name}/{self.version.number}",
        )
        info = run.info
        return replace(
            entry, run_id=info.run_id, experiment_id=experiment_id, timestamp=info.start_time
        )

    def store_recovered_entries(self, experiment_id: str | None = None) -> None:
        """Create a run for each entry that exists only in the tags, before any tag changes."""
        updated = []
        for entry in self.status.digest_entries:
            if entry.run_id:
                updated.append(entry)
            else:
                stored = self.create_entry_run(entry, experiment_id or _select_experiment(entry))
                MlflowClient().set_terminated(stored.run_id)
                updated.append(stored)
        self.status = replace(self.status, digest_entries=updated)

    def write_page(self) -> None:
        """Make the description and this package's tags show `status`."""
        self.validate_version()
        self.store_recovered_entries()
        entity = self.version.fetch_entity()
        self.write_description(entity)
        actual = _get_tags(self.version, entity)
        self.tags = self.build_tags()
        for name in sorted(actual.keys() - self.tags.keys()):
            self.version.clear_tag(name)
        for name, value in self.tags.items():
            if actual.get(name) != value:
                self.version.set_tag(name, value)

    def write_description(self, entity: ModelVersion) -> None:
        """Update the generated block in the description of `entity`, the fetched version."""
        version = self.version
        actual = entity.description or ""
        expected = version_page.render_description(
            actual, self.status, version.uri, version.fetch_aliases(), _format_entry_link
        )
        if expected != actual:
            version.client.update_model_version(version.name, version.number, expected)

    def _has_alias_moved(self, gate: Entry) -> bool:
        """Return whether the baseline alias now points to neither the baseline nor this model."""
        target = versions.find_alias_target(gate.baseline_alias)
        if target is None:
            return True
        is_baseline = target.number == gate.baseline_alias["version"]
        return not is_baseline and target.find_model_identity().digest != self.model.digest

    def _recover_entries(self, listed: list[Entry], timestamp: int) -> list[Entry]:
        """Return entries that the tags refer to and `listed` lacks: from 0.1, hidden or purged."""
        listed_ids = {entry.entry_id for entry in listed}
        has_entries = any(entry.version_id == self.version_id for entry in listed)
        gate_id = self.tags.get("run_id")
        rejection_id = self.tags.get("rejection_run_id")
        recovered = []
        has_verdict = self.tags.get("verdict") in version_page.VERDICT_HEADLINES
        if has_verdict and gate_id not in listed_ids and (gate_id or not has_entries):
            recovered.append(_recover_gate(self.tags, self.model.digest, timestamp))
        if rejection_id and rejection_id not in listed_ids:
            recovered.append(_recover_rejection(rejection_id, self.model.digest, timestamp))
        sequence = VersionStatus(listed).next_sequence
        return [
            entry if entry.run_id else replace(self._assign_version(entry), sequence=sequence)
            for entry in recovered
            if entry.version_id in ("", self.version_id) or entry.model_digest == self.model.digest
        ]

    def _assign_version(self, entry: Entry) -> Entry:
        return replace(
            entry,
            version_id=self.version_id,
            model_uri=self.version.uri,
            version_number=self.version.number,
        )


def history(model_uri: str, *, rebuild: bool = False) -> pd.DataFrame:
    """Return the audit log, oldest first. It includes versions that have been deleted.

    Args:
        model_uri: One version, or `models:/NAME` for all versions.
        rebuild: Also rewrite each version's tags and description from the audit log.

    Returns:
        A row per entry, with the columns `time` (UTC), `kind`, `version`, `verdict`, `policy`,
        `policy_digest`, `data_digest`, `actor`, `note` and `run_id`.

    Raises:
        ValueError: `model_uri` is not a `models:/` URI, or the version never existed.
    """
    selected = versions.resolve_model_uri(model_uri)[1]
    name, profile = versions.parse_model_uri(model_uri)
    if selected:
        name = selected.name
    model_key = versions.fetch_model_key(versions.create_client(model_uri), name)
    # All experiments are searched, since a deleted version cannot tell whether it was indexed.
    listed = search_entries([format_entry_filter(version_id=f"{model_key}-%")], index_keys=None)
    entries_by_id = {
        entry.entry_id: entry
        for entry in listed
        if selected is None or entry.version_number == selected.number
    }
    existing = [item for item in versions.list_versions(name, profile) if selected in (None, item)]
    if selected and not existing and not entries_by_id:
        raise ValueError(f"The registered model {name!r} has no version {selected.number}.")
    for version in existing:
        tags = _get_tags(version, version.fetch_entity())
        needs_recovery = "verdict" in tags and tags.get("run_id") not in entries_by_id
        if (rebuild or needs_recovery) and version.find_model_identity().digest:
            audit_log = AuditLog(version)
            status = audit_log.refresh_pages() if rebuild else audit_log.read()
            entries_by_id |= {entry.entry_id: entry for entry in status.entries}
    rows = [
        [getattr(entry, attribute) for attribute in _HISTORY_COLUMNS.values()]
        for entry in _sort_chronologically(entries_by_id.values())
    ]
    frame = pd.DataFrame(rows, columns=list(_HISTORY_COLUMNS))
    return frame.assign(time=pd.to_datetime(frame["time"], unit="ms", utc=True))


def _sort_entries(unsorted: Iterable[Entry]) -> list[Entry]:
    return sorted(unsorted, key=lambda entry: (entry.sequence, entry.timestamp))


def _sort_chronologically(unsorted: Iterable[Entry]) -> list[Entry]:
    """Sort by time, except that a wrong clock must not reorder one version's entries."""
    latest_times: dict[str, int] = {}
    times = {}
    in_sequence = _sort_entries(unsorted)
    for entry in in_sequence:
        latest_times[entry.version_id] = max(latest_times.get(entry.version_id, 0), entry.timestamp)
        times[entry.entry_id] = latest_times[entry.version_id]
    return sorted(in_sequence, key=lambda entry: times[entry.entry_id])


def _get_tags(version: Version, entity: ModelVersion) -> dict[str, str]:
    """Return this package's tags on `entity`, by name. An empty tag counts as missing."""
    values = {name: entity.tags.get(version.get_tag_key(name)) for name in version_page.TAG_NAMES}
    return {name: value for name, value in values.items() if value}


def _recover_gate(tags: Mapping[str, str], digest: str, timestamp: int) -> Entry:
    """Return the gate that `tags` show. A pass counts only if its run's summary has `digest`."""
    run = _find_run(tags["run_id"]) if "run_id" in tags else None
    if run and entries.is_entry(run):
        return Entry.from_run(run)
    entry = Entry(
        kind="gate",
        verdict="passed" if tags["verdict"] == "rejected" else tags["verdict"],
        actor=run.info.user_id if run else "unknown",
        page_values={key: tags[key] for key in (*entries.HEADLINE_METRICS, "mode") if key in tags},
        timestamp=run.info.start_time if run else timestamp,
    )
    if run:
        with suppress(MlflowException, OSError, ValueError, KeyError):
            path = f"runs:/{run.info.run_id}/{SUMMARY_PATH}"
            summary = json.loads(mlflow.artifacts.load_text(path))
            # A run that evaluated several models has only the last one's summary.
            if summary["verdict"] == entry.verdict and summary["model"]["digest"] == digest:
                used_training_data = summary["data"]["is_training_data"] and summary["outcomes"]
                entry = replace(
                    Entry.from_gate_summary(summary, entry.actor),
                    model_digest="" if used_training_data else digest,
                    policy_digest=compute_policy_digest(summary["policy"])
                    if summary["policy"]
                    else "",
                    timestamp=entry.timestamp,
                )
    return replace(entry, note=_RECOVERED_NOTE, recovered_run_id=tags.get("run_id", "tags"))


def _recover_rejection(run_id: str, digest: str, timestamp: int) -> Entry:
    """Return the rejection in a run, or a placeholder if the run cannot be read."""
    if run := _find_run(run_id):
        return Entry.from_run(run)
    return Entry(
        kind="rejection",
        verdict="rejected",
        actor="An unknown reviewer",
        model_digest=digest,
        note=_RECOVERED_NOTE,
        recovered_run_id=run_id,
        timestamp=timestamp,
    )


def _format_entry_link(entry: Entry) -> str:
    experiment_id = entry.experiment_id
    if entry.recovered_run_id:
        run = _find_run(entry.recovered_run_id)
        experiment_id = run.info.experiment_id if run else "0"
    return versions.format_run_link(
        experiment_id, entry.entry_id, _REPORT_PATHS.get(entry.kind, "")
    )


def _select_experiment(near: Entry | None) -> str:
    """Return the id of the experiment of `near` if it is active, or else of the current one."""
    run = _find_run(near.entry_id) if near else None
    if not run or MlflowClient().get_experiment(run.info.experiment_id).lifecycle_stage != "active":
        run = mlflow.active_run()
    return str(run.info.experiment_id if run else mlflow_compat.get_experiment_id())


def _find_run(run_id: str) -> Run | None:
    with _ignore_client_errors():
        return MlflowClient().get_run(run_id)
    return None


@contextmanager
def _ignore_client_errors() -> Iterator[None]:
    """Suppress errors such as not found and permission denied, but no server errors."""
    try:
        yield
    except MlflowException as error:
        raise_if_server_error(error)
