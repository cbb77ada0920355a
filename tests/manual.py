"""Classes that the manual defines, so that tests hold them to independent answers."""

from functools import cache

from docs.tools.examples import DOCS, code_blocks


@cache
def class_in_manual(page, name):
    (code,) = (code for code in code_blocks((DOCS / page).read_text("utf-8")) if f"class {name}(" in code)
    names = {"__name__": "manual"}
    exec(code, names)
    return names[name]
