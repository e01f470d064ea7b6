"""The list of commands."""

import copy
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from stretchmap.cli import resources
from stretchmap.cli.analyses.commands import command_for
from stretchmap.cli.flags import with_groups
from stretchmap.cli.gating import policy
from stretchmap.cli.gating.gate import verdict
from stretchmap.cli.inspect import inspect
from stretchmap.cli.operating.demo import demo
from stretchmap.cli.operating.doctor import doctor
from stretchmap.cli.operating.serving import serve, worker
from stretchmap.cli.operating.verify import verify
from stretchmap_core.spec.catalog import KINDS
from stretchmap_core.spec.version import VERSION

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"stretchmap {VERSION}")
        raise typer.Exit


@app.callback()
def _stretchmap(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Audit the geometry of trained neural networks."""


for kind in KINDS.values():
    app.command(kind.command_name, help=kind.help)(with_groups(command_for(kind)))

_COMMANDS: tuple[Callable[..., None], ...] = (
    inspect,
    verdict,
    resources.list_,
    resources.show,
    resources.cancel,
    resources.delete,
    resources.download,
    demo,
    serve,
    worker,
    verify,
    doctor,
)
for command in _COMMANDS:
    app.command(command.__name__.strip("_").replace("_", "-"))(with_groups(command))

_policy = typer.Typer(help="Write policies.", no_args_is_help=True, rich_markup_mode=None)
_policy.command()(with_groups(policy.init))
app.add_typer(_policy, name="policy")


def app_for(arguments: Sequence[str]) -> typer.Typer:
    """The app with only the command that the arguments name. Typer would build the flags of all before it ran one."""
    named = [each for each in app.registered_commands if each.name in arguments[:1]]
    narrowed = copy.copy(app)
    narrowed.registered_commands = named or app.registered_commands
    return narrowed
