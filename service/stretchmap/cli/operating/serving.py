"""`stretchmap serve` and `stretchmap worker`, and the private service behind a local audit.

Imports are inside the functions, since the light client lacks those modules and most commands do not need them.
"""

import ipaddress
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer

from stretchmap import logs
from stretchmap.installation import require_service
from stretchmap_core.spec.errors import StretchmapError

if TYPE_CHECKING:
    from stretchmap.api.access.keyring import Keyring
    from stretchmap.settings import Settings
    from stretchmap.store.opening import Store

_log = logging.getLogger("stretchmap")
_DataDir = Annotated[
    Path | None,
    typer.Option(help="Where uploads and results are kept. Default: STRETCHMAP_DATA_DIR, or a per-user folder."),
]


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")] = 8000,
    data_dir: _DataDir = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback although STRETCHMAP_API_KEYS is not set.")
    ] = False,
) -> None:
    """Run the HTTP API and the web page. It also runs the jobs, unless STRETCHMAP_BROKER_URL hands them to workers."""
    with _command(data_dir) as settings, _service(settings, host, port, allow_anonymous=allow_anonymous) as url:
        _log.info("Serving on %s with data in %s", url, settings.data_dir)
        _wait_for_signal()


def worker(data_dir: _DataDir = None) -> None:
    """Run jobs for a service that has the same STRETCHMAP_BROKER_URL, database and storage."""
    with _command(data_dir) as settings:
        from stretchmap.dispatch import Dispatcher
        from stretchmap.store.opening import open_store
        from stretchmap_worker.sandbox.sandbox import Sandbox
        from stretchmap_worker.supervisor.gpus import usable_gpus
        from stretchmap_worker.supervisor.worker import Worker

        if settings.broker_url is None:
            detail = "A separate worker needs STRETCHMAP_BROKER_URL. Without one, `stretchmap serve` runs jobs itself."
            raise StretchmapError("invalid_settings", detail)
        with (
            closing(Dispatcher(settings)) as dispatcher,
            open_store(settings) as store,
            closing(Sandbox(settings)) as sandbox,
            closing(Worker(settings, store, dispatcher, sandbox, usable_gpus(settings, sandbox))),
        ):
            _log.info("Working with data in %s", settings.data_dir)
            _wait_for_signal()


@contextmanager
def running_service(
    data_dir: Path | None, host: str = "127.0.0.1", port: int = 0, *, warms_up: bool = False
) -> Iterator[str]:
    """Run the API and a worker in this process, and yield the base URL. Unfinished jobs are left queued at the end.

    The service is private: it keeps everything in the data folder, whatever database, broker and storage are set,
    and asks for no key. It skips the test of each GPU, which takes seconds: a job that fails there reruns on the CPU.
    `warms_up` pays only if many jobs are to come.
    """
    from stretchmap.settings import load_settings

    ignored = dict.fromkeys(["database_url", "broker_url", "storage_url", "api_keys"])
    settings = load_settings(data_dir).model_copy(update=ignored)
    with _service(settings, host, port, prove_gpus=False, warms_up=warms_up) as url:
        yield url


@contextmanager
def _service(
    settings: "Settings",
    host: str,
    port: int,
    *,
    allow_anonymous: bool = False,
    prove_gpus: bool = True,
    warms_up: bool = True,
) -> Iterator[str]:
    from stretchmap.api.access.keyring import Keyring
    from stretchmap_worker.sandbox.sandbox import Sandbox

    keyring = Keyring(settings.api_keys)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, port, loopback_only=not (keyring or allow_anonymous)))
        # Started before the imports below, so that torch loads meanwhile.
        reachable = not ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        sandbox = None
        if not settings.broker_url:
            sandbox = stack.enter_context(closing(Sandbox(settings, reachable=reachable, warms_up=warms_up)))

        from stretchmap.api.context import Context
        from stretchmap.api.server import serving
        from stretchmap.dispatch import Dispatcher
        from stretchmap.store.opening import open_store
        from stretchmap.webhooks.sender import sending_webhooks
        from stretchmap_worker.supervisor.gpus import usable_gpus
        from stretchmap_worker.supervisor.worker import Worker

        dispatcher = stack.enter_context(closing(Dispatcher(settings)))
        store = stack.enter_context(open_store(settings))
        stack.enter_context(sending_webhooks(settings, store))
        check = None
        if sandbox:
            gpus = usable_gpus(settings, sandbox if prove_gpus else None)
            check = stack.enter_context(closing(Worker(settings, store, dispatcher, sandbox, gpus))).check
        stack.enter_context(serving(Context(settings, store, dispatcher, check, beyond_loopback=reachable), listener))

        address, port = listener.getsockname()[:2]
        if keyring:
            _advise_on_keys(keyring, store)
        elif warning := exposure_warning(address):
            _log.warning(warning)
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        yield f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _advise_on_keys(keyring: "Keyring", store: "Store") -> None:
    from stretchmap.store.sql.tables import DEFAULT_TENANT
    from stretchmap.store.upkeep.census import has_data

    if names := keyring.guessable:
        _log.warning("A key of %s is short enough to guess. Make one with `openssl rand -hex 24`.", ", ".join(names))
    if DEFAULT_TENANT not in keyring.tenants and has_data(store, DEFAULT_TENANT):
        _log.warning("To reach what was stored before there were keys, add a key with the name `%s`.", DEFAULT_TENANT)


def exposure_warning(address: str) -> str | None:
    if ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"Listening on {address}, beyond this machine, with no authentication. Anyone who can connect can read and "
        "delete every upload, and can run code as this user, because a model file is a program. Set "
        "STRETCHMAP_API_KEYS unless you trust the whole network."
    )


def _listen(host: str, port: int, *, loopback_only: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # For a name with both kinds of address, IPv4 is the one that every client tries.
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            detail = (
                f"--host {host} would let anyone on the network read, delete and run models here. Set "
                "STRETCHMAP_API_KEYS, or pass --allow-anonymous if you trust the whole network."
            )
            raise StretchmapError("invalid_settings", detail)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        detail = f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port."
        raise StretchmapError("invalid_settings", detail) from error
    # Connections inherit this. Without it, a body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _command(data_dir: Path | None) -> Iterator["Settings"]:
    """Set up a long-running command: logging, a tidy end on a signal, and one line for a failure to start."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        require_service()
        from stretchmap.settings import load_settings

        settings = load_settings(data_dir)
        logs.configure(settings.log_level, settings.log_format)
        with suppress(KeyboardInterrupt):
            yield settings
    except StretchmapError as error:
        typer.echo(f"Error: {error.detail}", err=True)
        raise typer.Exit(2) from None


def _interrupt(_number: int, _frame: FrameType | None) -> None:
    # A second signal ends the process at once. Children notice and die, and leases run out.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


def _wait_for_signal() -> None:
    # Not `signal.pause`, which sleeps on when the kernel hands the signal to another thread.
    while True:
        time.sleep(0.5)
