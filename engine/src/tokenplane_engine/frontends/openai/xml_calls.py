"""Describes the formats of tool calls that have tags around each argument."""

from tokenplane_engine.decoding.schemas import check_complexity
from tokenplane_engine.frontends.openai.argument_grammar import Member, members_rule, tagged_value
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar, quote
from tokenplane_engine.frontends.openai.tool_formats import Functions, ToolFormat
from tokenplane_engine.frontends.openai.tool_parameters import Parameters

VALUE_END = "\n</parameter>\n"
_LINE_BREAK = r'"\n"?'


class XmlCalls(ToolFormat):
    """Writes each call as `<function=NAME>`, with a `<parameter=KEY>` element for each argument, as Qwen3.5 does."""

    opener = "<tool_call>"
    closer = "</tool_call>"

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        call = lark.rule(" | ".join(self._call(lark, name, parameters) for name, parameters in functions.items()))
        one = f"{call} {lark.marker(self.closer)}"
        return f'{one} ("\\n" {lark.marker(self.opener)} {one})*' if several else one

    def _call(self, lark: LarkGrammar, name: str, parameters: Parameters) -> str:
        check_complexity(parameters.schema)
        required = parameters.required

        def member(key: str) -> Member:
            tag = quote(f"<parameter={key}>\n")
            return Member(f"{tag} {tagged_value(lark, parameters, key, VALUE_END)}", key in required)

        members = members_rule(lark, name, map(member, parameters.properties))
        return " ".join([quote(f"\n<function={name}>\n"), members, quote("</function>\n")])


class KeyValueCalls(ToolFormat):
    """Writes each call as its name, and then `<arg_key>` and `<arg_value>` elements.

    GLM-4.5 and 4.6 put each element on a line of its own, and GLM-4.7 does not.
    """

    opener = "<tool_call>"
    closer = "</tool_call>"
    key_opener = "<arg_key>"
    key_closer = "</arg_key>"
    value_opener = "<arg_value>"
    value_closer = "</arg_value>"
    inner_markers = (key_opener, key_closer, value_opener, value_closer)
    end_marker = "<|observation|>"
    reply_start = _LINE_BREAK

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        call = lark.rule(" | ".join(self._call(lark, name, parameters) for name, parameters in functions.items()))
        one = f"{call} {lark.marker(self.closer)}"
        return f"{one} ({_LINE_BREAK} {lark.marker(self.opener)} {one})*" if several else one

    def _call(self, lark: LarkGrammar, name: str, parameters: Parameters) -> str:
        check_complexity(parameters.schema)
        required = parameters.required

        def member(key: str) -> Member:
            key_element = f"{lark.marker(self.key_opener)} {lark.literal_through(key, self.key_closer)}"
            value_element = f"{lark.marker(self.value_opener)} {tagged_value(lark, parameters, key, self.value_closer)}"
            return Member(f"{key_element} {_LINE_BREAK} {value_element} {_LINE_BREAK}", key in required)

        return f"{quote(name)} {_LINE_BREAK} {members_rule(lark, name, map(member, parameters.properties))}"
