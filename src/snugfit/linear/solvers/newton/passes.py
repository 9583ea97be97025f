"""The passes that Newton's method asks for, made on rows that are in this process."""

from typing import Protocol

import numpy as np

from snugfit.data.columns import load_column_kernels, sample_means, square_sums
from snugfit.data.products import load_products
from snugfit.data.scanning import Scanner
from snugfit.data.windows import in_order
from snugfit.linear.backends.gram import load_gram_kernels
from snugfit.linear.objective.primal_certificate import load_certificate_kernel
from snugfit.linear.objective.problem import Problem
from snugfit.linear.objective.proximal import proximal_slopes
from snugfit.linear.solvers.duals import Duals
from snugfit.linear.solvers.newton.costs import Costs
from snugfit.linear.solvers.newton.curvature import ColumnDelivery, CurvatureSum, Gatherer
from snugfit.linear.solvers.newton.gradient_pass import Answer, Entry, GradientPass, Question
from snugfit.linear.solvers.newton.points import Centres
from snugfit.linear.solvers.plan import Plan
from snugfit.linear.solvers.task import Workspace
from snugfit.memory.arrays import Array


class Passes(Protocol):
    def means(self) -> Array:
        """Of the features, roughly."""

    def squares(self, shifts: Array) -> Array:
        """Σ (x - shift)²."""

    def answer(self, question: Question) -> Answer: ...


class LocalPasses:
    def __init__(self, workspace: Workspace, plan: Plan, centres: dict[int, Duals]) -> None:
        """`centres` lasts from pass to pass. Its owner closes what is in it."""
        self._workspace, self._source, self._plan = workspace, workspace.source, plan
        self._shape, self._centres = plan.shape.window, centres
        self._scanner = Scanner(
            self._source, self._shape, workspace.encode, plan.threads, workspace.job
        )

    def means(self) -> Array:
        return sample_means(self._source)

    def squares(self, shifts: Array) -> Array:
        return square_sums(self._source, self._scanner, self._shape, shifts).result()

    @np.errstate(all="ignore")  # what overflows is turned down by its value
    def answer(self, question: Question) -> Answer:
        source = self._source
        question = question._replace(entries=list(map(self._with_centres, question.entries)))
        hands = in_order(source.block_rows.size, self._shape.blocks)
        rng = np.random.default_rng([question.seed, int(source.first_rows[0])])
        gatherers = self._gatherers(question)
        one = GradientPass(question, gatherers, self._centres, source.features, self._shape)
        return one.run(self._scanner, hands, rng.integers(2**63, size=len(hands)))

    def _with_centres(self, entry: Entry) -> Entry:
        """A worker that has taken over from a lost one has to start them anew."""
        if not entry.request.centres or entry.number in self._centres:
            return entry
        self._centres[entry.number] = Duals(self._source, self._workspace.job.spill_dir)
        if entry.request.centres is Centres.START:
            return entry
        return entry._replace(request=entry.request._replace(centres=Centres.MOVE))

    def _gatherers(self, question: Question) -> dict[int, Gatherer]:
        workspace, columns, made = self._workspace, question.columns, dict[int, Gatherer]()
        wishing = [
            (e, e.request.wish) for e in question.entries + question.riders if e.request.wish
        ]
        if any(not wish.held for _, wish in wishing):
            workspace.backend.clear()  # held columns too: their stepper has given way
        for (number, problem, *_), wish in wishing:
            assert columns is not None
            if wish.held:
                made[number] = ColumnDelivery(wish, wish.held, columns)
                continue
            pairs = costs_of(workspace, problem).by_pairs(wish.side)
            threads = self._plan.threads
            made[number] = CurvatureSum(wish, workspace, columns, problem.scores, pairs, threads)
        return made


def costs_of(workspace: Workspace, problem: Problem) -> Costs:
    return Costs(workspace.source, problem.scores, not workspace.backend.is_remote)


def load_pass_kernels(workspace: Workspace, problems: list[Problem], *, centred: bool) -> None:
    source, scores = workspace.source, max(problem.scores for problem in problems)
    is_dear = not Costs(source, 1).is_cheap(source.features + 1)
    rough = workspace.backend.is_remote or scores > 1 or is_dear
    with workspace.job.loading_kernels():
        load_products(source.layout, {1, min(2, scores * len(problems))})
        load_column_kernels(source.layout)
        load_certificate_kernel()
        load_gram_kernels(source.layout, pairs=not source.layout.dense, rough=rough)
        if centred:
            nothing = np.empty(0)
            proximal_slopes(problems[0].loss, nothing, nothing, nothing, 1.0)
