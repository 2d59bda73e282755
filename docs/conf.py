"""Sphinx's settings. `make docs` runs it from the root, so that the README is a page too."""

from importlib.metadata import version as installed

project = html_title = "fn-parallel"
release = installed("fn-parallel")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*/*.md"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3
default_role = "code"  # a docstring's backticks
autodoc_member_order = "bysource"
