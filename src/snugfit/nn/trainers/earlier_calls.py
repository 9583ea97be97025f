"""Room for a call of the model beside the calls that still await their backward pass."""

from collections import Counter

from snugfit.nn.running.stashes import Stashes
from snugfit.nn.search.decision import Decision


class EarlierCalls:
    def __init__(self, stashes: Stashes) -> None:
        self._stashes, self._kept = stashes, 0
        self._waiting, self._crowded = Counter[str](), Counter[str]()  # by module

    def begin_call(self, name: str) -> None:
        before, self._kept = self._kept, self._stashes.kept_bytes()
        if self._kept <= before / 2:  # a backward pass leaves only what unused outputs have saved
            self._waiting.clear()
        self._waiting[name] += 1

    def make_room(self, name: str, decision: Decision) -> Decision:
        """What they have saved goes to the slower tier, as far as this call needs its room."""
        stashes, budget = self._stashes, decision.budget
        room = decision.room / decision.prediction.growth
        if (excess := stashes.kept_bytes() - budget.saved - room) > 0:
            stashes.evict(excess)
        if (saved := stashes.kept_bytes()) < self._kept:
            self._crowded[name] = max(self._crowded[name], self._waiting[name])
        base = budget.base - budget.saved + saved
        return decision._replace(budget=budget._replace(base=base, saved=saved))

    def end_call(self) -> None:
        self._kept = self._stashes.kept_bytes()

    def end_step(self) -> Counter[str]:
        """For each module whose calls have not fitted side by side, the most that there were."""
        self._waiting.clear()
        return self._crowded.copy()
