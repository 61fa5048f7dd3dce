"""Markup built as a tree, so that no text of a model's or a case's can become a tag."""

import re
from xml.etree.ElementTree import Element, SubElement

_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    """A new last child. A trailing underscore is dropped from an attribute's name, as in `class_`."""
    child = SubElement(parent, tag, {name.rstrip("_"): _clean(str(value)) for name, value in attributes.items()})
    child.text = _clean(text)
    return child


def _clean(text: str) -> str:
    return _NOT_IN_XML.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
