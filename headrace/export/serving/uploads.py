"""The images in a request. They are only ever its own bytes: no URL or path in it is followed."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

MOST_FILES = 64
UPLOAD_SECONDS, LINGER_SECONDS = 60, 5


class Upload:
    def __init__(self, request: Request, most_bytes: int) -> None:
        self._request, self._most_bytes = request, most_bytes
        self._received, self._has_more = 0, True

    async def images(self) -> list[tuple[str | None, bytes]]:
        """With each one's name, if they came as a form."""
        self._require_within(int(self._request.headers.get("content-length", 0)))
        try:
            return await asyncio.wait_for(self._read(), UPLOAD_SECONDS)
        except asyncio.TimeoutError:
            raise HTTPException(408, f"The upload took over {UPLOAD_SECONDS} seconds.") from None
        except ClientDisconnect:
            self._has_more = False
            raise HTTPException(400, "The upload was cut short.") from None

    def refusal(self, error: HTTPException) -> JSONResponse:
        return _Refusal(error, self)

    async def discard(self) -> None:
        while self._has_more:
            self._has_more = (await self._request.receive()).get("more_body", False)

    async def _read(self) -> list[tuple[str | None, bytes]]:
        request = Request(self._request.scope, self._receive)
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return [(None, await request.body())]
        async with request.form(max_files=MOST_FILES, max_fields=MOST_FILES) as form:
            files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
            if not files:
                raise HTTPException(400, "The form has no file. With curl, use -F file=@photo.jpg.")
            return [(file.filename or "", await file.read()) for file in files]

    async def _receive(self) -> Any:
        message = await self._request.receive()
        self._received += len(message.get("body", b""))
        self._has_more = message.get("more_body", False)
        self._require_within(self._received)
        return message

    def _require_within(self, size: int) -> None:
        if size > self._most_bytes:
            raise HTTPException(
                413,
                f"The upload is over the limit of {self._most_bytes / 1e6:g} MB. Send less, or "
                "start the server with a higher --max-upload.",
            )


class _Refusal(JSONResponse):
    """It is sent at once, and the connection then lingers. Closed on a client that is still
    sending, it would give that one a reset in place of the cause."""

    def __init__(self, error: HTTPException, upload: Upload) -> None:
        super().__init__({"detail": error.detail}, error.status_code, error.headers)
        self._upload = upload

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        start = {"type": "http.response.start", "status": self.status_code}
        await send({**start, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._upload.discard(), LINGER_SECONDS)
        await send({"type": "http.response.body"})
