"""What SLURM's variables say about this process."""

import os

import pytest

from unihead_models.errors import UserError
from unihead_models.training.machine import Machine

FOUR_TASKS = {"NTASKS": 4, "NTASKS_PER_NODE": 4, "NNODES": 1, "NODEID": 0}


@pytest.fixture
def detect(monkeypatch):
    def under(batch=False, **variables):
        named = {f"SLURM_{key}": str(value) for key, value in (FOUR_TASKS | variables).items()}
        monkeypatch.setattr(os, "environ", named | ({"ENVIRONMENT": "BATCH"} if batch else {}))
        return Machine.detect("cpu", None, "auto", None, False)

    return under


@pytest.mark.parametrize("name", ["train", "bash", "interactive"])
@pytest.mark.parametrize("task", [0, 3])
def test_sruns_tasks_train_together_whatever_the_jobs_name(detect, name, task):
    machine = detect(JOB_NAME=name, STEP_ID=0, PROCID=task, LOCALID=task, batch=True)
    (environment,) = machine.trainer_arguments()["plugins"]
    assert (machine.processes, environment.global_rank()) == (4, task)
    assert machine.is_first_process() == (task == 0)


@pytest.mark.parametrize(
    "variables",
    [
        {"JOB_NAME": "interactive"},
        {"JOB_NAME": "mine", "PROCID": 0, "STEP_ID": 4294967290},
        {"JOB_NAME": "zsh", "PROCID": 0, "STEP_ID": 0, "PTY_PORT": 40000},
        {"JOB_NAME": "mine", "PROCID": 0, "batch": True},
    ],
    ids=["salloc", "salloc's own step", "srun --pty", "sbatch without srun"],
)
def test_a_shell_waits_for_no_other_task(detect, variables):
    machine = detect(**variables)
    (environment,) = machine.trainer_arguments()["plugins"]
    assert (machine.processes, environment.creates_processes_externally) == (1, False)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"JOB_NAME": "bash"}, "each task would train alone"),
        ({"STEP_ID": 1, "PTY_PORT": 40000}, "each task would train alone"),
        ({"STEP_ID": 1, "NTASKS_PER_NODE": 8}, "--ntasks-per-node"),
    ],
)
def test_tasks_that_cannot_find_each_other_are_refused(detect, variables, message):
    with pytest.raises(UserError, match=message):
        detect(PROCID=3, LOCALID=3, **variables)
