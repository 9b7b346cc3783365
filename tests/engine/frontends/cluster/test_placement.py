"""What needs no Ray."""

import sys

import pytest

from tests.support.batch_files import config, request, write_lines
from tokenplane import TokenplaneError, UnsupportedError
from tokenplane_engine.frontends.cli.app import build_app
from tokenplane_engine.frontends.cluster.placement import Placement, cpus_each, place


@pytest.mark.parametrize(
    ("cpus", "replicas", "threads", "each"),
    [([8], 2, None, 4), ([8], 3, None, 2), ([16, 4, 0], 2, None, 8), ([6, 6], 3, None, 3), ([8], 2, 3, 3)],
)
def test_replicas_share_the_cores_so_that_all_fit(cpus, replicas, threads, each):
    assert cpus_each([{"CPU": float(count)} for count in cpus], replicas, threads, None, "here") == each


def test_replicas_that_could_never_start_are_refused():
    nodes = [{"CPU": 64.0}, {"CPU": 8.0, "GPU": 2.0}, {"GPU": 4.0}]
    assert cpus_each(nodes, 2, None, "GPU", "here") == 1
    with pytest.raises(UnsupportedError, match="takes 1 CPU and 1 GPU, and here has room for 2, not 3"):
        cpus_each(nodes, 3, None, "GPU", "here")
    with pytest.raises(UnsupportedError, match="takes 40 CPU, and here has room for 1, not 2"):
        cpus_each(nodes, 2, 40, None, "here")


@pytest.mark.parametrize(
    ("accelerator", "asked"),
    [(None, {"resources": {}}), ("GPU", {"num_gpus": 1}), ("TTNPU", {"resources": {"TTNPU": 1}})],
)
def test_a_replica_asks_for_one_device(accelerator, asked):
    assert Placement(config=config("model"), cpus=3, accelerator=accelerator).actor_options() == {"num_cpus": 3} | asked


def test_a_sharded_replica_asks_for_all_its_chips():
    placement = Placement(config=config("model"), cpus=1, accelerator="TTNPU", chips=4)
    assert placement.actor_options() == {"num_cpus": 1, "resources": {"TTNPU": 4}}
    with pytest.raises(UnsupportedError, match="takes 1 CPU and 4 TTNPU, and here has room for 1, not 2"):
        cpus_each([{"CPU": 8, "TTNPU": 6}, {"CPU": 8, "TTNPU": 2}], 2, None, "TTNPU", "here", 4)


@pytest.mark.parametrize(
    ("settings", "replicas", "cause"),
    [
        ({"backend": "cpu:0"}, 2, "Ray chooses the devices"),
        ({"backend": "none"}, 2, "not installed"),
        ({"threads": 0}, 2, "threads must be 1 or more"),
        ({}, 10**6, "from 1 to 1024"),
    ],
)
def test_bad_options_are_refused_before_ray_starts(settings, replicas, cause):
    with pytest.raises(TokenplaneError, match=cause), place(config("model", **settings), replicas, None):
        pass
    assert "ray" not in sys.modules


@pytest.mark.parametrize("command", ["batch", "serve"])
def test_without_ray_the_error_names_the_extra(model, source, target, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    files = [write_lines(source, [request(0)]), target] * (command == "batch")
    with pytest.raises(UnsupportedError, match=r"ray is not installed: install tokenplane\[ray\]"):
        build_app(command)([command, *map(str, [model, *files]), "--replicas", "2"])
    assert not target.exists()
