"""The why command: predict which steps a build would run, and why, changing nothing.

Patches, fixups and the source step are simulated in memory, so later steps are evaluated against
the tree that they would get. A step that follows one that cannot be simulated "may run".
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from doit_mlbuild.engine.step import AnyStep, sort_topologically
from doit_mlbuild.frontend.plan import Plan
from doit_mlbuild.support.errors import BuildError

_MAX_REASONS = 6


class Prediction(NamedTuple):
    reasons: list[str]
    is_certain: bool = True


class RebuildPredictor:
    def __init__(self, plans: Iterable[Plan]) -> None:
        self._resolvers = {plan.workspace: plan.cache_resolver for plan in plans}
        for workspace in self._resolvers:
            workspace.redirect_indexes_to_outdated()
        self._predictions: dict[AnyStep, Prediction] = {}
        # For each step whose result is unknown, the first steps of the chains that make it so.
        self._unknown_causes: dict[AnyStep, list[AnyStep]] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="mlbuild-")

    def predict_build(self, top_level_steps: list[AnyStep]) -> dict[AnyStep, Prediction]:
        """Return the visible steps that would run if `top_level_steps` were built together."""
        self._request_artifacts(top_level_steps)
        for step in top_level_steps:  # this may change their dynamic prerequisites
            self.predict_step(step)
        predictions = {s: self.predict_step(s) for s in sort_topologically(top_level_steps)}
        return {
            step: each for step, each in predictions.items() if each.reasons and not step.is_hidden
        }

    def predict_step(self, target: AnyStep) -> Prediction:
        if not self._resolvers[target.workspace].artifacts:
            self._request_artifacts([target])
        while target not in self._predictions:
            target.workspace.store.redirect_writes(Path(self._scratch.name))
            for step in sort_topologically([target]):
                if step not in self._predictions:
                    self._predictions[step] = self._evaluate_step(step)
                    if step.has_dynamic_steps:  # simulating it may have changed them
                        break
        return self._predictions[target]

    def _request_artifacts(self, steps: list[AnyStep]) -> None:
        requested = sort_topologically(steps, lambda step: step.dependencies)
        self._resolvers[requested[0].workspace].request_artifacts(requested, fetch=False)

    def _evaluate_step(self, step: AnyStep) -> Prediction:
        unknown, resolver = self._unknown_causes, self._resolvers[step.workspace]
        causes = list({c: None for s in step.get_prerequisites() for c in unknown.get(s, ())})
        reasons: list[str] = []
        try:
            if not causes and resolver.look_up_artifacts(step):
                return Prediction([])
            reasons = step.get_rebuild_reasons() + step.describe_changed_dependencies()
            if reasons and not causes and (result := step.simulate_action()):
                step.set_result(result)
                return Prediction(_truncate_reasons(reasons))
        except BuildError as error:
            if not causes:
                reasons.insert(0, f"it would fail: {str(error).splitlines()[0]}")
        if reasons:
            unknown[step] = causes if causes and step.is_hidden else [step]
            return Prediction(_truncate_reasons(reasons))
        unknown[step] = causes
        conditions = [
            f"if {cause.title} gives a new result ({self._predictions[cause].reasons[0]})"
            for cause in causes
        ]
        return Prediction(_truncate_reasons(conditions), is_certain=False)


def _truncate_reasons(reasons: list[str]) -> list[str]:
    omitted_count = len(reasons) - _MAX_REASONS
    return [*reasons[:_MAX_REASONS], f"and {omitted_count} more"] if omitted_count > 1 else reasons


def explain_build(plan: Plan, package: str, predictor: RebuildPredictor) -> None:
    if not (predictions := predictor.predict_build(plan.list_top_level_steps(package))):
        print(f"build:{package} is up to date")
    for step, prediction in predictions.items():
        verb = "will" if prediction.is_certain else "may"
        print(f"{step.name} {verb} run", *prediction.reasons, sep="\n    ")
