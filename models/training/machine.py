"""Where and how a run computes: devices, processes, precision and accumulation."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy

from unihead_models.common.devices import choose_device, default_workers
from unihead_models.errors import UserError

_LIGHTNING_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
PIXELS_PER_PASS = 2 * 800 * 1333  # What the papers gave each GPU.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM's batch and interactive steps have ids from here up.


@dataclass(frozen=True)
class Machine:
    """The choices that a run may change when it resumes."""

    device: str
    nodes: int
    processes_per_node: int
    precision: str
    workers: int
    compile: bool

    @classmethod
    def detect(
        cls, device: str, processes: int | None, precision: str, workers: int | None, compile: bool
    ) -> "Machine":
        """Fill in what the user left open, from the hardware and from torchrun or SLURM."""
        chosen = choose_device(device)
        gpus = torch.cuda.device_count() if chosen.type == "cuda" else None
        nodes, per_node = _launched_processes() or (1, processes or gpus or 1)
        if processes and processes != per_node:
            raise UserError(
                f"--processes is {processes}, but the launcher started {per_node} here."
            )
        if gpus is not None and per_node > gpus:
            raise UserError(f"{per_node} processes need a GPU each, and PyTorch finds {gpus}.")
        if precision == "auto":
            # Without instructions for it, a CPU would only emulate bfloat16.
            is_native = chosen.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
            precision = "bf16" if is_native else "32"
            if gpus:
                precision = "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "16"
        if precision == "16" and not gpus:
            raise UserError("--precision 16 needs a CUDA device. Use bf16 or 32.")
        workers = default_workers(chosen, per_node) if workers is None else workers
        return cls(chosen.type, nodes, per_node, precision, workers, compile)

    @property
    def processes(self) -> int:
        """The number of processes on all nodes."""
        return self.nodes * self.processes_per_node

    def is_first_process(self) -> bool:
        """Tell whether this is the one that writes. Lightning starts the others by this command."""
        environment = _environment()
        if isinstance(environment, LightningEnvironment):
            return self.processes == 1 or environment.local_rank() == 0
        return environment.global_rank() == 0

    def passes(self, batch_size: int, image_size: tuple[int, int]) -> int:
        """Return the fewest equal passes that keep a step within the papers' device memory."""
        share = batch_size // self.processes
        fit = max(1, PIXELS_PER_PASS // (image_size[0] * image_size[1]))
        return next(n for n in range(1, share + 1) if share % n == 0 and share // n <= fit)

    def trainer_arguments(self) -> dict[str, Any]:
        """Return the arguments of Lightning's `Trainer` that say where it runs."""
        arguments: dict[str, Any] = {
            "accelerator": self.device,
            "devices": self.processes_per_node,
            "num_nodes": self.nodes,
            "precision": _LIGHTNING_PRECISIONS[self.precision],
            "plugins": [_environment()],
        }
        if self.processes > 1:
            # Running statistics matter only to validation, which shares them out itself.
            arguments["strategy"] = DDPStrategy(broadcast_buffers=False)
        return arguments


def _launched_processes() -> tuple[int, int] | None:
    """Return the nodes and the processes on each, if a launcher started this one."""
    if TorchElasticEnvironment.detect():
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return int(os.environ["WORLD_SIZE"]) // per_node, per_node
    if not _is_one_of_several_slurm_tasks():
        return None
    nodes, tasks = int(os.environ.get("SLURM_NNODES", 1)), int(os.environ["SLURM_NTASKS"])
    if os.environ.get("SLURM_NTASKS_PER_NODE") != f"{tasks / nodes:g}":
        raise UserError(
            "Under SLURM, ask for --ntasks-per-node, one for each GPU, and use them all."
        )
    return nodes, tasks // nodes


def _environment() -> ClusterEnvironment:
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if _is_one_of_several_slurm_tasks():
        return SLURMEnvironment(auto_requeue=False)  # A requeued job resumes by itself.
    return LightningEnvironment()


def _is_one_of_several_slurm_tasks() -> bool:
    """Tell a task of `srun` from a shell or a batch script, which has the same count of tasks.

    Lightning goes by the job's name, but the tasks that a shell starts inherit that too.
    """
    variables = os.environ
    if int(variables.get("SLURM_NTASKS", 1)) < 2 or "SLURM_PROCID" not in variables:
        return False
    if step := variables.get("SLURM_STEP_ID"):
        is_shell = "SLURM_PTY_PORT" in variables or not 0 <= int(step) < _FIRST_SPECIAL_STEP
    else:
        is_named_shell = variables.get("SLURM_JOB_NAME") in ("bash", "interactive")
        is_shell = is_named_shell or variables.get("ENVIRONMENT") == "BATCH"
    if is_shell and (task := int(variables["SLURM_PROCID"])):
        raise UserError(
            f"This is SLURM's task {task}, but its variables are those of an interactive shell, "
            "so each task would train alone. Use sbatch or salloc with srun, or one task with "
            "--processes."
        )
    return not is_shell
