"""A plain FastAPI application, which blocks in its thread pool and does not batch."""

import functools
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI

from baselines.full_model import FullModel, arguments

app = FastAPI()
model = functools.cache(FullModel)


@app.post("/classify")
def classify(content: Annotated[bytes, Body(media_type="image/*")]) -> dict[str, Any]:
    return model().answer([model().decode(content)])[0]


if __name__ == "__main__":
    port, workers = arguments()[1:3]
    uvicorn.run(
        "baselines.on_fastapi:app", host="127.0.0.1", port=port, workers=workers, access_log=False
    )
