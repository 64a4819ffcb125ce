"""Finds installed fonts for the characters in users' names."""

import logging
from contextlib import suppress

from matplotlib import font_manager

log = logging.getLogger(__name__)

_USUAL = "DejaVu Sans"


def fonts_for(text: str) -> list[str]:
    """Font families, in the order in which matplotlib is to try them."""
    families = [_USUAL]
    missing = _lacking(font_manager.findfont(_USUAL), {ord(letter) for letter in text if letter.isprintable()})
    # Matplotlib's own list is made once, and so lacks the fonts that were installed later.
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(OSError, RuntimeError, NotImplementedError):  # a font that it cannot draw
            if (rest := _lacking(path, missing)) != missing:
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                missing = rest
    if missing:
        log.warning(
            f"no installed font has {''.join(map(chr, sorted(missing)))[:20]}, so the plots show boxes there. "
            "On Debian or Ubuntu: apt install fonts-noto-cjk"
        )
    return families


def _lacking(path: str, characters: set[int]) -> set[int]:
    return characters - font_manager.get_font(path).get_charmap().keys()
