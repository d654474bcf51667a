"""benchmarks/form_costs.py reaches into Step, so a change there could break it unseen."""

import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "form_costs.py"


def test_the_script_times_both_forms_and_fits_their_constants(device):
    script = runpy.run_path(str(SCRIPT))
    script["GRIDS"][device.type] = [(2, (4, 40), (0, 100))]
    points = script["measure"](device, repeats=1)
    assert [point.kv_len for point in points] == [4, 40, 104, 140]
    for form, names in script["CONSTANTS"].items():
        constants = script["fit"](points, form, tile=16)
        assert constants.keys() <= set(names)
        assert max(constants.values()) > 0
