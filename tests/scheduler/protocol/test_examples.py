import re
from pathlib import Path

from examples.outside_runner import answer
from tests.support.models import small_model_folder


def test_the_outside_runner_answers_and_shares_the_system_prompt():
    questions = [f"What is the capital of {country}?" for country in ("France", "Italy")]
    (first, first_cached), (second, second_cached) = answer(small_model_folder(), questions, max_tokens=7)
    assert (first, first_cached) == ("The capital of France is Paris.", 0)
    assert second.startswith("The capital of Italy is Rome") and second_cached == 16


def test_the_documented_example_passes_its_own_assertions():
    page = Path(__file__).parents[3] / "docs" / "library" / "scheduler.md"
    [example] = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec(example, {})
