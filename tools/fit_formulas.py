"""Write the polynomials of `_core/formulas/fits.py`, each by interpolation at Chebyshev's points."""

import functools
import pathlib
import textwrap

import mpmath as mp

mp.mp.dps = 50
TARGET = pathlib.Path(__file__).parents[1] / "src/roundonce/_core/formulas/fits.py"


def erfcx(t):
    x = 4 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (x + 0.5)


def bessel_i(order, t):
    x = 16 / (t + 1)
    return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)


# What each one is, the function, its interval, and the number of coefficients.
FITS = {
    "ERFCX": ("erfcx(x) (x + 1/2), in (x - 4) / (x + 4)", erfcx, (-1, 1), 25),
    "ATAN": ("(atan(x) - x) / x**3, in x * x", lambda z: (mp.atan(z**0.5) - z**0.5) / z**1.5, (0, 1), 22),
    "LGAMMA": ("lgamma(2 + t) / t", lambda t: mp.loggamma(2 + t) / t, (-0.5, 0.5), 20),
    "FAR_I0": ("i0e(x) sqrt(x), in 16 / x - 1", functools.partial(bessel_i, 0), (-1, 1), 25),
    "FAR_I1": ("i1e(x) sqrt(x), in 16 / x - 1", functools.partial(bessel_i, 1), (-1, 1), 25),
}


def fitted(function, low, high, count):
    points = [low + (high - low) * mp.cospi(mp.mpf(2 * k + 1) / (4 * count)) ** 2 for k in range(count)]
    powers = mp.matrix([[point**k for k in range(count)] for point in points])
    return mp.lu_solve(powers, mp.matrix([function(point) for point in points]))


def main():
    lines = ['"""Polynomials, from the constant term up. `tools/fit_formulas.py` writes this file."""', ""]
    lines.append("# fmt: off")
    for name, (meaning, function, interval, count) in FITS.items():
        text = ", ".join(repr(float(each)) for each in fitted(function, *interval, count)) + ","
        lines.append(f"{name} = (  # {meaning}, from {interval[0]} to {interval[1]}")
        lines += [*textwrap.wrap(text, 110, initial_indent=" " * 4, subsequent_indent=" " * 4), ")"]
    TARGET.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
