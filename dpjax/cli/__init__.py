"""The `dpjax` command: its flags, and the commands that join several parts of the library."""

from dpjax.cli.command import main

__all__ = ["main"]
