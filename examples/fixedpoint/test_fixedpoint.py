from roundonce.testing import backend_suite

TestFixedPoint = backend_suite("fixedpoint")
