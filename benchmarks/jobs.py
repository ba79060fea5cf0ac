"""Running a measurement in a process of its own."""

from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from typing import Any

Job = tuple[Any, ...]
"""A module, a function in it, and its arguments."""


def _run(module: str, function: str, *arguments: Any) -> Any:
    return getattr(import_module(f"benchmarks.{module}"), function)(*arguments)


def measure(job: Job) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_run, *job).result()
