"""Plug-ins for the tests: an exact one to build on, and a way to register any."""

import sys
from types import SimpleNamespace

import pytest
from support import TYPES

from roundonce import plugin
from roundonce._backends import reference
from roundonce._core import plans
from roundonce._core.dtypes import BY_NAME
from roundonce._core.views import View
from roundonce._dispatch import catalogue
from roundonce._dispatch.plugins import PRIMITIVES


def _inward(value):
    if not isinstance(value, plugin.Buffer):
        return value
    return View(value.address, value.shape, value.strides, BY_NAME[value.dtype], value.owner)


def exact(plan):
    """Run any public plan on the reference back end."""
    fields = {name: _inward(value) for name, value in vars(plan).items()}
    if "rows" in fields:
        fields["keys"] = plans.Keys(fields.pop("rows"), 2**62)
    kind = type(plan).__name__
    getattr(reference, kind.lower())(getattr(plans, kind)(**fields))


def module(kernel=exact, primitives=PRIMITIVES, types=TYPES, **declared):
    claims = {"PROTOCOL": 1, "TYPES": dict.fromkeys(primitives, types)}
    return SimpleNamespace(**dict.fromkeys(primitives, kernel) | claims | declared)


def _forget():
    for cached in (catalogue.load, catalogue.types, catalogue.plugin_problems, catalogue.default_for):
        cached.cache_clear()


@pytest.fixture
def register(tmp_path, monkeypatch):
    """Give a function that installs a module, or its source, under an entry point."""

    def register(name, content):
        package = f"plugin_{len(list(tmp_path.glob('*.dist-info')))}"
        (info := tmp_path / f"{package}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[roundonce.backends]\n{name} = {package}\n")
        monkeypatch.setitem(sys.modules, package, content)
        if isinstance(content, str):
            (tmp_path / f"{package}.py").write_text(content)
            del sys.modules[package]
        monkeypatch.syspath_prepend(tmp_path)
        return name

    monkeypatch.setattr("roundonce._dispatch.fallback._warned", set())
    _forget()
    yield register
    _forget()
