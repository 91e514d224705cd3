"""The OpenAPI description, generated from the routes and the types of their bodies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiohttp.typedefs import Handler
from pydantic import Field, TypeAdapter, create_model
from pydantic.json_schema import JsonSchemaMode

from mtplxd import __version__
from mtplxd.schema.replies import ErrorReply
from mtplxd.settings import LIVE_SETTINGS, Settings
from mtplxd.settings.model import allowed_values


@dataclass(frozen=True)
class Route:
    """A handler, with its place and its description."""

    method: str
    path: str
    handler: Handler
    summary: str
    body: Any = None  # the types of the request, the JSON reply and each streamed event
    reply: Any = None
    event: Any = None
    takes_model: bool = False  # as `?model=`


def _settings_change() -> Any:
    """The type of a live change. Each setting also takes words, such as "auto", and null."""
    fields: dict[str, Any] = {}
    for name in LIVE_SETTINGS:
        field = Settings.model_fields[name]
        about = f"{field.description} Takes {allowed_values(name)}; null undoes a live change."
        kind: Any = field.annotation
        fields[name] = (kind | str | None, Field(None, description=about))
    return create_model("SettingsChange", __config__={"extra": "forbid"}, **fields)


SettingsChange = _settings_change()


def describe(routes: Sequence[Route]) -> dict[str, Any]:
    shapes = dict.fromkeys(shape for r in routes for shape in (r.body, r.reply, r.event) if shape)
    mode: JsonSchemaMode = "validation"
    schemas, definitions = TypeAdapter.json_schemas(
        [(shape, mode, TypeAdapter(shape)) for shape in (*shapes, ErrorReply)],
        ref_template="#/components/schemas/{model}",
    )

    def content(media: dict[str, Any]) -> dict[str, Any]:
        return {kind: {"schema": schemas[shape, mode]} for kind, shape in media.items() if shape}

    failure = {"description": "An error.", "content": content({"application/json": ErrorReply})}
    text = {"schema": {"type": "string"}}
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        success = content({"application/json": route.reply, "text/event-stream": route.event})
        operation: dict[str, Any] = {
            "summary": route.summary,
            "responses": {
                "200": {"description": "Success.", "content": success or {"text/plain": {}}},
                "default": failure,
            },
        }
        if route.body:
            body = content({"application/json": route.body})
            operation["requestBody"] = {"required": True, "content": body}
        if "{id:.+}" in route.path:
            operation["parameters"] = [{"name": "id", "in": "path", "required": True, **text}]
        if route.takes_model:
            operation["parameters"] = [{"name": "model", "in": "query", **text}]
        paths.setdefault(route.path.replace(":.+", ""), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "mtplxd", "version": __version__},
        "paths": paths,
        "security": [{}, {"api_key": []}],
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {"api_key": {"type": "http", "scheme": "bearer"}},
        },
    }
