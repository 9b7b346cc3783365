"""Runs a chat template in Jinja's sandbox, with the names that transformers gives it.

The template's syntax tree is rewritten before it is compiled, so that every step is counted against a `Budget`, and
its own text is told apart from a request's.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes
from jinja2.visitor import NodeTransformer
from markupsafe import Markup

from tokenplane import InvalidInputError
from tokenplane_engine.text.template_limits import Budget, require_characters, require_items
from tokenplane_engine.text.template_text import (
    TemplateText,
    add_markup,
    concatenate,
    from_template,
    has_only_template_text,
    plain,
    track,
)

MAX_SOURCE_CHARACTERS = 1 << 20

_budget: ContextVar[Budget] = ContextVar("budget")

_CHEAP_FILTERS = {"attr", "count", "d", "default", "first", "items", "last", "length"}
"""These make nothing new, and take no time."""
_TEXT_FILTERS = {"format", "indent", "lower", "replace", "safe", "string", "tojson", "trim", "upper"}
"""These take a text whole. Others may go through it character by character."""
_LOOPING_FILTERS = {"reject", "rejectattr", "select", "selectattr", "sum", "unique"}
"""These may work long between two results."""
_PRINTING_FILTERS = {
    "capitalize", "center", "e", "escape", "forceescape", "format", "lower", "pprint", "replace", "safe", "string",
    "striptags", "title", "trim", "upper", "urlencode", "urlize", "wordcount", "xmlattr",
}  # fmt: skip
"""These turn any value into text."""
_FILTERS_OF_STRUCTURE = {"pprint", "urlencode", "xmlattr"}
"""Of those, the ones that do not start by calling `str`."""


class SandboxedTemplate:
    """Compiles a chat template, and renders it within a `Budget`."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise InvalidInputError(
                f"the chat template is longer than the limit of {MAX_SOURCE_CHARACTERS:,} characters"
            )
        environment = _Environment()
        rewriter = _Rewriter(environment)
        try:
            tree = rewriter.visit(environment.parse(source))
            self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:  # It is compiled to Python.
            raise InvalidInputError(f"the chat template is not valid Jinja: {error}") from error
        self.literals = frozenset(rewriter.literals)
        """Each string that the template spells out."""

    def render(self, variables: Mapping[str, Any], budget: Budget) -> str:
        """Render the template as `TemplateText`. A template is a program, so this may raise anything."""
        token = _budget.set(budget)
        try:
            return self._template.render(variables)
        finally:
            _budget.reset(token)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Extends Jinja's sandbox so that operators, calls and filters are counted, and track the origin of text."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        self.filters["tojson"] = _to_json
        self.filters = {name: _limit_filter(name, function) for name, function in self.filters.items()}
        self.filters |= {hook.__name__: hook for hook in (_each, _printed, _joined, _sliced, _measured)}

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Join the output of a template, a macro or a block. Jinja calls it."""
        listed = []
        length = 0
        for piece in pieces:
            length += len(piece)
            require_characters(length)
            listed.append(piece)
        return _keep_text(concatenate(listed))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        operation = self.binop_table[operator]
        if operator != "+":
            budget.check_operator(operator, left, right)
        if operator == "%" and isinstance(left, TemplateText):
            return budget.keep(track(operation, left, right))
        is_text = isinstance(left, str) and isinstance(right, str)
        if operator == "+" and is_text and (isinstance(left, Markup) or isinstance(right, Markup)):
            return budget.keep(add_markup(left, right))
        return budget.keep(operation(left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        call = super().call
        budget.step()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `format`.
        subject = getattr(method, "__self__", None)
        if not isinstance(subject, str | bytes | int):
            return call(context, function, *args, **kwargs)

        name = method.__name__
        # Jinja adds keywords of its own inside loops and blocks.
        kwargs = {key: value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")}
        if name == "join" and args:
            args = (list(_each(context, args[0])), *args[1:])
        budget.check_call(name, subject, args, kwargs)

        def run(text: Any, args: Any, kwargs: Any) -> Any:
            return call(context, self.getattr(text, name), *args, **kwargs)

        if isinstance(subject, TemplateText) and name not in vars(TemplateText):
            return budget.keep(track(run, subject, args, kwargs))
        return budget.keep(call(context, function, *args, **kwargs))


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter so that it is counted and tracked.

    Taking the context keeps Jinja from running it as it compiles.
    """
    # A filter may ask Jinja for one extra first argument.
    wanted = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @jinja2.pass_context
    def limited(context: Any, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        first = {"context": [context], "eval_context": [context.eval_ctx], "environment": [context.environment]}
        run = functools.partial(function, *first.get(wanted or "", []))
        budget = _budget.get()
        budget.step()
        if name in _CHEAP_FILTERS:
            return run(value, *args, **kwargs)
        if name == "join":
            return _join(context, value, *args, **kwargs)
        if name not in _TEXT_FILTERS and isinstance(value, Sized):
            require_items(len(value))
        if name in _PRINTING_FILTERS and not isinstance(value, str):
            value = _measured(context, value) if name in _FILTERS_OF_STRUCTURE else _printed(context, value)
        if name in _LOOPING_FILTERS and value:
            value = _each(context, value)
        budget.check_call(name, value, args, kwargs)

        is_tracked = isinstance(value, TemplateText) or (name == "tojson" and has_only_template_text(value))
        if is_tracked and name not in ("replace", "string", "trim"):  # These three use the text's own methods.
            result = track(lambda text, args, kwargs: run(text, *args, **kwargs), value, args, kwargs)
        else:
            result = run(value, *args, **kwargs)
        if isinstance(result, Iterator):
            return _each(context, result)
        return result if result is value else budget.keep(result)

    return limited


def _join(context: Any, items: Any, d: Any = "", attribute: Any = None) -> str:
    """Stand in for Jinja's filter `join`, whose separator is called `d`."""
    if attribute is not None:
        items = map(jinja2.filters.make_attrgetter(context.environment, attribute), items)
    pieces = [_printed(context, item) for item in _each(context, items)]
    separator = _printed(context, d)
    require_characters(sum(map(len, pieces)) + len(pieces) * len(separator))
    return _keep_text(concatenate(pieces, separator))


@jinja2.pass_context
def _each(context: Any, items: Any) -> Iterator[Any]:
    """Yield the items of a loop, counting each against the budget."""
    budget = _budget.get()
    for count, item in enumerate(items):
        budget.step()
        require_items(count)
        yield item


@jinja2.pass_context
def _printed(context: Any, value: Any) -> str:
    """Return a value as text, which counts as the template's own if all of the value does."""
    if isinstance(value, str):
        return value
    text = str(_measured(context, value))
    return _keep_text(from_template(text) if has_only_template_text(value) else text)


@jinja2.pass_context
def _joined(context: Any, first: Any, *others: Any) -> str:
    """Stand in for Jinja's operator `~`."""
    return _Environment.concat(_printed(context, value) for value in (first, *others))


@jinja2.pass_context
def _sliced(context: Any, value: Any) -> Any:
    """Count the result of a slice against the budget."""
    return _keep_text(value) if isinstance(value, str) else value


@jinja2.pass_context
def _measured(context: Any, value: Any) -> Any:
    """Return a value, unless it would be too long as text."""
    _budget.get().measure(value)
    return value


def _keep_text(text: str) -> str:
    _budget.get().keep(text)
    return text


class _Rewriter(NodeTransformer):
    """Routes what Jinja would compile to bare Python through the filters above."""

    def __init__(self, environment: jinja2.Environment) -> None:
        self._environment = environment
        self.literals: dict[str, str] = {}
        """For each string, the attribute of the environment that holds it as `TemplateText`."""

    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        return self._literal(node.value, node) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        return self._literal(node.data, node)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        for index, child in enumerate(node.nodes):
            if not isinstance(child, nodes.EnvironmentAttribute):
                node.nodes[index] = _filter_node(_printed, child)
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filter_node(_each, node.iter)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filter_node(_joined, *node.nodes)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        self.generic_visit(node)
        return _filter_node(_sliced, node) if isinstance(node.arg, nodes.Slice) else node

    def visit_List(self, node: nodes.List | nodes.Dict | nodes.Tuple) -> nodes.Node:
        """Measure a container that holds variables: `[x, x]` doubles the work of printing `x`, at no cost in memory."""
        self.generic_visit(node)
        is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
        return node if is_target or not node.find(nodes.Name) else _filter_node(_measured, node)

    visit_Dict = visit_Tuple = visit_List

    def _literal(self, text: str, node: nodes.Node) -> nodes.Node:
        name = self.literals.setdefault(text, f"literal_{len(self.literals)}")
        setattr(self._environment, name, from_template(text))
        return nodes.EnvironmentAttribute(name, lineno=node.lineno)


def _filter_node(hook: Callable[..., Any], value: nodes.Node, *args: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, hook.__name__, list(args), [], None, None, lineno=value.lineno)


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which marks the assistant's words for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as transformers does.

    Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
    """
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime_now(format: str) -> str:
    _budget.get().check_call("format", format, [], {})
    return _keep_text(datetime.now().strftime(plain(format)))


def _raise_exception(message: Any) -> NoReturn:
    raise jinja2.TemplateError(_printed(None, message))
