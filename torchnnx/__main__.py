"""Checks this build against stock PyTorch, benchmarks it, or runs a script on it."""

import argparse
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from torchnnx import accelerated


def _run_script(script: str, arguments: Sequence[str]) -> None:
    """As `python script` would. Unlike `runpy`, this stays in force for what runs at exit."""
    path = Path(script).absolute()
    sys.argv[:] = [script, *arguments]
    sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = str(path)
    accelerated().__enter__()
    exec(compile(path.read_bytes(), path, "exec"), vars(module))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m torchnnx", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    bench = commands.add_parser("bench", help="measure speed beside stock PyTorch")
    run = commands.add_parser("run", help="run a script under torchnnx.accelerated()")
    run.add_argument("script", nargs=argparse.PARSER, help="its path, and then its arguments")
    arguments = sys.argv[1:] if arguments is None else arguments
    if "run" in arguments[:1]:
        script, *script_arguments = parser.parse_args(arguments).script
        if not Path(script).is_file():
            run.error(f"there is no file {script}")
        return _run_script(script, script_arguments)

    from torchnnx.bench import command, self_check  # which a script should not wait for

    command.add_arguments(bench)
    options = parser.parse_args(arguments)
    return command.run(options) if options.command == "bench" else self_check.run()


if __name__ == "__main__":
    main()
