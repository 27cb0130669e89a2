import subprocess

from tests.support.server import KVELL

PROMPT = "Grüße aus Köln"


def test_a_piped_prompt_may_have_any_byte_order_mark(tiny_model):
    def generate(prompt, data=b""):
        command = [*KVELL, "generate", tiny_model, prompt, "--max-tokens", "20", "--threads", "1"]
        return subprocess.run(command, input=data, capture_output=True, timeout=120)

    expected = generate(PROMPT).stdout
    assert expected.strip()
    for encoding in ("utf-8", "utf-16-le", "utf-16-be"):
        assert generate("-", f"\ufeff{PROMPT}".encode(encoding)).stdout == expected
    assert b"not UTF-8 at byte 2" in generate("-", PROMPT.encode("latin-1")).stderr
