"""Every relative link, anchor and repository path in the README, the changelog and docs/ exists."""

import re
import unittest

from support import ROOT, scratch

FENCED = re.compile(r"^ *```.*?^ *```", re.M | re.S)
CODE = re.compile(r"`[^`\n]+`")
LINK = re.compile(r'\]\(([^)\s]+)\)|^\[[^]]+\]: +(\S+)|(?:src|href)="([^"]+)"', re.M)
SOURCE_NAME = re.compile(r"(?!llama[.-]|ggml[.-])\w[\w*-]*\.(c|h|cu|cuh|py|cmake|ini)")


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for heading in re.findall(r"^#+ +(.*)", FENCED.sub("", page.read_text()), re.M):
        anchor = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.strip().lower()).replace(" ", "-")
        found.append(anchor)
    return {f"{anchor}-{n}" if n else anchor for anchor in found for n in range(found.count(anchor))}


def broken_links(page):
    prose = CODE.sub("", FENCED.sub("", page.read_text()))
    for link in map("".join, LINK.findall(prose)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if re.match(r"\w+:", link):
            continue
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


def missing_paths(page, root):
    """A word of code is a path if it starts with a folder of the repository, or is a source file's name."""
    folders = [
        path for path in root.iterdir() if path.is_dir() and not re.match(r"build|\.(?!ci$)", path.name)
    ]
    text = page.read_text()
    code = " ".join(FENCED.findall(text) + CODE.findall(FENCED.sub("", text)))
    for word in dict.fromkeys(word.rstrip(".") for word in re.findall(r"[\w./*$~-]+", code)):
        if any(word.startswith(f"{folder.name}/") for folder in folders):
            if not any(root.glob(word)):
                yield word
        elif SOURCE_NAME.fullmatch(word) and not any(any(folder.rglob(word)) for folder in folders):
            yield word


def faults(root):
    pages = [root / "README.md", root / "CHANGELOG.md", *sorted(root.glob("docs/**/*.md"))]
    return [
        f"{page.relative_to(root)}: {name}"
        for page in pages
        for name in (*broken_links(page), *missing_paths(page, root))
    ]


class Links(unittest.TestCase):
    def test_they_all_exist(self):
        if found := faults(ROOT):
            self.fail("\n".join(["these do not exist:", *found]))

    def test_a_stale_one_of_each_kind_is_caught(self):
        root = scratch(self)
        (root / "docs").mkdir()
        (root / "CHANGELOG.md").write_text("[a](docs/page.md#the-runs-flags) `docs/*.md` `llama.h`")
        (root / "README.md").write_text("[a](gone.md) `docs/gone --flag` `gone.c`\n```\ndocs/fenced.\n```\n")
        (root / "docs/page.md").write_text("# The `run`'s flags\n[a](../README.md#gone) [b](https://gone)")
        stale = [f"README.md: {name}" for name in ("gone.md", "docs/fenced", "docs/gone", "gone.c")]
        self.assertEqual(faults(root), [*stale, "docs/page.md: ../README.md#gone"])
