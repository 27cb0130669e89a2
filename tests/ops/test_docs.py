import re
from pathlib import Path


def test_the_documented_examples_pass_their_own_assertions() -> None:
    page = Path(__file__).parents[2] / "docs" / "library" / "ops.md"
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
