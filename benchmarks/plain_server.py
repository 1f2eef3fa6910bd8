"""What one would write to serve an export with FastAPI, Pillow and ONNX Runtime.

python benchmarks/plain_server.py EXPORT PORT [--draft]
"""

import io
import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from PIL import Image, ImageOps

folder, app = Path(sys.argv[1]), FastAPI()
export = json.loads((folder / "export.json").read_text())
steps, session = export["preprocessing"], onnxruntime.InferenceSession(folder / "model.onnx")
method, size = Image.Resampling[steps["interpolation"].upper()], export["inputs"][0]["shape"][:0:-1]


def classify(data):
    image = Image.open(io.BytesIO(data))
    if "--draft" in sys.argv:  # a JPEG is then decoded at as little as 1/8 scale, to other pixels
        image.draft("RGB", size)
    image = ImageOps.exif_transpose(image).convert("RGB")
    squashes = steps.get("resize_mode") == "squash"
    image = image.resize(size, method) if squashes else ImageOps.fit(image, size, method)
    logits = session.run(["logits"], {"images": np.asarray(image).transpose(2, 0, 1)[None]})[0][0]
    odds = np.exp(logits - logits.max())
    return {"label": export["classes"][odds.argmax()], "confidence": float(odds.max() / odds.sum())}


@app.post("/predict")
async def predict(request: Request):
    return {"predictions": [await run_in_threadpool(classify, await request.body())]}


uvicorn.run(app, port=int(sys.argv[2]), log_level="warning")
