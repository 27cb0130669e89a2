"""`--draft mtp`. transformers has no such head, so the reference is its mathematics around a one-layer model."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kvell import LLM, ModelError, SamplingParams
from kvell.backends.cpu import CpuBackend
from kvell.backends.pytorch.backend import TorchBackend
from kvell.backends.pytorch.device import Device
from kvell.models import load_model
from kvell.program.step import Sampling, Work
from kvell.speculative.head import HeadDrafter
from kvell.speculative.speculator import Speculator
from tests.backends.test_cpu import PAGES, TOKENS, carry_in
from tests.models.test_families import FAMILIES, SIZES, write
from tests.support.server import Server

WIDTH, PROMPT = SIZES["hidden_size"], TOKENS[:200].tolist()
QWEN = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm", "mtp.layers.0"
DEEPSEEK = (*(f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")), "model.layers.2")
HEADS = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), QWEN)
HEADS |= dict.fromkeys(("deepseek_v3", "glm4_moe", "glm4_moe_lite"), DEEPSEEK)
GREEDY = SamplingParams(temperature=0, max_tokens=70, logprobs=1, ignore_eos=True)


class Reference:
    def __init__(self, name, folder, tokenizer_folder):
        """Writes a checkpoint with a head to `folder`."""
        model_type, options = FAMILIES[name]
        alone = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_only_layers": []}
        alone |= {"layer_types": ["full_attention"]} if "layer_types" in options else {"mlp_layer_types": ["sparse"]}
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(FAMILIES, name, (model_type, options | alone))
            self.layer = AutoModelForCausalLM.from_pretrained(write(name, folder / "layer", tokenizer_folder))
        self.model = AutoModelForCausalLM.from_pretrained(write(name, folder, tokenizer_folder))
        *norms, join, last_norm, stack = self.names = HEADS[name]
        self.offset, own = float(self.names is QWEN), load_file(folder / "layer" / "model.safetensors")
        self.head = {key.replace("model.layers.0", stack): own[key] for key in own if ".layers." in key}
        self.head |= {f"{norm}.weight": 1 - self.offset + 0.3 * torch.randn(WIDTH) for norm in norms}
        self.head[f"{join}.weight"] = torch.randn(WIDTH, 2 * WIDTH) / WIDTH**0.5
        self.head[f"{last_norm}.weight"] = own["model.norm.weight"]
        save_file(load_file(folder / "model.safetensors") | self.head, folder / "model.safetensors")

    @torch.no_grad()
    def logits(self, tokens, drafts=(), origin=0):
        """Row i is for token origin + i + 2. Each draft adds a row, which reads the head's own last output."""
        embedding_norm, hidden_norm, join = (self.head[f"{name}.weight"] for name in self.names[:3])

        def normed(x, weight):
            return (
                x
                * (x.square().mean(-1, keepdim=True) + self.model.config.rms_norm_eps).rsqrt()
                * (weight + self.offset)
            )

        hidden = self.model.model(torch.tensor([tokens])).last_hidden_state[0, origin:-1]
        for count in range(len(drafts) + 1):
            embedded = self.model.model.embed_tokens(torch.tensor([*tokens[origin + 1 :], *drafts[:count]]))
            joined = torch.cat([normed(embedded, embedding_norm), normed(hidden, hidden_norm)], dim=1) @ join.T
            output = self.layer.model(inputs_embeds=joined[None]).last_hidden_state[0]
            hidden = torch.cat([hidden, output[-1:]])
        return self.model.lm_head(output).numpy()


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(Speculator, "eager", True)


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
@pytest.mark.parametrize("name", HEADS)
def test_the_head_s_logits_are_those_of_the_mathematics(name, device, tmp_path, tiny_model):
    reference, model = Reference(name, tmp_path, tiny_model), load_model(tmp_path)
    backend = CpuBackend(model.program, "none", 1) if device == "cpu" else TorchBackend(model.program, Device(1))
    head, hidden, logits = (
        backend.open_head(model.drafting_head()),
        np.empty((99, WIDTH), np.float32),
        np.empty((99, 320), np.float32),
    )
    work = Work(TOKENS, PAGES, 0, 99, 1, Sampling(0), carry=carry_in(32, backend.layout, 0, 99))
    pool = backend.reserve_pages(32 + sum(backend.layout.state))
    assert backend.step([work], pool, hidden=hidden) == backend.step([work], pool)
    head.step([Work(TOKENS[1:], PAGES, 0, 99, 99, Sampling(0), given=hidden)], head.reserve_pages(32), logits)
    # KV in 16 bits can tip a near tie between experts, and change that one token by much.
    assert np.quantile(np.abs(logits - reference.logits(PROMPT[:100])).max(1), 0.9) < 0.02


def test_each_guess_is_the_head_s_own_after_hits_rejections_and_a_restart(tmp_path, tiny_model, eager, monkeypatch):
    reference, guess, made = Reference("qwen3_5", tmp_path, tiny_model), HeadDrafter.guess, []

    def noting(self, requests, depth, seconds):
        guesses = guess(self, requests, depth, seconds)
        for request, each in zip(requests, guesses, strict=True):
            made.append((request.tokens[: request.known + depth].tolist(), depth, each.token))
        return guesses

    def check(llm, prompt, cached, origin=0):
        made.clear()
        (answer,) = llm.generate(prompt, {"temperature": 0, "max_tokens": 12, "ignore_eos": True})
        assert answer.usage.cached_tokens == cached and {depth for _, depth, _ in made} >= {0, 1}
        for tokens, depth, token in made:
            logits = reference.logits(tokens[: len(tokens) - depth], tokens[len(tokens) - depth :], origin)[-1]
            assert logits.max() - logits[token] < 0.02

    monkeypatch.setattr(HeadDrafter, "guess", noting)
    with LLM(tmp_path, draft="mtp", quant="none", device="cpu", max_num_batched_tokens=70) as llm:
        check(llm, PROMPT, 0)
        check(llm, [*PROMPT[:190], *PROMPT[:40]], 160)
    with LLM(tmp_path, draft="mtp", quant="none", device="cpu") as llm:  # the head then sees only what is computed
        check(llm, PROMPT, 160, origin=160)


@pytest.mark.parametrize("quant", ["int8", "int4", "none"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3"])
def test_it_changes_no_bit_and_costs_no_hit(name, quant, tmp_path, tiny_model, eager):
    Reference(name, tmp_path, tiny_model)
    sampled = SamplingParams(n=2, seed=1, max_tokens=70, logprobs=1, ignore_eos=True, logit_bias={5: 100, 6: 99})
    results = []
    for draft in ("off", "mtp"):
        with LLM(tmp_path, draft=draft, quant=quant, device="cpu", cache_dir=tmp_path / draft) as llm:
            answers = [*llm.generate(PROMPT, sampled), *llm.generate(PROMPT, GREEDY)]
            answers += llm.generate([*PROMPT, *answers[-1].token_ids, 7], GREEDY)
            results.append([(each.logprobs, each.usage.cached_tokens) for each in answers])
    assert results[0] == results[1] and 0 < answers[0].accepted_draft_tokens < answers[0].draft_tokens
    with LLM(tmp_path, draft="mtp", quant=quant, device="cpu", cache_dir=tmp_path / "off") as llm:
        assert llm.generate(PROMPT, GREEDY)[0].usage.cached_by_tier["disk"] >= 160


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_a_head_that_knows_the_model_draws_its_very_samples(device, tmp_path, tiny_model, eager):
    """Without its blocks' results, the model reads only the last token, and so can the head."""
    Reference("qwen3_5", tmp_path, tiny_model)
    weights = load_file(tmp_path / "model.safetensors")
    for name, weight in weights.items():
        if any(word in name for word in ("o_proj", "out_proj", "down_proj", "pre_fc_norm")):
            weight.zero_()
    weights |= {"mtp.fc.weight": torch.eye(WIDTH, 2 * WIDTH), "mtp.norm.weight": weights["model.norm.weight"].clone()}
    save_file(weights, tmp_path / "model.safetensors")
    for cached in (0, 160):
        with LLM(tmp_path, draft="mtp", quant="none", device=device) as llm:
            (answer,) = llm.generate(PROMPT, SamplingParams(seed=3, max_tokens=60, ignore_eos=True))
        assert answer.usage.cached_tokens == cached and answer.accepted_draft_tokens == answer.draft_tokens > 35


def test_a_useless_head_is_tried_and_counted_and_then_mostly_left(tmp_path, tiny_model):
    Reference("qwen3_5", tmp_path, tiny_model)
    with Server("--draft", "mtp", model=tmp_path) as server:
        server.http.post(
            "/v1/completions", json={"prompt": PROMPT, "max_tokens": 400, "temperature": 0, "ignore_eos": True}
        )
        assert HeadDrafter.trials <= server.metric("vllm:spec_decode_num_draft_tokens_total") < 200


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3", "llama"])
def test_a_checkpoint_without_a_head_is_told_so(name, tmp_path, tiny_model):
    with pytest.raises(ModelError, match=r"--draft mtp needs a multi-token head, and the weights of .* have none"):
        LLM(write(name, tmp_path, tiny_model), draft="mtp")
