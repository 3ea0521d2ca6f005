"""Removes `data:` URIs, such as inline images, which fill a model's context and say nothing."""

import re
from bisect import bisect_left, bisect_right

_HEADER = re.compile(r"data:(?=[\w.+-]{1,40}/|;base64)[\w./+;=-]{1,200},", re.ASCII)
# Each matches a bounded piece of a payload, since a search holds the GIL.
_BASE64 = re.compile(r"[\w+/=%-]{1,65536}|(?<=\S{60})\r?\n(?=[\w+/=]{60}|[\w+/]{0,76}[=)\"])", re.ASCII)
_RAW_SVG = re.compile(r"(?:(?<!</svg>)[^\n]){1,65536}")
_ESCAPED = re.compile(r"[^\s\"')>]{1,65536}")
# What is left of an image in Markdown or HTML, before its URI or after it.
_MARKUP = re.compile(r"(?:!\[[^\]]{0,80}\]\(|<img\b[^>]{0,200})?\W{0,20}")


class PlainText:
    """A text without its `data:` URIs, and the way back to places in the original."""

    def __init__(self, original: str) -> None:
        self._gaps: list[int] = []
        """Where in `text` each URI was."""
        self._removed = [0]
        """The characters removed before each gap, and in all."""
        parts, done = [], 0
        while header := _HEADER.search(original, done):
            parts.append(original[done : header.start()])
            done = _payload_end(original, header)
            self._gaps.append(header.start() - self._removed[-1])
            self._removed.append(self._removed[-1] + done - header.start())
        self.text = "".join([*parts, original[done:]])

    def original_range(self, start: int, end: int) -> tuple[int, int]:
        """The range in the original of `text[start:end]`, less any image at one of its edges."""
        gaps = self._gaps[bisect_right(self._gaps, start) : bisect_left(self._gaps, end)]
        while gaps and _MARKUP.fullmatch(self.text, gaps[-1], end):
            end = gaps.pop()
        for gap in gaps:
            if not _MARKUP.fullmatch(self.text, start, gap):
                break
            start = gap
        first = start + self._removed[bisect_right(self._gaps, start)]
        return first, max(first, end + self._removed[bisect_left(self._gaps, end)])


def _payload_end(text: str, header: re.Match[str]) -> int:
    end = header.end()
    if header[0].endswith(";base64,"):
        body = _BASE64
    else:
        body = _RAW_SVG if text.startswith("<svg", end) else _ESCAPED
    while piece := body.match(text, end):
        end = piece.end()
    return end
