"""The frame of a page, and its text. Everything that is handed in here is escaped."""

import base64
import gzip
from collections.abc import Iterable, Sequence
from functools import cache
from html import escape
from importlib.util import find_spec
from pathlib import Path

from trainyard.errors import Refused
from trainyard.redaction import redact

_HERE = Path(__file__).parent
_LOADS_NOTHING = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"


@cache
def _library() -> str:
    """Returns Plotly's script, packed. Importing the package would take ten times as long."""
    spec = find_spec("plotly")
    if not (spec and spec.origin):
        raise Refused("A page needs Plotly. Run: pip install plotly")
    script = Path(spec.origin).with_name("package_data") / "plotly.min.js"
    return base64.b64encode(gzip.compress(script.read_bytes(), compresslevel=4, mtime=0)).decode()


def _text(value: object) -> str:
    return escape(redact(str(value)).encode(errors="backslashreplace").decode())


def page(title: str, parts: Iterable[str]) -> str:
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_LOADS_NOTHING}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(title)}</title><style>{(_HERE / 'page.css').read_text()}</style><h1>{_text(title)}</h1>",
    ]
    end = [
        "<noscript>The charts need JavaScript.</noscript>",
        f'<!-- plotly.js, MIT licence, gzipped --><script id="library" type="application/gzip">{_library()}</script>',
        f"<script>{(_HERE / 'page.js').read_text()}</script></html>\n",
    ]
    return "\n".join([*head, *parts, *end])


def heading(text: str) -> str:
    return f"<h2>{_text(text)}</h2>"


def paragraph(text: str) -> str:
    return f"<p>{_text(text)}</p>"


def command(text: str) -> str:
    return f"<pre>{_text(text)}</pre>"


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Returns nothing if there is no row."""
    lines = ["".join(f"<th>{_text(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{_text('' if cell is None else cell)}</td>" for cell in row) for row in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'{heading(title)}<div class="wide"><table>{body}</table></div>' if rows else ""


def side_by_side(charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'
