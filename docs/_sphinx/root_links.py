"""Points links to the repository's CONTRIBUTING.md and CHANGELOG.md at their pages in the site."""

import re

FROM_DOCS = re.compile(r"\]\((?:\.\./)*(CONTRIBUTING|CHANGELOG)\.md")


def redirect(text):
    return FROM_DOCS.sub(lambda link: f"](/project/{link[1].lower()}.md", text)


def read(app, name, source):
    if name in ("project/contributing", "project/changelog"):
        path = app.srcdir.parent / f"{name.removeprefix('project/').upper()}.md"
        text = path.read_text(encoding="utf-8").replace("](README.md", "](docs/index.md")
        # Their other links start at the repository's root.
        source[0] = re.sub(r"\]\((?![/#]|\w+:)", "](../../", redirect(text))
        source[0] = source[0].replace("](../../docs/", "](/")
    else:
        source[0] = redirect(source[0])


def setup(app):
    app.connect("source-read", read)
