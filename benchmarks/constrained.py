"""Decode speed under a JSON schema, as a share of the speed without one. Speculation is off."""

import argparse
import statistics
import time

from kvell import LLM, SamplingParams

TEXT = {"type": "string"}
CITY = {"type": "object", "properties": {"name": TEXT, "country": TEXT, "people": {"type": "integer"}, "about": TEXT}}
SCHEMA = {"type": "array", "items": CITY | {"required": list(CITY["properties"])}, "minItems": 20}
ASKED = [{"role": "user", "content": "List twenty cities as JSON, each with its name, country, people and about."}]
TOKENS, ROUNDS = 96, 7


def speed(llm: LLM, constraint: dict[str, object] | None) -> float:
    params = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, structured_outputs=constraint)
    times = [time.perf_counter() for _ in llm.stream(ASKED, params)]
    return (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    with LLM(parser.parse_args().model, draft="off", disk_cache=0) as llm:
        rounds = [(speed(llm, None), speed(llm, {"json": SCHEMA})) for _ in range(ROUNDS)]
    free, bound = map(statistics.median, zip(*rounds, strict=True))
    print(f"free {free:.1f} tokens/s, constrained {bound:.1f} tokens/s: {bound / free:.0%}")


if __name__ == "__main__":
    main()
