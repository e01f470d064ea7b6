"""Where a command's work is done: on a named server, or in a private service that lasts as long as the command."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from stretchmap.cli.display.terminal import note
from stretchmap.cli.flags import Flags, flag
from stretchmap.cli.operating.serving import running_service
from stretchmap.client import Client
from stretchmap.installation import require_service
from stretchmap_core.spec.errors import StretchmapError

_USE_A_SERVER = "Or use a running service, with --server URL or STRETCHMAP_SERVER."
DataDirOption = Annotated[
    Path | None, flag("DIR", "Keep uploads and results here. Default: STRETCHMAP_DATA_DIR, or a temporary folder.")
]


class Where(Flags):
    server: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            envvar="STRETCHMAP_SERVER",
            help="Use this running service, with the key in STRETCHMAP_API_KEY. Default: start a private one.",
        ),
    ] = None
    data_dir: DataDirOption = None
    retry_for: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to keep trying a server that is away or busy.")
    ] = 60

    def check_stored(self) -> None:
        """Refuse to look for earlier work in a private service that would start empty."""
        if self.server is not None:
            return
        require_service(_USE_A_SERVER)
        folder = self.data_dir or os.environ.get("STRETCHMAP_DATA_DIR")
        if not folder:
            raise StretchmapError("invalid_request", "Say where the earlier work is kept: give --server or --data-dir.")
        if not Path(folder).expanduser().is_dir():
            raise StretchmapError("invalid_request", f"There is no folder {folder}. Check --data-dir.")


@contextmanager
def connected(where: Where) -> Iterator[Client]:
    if where.server is not None and where.data_dir is not None:
        raise StretchmapError(
            "invalid_request", "--data-dir is for a private service. Drop it, or drop --server and STRETCHMAP_SERVER."
        )
    # Not a flag, because other users of a machine can read a command line.
    key = os.environ.get("STRETCHMAP_API_KEY")
    with (
        private_service(where.data_dir)
        if where.server is None
        else Client(where.server, api_key=key, retry_for=where.retry_for)
    ) as client:
        yield client


@contextmanager
def connected_to_stored(where: Where) -> Iterator[Client]:
    where.check_stored()
    with connected(where) as client:
        yield client


@contextmanager
def private_service(data_dir: Path | None, port: int = 0, *, warms_up: bool = False) -> Iterator[Client]:
    require_service(_USE_A_SERVER)
    # CI systems stop a job with SIGTERM, whose default action would skip the service's clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    note("Starting the service...")
    with ExitStack() as stack:
        if data_dir is None and not os.environ.get("STRETCHMAP_DATA_DIR"):
            # In the folder that `serve` defaults to, every model ever audited would pile up unseen.
            data_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stretchmap-")))
        url = stack.enter_context(running_service(data_dir, port=port, warms_up=warms_up))
        # Nobody would restart this service, so waiting for it is of little use.
        yield stack.enter_context(Client(url, retry_for=5))
