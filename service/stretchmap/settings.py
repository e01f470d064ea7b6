"""The operator's settings, from `STRETCHMAP_*` variables."""

import os
import sys
from pathlib import Path
from typing import Any, Literal

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from stretchmap_core.spec.errors import StretchmapError

_MIB = 2**20
_GIB = 2**30


def _user_folder(variable: str, usual: str, on_macos: str) -> Path:
    base = os.environ.get(variable) or f"~/{on_macos if sys.platform == 'darwin' else usual}"
    return Path(base, "stretchmap")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="STRETCHMAP_", env_ignore_empty=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    data_dir: Path = Field(
        default_factory=lambda: _user_folder("XDG_DATA_HOME", ".local/share", "Library/Application Support")
    )
    """Holds the database, the stored files and temporary files. Keep it on a local disk, since SQLite's locks fail on
    network file systems. Default: `~/.local/share/stretchmap`, or where `XDG_DATA_HOME` or macOS keeps such folders."""
    cache_dir: Path = Field(default_factory=lambda: _user_folder("XDG_CACHE_HOME", ".cache", "Library/Caches"))
    """Holds what can be rebuilt. Default: `~/.cache/stretchmap`, or likewise."""
    # These may hold passwords, which must stay out of logs and tracebacks.
    database_url: SecretStr | None = None
    """`postgresql://…`, which needs the extra `postgres`, or `sqlite:///…`. Default: a file in the data folder."""
    broker_url: SecretStr | None = None
    """The address of Redis. With it, `serve` runs no jobs, and `stretchmap worker` does."""
    storage_url: SecretStr | None = None
    """`s3://BUCKET/PREFIX` or `file:///FOLDER`. Default: `blobs/` in the data folder."""
    api_keys: SecretStr | None = None
    """`name:key,...`. With it, callers need a key, and each name is a tenant."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`info` logs each request and job, and `debug` adds what jobs print."""
    log_format: Literal["text", "json"] = "text"
    """`json` writes one object on each line."""
    allowed_hosts: str = ""
    """Host names, between commas, that a service without keys answers to beside `localhost`."""
    broker_ca_file: Path | None = None
    """A PEM file of private certificate authorities to trust for `rediss://`."""

    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses any GPUs, `cuda` insists on one, and `cpu` uses none."""
    concurrency: int = Field(1, ge=1, le=256)
    """How many analyses a worker runs at once on its CPU."""
    threads: int | None = Field(None, ge=1)
    """Threads for each job. Default: the cores, or a container's quota, over the concurrency."""
    job_memory: ByteSize | None = Field(None, ge=16 * _MIB)
    """What a job may allocate. Default: half the memory, over the concurrency."""
    job_seconds: float = Field(6 * 3600, gt=0)
    """The time for one attempt at an analysis, without its pauses."""
    stall_seconds: float = Field(600, ge=1)
    """How long an analysis may stay inside one call, as a model that loops does."""
    inspect_seconds: float = Field(300, gt=0)
    """The time for inspecting an upload."""
    lease_seconds: float = Field(20, ge=1, le=86_400)
    """How long a worker may be silent before its job is queued again."""
    max_attempts: int = Field(3, ge=1)
    """How many attempts a job may lose to dead workers or outages without finishing a shard."""
    slice_seconds: float = Field(10, ge=0)
    """How long an analysis keeps a worker before a waiting one gets a turn."""
    blob_cache_size: ByteSize = Field(ByteSize(10 * _GIB), ge=0)
    """How much of S3 a worker keeps in its data folder."""
    retention_days: float | None = Field(None, ge=1, le=36_500)
    """Workers remove analyses and uploads that nobody has used for this long. Default: keep everything."""

    webhook_hosts: str = ""
    """Where webhooks may go, between commas: `HOST`, `HOST:PORT` or `*.DOMAIN`. Without it they are off."""
    webhook_secrets: SecretStr | None = None
    """What signs them, between commas: `whsec_…` for everyone, or `TENANT:whsec_…`."""
    webhook_retry_seconds: float = Field(5, gt=0, le=3600)
    """The wait before a webhook's first retry. Each later one is three times the last."""
    job_disk: ByteSize = Field(ByteSize(100 * _GIB), ge=_MIB)
    """What a job may write, unpacked archives and artifacts included."""
    confinement: Literal["auto", "off"] = "auto"
    """`auto` confines jobs as far as the kernel allows, and `off` does not."""
    allow_unconfined: bool = False
    """Lets a worker that others can reach open TorchScript and `.pt2` files without confinement."""

    max_points: int = Field(10_000_000, ge=1, lt=2**63)
    """The most points in one analysis."""
    max_upload_size: ByteSize = Field(ByteSize(20 * _GIB), ge=1)
    """The largest upload. It takes twice its size on disk while it is stored."""
    max_graph_nodes: int = Field(200_000, ge=1)
    """The most operators in a model, with functions expanded and loops unrolled."""
    max_upload_files: int = Field(100_000, ge=1)
    """The most files in one upload."""
    max_unpacked_size: ByteSize = Field(ByteSize(40 * _GIB), ge=1)
    """The most that an archive may expand to."""
    max_json_size: ByteSize = Field(ByteSize(16 * _MIB), ge=1)
    """The largest body of an analysis or a verdict."""
    max_connections: int = Field(4096, ge=1)
    """The most requests of a tenant that wait in each API process. A quarter more may be open in all."""
    max_queued_jobs: int = Field(10_000, ge=1)
    """The most unfinished analyses of a tenant, and likewise its pending uploads."""
    max_requests_per_minute: int = Field(12_000, ge=1, lt=2**63)
    """The most requests of a tenant to all API processes together. It applies only with keys."""

    @field_validator("data_dir", "cache_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        # Children run in another working directory.
        return folder.expanduser().absolute()

    @field_validator("log_level", mode="before")
    @classmethod
    def _lowered(cls, level: Any) -> Any:
        return level.lower() if isinstance(level, str) else level


def load_settings(data_dir: Path | None = None) -> Settings:
    """The settings in the environment; `data_dir`, when given, wins over its variable."""
    try:
        return Settings() if data_dir is None else Settings(data_dir=data_dir)
    except ValidationError as error:
        faults = (f"STRETCHMAP_{str(fault['loc'][0]).upper()}: {fault['msg']}." for fault in error.errors())
        raise StretchmapError("invalid_settings", " ".join(faults)) from None
