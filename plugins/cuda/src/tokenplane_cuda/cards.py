"""Which cards there are, and why one cannot be used. Nothing here makes a context."""

import attrs

import tokenplane as tp
from tokenplane_cuda.compiler import target_for
from tokenplane_cuda.driver import DriverError, api, call

_OLDEST_DRIVER = 13_000
_OLDEST_CAPABILITY = 80
_DRIVER = "an NVIDIA driver for CUDA 13.0 or newer (release 580 and up)"


@attrs.frozen(kw_only=True)
class Card:
    index: int
    name: str
    capability: int
    """90 for compute capability 9.0."""
    multiprocessors: int
    shared_bytes: int
    """The most that one block may have."""
    l2_bytes: int
    persisting_bytes: int
    window_bytes: int

    @classmethod
    def describe(cls, index: int) -> "Card":
        device = call("cuDeviceGet", index)

        def attribute(name: str) -> int:
            return int(
                call("cuDeviceGetAttribute", getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
            )

        return cls(
            index=index,
            name=call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
            capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            persisting_bytes=attribute("MAX_PERSISTING_L2_CACHE_SIZE"),
            window_bytes=attribute("MAX_ACCESS_POLICY_WINDOW_SIZE"),
        )

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        """Only Hopper does. Later cards have other instructions in its place."""
        return self.capability == 90

    def target(self) -> int:
        """The architecture to compile for. Raises `UnsupportedError` if there is none."""
        if self.capability < _OLDEST_CAPABILITY:
            raise tp.UnsupportedError(
                f"{self.name} has compute capability {self.capability / 10}: use a card of 8.0 (Ampere) or newer"
            )
        return target_for(self.capability)


def driver_version() -> str:
    return _dotted(call("cuDriverGetVersion"))


def find_cards() -> list[Card]:
    """Raises `UnsupportedError`, with the remedy, if the driver is missing or too old."""
    try:
        version = call("cuDriverGetVersion")
    except (RuntimeError, OSError) as error:  # The bindings raise if there is no library to load.
        raise tp.UnsupportedError(f"no NVIDIA driver was found: install {_DRIVER}, or use another backend") from error
    if version < _OLDEST_DRIVER:
        raise tp.UnsupportedError(f"the driver is for CUDA {_dotted(version)}: install {_DRIVER}")
    try:
        call("cuInit", 0)
    except DriverError as error:
        raise tp.UnsupportedError(f"{error}: check nvidia-smi and CUDA_VISIBLE_DEVICES") from error
    return [Card.describe(index) for index in range(call("cuDeviceGetCount"))]


def probe() -> tp.Probe:
    """Cards keep the driver's numbers, so an old one beside a usable one is counted, and refused when it is opened."""
    try:
        cards = find_cards()
    except tp.TokenplaneError as error:
        return tp.Probe(devices=0, reason=str(error))
    notes, usable = [], False
    for card in cards:
        try:
            notes.append(f"cuda:{card.index} is {card.name} (sm_{card.target()})")
            usable = True
        except tp.UnsupportedError as error:
            notes.append(f"cuda:{card.index} cannot be used: {error}")
    reason = "; ".join(notes) or "the driver sees no card: check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return tp.Probe(devices=len(cards) * usable, reason=reason)


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
