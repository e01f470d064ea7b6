"""`stretchmap demo`."""

import shlex
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from stretchmap import example
from stretchmap.cli.analyses.running import analyse, title_of
from stretchmap.cli.connecting import DataDirOption, private_service
from stretchmap.cli.display.summary import print_summary
from stretchmap.cli.display.terminal import console
from stretchmap.client.outcomes import raise_unless_succeeded
from stretchmap.installation import require_service
from stretchmap_core.spec.catalog import DEFAULT_KIND
from stretchmap_core.spec.drafts import Draft


def demo(
    *,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port to serve on; 0 takes any free one.")
    ] = 8000,
    data_dir: DataDirOption = None,
) -> None:
    """Audit a bundled digit classifier, then serve until Ctrl-C."""
    require_service()
    with private_service(data_dir, port, warms_up=True) as client:
        draft = Draft(DEFAULT_KIND, {"model": example.MODEL}, example.DATA)
        analysis = analyse(client, draft, "the example", timeout=None, private=True)
        raise_unless_succeeded(analysis)
        print_summary(analysis, title_of(draft))
        lines = [
            f"Stretchmap is serving at {client.url} until you press Ctrl-C.",
            f"  In a browser:    {client.url}/",
            f"  The API:         {client.url}/docs",
            f"  This analysis:   {client.url}/v1/analyses/{analysis.id}",
            f"  With plots:      {client.url}/analyses/{analysis.id}",
            f"  Your own model:  {_command()} audit MODEL DATA --server {client.url}",
        ]
        # From here on Ctrl-C is the way to finish, not an interruption.
        with suppress(KeyboardInterrupt):
            console().print("\n".join(lines), soft_wrap=True)
            threading.Event().wait()


def _command() -> str:
    """How to call this program from a shell: `make run` does not put .venv on the PATH."""
    if shutil.which("stretchmap"):
        return "stretchmap"
    script = Path(sys.argv[0]).absolute()
    return shlex.join([str(script)] if script.name == "stretchmap" else [sys.executable, "-m", "stretchmap"])
