"""The engines' names and dependencies, and the lazy import of their transports."""

from importlib import import_module
from importlib.util import find_spec

from opreg.comm.transports.interprocess import InterprocessTransport, LocalRank
from opreg.support.errors import CommError

THREADS = "threads"

_PACKAGES = {"mpi": "mpi4py", "torch": "torch"}
"""The package that each multi-process engine imports."""

ENGINES = (THREADS, *_PACKAGES)


def check_installed(engine: str) -> None:
    """Raise CommError if the package that the multi-process `engine` needs is missing."""
    if not find_spec(_PACKAGES[engine]):
        raise CommError(
            f"{_PACKAGES[engine]} is not installed; install opreg with its extra `{engine}`"
        )


def connect_transport(
    engine: str, world_size: int, timeout: float, local_rank: LocalRank | None = None
) -> InterprocessTransport:
    """Connect to the other ranks within `timeout` seconds. `local_rank` is for spawned ranks."""
    check_installed(engine)
    module = import_module(f"opreg.comm.transports.{engine}")
    transport: InterprocessTransport = module.connect_transport(world_size, timeout, local_rank)
    return transport
