"""A page as a parser reads it, and as Chromium shows it."""

import json
import os
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser

import pytest


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.headings, self.figures, self.text, self._inside = [], [], {}, "", ("", {})
        self.feed(text)

    def handle_starttag(self, tag, pairs):
        self._inside = (tag, dict(pairs))
        self.tags.append(self._inside)

    def handle_endtag(self, tag):
        self._inside = ("", {})

    def handle_data(self, data):
        tag, attributes = self._inside
        if attributes.get("class") == "figure":
            self.figures[self.headings[-1]] = json.loads(data)
        elif tag not in ("script", "style"):
            self.text += data + "\n"
            self.headings += [data] * (tag == "h2")

    def count(self, kind):
        return sum(kind in (attributes.get("class") or "").split() for _, attributes in self.tags)


def in_chromium(file):
    """Returns the page once its script has run. No host name resolves meanwhile."""
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        options += [
            "--host-resolver-rules=MAP * ~NOTFOUND",
            f"--user-data-dir={profile}",
            "--virtual-time-budget=60000",
        ]
        shown = subprocess.run(
            ["chromium", *options, "--dump-dom", file.as_uri()], capture_output=True, text=True, timeout=300
        )
    return Page(shown.stdout)
