"""Marks off text from files, memory and other speakers inside a prompt."""

import re
from html import escape


def fenced(tag: str, text: str, **attributes: str) -> str:
    """The text cannot close its fence, or open another of the same kind."""
    text = re.sub(rf"<(?=\s*/?\s*{tag}\b)", "&lt;", text, flags=re.IGNORECASE)
    described = "".join(f' {name}="{escape(value)}"' for name, value in attributes.items())
    return f"<{tag}{described}>\n{text}\n</{tag}>"


def plain_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def context_block(path: str, content: bytes) -> str:
    """Nothing for a blank file."""
    text = plain_lines(content.decode("utf-8-sig")).lstrip("\n").rstrip()
    return fenced("context", text, path=path) if text else ""
