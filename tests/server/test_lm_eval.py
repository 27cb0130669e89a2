"""lm-eval scores a task through the server as it does through transformers.

`make test-outside` runs this. The questions are model-written.
"""

import json

import pytest

from tests.support.models import small_model_folder
from tests.support.server import Server

lm_eval = pytest.importorskip("lm_eval")

QUESTIONS = [  # the right answer comes first
    ("What is the capital of France?", "Paris", "Lyon", "Madrid"),
    ("Which planet is nearest to the Sun?", "Mercury", "Venus", "Neptune"),
    ("What do bees make?", "Honey", "Silk", "Maple syrup"),
    ("How many legs has a spider?", "Eight", "Six", "Twelve"),
    ("What is 17 times 3?", "51", "41", "54"),
    ("At what temperature does water freeze?", "0 °C", "32 °C", "100 °C"),
    ("Who wrote Hamlet?", "William Shakespeare", "Jane Austen", "Homer"),
    ("Which gas do plants take in to grow?", "Carbon dioxide", "Oxygen", "Helium"),
    ("What is the largest city of Brazil?", "São Paulo", "Brasília", "Rio de Janeiro"),
    ("Which metal is liquid at room temperature?", "Mercury", "Iron", "Aluminium"),
    ("What is the opposite of ancient?", "Modern", "Old", "Enormous"),
    ("Which Python keyword defines a function?", "def", "func", "class"),
]


def scores(folder, client, **model_args):
    from lm_eval.tasks import TaskManager

    data = folder / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"question": question, "choices": rest}) for question, *rest in QUESTIONS))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    manager = TaskManager(include_defaults=False)
    run = lm_eval.simple_evaluate(client, model_args, [task], batch_size=12, device="cpu", task_manager=manager)
    logprobs, greedy = zip(
        *(pair for doc in run["samples"]["questions"] for pair in doc["filtered_resps"]), strict=True
    )
    return run["results"]["questions"], logprobs, greedy


def test_local_completions_scores_as_transformers_does(tmp_path, monkeypatch):
    model = str(small_model_folder())
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or loading a local file is reported to the Hub
    with Server("--quant", "none", "--max-model-len", "2048", "--disk-cache", "0", model=model) as server:
        url = f"{server.url}/v1/completions"
        metrics, logprobs, greedy = scores(tmp_path, "local-completions", base_url=url, model=model)
    their_metrics, their_logprobs, their_greedy = scores(tmp_path, "hf", pretrained=model, dtype="float32")
    assert (metrics, greedy) == (their_metrics, their_greedy)
    assert len(logprobs) == 36
    assert logprobs == pytest.approx(their_logprobs, abs=0.05)  # of sums over tokens; Kvell's KV is fp16
