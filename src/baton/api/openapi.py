"""The OpenAPI description, made from the very types that requests are decoded into."""

from collections.abc import Iterable, Mapping

import msgspec

from baton.api.bodies import Body
from baton.api.writer import Json

_RESPONSES = {
    "200": {"description": "The reply, or with `stream`, server-sent events."},
    "4XX": {"description": "The request was refused. The body says why."},
    "5XX": {"description": "The request failed, or the server is shutting down."},
}


def describe_api(bodies: Mapping[str, type[Body]], readable_paths: Iterable[str]) -> Json:
    references, schemas = msgspec.json.schema_components(bodies.values(), ref_template="#/components/schemas/{name}")
    paths: Json = {path: {"get": {"responses": _RESPONSES}} for path in readable_paths}
    for path, reference in zip(bodies, references, strict=True):
        request = {"required": True, "content": {"application/json": {"schema": reference}}}
        paths[path] = {"post": {"requestBody": request, "responses": _RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas},
    }
