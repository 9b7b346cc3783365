"""The machines that the mock device can stand for, and their descriptions in the form that ttnn's driver reads."""

import json
from typing import NamedTuple


class Machine(NamedTuple):
    arch: str
    board_type: str
    boards: tuple[tuple[int, ...], ...]
    """The chips of each board. Of a Wormhole board only the first is on PCIe."""
    harvested: int
    """A mask of the rows or columns of cores that each chip has switched off."""
    coordinates: tuple[tuple[int, int], ...] = ()
    """Each Wormhole chip's place among the Ethernet links."""
    cables: tuple[tuple[int, int, int, int], ...] = ()
    """Chip, channel, chip, channel. A cable has two links, on that channel and the next."""


MACHINES = {
    "wormhole": Machine("wormhole_b0", "n150", ((0,),), 0b1, ((0, 0),)),
    "blackhole": Machine("blackhole", "p150", ((0,),), 0b1100_0000),
    "n300": Machine("wormhole_b0", "n300", ((0, 1),), 0b101, ((0, 0), (1, 0)), ((0, 8, 1, 0),)),
    "p300": Machine("blackhole", "p300", ((0, 1),), 0b1100_0000, cables=((0, 2, 1, 8),)),
    "t3k": Machine(
        "wormhole_b0", "n300", ((0, 4), (1, 5), (2, 6), (3, 7)), 0b101,
        coordinates=((1, 0), (1, 1), (2, 0), (2, 1), (0, 0), (0, 1), (3, 0), (3, 1)),
        cables=(
            (0, 8, 4, 0), (1, 8, 5, 0), (2, 8, 6, 0), (3, 8, 7, 0),  # Within each board.
            (0, 14, 1, 14), (2, 14, 3, 14), (4, 6, 5, 6), (6, 6, 7, 6), (0, 6, 2, 6), (1, 0, 3, 0),
        ),
    ),
}  # fmt: skip

_BOARD_CODES = {"n150": 0x0100018, "n300": 0x0100014, "p150": 0x40, "p300": 0x45}
"""The upper 28 bits of a board's id, by which the driver knows its type."""


def cluster_descriptor(machine):
    """The text of the driver's YAML file."""
    chips = sorted(chip for board in machine.boards for chip in board)
    is_blackhole = machine.arch == "blackhole"
    on_pcie = chips if is_blackhole else [board[0] for board in machine.boards]
    places = {chip: place for board in machine.boards for place, chip in enumerate(board)}
    cluster = {
        "arch": dict.fromkeys(chips, machine.arch),
        "asic_locations": places,
        "boards": [_board(machine, index) for index in range(len(machine.boards))],
        "chip_unique_ids": {chip: chip + 1 for chip in chips},
        "chips": {chip: [*place, 0, 0] for chip, place in enumerate(machine.coordinates)},
        "chips_with_mmio": [{chip: chip} for chip in on_pcie],
        "ethernet_connections": [
            [{"chip": first, "chan": first_channel + link}, {"chip": second, "chan": second_channel + link}]
            for first, first_channel, second, second_channel in machine.cables
            for link in range(2)
        ],
        "harvesting": {chip: _harvesting(machine, places[chip]) for chip in chips},
    }
    return json.dumps(cluster).replace('"', "")  # YAML's flow style.


def _board(machine, index):
    board_id = _BOARD_CODES[machine.board_type] << 36 | 1 << 32 | index + 1
    return [{"board_id": board_id}, {"board_type": machine.board_type}, {"chips": machine.boards[index]}]


def _harvesting(machine, place):
    masks = {"noc_translation": True, "harvest_mask": machine.harvested}
    if machine.arch == "blackhole":  # The two chips of a board use different PCIe ports.
        masks |= {"dram_harvesting_mask": 0, "eth_harvesting_mask": 0b1_0010_0000, "pcie_harvesting_mask": 2 - place}
    return masks
