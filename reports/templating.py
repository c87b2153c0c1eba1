"""The templates, in which every text is escaped unless a template made it."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from . import inline, wording


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html.jinja").render(**values)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # which takes longer than it saves in one rendering
    )
    environment.globals |= {"wording": wording, "inline": inline}
    environment.filters["breakable"] = _breakable
    return environment


def _breakable(text: str) -> Markup:
    """With leave to break a line after "_", between options and before "[", but not before "↑"."""
    joined = re.sub(" (?=[↑↓])", "\u00a0", text)
    return Markup("<wbr>").join(re.split(r"(?<=_)|(?<=,)(?=[a-z])|(?=\[)", joined))
