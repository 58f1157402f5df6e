"""Random gates, reviews, copies and promotions on a real store, against a model of the rules."""

import os
import shutil
import tempfile
from dataclasses import dataclass, field

import mlflow
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import triad_mlflow as triad

IN_RANGE = {"features": {"loan_amount": {"oov_rate": {"max": 0.2}}}}
POLICIES = {
    "plain": IN_RANGE,
    "one approval": IN_RANGE | {"approvals": 1},
    "two approvals": IN_RANGE | {"approvals": 2},
    "against champion": IN_RANGE | {"baseline": {"flipped_rate": {"max": 1}}},
}
PEOPLE = st.sampled_from(["ann", "bo", "ci"])
VERSIONS = st.integers(0, 11)


@dataclass(eq=False)
class Gate:
    version: int
    policy: str
    actor: str
    row_count: int
    passed: bool
    override: bool
    compared_version: int | None
    approvers: set = field(default_factory=set)
    is_overridden: bool = False  # An override came while its comparison was outdated.

    @property
    def required_approvals(self):
        return POLICIES[self.policy].get("approvals", 0)


@dataclass
class Rules:
    """The manual's table, written from the history of events and not from the stored entries."""

    digests: dict  # By version.
    champion: int
    gates: list = field(default_factory=list)
    rejections: dict = field(default_factory=dict)  # Run ids, by digest and reviewer.

    def get_gates(self, version):
        return [gate for gate in self.gates if self.digests[gate.version] == self.digests[version]]

    def get_latest_gates(self, version):
        return list({gate.policy: gate for gate in self.get_gates(version)}.values())

    def has_breach(self, version):
        gates = self.get_gates(version)
        return any(
            not any(
                later.passed
                and (
                    later.override
                    or (later.policy == gate.policy and later.row_count >= gate.row_count)
                )
                for later in gates[index:]
            )
            for index, gate in enumerate(gates)
            if not gate.passed
        )

    def find_outdated(self, version):
        if self.digests[self.champion] == self.digests[version]:
            return []
        return [
            gate
            for gate in self.get_latest_gates(version)
            if gate.passed and not gate.is_overridden
            if gate.compared_version not in (None, self.champion)
        ]

    def find_reviewed_gate(self, version):
        reviewed_gate = None
        for gate in self.gates:
            if gate.version == version and gate.passed:
                needs_review = gate.required_approvals or gate.override
                if (
                    needs_review
                    or reviewed_gate is None
                    or not (reviewed_gate.required_approvals or reviewed_gate.override)
                ):
                    reviewed_gate = gate
        return reviewed_gate

    def get_gate_runners(self, version):
        gates = [*self.get_latest_gates(version), self.find_reviewed_gate(version)]
        return {gate.actor for gate in gates if gate}

    def get_rejections(self, version):
        return self.rejections.setdefault(self.digests[version], {})

    def can_promote(self, version):
        reviewed_gate = self.find_reviewed_gate(version)
        if reviewed_gate is None or self.has_breach(version) or self.find_outdated(version):
            return False
        required = max(gate.required_approvals for gate in self.get_gates(version))
        approvers = reviewed_gate.approvers - self.get_gate_runners(version)
        return len(approvers) >= required and not self.get_rejections(version)


def call_if_allowed(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except triad.NotAllowedError:
        return None


class Registry(RuleBasedStateMachine):
    def __init__(self, empty_database, saved, holdout):
        super().__init__()
        directory = tempfile.mkdtemp(dir=".")
        database = os.path.realpath(shutil.copy(empty_database, directory))
        mlflow.set_tracking_uri(f"sqlite:///{database}")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("gates", directory))
        self.client, self.holdout = mlflow.MlflowClient(), holdout
        self.client.create_registered_model("credit")
        digests = dict(enumerate(["gam", "lgbm"], 1))
        for kind in digests.values():
            self.client.create_model_version("credit", saved[kind])
        self.client.set_registered_model_alias("credit", "champion", 1)
        self.rules = Rules(digests, champion=1)

    def select_version(self, index):
        number = 1 + index % len(self.rules.digests)
        return number, f"models:/credit/{number}"

    @rule(
        index=VERSIONS,
        policy=st.sampled_from(list(POLICIES)),
        actor=st.sampled_from(["ci", "ci", "ann"]),
        row_count=st.sampled_from([120, 160]),
        result=st.sampled_from(["pass", "pass", "breach", "override"]),
    )
    def run_gate(self, index, policy, actor, row_count, result):
        (number, uri), rules = self.select_version(index), self.rules
        rows = self.holdout[:row_count]
        passed, compares = result != "breach", "baseline" in POLICIES[policy]
        actual = triad.evaluate(
            uri,
            rows if passed else rows.assign(loan_amount=1e9),
            policy=POLICIES[policy],
            by=actor,
            baseline="models:/credit@champion" if compares else None,
            override="Agreed" if result == "override" else None,
        )
        for gate in rules.find_outdated(number) if result == "override" else ():
            gate.is_overridden = True
        compared = rules.champion if compares else None
        rules.gates.append(
            Gate(number, policy, actor, row_count, passed, result == "override", compared)
        )
        assert (actual.passed, not actual.obstacles) == (passed, rules.can_promote(number))

    @rule(index=VERSIONS, actor=PEOPLE)
    def approve(self, index, actor):
        (number, uri), rules = self.select_version(index), self.rules
        reviewed_gate = rules.find_reviewed_gate(number)
        expected = reviewed_gate and not rules.has_breach(number)
        expected = expected and actor not in rules.get_gate_runners(number)
        assert bool(call_if_allowed(triad.approve, uri, "Fine", by=actor)) == bool(expected)
        if expected:
            reviewed_gate.approvers.add(actor)
            rules.get_rejections(number).pop(actor, None)

    @rule(index=VERSIONS, actor=PEOPLE)
    def reject(self, index, actor):
        (number, uri), rules = self.select_version(index), self.rules
        run_id = call_if_allowed(triad.reject, uri, "No", by=actor)
        assert run_id or not any(gate.version == number for gate in rules.gates)
        if run_id:
            rules.get_rejections(number)[actor] = run_id
            for gate in rules.get_gates(number):
                gate.approvers.discard(actor)

    @rule(index=VERSIONS, actor=PEOPLE)
    def withdraw_every_rejection(self, index, actor):
        (number, uri), rules = self.select_version(index), self.rules
        for author, run_id in list(rules.get_rejections(number).items()):
            expected = actor == author or actor not in rules.get_gate_runners(number)
            assert (
                bool(call_if_allowed(triad.withdraw, uri, "Ok", by=actor, run=run_id)) == expected
            )
            if expected:
                del rules.get_rejections(number)[author]

    @rule(index=VERSIONS)
    def copy_version(self, index):
        number, uri = self.select_version(index)
        if len(self.rules.digests) < 4:
            copy = self.client.copy_model_version(uri, "credit")
            self.rules.digests[int(copy.version)] = self.rules.digests[number]

    @rule(index=VERSIONS)
    def promote(self, index):
        number, uri = self.select_version(index)
        expected = self.rules.can_promote(number)
        assert bool(call_if_allowed(triad.promote, uri, "champion")) == expected
        if expected:
            self.rules.champion = number
            promotions = triad.history("models:/credit").query("verdict == 'allowed'")
            assert promotions["version"].iloc[-1] == str(number)

    @invariant()
    def check_alias(self):
        target = self.client.get_registered_model("credit").aliases["champion"]
        assert int(target) == self.rules.champion

    def teardown(self):
        for index in range(len(self.rules.digests)):
            self.promote(index)


@pytest.mark.slow
@pytest.mark.usefixtures("store", "no_reports")
def test_promote_after_random_history_matches_rules(empty_database, saved, holdout):
    run_state_machine_as_test(
        lambda: Registry(empty_database, saved, holdout),
        settings=settings(
            max_examples=int(os.environ.get("TRIAD_FUZZ", "4")), stateful_step_count=25
        ),
    )
