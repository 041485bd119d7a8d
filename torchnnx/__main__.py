"""Checks this build against stock PyTorch, benchmarks it, or runs a script on it."""

import argparse
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from torchnnx import accelerated
from torchnnx.bench import command, self_check


def _run_script(script: str, arguments: Sequence[str]) -> None:
    """As `python script` would."""
    sys.argv[1:] = arguments
    sys.path[0] = str(Path(script).resolve().parent)
    with accelerated():
        runpy.run_path(script, run_name="__main__")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchnnx", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    command.add_arguments(commands.add_parser("bench", help="measure speed beside stock PyTorch"))
    run = commands.add_parser("run", help="run a script under torchnnx.accelerated()")
    run.add_argument("script", nargs=argparse.PARSER, help="its path, and then its arguments")
    options = parser.parse_args(arguments)
    if options.command == "bench":
        command.run(options)
    elif options.command == "run":
        script, *script_arguments = options.script
        if not Path(script).exists():
            run.error(f"there is no file {script}")
        _run_script(script, script_arguments)
    else:
        self_check.run()


if __name__ == "__main__":
    main()
