"""Sphinx's settings. The notebooks are shown with the outputs that they were committed with."""

from importlib.metadata import version as installed

project, release = "ppl_models", installed("ppl-models")
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
nb_execution_mode = "off"
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
html_theme_options = {"page_width": "1200px", "body_max_width": "auto"}
html_show_copyright = False
