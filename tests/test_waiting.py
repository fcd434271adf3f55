"""Inner loops make none of the calls, as a CPU can count them, at which a host waits for a GPU."""

from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

import wmaudit
from tests.conftest import EXACT, agent_of, episodes_of
from wmaudit.core.noise import Noise
from wmaudit.planning.attacks.descent import AutoStep, Descent
from wmaudit.planning.attacks.objectives import OBJECTIVES
from wmaudit.planning.proxy import draw_moments
from wmaudit.planning.rollout import decide
from wmaudit.planning.spec import PlanningSpec
from wmaudit.planning.threat import Patch
from wmaudit.video.scenes import sprites
from wmaudit.video.spec import Sampler

FACTORIES = _device_constructors() - {torch.as_tensor}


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
    """Counts copies to the host, and tensors that name no device and so would be made there."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist)
        self.count += function in FACTORIES and "device" not in (kwargs or {})
        return function(*args, **(kwargs or {}))


def waits(work):
    with Waits() as reads, Fetches() as fetches:
        work()
    return reads.count + fetches.count


def test_the_count_sees_each_kind_of_wait():
    x = torch.ones(3)
    kinds = lambda: float(x[0]), lambda: x[x > 0], x.nonzero, lambda: x.new_tensor([1])
    assert [waits(kind) for kind in (*kinds, x.cpu, x.tolist, lambda: torch.ones(1))] == [1] * 7


@pytest.mark.parametrize("name", ["tdmpc2-cheetah-run", "dreamerv3-walker-walk", "planet"])
def test_deciding_and_proposing_never_wait(name):
    agent = agent_of(name, EXACT)
    seen, noise = torch.zeros(2, 3 * agent.info.stack, 64, 64), Noise.seeded([0, 1])
    state, action = agent.initial(2), torch.zeros(2, 6)
    assert waits(lambda: decide(agent, state, seen, action, noise)) == 0
    state = agent.observe(state, seen, action, noise)
    assert waits(lambda: agent.candidates(state, 4, noise)) == 0


@pytest.mark.parametrize("name", ["tdmpc2-cheetah-run", "dreamerv3-walker-walk"])
def test_a_fitting_step_never_waits(name):
    spec, moments = PlanningSpec(), draw_moments(agent_of(name, EXACT), episodes_of(4), 2, 1, 2, 0)
    patch, given = Patch.from_spec(spec, 3, 64, 64), [moments.view(torch.arange(2), [0, 1])] * 6
    moments.candidates()
    for objective in OBJECTIVES:
        zero = torch.zeros(patch.shape)
        descent, rule = Descent(objective, patch, spec, zero.clone(), id), AutoStep(zero, 6)
        assert waits(partial(descent.run, rule, given)) == 0


@pytest.mark.parametrize("control", ["draganything", "sgi2v", "moft"])
def test_more_sampling_steps_and_updates_add_no_wait(control):
    model, scene = wmaudit.load(f"{control}-small"), sprites.clip(0)[0]

    def count(sampler):
        generator = model.generator(model.settings(control, sampler), EXACT)
        return waits(lambda: generator.generate(scene, torch.tensor(scene.paths)[None], [0]))

    updates = {} if control == "draganything" else {"iterations": 2}
    assert count(Sampler(steps=8, **updates)) == count(Sampler())
