"""Matches a PEFT adapter's tensors to a model's projections, and refuses an adapter that does not fit."""

import re
from typing import Any

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.adapters.adapter import ModuleWeights
from tokenplane_engine.adapters.copies import check_copy, check_saved
from tokenplane_engine.adapters.names import PeftNames
from tokenplane_engine.adapters.options import Target, listed, read_targets
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.models.causal_lm import TOWER
from tokenplane_engine.models.loading import ModelFiles

_OTHER_LAYERS = ("model.embed_tokens", "lm_head")
_UNADAPTABLE = re.compile(r"\.(experts|gate|router|kv_b_proj)\.(\d+\.\w+\.|base_layer\.|layer\.)*lora_")


class ModuleMatcher:
    def __init__(self, model: ModelFiles, max_rank: int, remedy: str) -> None:
        """`remedy` tells the user how to raise `max_rank`."""
        self._model = model
        self._description = model.description
        self._max_rank = max_rank
        self._remedy = remedy

    def match(self, options: dict[str, Any], stored: dict[str, StoredTensor]) -> tuple[ModuleWeights, ...]:
        """Match the adapter's tensors to the model's projections.

        Each target module must have its two LoRA matrices. Any other tensor must leave the model's output unchanged.
        """
        model = self._description
        names = PeftNames(model.network.tensor_names, options, stored)
        tensors = {names.of_stored(name): tensor for name, tensor in stored.items()}
        modules = {names.of_module(module): module for module, _ in model.projections}
        _refuse_unadaptable(tensors)
        targets = read_targets(options, list(modules), [names.of_module(module) for module in _OTHER_LAYERS])
        check_saved(listed(options, "modules_to_save"), tensors)

        # No adapter is applied to a vision tower. Text needs none of that part, and pictures are refused.
        in_tower = [name for name in tensors if TOWER.search(name)]
        if in_tower and model.network.has_vision_tower:
            for name in in_tower:
                del tensors[name]
        elif not targets:
            raise InvalidInputError(
                f"target_modules {options['target_modules']!r:.80} selects no projection of this model"
            )

        self._check_rank(targets)
        base = options.get("base_model_name_or_path")
        named_base = f" ({base!s:.80})" if base else ""
        hint = f"it is for another base model{named_base}, or it is damaged"
        found = self._take_targets(targets, modules, tensors, hint)
        self._check_rest(tensors, names, hint)
        return found

    def _check_rank(self, targets: dict[str, Target]) -> None:
        largest = max((target.rank for target in targets.values()), default=0)
        if largest > self._max_rank:
            raise InvalidInputError(
                f"its rank {largest} is above max_lora_rank {self._max_rank}: {self._remedy} {largest}"
            )

    def _take_targets(
        self, targets: dict[str, Target], modules: dict[str, str], tensors: dict[str, StoredTensor], hint: str
    ) -> tuple[ModuleWeights, ...]:
        """Remove the targets' LoRA matrices from `tensors`, and return them for each projection.

        `modules` maps PEFT's module names to the model's.
        """

        def take(name: str, shape: tuple[int, int]) -> StoredTensor:
            tensor = tensors.pop(f"{name}.weight", None)
            if tensor is None:
                raise InvalidInputError(f"it has no tensor for {name}: {hint}")
            if tensor.dtype and tensor.shape != shape:
                raise InvalidInputError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}: {hint}")
            return tensor

        parts: dict[str, list[tuple[int, Parameter]]] = {}  # A module may run as several projections.
        for number, (module, weight) in enumerate(self._description.projections):
            parts.setdefault(module, []).append((number, weight))

        found = []
        for name, (rank, scale) in targets.items():
            outputs, inputs = self._description.tensor_shapes[f"{modules[name]}.weight"]
            a = take(f"{name}.lora_A", (rank, inputs))
            b = take(f"{name}.lora_B", (outputs, rank))
            for number, weight in parts[modules[name]]:
                rows = weight.part.rows() if weight.part else slice(None)
                found.append(ModuleWeights(number, rank, scale, a, b, rows, rank * sum(weight.shape)))
        return tuple(found)

    def _check_rest(self, tensors: dict[str, StoredTensor], names: PeftNames, hint: str) -> None:
        """Check that the remaining tensors are unchanged copies of the model's own."""
        model_names = {}
        for name in self._description.tensor_shapes:
            module, _, role = name.rpartition(".")
            model_names[f"{names.of_module(module)}.{role}"] = name
        for name, tensor in tensors.items():
            if name not in model_names:
                raise InvalidInputError(f"{name} matches no module that it targets: {hint}")
            check_copy(tensor, self._model, model_names[name])


def _refuse_unadaptable(tensors: dict[str, StoredTensor]) -> None:
    for name in tensors:
        if _UNADAPTABLE.search(name):
            raise UnsupportedError(
                f"{name} is not supported: an adapter cannot change routed experts, routers or kv_b_proj, "
                "so merge it into the model"
            )
