"""Models from Hugging Face under `torch.compile`, beside eager mode and Inductor. They are downloaded by name."""

from __future__ import annotations

import copy
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opwright.bench.case import Random, about
from opwright.bench.interfaces import OURS
from opwright.bench.timing import Measurement, Trial, assert_agrees, medians, once

Job = Callable[[Any], tuple[Any, ...]]  # from a model to the tensors that are compared

_GPT2 = "distilbert/distilgpt2"
_NEW_TOKENS = 32
_MOST_SECONDS = 10


def _tokens(random: Random, *shape: int) -> Any:
    return torch.from_numpy(random.integers(1000, 20_000, shape))


def _embedding(random: Random) -> Job:
    batches = []
    for usual in 20, 40, 60, 110, 30, 50:
        rows, length = about(random, 12), about(random, usual)
        lengths = torch.from_numpy(random.integers(length // 2, length + 1, (rows, 1)))
        batches.append((_tokens(random, rows, length), (torch.arange(length) < lengths).long()))
    return lambda model: tuple([model(ids, attention_mask=mask).last_hidden_state for ids, mask in batches])


def _generation(random: Random) -> Job:
    prompt = _tokens(random, 1, about(random, 12))
    options = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "pad_token_id": 0}
    return lambda model: (model.generate(prompt, attention_mask=torch.ones_like(prompt), **options),)


def _training(random: Random) -> Job:
    """Dropout is off, so that the gradients can be compared."""
    ids = _tokens(random, 4, about(random, 128))

    def step(model: Any) -> tuple[Any, ...]:
        with torch.enable_grad():
            loss = model(ids, labels=ids).loss
            return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))

    return step


def _classification(random: Random, batch: int) -> Job:
    images = torch.from_numpy(random.standard_normal((batch, 3, 224, 224), "float32"))
    return lambda model: (model(images).logits,)


def _measured(kind: str, name: str, job: Job) -> Measurement:
    """Each backend starts with Dynamo's caches empty. Those on disk are the user's to empty."""
    eager = getattr(importlib.import_module("transformers"), kind).from_pretrained(name).eval()
    calls, firsts = {"torch": functools.partial(job, eager)}, {}
    torch.compiler.reset()
    with torch.no_grad():
        expected = job(eager)
        for label, backend in (OURS, "opwright"), ("torch.compile", "inductor"):
            model = copy.deepcopy(eager)
            model.forward = torch.compile(model.forward, backend=backend, isolate_recompiles=True)
            calls[label] = functools.partial(job, model)
            firsts[f"first call of {backend}, s"] = once(calls[label])
        assert_agrees(name, calls[OURS](), expected, "torch")
        return Measurement(medians(calls, most_seconds=_MOST_SECONDS), firsts)


def cases(random: Random) -> Iterator[Trial]:
    resnet = "AutoModelForImageClassification", "microsoft/resnet-50"
    jobs = {
        "MiniLM on six batches": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", _embedding(random)),
        f"distilgpt2 generating {_NEW_TOKENS} tokens": ("AutoModelForCausalLM", _GPT2, _generation(random)),
        "distilgpt2 with gradients": ("AutoModelForCausalLM", _GPT2, _training(random)),
        "ResNet-50 on one image": (*resnet, _classification(random, 1)),
    }
    for name, job in jobs.items():
        yield Trial("models", name, functools.partial(_measured, *job))
