"""The steps of the search, and the fit of all the rows that follows it."""

import dataclasses
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.expansion.building import CURVE_INTERVALS, ExpansionBuilder, Interaction
from snugfit.data.expansion.terms import Expansion
from snugfit.data.source import Source
from snugfit.data.store.reader import Store
from snugfit.errors import InputError
from snugfit.execution.sampling import drawn_sample
from snugfit.linear.cross_validation import PenaltyGrid, best_on_folds
from snugfit.linear.fitting import TrainingData, open_fitter
from snugfit.linear.model import LinearModel
from snugfit.linear.search.screening import Screen
from snugfit.linear.search.trials import Candidate, CandidateFit, Trials
from snugfit.linear.settings import Settings, checked
from snugfit.linear.targets import Targets
from snugfit.memory.arrays import Array
from snugfit.runtime.job import Job
from snugfit.runtime.progress import Progress

LEAST_ROWS = 50
_MOST_STEPS, _TIES = 8, 3  # in one direction
_ROUNDS = (2, "pairs", (4, 4, 8, 16)), (3, "triples", (2, 2, 4))  # how many each round adds
# Shares of the loss. A step needs the first to count, and more features need the second.
_NOISE, _LEAST_GAIN = 3e-4, 2e-3
_RARE_SHARE = 0.05  # of the sample. A classifier's slopes do not depend on its classes' shares
_NO_C = 1e-6  # of the usual, which leaves every weight near 0
_TEXT_SCALE = 6.0  # at first, since each of a text's many features is small


def fit_with_search(training: TrainingData, settings: Settings, job: Job) -> LinearModel:
    """Data that is no table has no columns to expand, and gets only its penalty chosen."""
    settings, found = checked(dataclasses.replace(settings, strength=1.0)), list[_Chosen]()

    def expansion(source: Source, targets: Targets) -> Expansion | None:
        found.extend([_chosen(source, targets, job)] if source.encoding else ())
        return found[0].expansion if found else None

    with open_fitter(training, settings, job, expansion) as fitter:
        if not found:
            job.progress.note("The data is not a table, so only the penalty is chosen.")
            return best_on_folds(fitter, settings, PenaltyGrid.of_strength(settings))
        (outputs,) = fitter.targets.outputs([None])
        strength = settings.strength_at(found[0].C, outputs[0].total_weight)
        model = fitter.fit_all_rows(dataclasses.replace(settings, strength=strength))
    report = dataclasses.replace(model.report, feature_search=found[0].steps)
    return dataclasses.replace(model, report=report)


class _Chosen(NamedTuple):
    expansion: Expansion | None
    C: float
    steps: list[dict[str, Any]]


class _Silence(Progress):
    """The sample's fits would print their passes, and repeat the warnings of the whole."""

    def warn(self, text: str) -> None:
        pass


def _chosen(source: Source, targets: Targets, job: Job) -> _Chosen:
    if targets.columns is not None:
        raise InputError("auto_features takes one target. Fit each column of y apart.")
    sample = drawn_sample(source, targets.encode, targets.classes, job, rare_share=_RARE_SHARE)
    with closing(sample), job.timeline.phase("choosing", whole=True):
        if sample.rows < LEAST_ROWS:
            raise InputError(
                f"{source.name} has {sample.rows} rows to learn from, and choosing features "
                f"needs {LEAST_ROWS}. Fit without --auto-features (in Python, auto_features)."
            )
        builder = ExpansionBuilder(sample, job, only_asked=False)
        quiet = dataclasses.replace(job, progress=_Silence())
        search = _FeatureSearch(Trials(sample, builder, targets.settings, quiet), builder, job)
        search.choose_curves()
        pairs = search.choose_pairs(sample) if builder.variables[1:] else ()
        terms, C, _ = search.smoothed()
    terms, growth = terms._replace(pairs=terms.pairs + pairs), source.used_rows / sample.rows
    return _Chosen(builder.expansion(terms, growth), C, search.steps)


class _FeatureSearch:
    """It starts with the penalty for the columns as they are, and keeps the best trial so far."""

    def __init__(self, trials: Trials, builder: ExpansionBuilder, job: Job) -> None:
        self._trials, self._builder, self._job = trials, builder, job
        self.steps: list[dict[str, Any]] = []
        job.progress.stage("Choosing the penalty")
        terms = builder.asked._replace(word_scale=_TEXT_SCALE, character_scale=_TEXT_SCALE)
        self._first = Candidate(terms, trials.first_C, ((),) * len(trials.folds))
        self._best = self._tuned(trials.run(self._first))
        if any(of_characters for *_, of_characters in builder.texts):
            self._best = self._tuned(self._best, "character_scale", 2)
        if builder.texts and builder.variables:
            self._best = self._tuned(self._best, "word_scale", 2)
        self._note("the columns as they are", self._best, True)

    def choose_curves(self) -> None:
        """A number that drifts with time may do better with its straight line, which goes on."""
        self._job.progress.stage("Choosing curves")
        for step, drifts in (("curves", False), ("curves over time", True)):
            known = self._best.choice.terms.curves
            new = [x for x in self._builder.curved if (x in self._trials.drifting) == drifts]
            if (curves := tuple(dict.fromkeys((*known, *new)))) != known:
                scale = self._first_scale(self._best.choice.terms.curve_scale)
                curved = self._changed(self._best, curves=curves, curve_scale=scale)
                self._consider(step, self._tuned(self._tuned(curved), "curve_scale", 2))
        if self._builder.has_finer(self._best.choice.terms.curves):
            finer = self._changed(self._best, resolutions=len(CURVE_INTERVALS))
            self._consider("finer curves", finer)

    def choose_pairs(self, sample: Store) -> tuple[Interaction, ...]:
        """And then triples. Returns those for all the rows, while the folds have their own."""

        def without_features() -> Array:
            trial = self._trials.run(self._first._replace(C=_NO_C * self._first.C))
            return trial.slopes.sum(axis=0)

        screen = Screen(sample, self._builder, self._best.slopes[0], without_features, self._job)
        chosen: tuple[Interaction, ...] = ()
        for order, name, rounds in _ROUNDS:
            self._job.progress.stage(f"Choosing {name}")
            for count in rounds:
                if not (more := self._more(screen, chosen, count, order, name)):
                    break
                chosen += more
        return chosen

    def _more(
        self, screen: Screen, chosen: tuple[Interaction, ...], count: int, order: int, name: str
    ) -> tuple[Interaction, ...]:
        """Up to `count` interactions of this order, or none if they do not help."""
        (terms, C, found), slopes = self._best.choice, self._best.slopes
        if not (of_all := screen.best(slopes.sum(axis=0), count, terms.pairs + chosen, order)):
            return ()
        more = [
            screen.best(x, count, terms.pairs + own, order) if found[1:] else of_all
            for x, own in zip(slopes, found, strict=True)
        ]
        if not chosen:
            terms = terms._replace(pair_scale=self._first_scale(terms.curve_scale))
        trial = self._trials.run(Candidate(terms, C, tuple(map(tuple.__add__, found, more))))
        if not (chosen and self._is_better(trial)):
            trial = self._tuned(trial, "pair_scale", 2)
        step = f"{name}: {sum(len(each) == order for each in chosen + of_all)}"
        return of_all if self._consider(step, trial) else ()

    def smoothed(self) -> Candidate:
        if self._best.choice.terms.curves or any(self._best.choice.found):
            self._job.progress.stage("Choosing the smoothness")
            self._best = self._tuned(self._tuned(self._best, "detail", 1.6), "C", 2)
            self._note("their smoothness, and the penalty again", self._best, True)
        return self._best.choice

    def _first_scale(self, usual: float) -> float:
        """For a new term. A penalty that has silenced useless columns must not silence it too."""
        return max(usual, (self._trials.first_C / self._best.choice.C) ** 0.5)

    def _changed(self, trial: CandidateFit, **terms: Any) -> CandidateFit:
        return self._trials.run(trial.choice._replace(terms=trial.choice.terms._replace(**terms)))

    def _tuned(self, trial: CandidateFit, name: str = "C", factor: float = 3) -> CandidateFit:
        """Divide C or a scale by `factor` for as long as that helps, or else multiply it."""
        start = trial.choice

        def moved(by: float) -> Candidate:
            if name == "C":
                return start._replace(C=start.C * by)
            terms: Any = {name: getattr(start.terms, name) * by}
            return start._replace(terms=start.terms._replace(**terms))

        for sign in (-1, 1):
            for steps in range(1, _MOST_STEPS + 1):
                new = self._trials.run(moved(factor ** (sign * steps)))
                if new.loss < (1 - _NOISE) * trial.loss:
                    trial = new
                # A penalty that is far too strong keeps the loss level, so C goes on past a tie.
                elif not (
                    name == "C"
                    and sign > 0
                    and steps < _TIES
                    and new.loss < (1 + _NOISE) * trial.loss
                ):
                    break
            if trial.choice is not start:
                break
        return trial

    def _is_better(self, trial: CandidateFit) -> bool:
        """By enough to repay its features, and by over one standard error."""
        gains = self._best.losses - trial.losses
        return bool(gains.sum() > max(_LEAST_GAIN * self._best.loss, np.linalg.norm(gains)))

    def _consider(self, step: str, trial: CandidateFit) -> bool:
        self._note(step, trial, is_kept := self._is_better(trial))
        self._best = trial if is_kept else self._best
        return is_kept

    def _note(self, step: str, trial: CandidateFit, is_kept: bool) -> None:
        self.steps.append({"step": step, "loss": trial.loss, "kept": is_kept})
