"""Takes the pictures out of a conversation, and writes their tokens into its rendered text.

In between, a template sees each picture as transformers shows it: a part of the type "image", for which it writes one
image token.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenplane import UnsupportedError
from tokenplane_engine.pictures.parts import PICTURE_TYPES
from tokenplane_engine.pictures.prompting import PlacedPicture
from tokenplane_engine.text import history
from tokenplane_engine.text.history import Message
from tokenplane_engine.text.template_text import concatenate, from_template, origin, plain

_ROLES_WITH_PICTURES = ("user", "tool")


def take_pictures(messages: Sequence[Any]) -> tuple[list[Any], list[Mapping[str, Any]]]:
    """Return the messages with a numbered part in the place of each picture, and the pictures' own parts."""
    taken: list[Mapping[str, Any]] = []

    def replace(given: Any, role: Any) -> Any:
        part = _as_mapping(given)
        if not (part and history.is_media_part(part)):
            return given
        if part["type"] not in PICTURE_TYPES:
            if part["type"] != history.PICTURE and isinstance(part.get("text"), str):  # Such as a video's title.
                return given
            raise UnsupportedError(
                f"a part of the type {part['type']!r:.40} is not supported: use text, image_url or image_pil"
            )
        if role not in _ROLES_WITH_PICTURES:
            raise UnsupportedError(f"a picture is not supported under the role {role!r:.40}: use user or tool")
        taken.append(part)
        return {"type": history.PICTURE, "number": len(taken) - 1}

    replaced = []
    for given in messages:
        message = _as_mapping(given)
        if message and isinstance(message.get("content"), list | tuple):
            replaced.append({**message, "content": [replace(part, message.get("role")) for part in message["content"]]})
        else:
            replaced.append(given)
    return replaced, taken


def in_order_of(messages: list[Message], pictures: Sequence[PlacedPicture]) -> list[PlacedPicture]:
    """Return the pictures as `messages` have them, since a repair may have moved a message."""
    parts = [part for message in messages if history.has_pictures(message) for part in message["content"]]
    return [pictures[part["number"]] for part in parts if history.is_picture_part(part)]


def expand_image_tokens(text: str, image_token: str, pictures: Sequence[PlacedPicture]) -> str:
    """Replace each image token that the template wrote with its picture's tokens. A request's own stays text."""
    its_origin = origin(text)
    found = re.finditer(re.escape(image_token), plain(text))
    places = [match for match in found if 0 not in its_origin[match.start() : match.end()]]
    if len(places) != len(pictures):
        raise UnsupportedError(
            f"the chat template wrote {image_token} {len(places)} times for {len(pictures)} pictures: use a template "
            "that writes it once for each part of the type image"
        )
    pieces = []
    done = 0
    for place, (_, layout) in zip(places, pictures, strict=True):
        pieces += [text[done : place.start()], from_template(layout.text)]
        done = place.end()
    return concatenate([*pieces, text[done:]])


def _as_mapping(given: Any) -> Mapping[str, Any] | None:
    data = given if isinstance(given, Mapping) else history.as_data(given)
    return data if isinstance(data, Mapping) else None
