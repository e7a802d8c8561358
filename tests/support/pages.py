"""The code in the docs."""

import re

# A block that needs what the tests lack opens with ```python title="sketch".
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))
