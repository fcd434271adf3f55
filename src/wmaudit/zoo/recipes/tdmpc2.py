"""A bundled TD-MPC2 agent: a teacher on states, a student on pixels, then a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors.torch
import yaml

from wmaudit.core import files
from wmaudit.planning import envs
from wmaudit.planning.models.tdmpc2.checkpoint import RunConfig
from wmaudit.planning.models.tdmpc2.network import WorldModel
from wmaudit.zoo.recipes.tdmpc2_student import train_student
from wmaudit.zoo.recipes.teacher import REPEAT, train_teacher

# Upstream's far wider search gains nothing on models this small, and trips the walker.
PLANNER: dict[str, Any] = {"num_samples": 64, "num_pi_trajs": 32, "num_elites": 8, "iterations": 2}


def export(model: WorldModel, task: str, folder: Path) -> None:
    """Write what a user's run has: the weights, and a config."""
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    files.write(folder / "model.safetensors", safetensors.torch.save(tensors))
    config = RunConfig(
        task=task.removeprefix("dmc/"), num_bins=model.architecture.bins, shadows=False, **PLANNER
    )
    files.write(folder / "config.yaml", yaml.safe_dump(config.model_dump()).encode())


def train(folder: Path, task: str, teacher_rounds: int, student_rounds: int) -> None:
    task = envs.canonical(task)
    envs.make(envs.EnvSettings(task, REPEAT)).close()  # a missing renderer shows before long work
    teacher = train_teacher(task, teacher_rounds, folder / "state" / "teacher.pt")
    student = train_student(task, teacher, student_rounds, folder / "state" / "student.pt")
    export(student, task, folder)
