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


def digamma(t):
    return mp.digamma(1.5 + t) / (1.5 + t - mp.findroot(mp.digamma, 1.5))


def bessel_i(order, t):
    x = 16 / (t + 1)
    return mp.besseli(order, x) * mp.exp(-x) * mp.sqrt(x)


def bessel_k(order, t):
    x = 2 / (t + 1)
    return mp.besselk(order, x) * mp.exp(x) * mp.sqrt(x)


def hankel(order, t):
    x = 4 / (t + 1)
    wave = mp.hankel1(order, x) * mp.expj(mp.pi * (2 * order + 1) / 4 - x) * mp.sqrt(x / 2)
    return wave.real, wave.imag * x


# What each one is, the function, its interval, and the number of coefficients.
FITS = {
    "ERFCX": ("erfcx(x) (x + 1/2), in (x - 4) / (x + 4)", erfcx, (-1, 1), 28),
    "ATAN": ("(atan(x) - x) / x**3, in x * x", lambda z: (mp.atan(z**0.5) - z**0.5) / z**1.5, (0, 1), 22),
    "LGAMMA": ("lgamma(2 + t) / t", lambda t: mp.loggamma(2 + t) / t, (-0.5, 0.5), 20),
    "DIGAMMA": ("digamma(x) over the distance from its root, in x - 3/2", digamma, (-0.5, 0.5), 23),
}
# These have one for each of the orders 0 and 1.
BY_ORDER = {
    "FAR_I": ("I(x) exp(-x) sqrt(x), in 16 / x - 1", bessel_i, (-1, 1), 30),
    "FAR_K": ("K(x) exp(x) sqrt(x), in 2 / x - 1", bessel_k, (-1, 1), 34),
    "FAR_P": ("Hankel's P(x) / sqrt(π), in 4 / x - 1", lambda *at: hankel(*at)[0], (-1, 1), 32),
    "FAR_Q": ("Hankel's Q(x) x / sqrt(π), in 4 / x - 1", lambda *at: hankel(*at)[1], (-1, 1), 32),
}


def fitted(function, low, high, count):
    points = [low + (high - low) * mp.cospi(mp.mpf(2 * k + 1) / (4 * count)) ** 2 for k in range(count)]
    powers = mp.matrix([[point**k for k in range(count)] for point in points])
    return mp.lu_solve(powers, mp.matrix([function(point) for point in points]))


def spelled(function, interval, count):
    return repr(tuple(map(float, fitted(function, *interval, count))))


def main():
    lines = ['"""Polynomials, from the constant term up. `tools/fit_formulas.py` writes this file."""', ""]
    lines.append("# fmt: off")
    for name, (meaning, function, interval, count) in (FITS | BY_ORDER).items():
        functions = [function] if name in FITS else [functools.partial(function, order) for order in (0, 1)]
        texts = [spelled(each, interval, count) for each in functions]
        lines.append(f"{name} = (  # {meaning}, from {interval[0]} to {interval[1]}")
        for text in [texts[0][1:-1]] if name in FITS else texts:
            lines += textwrap.wrap(text + ",", 110, initial_indent=" " * 4, subsequent_indent=" " * 4)
        lines.append(")")
    TARGET.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
