"""An executed notebook as the parts of a web page."""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from mechlib.text import printable

PLOTLY = "application/vnd.plotly.v1+json"
WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass(frozen=True)
class Heading:
    level: int
    anchor: str
    html: str


@dataclass
class Page:
    """`title` is text. The rest is HTML; `lead` and `figure` are the first paragraph and figure."""

    title: str = ""
    lead: str = ""
    figure: str = ""
    headings: list[Heading] = field(default_factory=list)
    blocks: list[str] = field(default_factory=list)


def to_page(notebook: Mapping[str, Any]) -> Page:
    """Code cells that follow one another with no output between them share one fold."""
    page, code = Page(), []
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            code.append(cell["source"])
            blocks = [html for output in cell["outputs"] if (html := _output(output, page))]
        else:
            blocks = [_prose(cell["source"], page)] if cell["cell_type"] == "markdown" else []
        if blocks:
            page.blocks += [*_fold(code), *blocks]
            code = []
    page.blocks += _fold(code)
    return page


def _maths(tex: str, options: Mapping[str, Any]) -> str:
    try:
        return convert(tex, display="block" if options["display_mode"] else "inline")
    except Exception:  # latex2mathml's errors share no base class, and one formula must not cost the site
        return f'<code class="tex">{escape(tex)}</code>'


def _markdown(html: bool) -> MarkdownIt:
    reader = MarkdownIt("commonmark", {"html": html}).enable(["table", "strikethrough"])
    return reader.use(dollarmath_plugin, renderer=_maths, double_inline=True, allow_labels=False)


_AUTHORED, _COMPUTED = _markdown(html=True), _markdown(html=False)  # an output may quote a user's text


def _prose(source: str, page: Page) -> str:
    tokens = _AUTHORED.parse(source)
    for token, inline in zip(tokens, tokens[1:], strict=False):
        if token.type == "paragraph_open" and page.title and not page.lead:
            page.lead = _AUTHORED.renderInline(inline.content)
        if token.type != "heading_open":
            continue
        text = "".join(child.content for child in inline.children or [])
        if token.tag == "h1":
            page.title = page.title or text
        elif token.tag in ("h2", "h3"):
            anchor = re.sub(r"\s", "-", text)  # as Jupyter names it, so that a notebook's own links work
            while anchor in (heading.anchor for heading in page.headings):
                anchor += "-"
            token.attrSet("id", anchor)
            page.headings.append(Heading(int(token.tag[1]), anchor, _AUTHORED.renderInline(inline.content)))
    return f'<div class="prose">{_AUTHORED.renderer.render(tokens, _AUTHORED.options, {})}</div>'


def _fold(sources: list[str]) -> list[str]:
    if not (source := "\n\n".join(sources).strip()):
        return []
    lines = source.splitlines()
    summary = f"<summary><b>code</b> <code>{escape(lines[0])}{' …' * (len(lines) > 1)}</code></summary>"
    return [f'<details class="code">{summary}{highlight(source, PythonLexer(), HtmlFormatter())}</details>']


def _output(output: Mapping[str, Any], page: Page) -> str:
    data = output.get("data", {})
    if output["output_type"] == "stream":
        return _text(output["text"], output["name"])
    if output["output_type"] == "error":
        return _text("\n".join(output["traceback"]), "error")
    if WIDGET in data:  # it needs a kernel
        return ""
    if PLOTLY in data:
        figure = json.dumps(data[PLOTLY], separators=(",", ":")).replace("<", "\\u003c")
        html = f'<figure><div class="plot"></div><script type="application/json">{figure}</script></figure>'
        page.figure = page.figure or html
        return html
    if "text/html" in data:
        return f'<div class="output">{data["text/html"]}</div>'
    if markdown := data.get("text/markdown") or data.get("text/latex"):
        return f'<div class="prose">{_COMPUTED.render(markdown)}</div>'
    for kind in ("image/svg+xml", "image/png", "image/jpeg"):
        if kind in data:
            encoded = base64.b64encode(data[kind].encode()).decode() if "svg" in kind else data[kind]
            source = escape(f"data:{kind};base64,{encoded}")
            return f'<figure><img src="{source}" alt="{escape(data.get("text/plain", ""))}"></figure>'
    return _text(data.get("text/plain", ""), "stdout")


def _text(text: str, kind: str) -> str:
    return f'<pre class="{kind}">{escape(printable(text))}</pre>' if text.strip() else ""
