"""Translates the tools of a request to `/v1/responses` into chat's, which have no namespaces."""

from collections.abc import Sequence

from tokenplane_engine.frontends.openai.answer import Json
from tokenplane_engine.frontends.responses.schema import InnerTool, Tool, ToolChoice
from tokenplane_engine.frontends.translation.validation import required, unsupported


def chat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolbox:
    """Holds a request's tools in the forms of both APIs."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.chat_tools: list[Json] = []
        self.offered: list[Json] = []
        """The tools that the model is shown, as a response lists them."""
        self._names: dict[str, Json] = {}
        for index, tool in enumerate(tools):
            place = f"tools[{index}]"
            if tool.type == "web_search" and tool.external_web_access is False:
                continue  # Codex sends it by default. It may search only the provider's own cache, and we have none.
            described = tool.model_dump(exclude_none=True)
            if tool.type == "namespace":
                namespace = required(tool.name, f"{place}.name")
                for inner_index, inner in enumerate(required(tool.tools, f"{place}.tools")):
                    self._add(inner, f"{place}.tools[{inner_index}]", namespace)
                described.setdefault("description", "")
            else:
                self._add(tool, place, None)
            self.offered.append(described)

    def names(self, name: str) -> Json:
        """Return the `name` of a call that the model has made, and its `namespace` if it has one."""
        return self._names.get(name, {"name": name})

    def _add(self, tool: InnerTool, place: str, namespace: str | None) -> None:
        if tool.type not in ("function", "custom"):
            reason = "this server has no hosted or built-in tools, so leave it out or define it as a function"
            raise unsupported(f"{place}.type", f"the type is {tool.type!r:.60}, and {reason}")
        own_name = required(tool.name, f"{place}.name")
        name = chat_name(namespace, own_name)
        if namespace:
            self._names[name] = {"name": own_name, "namespace": namespace}
        definition: Json = {"name": name, "description": tool.description}
        if tool.type == "function":
            definition |= {"parameters": tool.parameters, "strict": tool.strict}
        elif tool.format and tool.format.type == "grammar":
            syntax = required(tool.format.syntax, f"{place}.format.syntax")
            grammar = required(tool.format.definition, f"{place}.format.definition")
            definition["format"] = {"grammar": {"syntax": syntax, "definition": grammar}}
        self.chat_tools.append({"type": tool.type, tool.type: definition})


def chat_tool_choice(choice: str | ToolChoice) -> str | Json:
    """Return chat's `tool_choice`."""
    if isinstance(choice, str):
        return choice
    if choice.type != "allowed_tools":
        return _reference(choice.type, choice.namespace, required(choice.name, "tool_choice.name"))
    tools = [_reference(tool.type, tool.namespace, tool.name) for tool in required(choice.tools, "tool_choice.tools")]
    allowed = {"mode": required(choice.mode, "tool_choice.mode"), "tools": tools}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _reference(kind: str, namespace: str | None, name: str) -> Json:
    return {"type": kind, kind: {"name": chat_name(namespace, name)}}
