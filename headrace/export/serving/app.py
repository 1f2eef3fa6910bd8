"""The HTTP interface, which docs/serving.md describes."""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

import headrace
from headrace.errors import CorruptImage, HeadraceError
from headrace.evaluation.answers import UNREADABLE, least_confidence
from headrace.evaluation.trained import Trained
from headrace.export.serving.batching import Batcher, TooManyPixels
from headrace.export.serving.uploads import MOST_FILES, Upload


class Prediction(BaseModel):
    status: Literal["ok", "uncertain", "unknown", "unreadable"]
    label: str | None = Field(None, description="The likeliest class, whatever the status")
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    novelty: float | None = Field(None, description="Higher is less like the training images")
    labels: list[str] | None = Field(None, description="From a multi-label model")
    values: dict[str, float] | None = Field(None, description="From a regression model")
    file: str | None = Field(None, description="Its name in the form")
    error: str | None = Field(None, description="Why it is unreadable")


class Predictions(BaseModel):
    predictions: list[Prediction]


_BINARY = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"files": {"type": "array", "items": _BINARY}}}
_BODY = {"multipart/form-data": {"schema": _FORM}, "image/*": {"schema": _BINARY}}
_REFUSALS: dict[Any, Any] = {
    400: {"description": "No image in the request is readable"},
    413: {"description": "Too many bytes or pixels"},
    503: {"description": "The queue is full"},
}


def make_app(
    trained: Trained, batcher: Batcher, least: float, most_bytes: int, most_requests: int
) -> FastAPI:
    """`least` is the confidence that an answer needs, unless its request asks for a precision."""
    app = FastAPI(
        title="Headrace",
        version=headrace.__version__,
        lifespan=lambda _: batcher.running(),
        redoc_url=None,
    )
    html = Path(__file__).with_name("page.html").read_text("utf-8")
    places: set[Upload] = set()

    @app.post(
        "/predict",
        response_model=Predictions,
        responses=_REFUSALS,
        description=f"An image as the body, or up to {MOST_FILES} files as a form.",
        openapi_extra={"requestBody": {"required": True, "content": _BODY}},
    )
    async def predict(
        request: Request,
        min_precision: float | None = Query(None, description="In place of the server's own"),
    ) -> Response:
        upload = Upload(request, most_bytes)
        try:
            if len(places) >= most_requests:
                text = f"The queue is full, with {most_requests} requests. Try again shortly."
                raise HTTPException(503, text, {"Retry-After": "1"})
            places.add(upload)
            own = least if min_precision is None else _least_for(trained, min_precision)
            found = await _predictions(batcher, await upload.images(), own)
            # Escaped to ASCII, since a class may be named after a folder that is not UTF-8.
            return Response(json.dumps({"predictions": found}), media_type=JSONResponse.media_type)
        except HTTPException as error:
            return upload.refusal(error)
        finally:
            places.discard(upload)

    @app.get("/health")
    async def health() -> Response:
        """The model, the requests under way, and the images and batches so far."""
        model = {"task": trained.task.name, "classes": trained.task.classes}
        load = {"requests": len(places), "images": batcher.images, "batches": batcher.batches}
        facts = json.dumps({"status": "ok", **model, **load})
        return Response(facts, media_type=JSONResponse.media_type)

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(html)

    return app


def _least_for(trained: Trained, min_precision: float) -> float:
    try:
        return least_confidence(trained, min_precision, strict=True)
    except HeadraceError as error:
        raise HTTPException(422, str(error)) from None


async def _predictions(
    batcher: Batcher, images: list[tuple[str | None, bytes]], least: float
) -> list[dict[str, Any]]:
    answers = (batcher.answer(data, least) for _, data in images)
    found: list[Any] = await asyncio.gather(*answers, return_exceptions=True)
    for each in found:
        if isinstance(each, BaseException) and not isinstance(each, CorruptImage):
            raise each
    if all(isinstance(each, CorruptImage) for each in found):
        status = 413 if isinstance(found[0], TooManyPixels) else 400
        name = ascii(images[0][0]) if images[0][0] else "the upload"
        raise HTTPException(status, f"Cannot use {name}: {found[0]}.")
    nothing = {**dict.fromkeys(("label", "confidence", "probabilities")), "status": UNREADABLE}
    return [
        {
            **({} if name is None else {"file": name}),
            **({**nothing, "error": str(each)} if isinstance(each, CorruptImage) else each),
        }
        for (name, _), each in zip(images, found)
    ]
