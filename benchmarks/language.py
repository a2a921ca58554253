"""distilgpt2 on real text: likelihood, unfamiliar text, and cost. Needs `transformers`.

python -m benchmarks.language
python -m benchmarks.language --fit-only --batches 10

The text is Python's reference manual, as pydoc ships it. Code is from the standard library.
"""

import argparse
import inspect
import random
import re
import resource
import time
from pydoc_data.topics import topics

import torch
from torchmetrics.functional.classification import binary_auroc
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import gapa_lightning as gl
from benchmarks.timing import relative_times

NAME, ROWS, LENGTH = "distilbert/distilgpt2", 4, 64


def passages():
    """Distinct paragraphs of prose, shuffled."""
    found = {" ".join(part.split()) for text in topics.values() for part in re.split(r"\n\s*\n", text)}
    prose = sorted(
        p for p in found if len(p) > 100 and sum(c.isalpha() or c == " " for c in p) > 0.93 * len(p)
    )
    return random.sample(prose, len(prose))


def batched(tokenizer, texts):
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    rows = [tokenizer(text, truncation=True, max_length=LENGTH) for text in texts]
    return [collate(rows[start : start + ROWS]) for start in range(0, len(rows), ROWS)]


def inputs(batch):
    return {name: batch[name] for name in ("input_ids", "attention_mask")}


def scores(gapa, batches):
    """For each text, the means over its tokens."""
    parts = []
    for batch in batches:
        prediction = gapa(**inputs(batch))
        following = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
        own = prediction.mean.log_softmax(-1)
        values = {
            "GAPA NLL": -prediction.log_prob(following),
            "temperature scaling NLL": -prediction.baseline.log_prob(following),
            "own NLL": -own.gather(2, following.clamp_min(0)[..., None])[..., 0],
            "own entropy": -(own.exp() * own).sum(-1),
            "GAPA entropy": prediction.entropy,
        }
        means = {
            name: value.masked_fill(following < 0, torch.nan).nanmean(1) for name, value in values.items()
        }
        parts.append(means | {"distance": prediction.distance})
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def doubtful_tokens(gapa, tokenizer, prompt):
    """The example of docs/language-models.md."""
    start = tokenizer(prompt, return_tensors="pt")
    tokens = gapa.model.generate(**start, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
    chances = gapa(input_ids=tokens[:, :-1]).log_prob(tokens[:, 1:]).exp()[0]
    new = slice(start["input_ids"].shape[1] - 1, None)
    pairs = zip(tokens[0, 1:][new], chances[new], strict=True)
    return prompt + "".join(tokenizer.decode(token) + "[?]" * bool(chance < 0.15) for token, chance in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--batches", type=int, default=30, help="of training data, and again of validation data"
    )
    parser.add_argument("--fit-only", action="store_true")
    args = parser.parse_args()
    random.seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    tokenizer.pad_token, texts, count = tokenizer.eos_token, passages(), args.batches * ROWS
    held, train, val = texts[:60], *(batched(tokenizer, texts[60 + i : 60 + 2 * count : 2]) for i in (0, 1))
    forward = torch.no_grad()(lambda batch: model(**inputs(batch)))
    start = time.perf_counter()
    gapa = gl.fit(model, train, val)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    start = time.perf_counter()
    tokens = sum(forward(batch).logits.shape[:2].numel() for batch in train + val)
    passes = seconds / (time.perf_counter() - start)
    print(f"Fitting on {tokens:,} tokens: {seconds:.1f} s, {passes:.1f} passes, a peak of {peak:.0f} MiB")
    if args.fit_only:
        return
    calls = {"": lambda: forward(val[0]), "probs": lambda: gapa(**inputs(val[0])).probs}
    passes, seconds = relative_times(calls, 11)
    print(f"probs takes {passes['probs']:.2f} forward passes of {seconds * 1000:.0f} ms")
    familiar = scores(gapa, batched(tokenizer, held))
    print({name: round(float(values.mean()), 4) for name, values in familiar.items() if "NLL" in name})
    functions = [
        f for module in (argparse, inspect, random) for _, f in inspect.getmembers(module, inspect.isfunction)
    ]
    others = {
        "code": [re.sub(r'(?s)""".*?"""', "", inspect.getsource(f)) for f in random.sample(functions, 60)],
        "shuffled words": [" ".join(random.sample(text.split(), len(text.split()))) for text in held],
    }
    for kind, other in others.items():
        found, labels = scores(gapa, batched(tokenizer, other)), torch.arange(120) >= 60
        names = ("distance", "GAPA entropy", "own entropy", "own NLL")
        ranks = {name: torch.cat([familiar[name], found[name]]).argsort().argsort() / 120 for name in names}
        print(
            f"AUROC for {kind}:",
            {name: round(float(binary_auroc(r, labels)), 3) for name, r in ranks.items()},
        )
    print(doubtful_tokens(gapa, tokenizer, "A function returns"))


if __name__ == "__main__":
    main()
