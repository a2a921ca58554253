"""The keys of every stored record. Users' files hold these names, so a key is never renamed or removed.

To rename a field, keep its key and name the field beside it: `key="field"`. To add a key, give in `added`
the value that older files imply, and raise the version of each format in `formats.py` that holds the record.
"""

import math
from typing import Any


class Schema:
    """`fields` gives the field of the class for each stored key."""

    def __init__(self, keys: str = "", *, added: dict[str, Any] | None = None, **renamed: str) -> None:
        self.added = added or {}
        self.fields = {key: key for key in [*keys.split(), *self.added]} | renamed


def _absent(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split())


_LATER = _absent("_source _distance _position_novelty") | {"_axes": 1}
_PREDICTION = "mean variance epistemic _novelty _conformal _constant"
_WEIGHTS: dict[str, Any] = {"propagated": "raw_weight", "joint": "distance_weight"}
SCHEMAS = {
    # The calibration, which all methods share. A noise law is stored with one more key, "law", its name.
    "calibration": Schema(
        "constant baseline familiarity noise conformal",
        added=_absent("bounds copula covariance offsets class_scores examples widening missing class_offsets")
        | _absent("acceptance alarm drift"),
        **_WEIGHTS,
    ),
    "layout": Schema("ndim channel_shape positional", task="task_name", added={"link": None}),
    "familiarity": Schema("ranked lengthscale edge reach"),
    "conformal": Schema("scores fewest", added={"debts": None, "pace": 0.0}),
    "acceptance": Schema("cuts planned rows wrong"),
    "alarm": Schema("waiting edges counts wealth tested"),
    "drift": Schema("shift scale caution centre size need noise debt pace"),
    "gaussian": Schema(),
    "gaussian mixture": Schema("weights means scales"),
    "learned noise": Schema("ranks log_slopes trend bias step_sizes network"),
    "rank scale": Schema("starts paces rises lowest"),
    "law network": Schema("ranks features channels outputs constant"),
    "bounds": Schema("low high inferred", added=_absent("floor ceiling") | {"whole": False}),
    "missing": Schema("given low high"),
    "copula": Schema("shape loadings largest conformal"),
    "widening": Schema("time_input last span growth backtest limits entity_inputs new_entity"),
    "covariance": Schema("scale constant centre pattern entity_share edge updates"),
    "updates": Schema("mean directions strengths rows"),
    "class scores": Schema("scores counts"),
    "prediction": Schema(_PREDICTION, added=_LATER),
    "regression prediction": Schema(
        f"{_PREDICTION} _noise _positional",
        added=_LATER
        | _absent(
            "_slopes _shift _bias _bounds _copula _factors _covariance _common _entities _step _missing"
        ),
    ),
    "class prediction": Schema(
        f"{_PREDICTION} _temperature _class_axis",
        added=_LATER | _absent("_link _offsets _class_scores _acceptance"),
    ),
    # GAPA. The search's parameters are `log_weights`, and `sites.N.` with `factor`, `stretch`, `log_signal`.
    "gapa": Schema("posterior", head="calibration"),
    "search": Schema("free parameters best misses", head="calibration"),
    "posterior": Schema("plan gps stored", added=_absent("extent hashes features known")),
    "known rows": Schema("tables output_mean output_variance"),
    "plan": Schema(
        "sites joint_site joint_sequence output layout",
        added={"call": None, "output_size": 1.0, "unsaved": None, "by_position": False, "probes": None},
    ),
    "call": Schema(
        "module inputs_from targets_from units needs",
        added={"shift": False, "plain": False, "link": None, "weighted": False},
    ),
    "link": Schema("steps operands arguments"),
    "site": Schema(
        "module function call calls ndim batch_axis interleaved neuron_axis neurons overwritten",
        added={"rows": "example", "operand": 0},
    ),
    "neuron gps": Schema("inducing lengthscale signal noise factor", added={"kernel": "rbf"}),
    "stored vectors": Schema(
        "embedding centre vectors spread",
        added={"metric": None, "planes": None, "width": 0.0, "discrete": False},
    ),
    "features": Schema("sites neurons waves whitener"),
    "embedding": Schema("origin basis gains angular"),
    # The NNGP.
    "nngp": Schema("settings scalers inputs solution calibration", added=_absent("hashes extent inducing")),
    "inducing": Schema("basis explained rows"),
    "settings": Schema("depth activation weight_variance bias_variance ntk table fingerprint kernel options"),
    "convolutions": Schema("image_shape kernel_size stride padding pool_size pooling"),
    "scalers": Schema(
        "by_row input_mean input_scale target_mean target_scale target_shape classes",
        added=_absent("input_weights"),
    ),
    "solution": Schema("weights noise_variance added_noise log_marginal_likelihood"),
    # Laplace. The estimator is laplace-torch's own state dict.
    "laplace": Schema(
        "layout units method points estimator",
        head="calibration",
        added=_absent("weights call output hashes landmarks"),
    ),
    "units": Schema("input_mean input_scale noise"),
    # A table.
    "trained table": Schema("learnt options calibrated_on"),
    "table": Schema("encoding split origin", added=_absent("structure")),
    "encoding": Schema(
        "inputs targets dropped missing separator decimal day_first", added={"missing_by_value": False}
    ),
    "column": Schema(
        "name kind unit since centre low high had_missing periods levels spellings",
        added={"exact": False, "written_unit": "", "markers": [], "centred": False}
        | {"least": -math.inf, "most": math.inf, "margins": [0.0, 0.0], "first_year": 1969, "zone": None},
    ),
    "split": Schema("rows val test seed", added=_absent("parts")),
    "structure": Schema("group time copies"),
    # Where all possible rows are alike in frequency, the chance is at most 1 / e.
    "origin": Schema("digest witnesses", added={"chance": 0.37}),
}
# Files that name no law hold this one.
FIRST_LAW = "learned"
