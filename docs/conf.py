"""Sphinx's settings. The notebooks are shown with the outputs that they were committed with."""

import shutil
from importlib.metadata import version as installed
from pathlib import Path

# Sphinx reads only this folder, and Windows does not check out symbolic links.
COPIES = Path(__file__).parent / "notebooks"
shutil.rmtree(COPIES, ignore_errors=True)
shutil.copytree(Path(__file__).parents[1] / "notebooks", COPIES)

project, release = "ppl_models", installed("ppl-models")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
nb_execution_mode = "off"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
# Keeps the underscore that ends a name such as n_iter_, which would otherwise be read as a link.
strip_signature_backslash = True
html_theme_options = {"page_width": "1200px", "body_max_width": "auto"}
html_show_copyright = False
