"""From a batch and a device to a decision that has been searched for, agreed on and proven."""

import functools
from typing import Any

from snugfit.errors import MemoryLimitError
from snugfit.memory.limits import MB, format_size
from snugfit.nn import internals
from snugfit.nn.costs.workload import Workload
from snugfit.nn.running.fusion import COMPILER_BYTES
from snugfit.nn.running.runner import Runner
from snugfit.nn.search.constraints import Findings, StepBudget, Verdict, static_obstacles
from snugfit.nn.search.decision import Decision
from snugfit.nn.search.search import decide
from snugfit.nn.techniques.micro_batches import MicroBatches
from snugfit.nn.techniques.registry import TECHNIQUES
from snugfit.nn.techniques.strategy import BlockTechnique, Kind, Strategy, Technique
from snugfit.nn.tracing.tracer import Tracer
from snugfit.nn.training.batches import batch_bytes
from snugfit.nn.training.trees import tensors_in
from snugfit.nn.verification import NoTrialError, Verifier

_RUN_TO_RUN = 0.6  # of the margin: by how much a next run may hold more
_LEFT_AFTER_A_TRIAL, _LEFT_AFTER_A_STEP = 1 / 2, 1 / 8  # of what libraries take in a first step


class Planner:
    """It searches, tries what it has found, and searches again without what has failed."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._training, self._device = runner, runner.training, runner.device
        self._runtime, self._left = runner.device.hardware.runtime_bytes, 1.0
        self._compiler = COMPILER_BYTES * runner.training.compile

    def decide(self, batch: Any, findings: Findings) -> tuple[Decision, Findings, Tracer]:
        """Also returns the `findings`, with what trials have added to them, and the traces."""
        device, group, peak = self._device, self._training.group, self._device.peak()
        if (
            kept := self._runner.stashes.kept_bytes()
        ) and 4 * kept > device.ceiling() - device.held():
            self._runner.stashes.evict(kept)  # of earlier calls in this step
        tracer = Tracer(self._training, batch, device.place.type, self._check_tracing)
        workload, held = Workload.of(tracer), device.held()

        def measure() -> StepBudget:
            """A trial may offload what has passed the limit, but that does not undo it."""
            budget = self.budget(workload, batch, findings)
            return budget._replace(held=max(held, budget.held))

        obstacles = self._obstacles(workload)  # which hold only for this batch and this limit
        # Without a rule for parts of a batch, a sum over processes would turn into their mean.
        agreed = Strategy().joined(*[MicroBatches()] * (group.size > 1))
        is_past_the_limit, for_trials = any(group.gather(held > device.ceiling())), 0
        searched, if_proven, repeats = 0, 0, self._training.repeats_of(batch)
        while True:
            now = findings.dropping(obstacles).requiring(agreed)
            strategy = (decision := decide(tracer, workload, now, measure, repeats)).strategy
            # The first search comes before any offload, and takes memory of its own.
            searched = searched or max(held, (risen := device.peak()) * (risen > peak))
            agreed = agreed.joined(*self._others_techniques(strategy))
            if any(group.gather(now.requiring(agreed) != now)):
                continue
            # A refusal needs a trial only for its advice, which moving data does not change.
            needed = max(group.gather(decision.needed or 0))
            strategy = strategy.only(
                k for k in strategy.kinds if not (needed and k.only_moves_data)
            )
            if not any(group.gather(bool(unproven := findings.unproven(strategy)))):
                break
            verifier = Verifier(self._runner, tracer, workload, strategy, now, measure)
            # Past the limit, a trial can only improve the advice.
            most = held + device.free() // 2 if is_past_the_limit else device.ceiling()
            wanted = min(most, decision.budget.limit_for(decision.prediction))
            try:
                verdict, for_trials = verifier.verify(batch, wanted, most)
                self._left = min(self._left, _LEFT_AFTER_A_TRIAL)
            except NoTrialError as error:
                if error.limit and MicroBatches in unproven & agreed.kinds:
                    needed = max(needed, error.limit)
                    break
                if error.limit and not if_proven:
                    if_proven = max(error.limit, decision.budget.limit_for(decision.prediction))
                obstacles |= {each: str(error) for each in unproven if not each.only_moves_data}
                verdict = Verdict({each: None for each in unproven if each.only_moves_data}, {})
            findings = findings.adding(verdict, strategy)
        if needed:  # a next run makes a trial, which may load all that libraries take, and more
            loaded = (self._left > _LEFT_AFTER_A_STEP) * _LEFT_AFTER_A_TRIAL * self._runtime
            if self._training.hosting:  # a second call is planned beside what the first has left
                loaded += device.hardware.margin // 2
            searched += device.hardware.margin // 2  # moving the first weights out takes some

            def advice(size: int) -> int:
                size = max(size + int(loaded), for_trials, searched)
                return max(group.gather(self._advice(size, held, peak)))

            needed, lower = advice(needed), advice(if_proven)
            decision = decision._replace(needed=needed, unproven_limit=lower * bool(if_proven))
        return decision, findings, tracer.stretched()

    def extend(self, earlier: Decision, tracer: Tracer, batch: Any) -> Decision | None:
        """For a larger batch, with no trace and no trial: more of the same, if that will do."""
        strategy, findings = earlier.strategy, earlier.findings
        workload = earlier.workload._replace(trace=tracer.whole)
        usable = {each for each in findings.evidence(strategy) if issubclass(each, BlockTechnique)}
        unused = dict.fromkeys({*TECHNIQUES} - strategy.kinds - usable, "")
        measure = functools.partial(self.budget, workload, batch, findings)
        now = findings.dropping(unused).requiring(strategy)
        decision = decide(tracer, workload, now, measure, self._training.repeats_of(batch))
        return None if decision.needed else decision._replace(findings=findings)

    def try_all(self, tracer: Tracer, workload: Workload, batch: Any) -> Findings:
        """Trials of all that does more than move data, whether or not a search would choose it."""
        findings = Findings(dropped=self._obstacles(workload))
        measure = functools.partial(self.budget, workload, batch, findings)
        most = self._device.ceiling()
        tried = [each for each in TECHNIQUES if each.acts_on_passes and not each.only_moves_data]
        tried = [each for each in tried if each is MicroBatches or not each.splits_batch]
        fullest = Strategy().joined(*(x for kind in tried for x in kind.options(workload)[-1:]))
        fullest = fullest.joined(MicroBatches())
        for kinds in ({each for each in tried if not each.rewrites_pass}, set(tried)):
            while left := findings.unproven(strategy := fullest.only(kinds - {*findings.dropped})):
                try:
                    verifier = Verifier(self._runner, tracer, workload, strategy, findings, measure)
                    verdict, _ = verifier.verify(batch, most, most)
                except NoTrialError as error:
                    verdict = Verdict({}, dict.fromkeys(left, str(error)))
                findings = findings.adding(verdict, strategy)
        return findings.dropping(dict.fromkeys({*tried} - fullest.kinds, "it does not apply"))

    def budget(self, workload: Workload, batch: Any, findings: Findings) -> StepBudget:
        training, device, held = self._training, self._device, self._device.held()
        weights = training.weights()
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        state = tensors_in(list(training.optimizer.state.values()))
        priced = list(map(internals.local_shard, [*weights, *gradients, *state]))
        base = held - device.share_of(priced) + int(self._left * self._runtime) + self._compiler
        buffers = list(training.model.buffers())
        base += sum(each.nbytes for each in buffers if each.device != device.place)
        spare = workload.hardware.margin + findings.unseen_bytes + device.held_by_others()
        spare += 2 * batch_bytes(batch)  # `prefetch` may hold the next, and the rows it is made of
        spare += sum(each.nbytes for each in workload.changed_tensors())  # to start again
        tier = device.tier.share_of([*priced, *self._runner.stored_gradients()])
        offloadable, saved = device.tier.free_bytes() + tier, self._runner.stashes.kept_bytes()
        return StepBudget(device.ceiling(), held, base, spare, offloadable, saved)

    def stepped(self) -> None:
        self._left, self._compiler = _LEFT_AFTER_A_STEP, self._compiler // 8

    def _others_techniques(self, strategy: Strategy) -> list[Technique]:
        """Of all the processes, if they differ. A pipeline's stages share only micro-batches."""
        group = self._training.group
        shared = group.gather(strategy.only([MicroBatches]) if group.is_pipeline else strategy)
        return [each for one in shared for each in one.techniques if len(set(shared)) > 1]

    def _obstacles(self, workload: Workload) -> dict[Kind, str]:
        found = self._training.group.gather(static_obstacles(workload))
        return functools.reduce(dict.__or__, reversed(found))

    def _advice(self, needed: int, held: int, peak: int) -> int:
        """A next run makes the model again, which may take as much again as its weights."""
        weights = sum(each.nbytes for each in self._training.weights())
        is_loading = peak <= held + weights and not self._device.hardware.is_accelerator
        slack = int(_RUN_TO_RUN * self._device.hardware.margin)
        # A message shows whole MB.
        return max(max(needed, held, peak * is_loading) + slack, self._device.ceiling() + MB)

    def _check_tracing(self) -> None:
        device, margin = self._device, self._device.hardware.margin
        if (
            device.seems_over(device.limit - margin)
            and (now := device.held()) > device.limit - margin
        ):
            needed = now + 2 * sum(each.nbytes for each in self._training.weights()) + 10 * margin
            raise MemoryLimitError(
                f"The {device.limit_name} of {format_size(device.limit)} is too small even to "
                "measure this step, which cannot be traced without running a few rows. "
                f"Try {format_size(needed)}.",
                needed,
            )
