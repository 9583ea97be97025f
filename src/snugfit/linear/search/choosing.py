"""The steps of the search, and the fit of all the rows that follows it."""

import dataclasses
from contextlib import closing
from typing import Any

import numpy as np

from snugfit.data.expansion.building import CURVE_INTERVALS, Builder, Pair
from snugfit.data.expansion.terms import Expansion
from snugfit.data.source import Source
from snugfit.data.store.reader import Store
from snugfit.errors import InputError
from snugfit.execution.sampling import drawn_sample
from snugfit.linear.cross_validation import Search, best_on_folds
from snugfit.linear.fitting import Training, open_fitter
from snugfit.linear.model import LinearModel
from snugfit.linear.search.screening import Screen
from snugfit.linear.search.trials import Choice, Trial, Trials
from snugfit.linear.settings import Settings, checked
from snugfit.linear.targets import Targets
from snugfit.runtime.job import Job
from snugfit.runtime.progress import Progress

LEAST_ROWS = 50
_MOST_STEPS, _TIES = 8, 3  # in one direction
_PAIRS_BY_ROUND = (4, 4, 8, 16)
# Shares of the loss. A step needs the first to count, and more features need the second.
_NOISE, _LEAST_GAIN = 3e-4, 2e-3
_TEXT_SCALE = 6.0  # at first, since each of a text's many features is small


def fit_with_search(training: Training, settings: Settings, job: Job) -> LinearModel:
    """Data that is no table has no columns to expand, and gets only its penalty chosen."""
    settings, search = checked(dataclasses.replace(settings, strength=1.0)), _FeatureSearch(job)
    with open_fitter(training, settings, job, search.expansion) as fitter:
        if not search.steps:
            job.progress.note("The data is not a table, so only the penalty is chosen.")
            return best_on_folds(fitter, settings, Search.of_strength(settings))
        (outputs,) = fitter.targets.outputs([None])
        strength = settings.strength_at(search.best.choice.C, outputs[0].total_weight)
        model = fitter.fit_all_rows(dataclasses.replace(settings, strength=strength))
    report = dataclasses.replace(model.report, feature_search=search.steps)
    return dataclasses.replace(model, report=report)


class _Silence(Progress):
    """The sample's fits would repeat the warnings of the whole."""

    def warn(self, text: str) -> None:
        pass


class _FeatureSearch:
    def __init__(self, job: Job) -> None:
        self._job, self._progress = job, job.progress
        self.steps: list[dict[str, Any]] = []

    def expansion(self, source: Source, targets: Targets) -> Expansion | None:
        job = self._job
        if not source.encoding:
            return None
        if targets.columns is not None:
            raise InputError("auto_features takes one target. Fit each column of y apart.")
        with closing(drawn_sample(source, targets.encode, targets.classes, job)) as sample:
            if sample.rows < LEAST_ROWS:
                raise InputError(
                    f"{source.name} has {sample.rows} rows to learn from, and choosing features "
                    f"needs {LEAST_ROWS}. Fit without --auto-features (in Python, auto_features)."
                )
            self._builder = Builder(sample, job, only_asked=False)
            job.progress = _Silence()
            try:
                self._trials = Trials(sample, self._builder, targets.settings, job)
                with job.timeline.phase("choosing", whole=True):
                    pairs = self._choose(sample)
            finally:
                job.progress = self._progress
        terms, growth = self.best.choice.terms, source.used_rows / sample.rows
        return self._builder.expansion(terms._replace(pairs=terms.pairs + pairs), growth)

    def _choose(self, sample: Store) -> tuple[Pair, ...]:
        """Leaves the `best` trial, and returns the pairs that go with it for all the rows."""
        builder, trials = self._builder, self._trials
        terms = builder.asked._replace(word_scale=_TEXT_SCALE, character_scale=_TEXT_SCALE)
        self._progress.stage("Choosing the penalty")
        self.best = self._tuned(
            trials.run(Choice(terms, trials.first_C, ((),) * len(trials.folds)))
        )
        if any(of_characters for *_, of_characters in builder.texts):
            self.best = self._tuned(self.best, "character_scale", 2)
        if builder.texts and builder.variables:
            self.best = self._tuned(self.best, "word_scale", 2)
        self._note("the columns as they are", self.best, True)
        if set(builder.curved) - set(terms.curves):
            self._progress.stage("Choosing curves")
            curves = tuple(dict.fromkeys(terms.curves + builder.curved))
            curved = self._changed(self.best, curves=curves, curve_scale=self._first_scale(1))
            self._consider("curves", self._tuned(self._tuned(curved), "curve_scale", 2))
        if builder.has_finer(self.best.choice.terms.curves):
            self._consider(
                "finer curves", self._changed(self.best, resolutions=len(CURVE_INTERVALS))
            )
        pairs = self._choose_pairs(sample) if builder.variables[1:] else ()
        if pairs or self.best.choice.terms.curves:
            self._progress.stage("Choosing the smoothness")
            self.best = self._tuned(self._tuned(self.best, "detail", 1.6), "C", 2)
            self._note("their smoothness, and the penalty again", self.best, True)
        return pairs

    def _choose_pairs(self, sample: Store) -> tuple[Pair, ...]:
        screen = Screen(sample, self._builder, self.best.slopes.sum(axis=0), self._job)
        pairs: tuple[Pair, ...] = ()
        for count in _PAIRS_BY_ROUND:
            self._progress.stage(f"Choosing pairs: {len(pairs)} so far")
            (terms, C, found), slopes = self.best.choice, self.best.slopes
            more = [
                screen.best(x, count, terms.pairs + own)
                for x, own in zip(slopes, found, strict=True)
            ]
            if not any(more):
                break
            of_all = (
                screen.best(slopes.sum(axis=0), count, terms.pairs + pairs) if more[1:] else more[0]
            )
            if not pairs:
                terms = terms._replace(pair_scale=self._first_scale(terms.curve_scale))
            trial = self._trials.run(Choice(terms, C, tuple(map(tuple.__add__, found, more))))
            if not pairs or not self._is_better(trial):
                trial = self._tuned(trial, "pair_scale", 2)
            if not self._consider(f"{len(pairs + of_all)} pairs", trial):
                break
            pairs += of_all
        return pairs

    def _first_scale(self, usual: float) -> float:
        """For a new term. A penalty that has silenced useless columns must not silence it too."""
        return max(usual, (self._trials.first_C / self.best.choice.C) ** 0.5)

    def _changed(self, trial: Trial, **terms: Any) -> Trial:
        return self._trials.run(trial.choice._replace(terms=trial.choice.terms._replace(**terms)))

    def _tuned(self, trial: Trial, name: str = "C", factor: float = 3) -> Trial:
        """Divide C or a scale by `factor` for as long as that helps, or else multiply it."""
        start = trial.choice

        def moved(by: float) -> Choice:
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

    def _is_better(self, trial: Trial) -> bool:
        """By enough to repay its features, and by over one standard error."""
        gains = self.best.losses - trial.losses
        return bool(gains.sum() > max(_LEAST_GAIN * self.best.loss, np.linalg.norm(gains)))

    def _consider(self, step: str, trial: Trial) -> bool:
        self._note(step, trial, is_kept := self._is_better(trial))
        self.best = trial if is_kept else self.best
        return is_kept

    def _note(self, step: str, trial: Trial, is_kept: bool) -> None:
        self.steps.append({"step": step, "loss": trial.loss, "kept": is_kept})
