#!/usr/bin/env python3
"""How far a server's probabilities are from the float32 model's in transformers.

    accuracy.py MODEL 'kvell serve MODEL --port {port} --quant int8' --limit 1.5

The text is Python's own language reference: eight chunks of 512 tokens, second halves scored. The figure
is the root mean square change in the true next token's probability, in percentage points, which
llama-perplexity prints as "RMS Δp". The text changes with Python's version, so compare figures from one Python.
The server must support echo with logprobs. Needs: torch, transformers.
"""

import argparse
import math
import statistics
import sys
from pydoc_data.topics import topics

import torch
from server import Server
from transformers import AutoModelForCausalLM, AutoTokenizer

CHUNKS, LENGTH = 8, 512
FIRST_SCORED = LENGTH // 2 + 1
TEXT = "\n".join(topics[name] for name in sorted(topics))[:40_000]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("command", help="starts the server on {port}")
    parser.add_argument("--limit", type=float, default=math.inf, help="fail above this figure")
    args = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(args.model)(TEXT, add_special_tokens=False)["input_ids"]
    chunks = torch.tensor(ids[: CHUNKS * LENGTH]).view(CHUNKS, LENGTH)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    pairs: list[tuple[float, float]] = []
    with Server(args.command) as server, torch.no_grad():
        for chunk in chunks:
            logprobs = model(chunk[None]).logits[0, FIRST_SCORED - 1 : -1].log_softmax(-1)
            wanted = logprobs.gather(1, chunk[FIRST_SCORED:, None])[:, 0].tolist()
            reply = server.complete(chunk.tolist(), echo=True, logprobs=1, max_tokens=1)
            pairs += zip(reply["choices"][0]["logprobs"]["token_logprobs"][FIRST_SCORED:LENGTH], wanted, strict=True)

    drift = 100 * math.sqrt(statistics.fmean((math.exp(got) - math.exp(wanted)) ** 2 for got, wanted in pairs))
    ratio = math.exp(statistics.fmean(wanted - got for got, wanted in pairs))
    print(f"RMS change in probability {drift:.3f} points (limit {args.limit}); perplexity ratio {ratio:.4f}")
    return int(not drift <= args.limit)


if __name__ == "__main__":
    sys.exit(main())
