"""MkDocs hooks that make a site of pages which are written to be read in the repository."""

import html
import posixpath
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
# The pages that lie outside docs/, with their places in the site.
OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "results/README.md": "studies.md"}
MODULES = ["", "replay", "data", "models", "training", "integrations", "linear", "metrics"]
EXAMPLES = {f"docs/examples/{file.name}": file for file in sorted(ROOT.glob("docs/examples/*.*"))}


def on_files(files, config):
    pages = {place: (ROOT / source).read_text("utf-8") for source, place in OUTSIDE.items()}
    for module in MODULES:
        name = f"cl_replay.{module}".rstrip(".")
        pages[f"api/{module or name}.md"] = f"# {name}\n\n::: {name}\n"
    # Users are given a stage, and never import its class.
    pages["api/cl_replay.md"] += "\n::: cl_replay.replay.loop.stage.Stage\n    options: {show_root_heading: true}\n"
    for source, file in EXAMPLES.items():
        pages[_place_of(source)] = f"# {file.name}\n\n```{file.suffix[1:]}\n{file.read_text('utf-8')}```\n"
    for place, text in pages.items():
        files.append(File.generated(config, place, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    """Turns links between files of the repository into links between pages of the site."""
    place = page.file.src_uri
    source = next((source for source, own in OUTSIDE.items() if own == place), f"docs/{place}")

    def moved(link):
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[1]))
        return f"]({posixpath.relpath(_place_of(target), posixpath.dirname(place) or '.')}"

    return re.sub(r"\]\(([\w./-]+\.(?:md|png|svg|py|yaml))(?=[#)])", moved, markdown)


def on_page_content(content, **_):
    """Formulas become MathML, which a browser draws with no script."""

    def as_mathml(formula):
        tag, latex = formula[1], html.unescape(formula[2])
        return f'<{tag} class="arithmatex">{convert(latex, display="block" if tag == "div" else "inline")}</{tag}>'

    return re.sub(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', as_mathml, content, flags=re.S)


def _place_of(source):
    place = OUTSIDE.get(source, source.removeprefix("docs/"))
    return f"{place}.md" if source in EXAMPLES else place
