"""The `torchsysid` command. Each subcommand is a module with a `run`, imported when it is used."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from torchsysid.cli.messages import complain
from torchsysid.cli.parser import parse
from torchsysid.cli.signals import INTERRUPTED, TERMINATED, Terminated, ending_on_sigterm
from torchsysid.errors import SysIdError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a name's letters
    arguments = parse(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            with ending_on_sigterm():
                import_module(f"{__name__}.{arguments.command}").run(arguments)
                sys.stdout.flush()
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        except (SysIdError, OSError) as error:
            complain("error", error)
            return 1
        except KeyboardInterrupt:
            complain("error", "interrupted.")
            return INTERRUPTED
        except Terminated:
            complain("error", "terminated.")
            return TERMINATED
    return 0
