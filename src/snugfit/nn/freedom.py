"""Which techniques are safe for a step, and why the others are not."""

from dataclasses import dataclass

from snugfit.nn.mix import PLAIN, Mix, Streamed, Update
from snugfit.nn.techniques import sliced_update
from snugfit.nn.traces import Traces
from snugfit.nn.training import Training

_SPLITTING = "Micro-batches"


@dataclass
class Freedom:
    updates: list[Update]
    streams: list[Streamed]
    obstacles: dict[str, str]
    slow_bytes: float
    state_is_away: bool = False  # and stays so
    offloads: bool = True  # activations
    floor: Mix = PLAIN  # what other processes have chosen
    guesses: bool = True  # whether a trace that is scaled from another number of rows will do

    @classmethod
    def of(cls, training: Training, traces: Traces, slow_bytes: float) -> "Freedom":
        whole, freedom = traces.whole, cls(list(Update), [Streamed.NONE], {}, slow_bytes)
        if whole.changed_buffer:
            freedom.forbid_splits(f"each pass changes {whole.changed_buffer}")
        elif whole.ranks_rows:  # a proof on a few rows would not show it
            freedom.forbid_splits("the loss sorts or ranks across the rows")
        elif training.hosting and training.hosting.split_obstacle:
            freedom.forbid_splits(training.hosting.split_obstacle)
        elif whole.is_random and training.same_masks:
            freedom.forbid_splits("they would draw other dropout masks")
        team = training.team
        if reason := sliced_update.obstacle(training) if team.slices else "the weights are sharded":
            freedom.updates, freedom.obstacles["A sliced update"] = [Update.WHOLE], reason
        elif cause := _needing_all_gradients(training):
            freedom.obstacles["The update inside backward"] = f"{cause} needs all the gradients"
            freedom.updates.remove(Update.IN_BACKWARD)
        freedom.offloads = team.offloads
        may_stream = team.offloads and not training.compile
        if may_stream and not whole.weights["trainable"].all():
            freedom.streams.append(Streamed.FROZEN)
        if may_stream and not traces.setting.machine.is_cuda:
            freedom.streams.append(Streamed.ALL)
        return freedom

    @property
    def splits(self) -> bool:
        return _SPLITTING not in self.obstacles

    @property
    def split_obstacle(self) -> str | None:
        return self.obstacles.get(_SPLITTING)

    def forbid_splits(self, reason: str) -> None:
        self.obstacles.setdefault(_SPLITTING, reason)


def _needing_all_gradients(training: Training) -> str | None:
    causes = {
        "the trainer": training.hosting,
        "clipping": training.max_grad_norm,
        "loss scaling": training.precision == "float16",
        "the exchange between processes": training.team.size > 1,
    }
    return next((cause for cause, holds in causes.items() if holds), None)
