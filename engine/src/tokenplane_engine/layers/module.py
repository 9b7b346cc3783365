"""The base of every layer, and the stack of a decoder's layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Value, layer_input

AnyModule = TypeVar("AnyModule", bound="Module")


class Module:
    """A part of a network. As in PyTorch, the names of its attributes are the names of its tensors.

    `forward` runs once, on values that hold no data, and so records a graph.
    """

    forward: Callable[..., Value]

    def __call__(self, *inputs: Any) -> Value:
        out = self.forward(*inputs)
        out.recorder.module_outputs[self] = out
        return out

    def from_checkpoint(self, tensors: dict[str, Weight], prefix: str) -> None:
        """Turn a checkpoint's `tensors` into those that this module declares, where they are stored in another form.

        `prefix` starts the names of the module's own. Nothing is read yet. An engine folder holds the result.
        """

    def members(self) -> Iterator[tuple[str, Module | Parameter]]:
        """Yield the modules and parameters that it holds directly, with their names."""
        for name, member in vars(self).items():
            if isinstance(member, Module | Parameter):
                yield name, member

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Module | Parameter]]:
        """Yield the modules and parameters at every depth, with their dotted names."""
        for name, member in self.members():
            yield prefix + name, member
            if isinstance(member, Module):
                yield from member.walk(f"{prefix}{name}.")

    def find(self, kind: type[AnyModule]) -> dict[str, AnyModule]:
        """Return the modules of one kind at every depth, by their dotted names."""
        return {name: member for name, member in self.walk() if isinstance(member, kind)}

    def name_parameters(self, prefix: str = "") -> dict[str, tuple[int, ...]]:
        """Give each parameter its dotted name, and return the shapes of the tensors that a checkpoint must hold."""
        shapes = {}
        for name, member in self.walk(prefix):
            if isinstance(member, Parameter):
                member.name = name
                shapes[name] = member.shape
        return shapes


class ModuleList(Module):
    """Modules that are named by their numbers. `forward` applies them in turn."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self.modules = list(modules)

    def members(self) -> Iterator[tuple[str, Module | Parameter]]:
        for index, module in enumerate(self.modules):
            yield str(index), module

    def forward(self, x: Value) -> Value:
        for module in self.modules:
            x = module(x)
        return x


class DecoderLayers(ModuleList):
    """A decoder's layers. It marks the hidden state between them, which drafters read."""

    def forward(self, x: Value, *further_inputs: Sequence[Any]) -> Value:
        """Each of `further_inputs` has an entry for each layer, which that layer takes after `x`."""
        recorder = x.recorder
        for index, layer in enumerate(self.modules):
            recorder.scope = f"layers.{index}"
            recorder.marks[layer_input(index)] = x
            x = layer(x, *(inputs[index] for inputs in further_inputs))
        recorder.scope = ""
        recorder.marks[layer_input(len(self.modules))] = x
        return x
