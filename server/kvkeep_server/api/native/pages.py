"""The playground's static files."""

from pathlib import Path

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

FOLDER = Path(__file__).parents[2] / "playground"
HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "Cache-Control": "no-cache"}


def add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return FileResponse(FOLDER / "index.html", headers=HEADERS)

    app.mount("/playground", StaticFiles(directory=FOLDER, check_dir=False))
