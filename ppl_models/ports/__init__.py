"""Other packages' functions, with their argument names and result fields.

Each result keeps the library's own fit as ``fit``.
"""

from ppl_models.ports.covariate_hmm import fit_covariate_sequence_hmm
from ppl_models.ports.deep_gmm import deepgmm
from ppl_models.ports.mlstm import run_mlstm_vi
from ppl_models.ports.teradata_hmm import hmm_unsupervised
from ppl_models.ports.viterbi_path import viterbi

__all__ = ["deepgmm", "fit_covariate_sequence_hmm", "hmm_unsupervised", "run_mlstm_vi", "viterbi"]
