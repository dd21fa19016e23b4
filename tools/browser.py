"""Find a Chromium, for still pictures of figures and for the browser tests."""

import os
import shutil

NAMES = ("chromium-headless-shell", "chromium", "google-chrome")


def chromium() -> str | None:
    """BROWSER_PATH, or else a Chromium on PATH."""
    names = [os.environ["BROWSER_PATH"]] if os.environ.get("BROWSER_PATH") else NAMES
    return next(filter(None, map(shutil.which, names)), None)
