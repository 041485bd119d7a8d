"""Runs commands under time limits, and keeps their output and outcomes whatever becomes of them."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any


@dataclass
class Step:
    name: str
    command: Sequence[str | Path]
    seconds: float
    environment: dict[str, str] = field(default_factory=dict)


def write_json(path: Path, value: Any) -> None:
    """Replaces the file at once, so that it is whole even if this process is killed."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value, indent=1) + "\n")
    draft.replace(path)


def _signal_group(process: subprocess.Popen[str], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


class Steps:
    """Writes NAME.log and NAME.json to the folder as it goes, and ends within `seconds`.

    A step that overruns is interrupted, on which pytest reports what has failed so far, and is
    killed `grace` seconds later.
    """

    def __init__(self, folder: Path, name: str, seconds: float, grace: float = 10) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._log, self._report = folder / f"{name}.log", folder / f"{name}.json"
        self._log.write_text("")
        self._start, self._seconds, self._grace = time.monotonic(), seconds, grace
        self._outcomes: dict[str, dict[str, Any]] = {}
        self._writing = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()

    def run(self, step: Step) -> bool:
        """Returns whether it passed."""
        began = time.monotonic()
        limit = min(step.seconds, self._start + self._seconds - self._grace - began)
        if limit <= 0:
            self.record(step.name, "not run: out of time")
            return False
        self.record(step.name, "running")
        self._say(step.name, "$ " + shlex.join(map(str, step.command)))
        try:
            status = self._execute(step, limit)
        except OSError as error:
            status = f"failed: {error}"
        self.record(step.name, status, time.monotonic() - began)
        return status == "passed"

    def run_together(self, steps: Sequence[Step], jobs: int) -> None:
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(self.run, steps))

    def stop(self) -> None:
        """Interrupts the steps that are running, and starts no more."""
        self._seconds = 0
        for process in list(self._running):
            _signal_group(process, signal.SIGINT)

    def record(self, name: str, status: str, seconds: float = 0) -> None:
        with self._writing:
            self._outcomes[name] = {"status": status, "seconds": round(seconds, 1)}
            write_json(self._report, self._outcomes)
        if status != "running":
            self._say(name, f"{status}, after {seconds:.0f} s")

    def failures(self) -> list[str]:
        statuses = {name: outcome["status"] for name, outcome in self._outcomes.items()}
        return [f"{name}: {status}" for name, status in statuses.items() if status != "passed"]

    def _execute(self, step: Step, limit: float) -> str:
        process = subprocess.Popen(
            step.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **step.environment},
            errors="replace",
            start_new_session=True,  # so that its children can be stopped with it
        )
        self._running.add(process)
        reader = threading.Thread(target=self._read, args=(step.name, process.stdout), daemon=True)
        reader.start()
        try:
            code = process.wait(limit)
            status = f"failed: exit status {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
            _signal_group(process, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self._grace)
        finally:
            # Not waited for: a process that is stuck in the driver may never end.
            _signal_group(process, signal.SIGKILL)
            self._running.remove(process)
        reader.join(2)
        return status

    def _read(self, name: str, stream: IO[str]) -> None:
        with stream:
            for line in stream:
                self._say(name, line.rstrip())

    def _say(self, name: str, text: str) -> None:
        line = f"{time.monotonic() - self._start:4.0f} [{name}] {text}"
        with self._writing, self._log.open("a", encoding="utf-8") as log:
            print(line, file=log)
            print(line, flush=True)
