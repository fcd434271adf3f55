"""Inner loops make none of the calls, as a CPU can count them, at which a host waits for a GPU."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import wmaudit
from tests.conftest import EXACT, reference
from wmaudit.core.noise import Noise
from wmaudit.planning.checkpoint import Workload
from wmaudit.planning.spec import Planner
from wmaudit.video.scenes import sprites
from wmaudit.video.spec import Sampler


class Waits(TorchDispatchMode):
    """Counts reads of a tensor's values, and tensors that are made from the host's."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.index.Tensor:
            self.count += any(each is not None and each.dtype == torch.bool for each in args[1])
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            made = function is torch.ops.aten.lift_fresh.default
            self.count += made or bool(reads & set(function.tags))
        return function(*args, **(kwargs or {}))


class Fetches(TorchFunctionMode):
    """Counts copies to the host, which on a CPU never reach the dispatcher."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist)
        return function(*args, **(kwargs or {}))


def waits(work):
    with Waits() as reads, Fetches() as fetches:
        work()
    return reads.count + fetches.count


def test_the_count_sees_each_kind_of_wait():
    x = torch.ones(3)
    kinds = lambda: float(x[0]), lambda: x[x > 0], x.nonzero, lambda: x.new_tensor([1])
    assert [waits(kind) for kind in (*kinds, x.cpu, x.tolist)] == [1] * 6


@pytest.mark.parametrize("name", ["tdmpc2-cheetah-run", "dreamerv3-walker-walk", "planet"])
def test_a_decision_never_waits(name):
    model = wmaudit.load(reference("planet-cheetah-run") if name == "planet" else name)
    planner = model.planner(Planner() if "dreamer" in name else Planner(candidates=32))
    agent = model.agent(Workload(model.task, 17, 6, False, 1), planner, EXACT)
    seen, noise = torch.zeros(2, 3 * agent.info.stack, 64, 64), Noise.seeded([0, 1])
    state, action = agent.initial(2), torch.zeros(2, 6)
    assert waits(lambda: agent.act(agent.observe(state, seen, action, noise), noise)) == 0


@pytest.mark.parametrize("control", ["draganything", "sgi2v", "moft"])
def test_more_sampling_steps_and_updates_add_no_wait(control):
    model, scene = wmaudit.load(f"{control}-small"), sprites.clip(0)[0]

    def count(sampler):
        generator = model.generator(model.settings(control, sampler), EXACT)
        return waits(lambda: generator.generate(scene, torch.tensor(scene.paths)[None], [0]))

    updates = {} if control == "draganything" else {"iterations": 2}
    assert count(Sampler(steps=8, **updates)) == count(Sampler())
