"""The OpenAI routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect

from router.backend import Backend
from router.gateway.answers import CHAT, COMPLETION, Answer, Dialect
from router.gateway.body import read_body
from router.gateway.errors import unknown_model
from router.gateway.intake import Generation, Intake
from router.gateway.reply import StreamReply, WholeReply
from router.gateway.schema import ChatBody, CompletionBody, GenerationBody
from router.gateway.settings import GatewaySettings
from router.gateway.vocabulary import Vocabulary
from router.text import TextAssembler

INLINE_BODY_BYTES = 1024
"""Prose of this size is ready in about a millisecond, and a hop to a thread can take as long."""
_INTAKE_THREADS = 2
"""One huge prompt does not hold up the next, and a flood of them does not take the workers' cores."""
_SCHEMA_REFERENCE = "#/components/schemas/{model}"


def openai_routes(
    backend: Backend, vocabulary: Vocabulary, model_name: str, context_tokens: int, settings: GatewaySettings
) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    intake = Intake(vocabulary, model_name, context_tokens, settings)
    threads = ThreadPoolExecutor(_INTAKE_THREADS, thread_name_prefix="intake")
    card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "baton",
        "root": model_name,
        "max_model_len": context_tokens,
    }

    async def generate(
        request: Request, prepare: Callable[[bytes], Generation], dialect: Dialect
    ) -> Response:
        body = await read_body(request, settings.max_body_bytes)
        if len(body) <= INLINE_BODY_BYTES:
            generation = prepare(body)
        else:
            generation = await asyncio.get_running_loop().run_in_executor(threads, prepare, body)
            if await request.is_disconnected():
                raise ClientDisconnect
        record = generation.record
        text = TextAssembler(vocabulary.token_bytes, generation.stops, record.sampling.min_tokens)
        answer = Answer(dialect, model_name, generation)
        if generation.stream is None:
            return WholeReply(backend, record, text, answer)
        return StreamReply(backend, record, text, answer, settings.max_unsent_bytes)

    @routes.post("/chat/completions", openapi_extra=_describe(ChatBody))
    async def create_chat_completion(request: Request) -> Response:
        return await generate(request, intake.chat, CHAT)

    @routes.post("/completions", openapi_extra=_describe(CompletionBody))
    async def create_completion(request: Request) -> Response:
        return await generate(request, intake.completion, COMPLETION)

    @routes.get("/models")
    async def list_models() -> dict[str, object]:
        return {"object": "list", "data": [card]}

    @routes.get("/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, object]:
        if model != model_name:
            raise unknown_model(model, model_name)
        return card

    return routes


def body_schemas() -> dict[str, Any]:
    """The bodies' OpenAPI components. FastAPI never sees them: it would parse them on the event loop."""
    _, schema = models_json_schema(
        [(ChatBody, "validation"), (CompletionBody, "validation")], ref_template=_SCHEMA_REFERENCE
    )
    return dict(schema["$defs"])


def _describe(body: type[GenerationBody]) -> dict[str, Any]:
    schema = {"$ref": _SCHEMA_REFERENCE.format(model=body.__name__)}
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": {"200": {"content": {"text/event-stream": {}}}},
    }
