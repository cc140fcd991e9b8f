"""The one list of cases behind the tests, `info`, `check` and `bench`.

`CASES` are small enough for a float64 reference. Those whose label starts with "model" have the shapes
and options that vendor kernels accept. `BENCHMARKS` have the sizes of real work.
"""

from .operators import FAMILIES
from .spec import Case

DTYPES = ("float32", "bfloat16", "float16")
CASES: list[Case] = [case for family in FAMILIES for case in family.CASES]
BENCHMARKS: list[Case] = [case for family in FAMILIES for case in family.BENCHMARKS]
