"""The playground's static files."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

FOLDER = Path(__file__).parents[2] / "playground"
HEADERS = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'", "Cache-Control": "no-cache"}


class CheckedFiles(StaticFiles):
    """Static files that browsers must revalidate, so that they never mix old and new modules after an upgrade."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Cache-Control"] = "no-cache"
        return response


def add_pages(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return FileResponse(FOLDER / "index.html", headers=HEADERS)

    app.mount("/playground", CheckedFiles(directory=FOLDER, check_dir=False))
