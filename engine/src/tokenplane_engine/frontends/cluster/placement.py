"""Gives each replica a device of its own, by what the backend declares: one of Ray's accelerators, or cores."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from tokenplane import (
    InvalidInputError,
    PluginError,
    TokenplaneError,
    UnsupportedError,
    find_backend,
    host_threads,
    inspect_backend,
)
from tokenplane_engine.checkpoints.source import find_commit, log_commit
from tokenplane_engine.frontends.batch.identity import name_backend
from tokenplane_engine.frontends.cluster.connection import connect
from tokenplane_engine.frontends.service import ServiceConfig

MAX_REPLICAS = 1024

log = logging.getLogger("tokenplane")


@attrs.frozen(kw_only=True)
class Placement:
    """What one replica asks Ray for, and what it then opens."""

    config: ServiceConfig
    cpus: int
    accelerator: str | None
    chips: int = 1
    """How many of that accelerator."""

    def actor_options(self) -> dict[str, Any]:
        if self.accelerator == "GPU":  # Ray takes this one under a name of its own.
            return {"num_cpus": self.cpus, "num_gpus": self.chips}
        return {"num_cpus": self.cpus, "resources": {self.accelerator: self.chips} if self.accelerator else {}}

    def config_here(self) -> ServiceConfig:
        """Return the configuration for the calling replica. Ray shows it only its own accelerators, from 0 on."""
        import ray

        if _given_count(self.config, "threads"):
            return self.config
        here = ray.get_runtime_context().get_node_id()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
        # Ray may count hyperthreads, so the replica's share of Ray's CPUs is taken of the physical cores.
        threads = max(1, min(self.cpus, int(host_threads() * self.cpus / node["Resources"]["CPU"])))
        return attrs.evolve(self.config, settings={**self.config.settings, "threads": threads})


@contextlib.contextmanager
def place(config: ServiceConfig, replicas: int, address: str | None) -> Iterator[Placement]:
    """Connect to Ray, and work out what each replica asks for.

    Replicas that could never all start are refused, because Ray would wait for them for ever.
    """
    if not 1 <= replicas <= MAX_REPLICAS:
        raise InvalidInputError(f"--replicas must be from 1 to {MAX_REPLICAS}, not {replicas}")
    config = _with_absolute_paths(name_backend(config))
    accelerator, devices = _declared_device(config.settings["backend"], local=address is None)
    threads = _given_count(config, "threads")
    chips = _given_count(config, "tensor_parallel_size") or 1
    local = {"CPU": max(host_threads(), replicas * (threads or 1))}
    if accelerator:
        local[accelerator] = devices
    if address is None:
        cpus = cpus_each([local], replicas, threads, accelerator, "this machine", chips)
    with connect(address, local):
        if address is not None:
            import ray

            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            cpus = cpus_each(nodes, replicas, threads, accelerator, "the cluster", chips)
        yield Placement(config=_at_one_commit(config), cpus=cpus, accelerator=accelerator, chips=chips)


def cpus_each(
    nodes: Sequence[Mapping[str, float]],
    replicas: int,
    threads: int | None,
    accelerator: str | None,
    where: str,
    chips: int = 1,
) -> int:
    """Return the CPUs of each replica: `threads` if given, 1 beside an accelerator, or else the most that all get."""

    def replicas_that_fit(cpus: int) -> int:
        total = 0.0
        for node in nodes:
            room = node.get("CPU", 0) // cpus
            if accelerator:
                room = min(room, node.get(accelerator, 0) // chips)
            total += room
        return int(total)

    least = threads or 1
    room = replicas_that_fit(least)
    if room < replicas:
        needs = f"{least} CPU and {chips} {accelerator}" if accelerator else f"{least} CPU"
        raise UnsupportedError(
            f"each replica takes {needs}, and {where} has room for {room}, not {replicas}: lower --replicas"
        )
    if threads or accelerator:
        return least
    cpus = int(max(node.get("CPU", 0) for node in nodes))
    while replicas_that_fit(cpus) < replicas:
        cpus -= 1
    return cpus


def _at_one_commit(config: ServiceConfig) -> ServiceConfig:
    """Put each hub model's commit in place of its branch or tag, which may differ between nodes, or move meanwhile."""
    settings = dict(config.settings)
    if commit := _commit_of(config.model, settings.get("revision")):
        settings["revision"] = commit
    sides = [
        attrs.evolve(side, revision=_commit_of(side.model, side.revision) or side.revision)
        for side in config.side_models
    ]
    return attrs.evolve(config, settings=settings, side_models=tuple(sides))


def _commit_of(model: str, revision: str | None) -> str | None:
    try:
        commit = find_commit(model, revision)
    except TokenplaneError as error:  # The other nodes may have the model, or the means to download it.
        log.warning("each replica finds the model by itself, because this node could not: %s", error)
        return None
    log_commit(model, commit)
    return commit


def _declared_device(name: str, *, local: bool) -> tuple[str | None, int]:
    """Return the backend's name for its accelerator in Ray, and the number of its devices on this machine."""
    if ":" in name:
        raise InvalidInputError(f"with --replicas Ray chooses the devices: give {name} without its index")
    # A cluster's devices need not be on the machine that runs the command.
    info = find_backend(name) if local else inspect_backend(name)
    if info.backend is None:
        raise PluginError(info.reason if info.state == "missing" else f"backend {name} is broken: {info.reason}")
    if info.backend.cluster_resource is None and info.devices > 1:
        raise UnsupportedError(
            f"{name} declares no cluster_resource, so Ray cannot share out its {info.devices} devices"
        )
    return info.backend.cluster_resource, info.devices


def _given_count(config: ServiceConfig, name: str) -> int | None:
    """Return a setting that may also be given as the backend's option."""
    count = config.settings.get(name)
    if count is None:
        count = (config.settings.get("backend_options") or {}).get(name)
    if count is not None and (type(count) is not int or count < 1):
        raise InvalidInputError(f"{name} must be 1 or more, not {count!r}")
    return count


def _with_absolute_paths(config: ServiceConfig) -> ServiceConfig:
    """Make each local path absolute, because a cluster's workers do not start in this process's folder."""

    def absolute(source: Any) -> Any:
        if not isinstance(source, str):
            return source
        is_local = os.path.exists(source) or os.path.isdir(source.rpartition(":")[0])  # FOLDER:TAG is a GGUF model.
        return os.path.abspath(source) if is_local else source

    settings = dict(config.settings)
    if isinstance(speculative := settings.get("speculative"), dict) and "model" in speculative:
        settings["speculative"] = speculative | {"model": absolute(speculative["model"])}
    adapters = {name: absolute(source) for name, source in config.adapters.items()}
    name = config.name or config.model
    sides = tuple(attrs.evolve(side, model=absolute(side.model)) for side in config.side_models)
    model = absolute(config.model)
    return attrs.evolve(config, model=model, name=name, adapters=adapters, settings=settings, side_models=sides)
