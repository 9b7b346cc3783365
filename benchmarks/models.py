"""The models that the benchmarks run, and the speed that we aim for with each."""

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PRECISIONS = ["16-bit", "int8", "int4"]

_TARGETS = {
    "SmolLM2": {
        "16-bit": {"decode": 1.3, "long": 1.5, "prefill": 1.15, "batch": 1.6},
        "int8": {"decode": 1.4, "long": 1.5, "prefill": 1.1, "batch": 2.0},
        "int4": {"decode": 1.5, "prefill": 1.3},
    },
    "granite": {precision: {"decode": 1.3, "prefill": 1.3} for precision in PRECISIONS},
}


def family_of(model: str) -> str:
    """The first word of the model's name."""
    return model.split("/")[-1].split("-")[0]


def targets_of(model: str) -> dict[str, dict[str, float]]:
    """The work that is run at each precision, and the ratio over the faster peer that we aim for."""
    return _TARGETS[family_of(model)]
