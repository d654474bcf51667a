"""Generates text with a transformers model whose attention runs on Latentia."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from latentia.integrations.transformers import patch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    patch(model)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    [tokens] = model.generate(**inputs.to(device), max_new_tokens=arguments.tokens)
    print(tokenizer.decode(tokens, skip_special_tokens=True))


if __name__ == "__main__":
    main()
