"""A chat template from a user's file."""

from pathlib import Path

import jinja2

from expertd.runtime.errors import ExpertdError


def read_template(path: Path) -> str:
    try:
        source = path.read_text("utf-8-sig")
        # `generation` is transformers' own tag.
        plain = source.replace("endgeneration", "endwith").replace(" generation ", " with ")
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except UnicodeDecodeError:
        raise ExpertdError(f"the chat template {path} is not UTF-8") from None
    except jinja2.TemplateSyntaxError as error:
        raise ExpertdError(f"the chat template {path} is not valid at line {error.lineno}: {error}") from None
    if "messages" not in source:
        raise ExpertdError(f"the chat template {path} makes no use of `messages`")
    return source
