"""Finds the GPUs that `--gpus` means, without the time and memory that importing torch would take."""

import os
import re
import subprocess

from rerankq.errors import ConfigError

# By UUID, since CUDA and nvidia-smi may number the GPUs differently.
LIST_GPUS = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")


def choose_gpus(choice: str) -> dict[int, str]:
    """For "all" or "0,2": each GPU's number among the visible ones, and its name for CUDA_VISIBLE_DEVICES."""
    if not re.fullmatch(r"all|[0-9]+(,[0-9]+)*", choice):
        raise ConfigError(f"--gpus takes 'all' or numbers such as 0,2, not {choice!r}")
    if not (visible := _visible_gpus()):
        raise ConfigError("--gpus found no GPU; --processes runs several workers on the CPU")
    numbers = range(len(visible)) if choice == "all" else [int(number) for number in choice.split(",")]
    if len(set(numbers)) < len(numbers):
        raise ConfigError(f"--gpus names a GPU twice in {choice}")
    if max(numbers) >= len(visible):
        raise ConfigError(f"there is no GPU {max(numbers)}: those visible are 0 to {len(visible) - 1}")
    return {number: visible[number] for number in numbers}


def _visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.replace(",", " ").split() if name != "-1"]
    try:
        return subprocess.run(LIST_GPUS, capture_output=True, text=True, check=True).stdout.split()
    except FileNotFoundError:
        return []
    except subprocess.CalledProcessError as error:
        cause = " ".join((error.stdout + error.stderr).split())
        raise ConfigError(f"nvidia-smi cannot list the GPUs: {cause}") from error
