"""Existing programs under their own argument names and result fields. Each result's ``fit`` is
ours.
"""

from ppl_models.ports.covariate_hmm import fit_covariate_sequence_hmm
from ppl_models.ports.mlstm import run_mlstm_vi
from ppl_models.ports.viterbi_path import viterbi

__all__ = ["fit_covariate_sequence_hmm", "run_mlstm_vi", "viterbi"]
