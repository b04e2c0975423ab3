"""Train a bfloat16 model in Paddle to predict the next character of Python's help topics.

Needs `pip install paddlepaddle`.
"""

import warnings
from pydoc_data.topics import topics
from typing import Annotated

import numpy as np
import paddle
import typer

import roundonce.paddle

CHARACTERS = 128


def loss_of(scores, targets):
    return paddle.nn.functional.cross_entropy(roundonce.paddle.cast(scores, "float32"), targets)


def gradient_error(lookup, table, ids, targets):
    """Return the relative error of the table's gradient, beside the same sums in float64."""
    rows = lookup(ids, table)
    gradients = paddle.grad(loss_of(rows, targets), [table, rows])
    found, terms = (each.astype("float64").numpy() for each in gradients)
    exact = np.zeros_like(found)
    np.add.at(exact, ids.numpy(), terms)
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def main(
    batch: Annotated[int, typer.Option(min=1, help="Characters in each step.")] = 32768,
    steps: Annotated[int, typer.Option(min=1)] = 10,
):
    paddle.seed(0)
    text = np.frombuffer("".join(topics.values()).encode("ascii", "ignore"), np.uint8).astype(np.int64)
    # Row `c` holds the scores of the character that follows `c`.
    model = roundonce.paddle.Embedding(CHARACTERS, CHARACTERS, dtype="bfloat16")
    warnings.filterwarnings("ignore", "Accumulating with FP16/BF16")  # the weights are 16-bit on purpose
    optimizer = paddle.optimizer.SGD(30.0, model.parameters())
    rng = np.random.default_rng(0)

    for step in range(steps):
        places = rng.integers(len(text) - 1, size=batch)
        ids, targets = paddle.to_tensor(text[places]), paddle.to_tensor(text[places + 1])
        loss = loss_of(model(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")

    for name, lookup in [
        ("Paddle", paddle.nn.functional.embedding),
        ("roundonce", roundonce.paddle.embedding),
    ]:
        print(f"{name}'s gradient is {gradient_error(lookup, model.weight, ids, targets):.2%} off")


if __name__ == "__main__":
    typer.run(main)
