"""Generates text with distilgpt2, in eager mode and through Opwright. The model is downloaded from Hugging Face."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TOKENS = 64


def generate(model, prompt):
    """The likeliest tokens, and the seconds that they took."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, no_repeat_ngram_size=3)
    return tokens[0], time.perf_counter() - start


def main(text="The best way to speed up a program is"):
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    prompt = tokenizer(text, return_tensors="pt")
    expected, eager = min((generate(model, prompt) for _ in range(3)), key=lambda run: run[1])

    model.forward = torch.compile(model.forward, backend="opwright")
    _, first = generate(model, prompt)
    tokens, ours = min((generate(model, prompt) for _ in range(3)), key=lambda run: run[1])

    print(tokenizer.decode(tokens), end="\n\n")
    if not torch.equal(tokens, expected):
        sys.exit(f"The tokens differ. Eager mode wrote:\n{tokenizer.decode(expected)}")
    print(f"All {TOKENS} tokens agree.")
    print(f"PyTorch:  {TOKENS / eager:6.1f} tokens a second")
    print(f"Opwright: {TOKENS / ours:6.1f} tokens a second, after a first run of {first:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
