"""The operator cases as a pytest class for one back end."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import pytest

from roundonce._core.arguments import as_count
from roundonce._core.dtypes import BY_NAME
from roundonce._dispatch import catalogue, profiles, support
from roundonce._dispatch.settings import Settings, applying
from roundonce.errors import UnsupportedError
from roundonce.testing._arrays import FROM_NUMPY
from roundonce.testing._cases import RECORDS
from roundonce.testing._cases.record import Form, Normal
from roundonce.testing._data import KINDS, TYPES
from roundonce.testing._generator import CaseGenerator, OneTypeGenerator
from roundonce.testing._trial import Trial, exact_result, takes_out

MOST_ELEMENTS = 5000


def _forms(operator: str) -> Sequence[Form]:
    return RECORDS[operator].forms if operator in RECORDS else ()


def _check_errors(trial: Trial, form: Form, dtype: str) -> None:
    x = np.arange(1, 16).reshape(5, 3).astype(dtype)
    valid = form.case(x, form.ids_for(x))
    result = exact_result(valid) if takes_out(valid) else None
    if result is not None:
        trial.check_error(valid, ValueError, np.stack([result, result]), "with an out of the wrong shape")
    trial.check(valid, "before spoiling its indices")
    extent = len(x) if form.ids == "distinct" else 1
    # The last is 0 once it is cut to 32 bits.
    for bad in (extent, -extent - 1, 2**32) if form.ids else ():
        ids = form.ids_for(x)
        ids[3] = bad
        trial.check_error(form.case(x, ids), IndexError, result, f"with the index {bad}")
        trial.check(form.case(x, ids), f"with the index {bad} and check_indices=False", check_indices=False)


def build(
    backend: str, profile: profiles.NameOrPath | None, framework: str, device: str, examples: int, seed: int
) -> type:
    if framework not in FROM_NUMPY:
        raise ValueError(f"unknown framework {framework!r}; available: {', '.join(map(repr, FROM_NUMPY))}")
    if framework == "numpy" and device != "cpu":
        raise ValueError(f"device is {device!r}, but NumPy has only the cpu; give a framework too")
    examples, seed = as_count(examples, "examples"), as_count(seed, "seed")
    settings = Settings(backend, "error", profile=None if profile is None else profiles.load(profile))
    problem = loaded if isinstance(loaded := catalogue.load(backend), str) else None
    with applying(settings):
        table = {} if problem else support.supported()
    claims = [(operator, dtype) for operator, types in table.items() for dtype in TYPES if dtype in types]
    unclaimed_gradients = [
        (gradient, dtype)
        for operator, dtype in claims
        if BY_NAME[dtype].is_float and dtype not in table.get(gradient := f"{operator}_grad", TYPES)
    ]

    # Gradients that have no public function are claimed with the operator that they count as.
    claims += [
        (name, dtype)
        for name, record in RECORDS.items()
        for dtype in record.types
        if name not in table and dtype in table.get(record.counts_as, ())
    ]

    def each_of(pairs: list[tuple[str, str]]) -> pytest.MarkDecorator:
        return pytest.mark.parametrize(("operator", "dtype"), pairs)

    @contextlib.contextmanager
    def trying(operator: str, dtype: str) -> Iterator[Trial]:
        trial = Trial(settings, framework, device)
        yield trial
        if not trial.computed:
            if operator not in table:
                pytest.skip(f"it falls back: {trial.refusal}")
            raise AssertionError(f"{backend} claims {operator} of {dtype}, but ran no case: {trial.refusal}")

    class Suite:
        def test_claims_something(self) -> None:
            if not claims:
                raise AssertionError(problem or f"the {backend} back end claims no operator")

        @each_of(claims)
        def test_drawn_cases(self, operator: str, dtype: str) -> None:
            with trying(operator, dtype) as trial:
                for number in range(examples if operator in RECORDS else 0):
                    lap, kind = divmod(number, len(KINDS))
                    # Half keep to one type, which is all that some back ends take.
                    generator = CaseGenerator if lap % 2 else OneTypeGenerator
                    entropy = [seed, zlib.crc32(f"{operator} {dtype}".encode()), number]
                    case = RECORDS[operator].draw(generator(entropy, dtype, KINDS[kind], MOST_ELEMENTS))
                    trial.check(case, f"example {number} of seed {seed}, on {KINDS[kind]!r} data")

        @each_of(claims)
        def test_hard_data(self, operator: str, dtype: str) -> None:
            with trying(operator, dtype) as trial:
                for form in _forms(operator):
                    for column in form.columns(BY_NAME[dtype]):
                        for width in column.widths:
                            x = column.array(BY_NAME[dtype], width)
                            trial.check(form.case(x, form.ids_for(x)), f"on {column.name}: {column.values}")

        @each_of([claim for claim in claims if claim[0] not in RECORDS or RECORDS[claim[0]].paddle])
        def test_paddles_cases(self, operator: str, dtype: str) -> None:
            with trying(operator, dtype) as trial:
                cases = RECORDS[operator].paddle if operator in RECORDS else None
                for case in cases(Normal(dtype)) if cases else ():
                    trial.check(case, "one of Paddle's cases")

        @each_of(claims)
        def test_errors(self, operator: str, dtype: str) -> None:
            with trying(operator, dtype) as trial:
                for form in _forms(operator):
                    _check_errors(trial, form, dtype)

        if unclaimed_gradients:

            @each_of(unclaimed_gradients)
            def test_unclaimed_gradient_falls_back(self, operator: str, dtype: str) -> None:
                x, form = np.ones((2, 2), dtype), _forms(operator)[0]
                trial = Trial(settings, framework, device)
                trial.check_error(
                    form.case(x, form.ids_for(x)), UnsupportedError, None, "which is not claimed"
                )

    return Suite
