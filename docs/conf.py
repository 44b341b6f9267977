"""Sphinx's settings for `make docs`. The source folder is the project's root."""

import re
import shutil
from pathlib import Path

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import nanproof
from nanproof_conformance._reports import support

project, release = "nanproof", nanproof.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
napoleon_use_rtype = False

html_theme, html_title = "furo", f"nanproof {release}"
html_show_copyright = False
html_math_renderer = "mathml"

_GENERATED = {"functions": support.functions, "modes": support.modes}


def _complete(app, name, source):
    """Add what only the site has: the suite's tables, and the README's list of pages as a menu."""
    source[0] = re.sub(r"<!-- table: (\w+) -->", lambda found: _GENERATED[found[1]](), source[0])
    if name == root_doc:
        pages = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", source[0], re.MULTILINE)
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *pages, "CHANGELOG", "```"])


def _as_mathml(writer, node):
    """A browser draws MathML with no script, and so with no network."""
    is_block = isinstance(node, nodes.math_block)
    mathml = tex2mathml(node.astext(), as_block=is_block)
    writer.body.append(f"<p>{mathml}</p>" if is_block else mathml)
    raise nodes.SkipNode


def _is_field_alias(app, what, name, member, skip, options):
    """A named tuple's class describes its fields."""
    return (member.__doc__ or "").startswith("Alias for field") or None


def _add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", _complete)
    app.connect("autodoc-skip-member", _is_field_alias)
    app.connect("build-finished", _add_index)
    app.add_html_math_renderer("mathml", (_as_mathml, None), (_as_mathml, None))
