import os
import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent_lab_sidecar.common.globs import (
    GlobSet,
    compile_ignore_rules,
    compile_literal_paths,
    compile_workspace_globs,
    matches_wildcard,
)
from tests.support.directories import posix_only, run_git, write_files

pytestmark = pytest.mark.filterwarnings("error")

NESTED_PATHS = [
    directory + name for directory in ("", "a/", "a/a/", "a/b/", "b/", "b/a/b/") for name in ("c", "c.x", "ab", "#c")
]
SEGMENTS = ["a", "b", "c", "*", "**", "***", "*.x", "?", "a*", "[ab]", "[!a]", "[^b]", "[[:alpha:]]"]
IGNORE_LINES = st.builds(
    lambda prefix, segments, suffix: prefix + "/".join(segments) + suffix,
    st.sampled_from(["", "", "!", "/", "!/", "#"]),
    st.lists(st.sampled_from([*SEGMENTS, "\\#c", "[/a]", "", "[a"]), min_size=1, max_size=3),
    st.sampled_from(["", "", "/", "  ", "\r"]),
)
WORKSPACE_GLOBS = st.lists(st.sampled_from([*SEGMENTS, "#c", "!a"]), min_size=1, max_size=3).map("/".join)
POSIX_CLASSES = [
    "alnum",
    "alpha",
    "blank",
    "cntrl",
    "digit",
    "graph",
    "lower",
    "print",
    "punct",
    "space",
    "upper",
    "xdigit",
]
# Each file has its own directory, so that names that differ only in case can coexist.
ASCII_PATHS = [f"{code:02x}/x{chr(code)}" for code in range(1, 128) if chr(code) != "/"]
MALFORMED_GLOBS = [
    "[",
    "[]",
    "[!]",
    "[z-a]",
    "[[:nope:]]",
    "[[:alpha:]",
    "[[a]",
    "[a--b]",
    "[a&&~~||b]",
    "a\\",
    "!x",
    "#x",
    "a\nb",
    "\ud83d",
]


def create_repository(directory, paths):
    run_git(write_files(directory, dict.fromkeys(paths, "")), "init", "-q")
    return directory


def list_ignored_by_git(repository, text):
    (repository / ".git/rules").write_bytes(text)
    command = ["git", "-c", "core.ignorecase=false", "ls-files", "-z", "--others", "--ignored", "-X", ".git/rules"]
    return set(os.fsdecode(subprocess.check_output(command, cwd=repository)).split("\0")[:-1])


def assert_agrees_with_git(repository, paths, lines, byte_order_mark=""):
    text = (byte_order_mark + "\n".join(lines) + "\n").encode()
    expected = list_ignored_by_git(repository, text)
    globs = GlobSet().extend(text)
    for equivalent in (globs, GlobSet().extend(globs.to_bytes()), compile_ignore_rules(lines)):
        assert set(filter(equivalent.matches_path, paths)) == expected, lines
    return expected


@pytest.fixture(scope="module")
def nested_repository(tmp_path_factory):
    return create_repository(tmp_path_factory.mktemp("nested"), NESTED_PATHS)


@pytest.fixture(scope="module")
def ascii_repository(tmp_path_factory):
    return create_repository(tmp_path_factory.mktemp("ascii"), ASCII_PATHS)


@settings(max_examples=150)
@given(st.sampled_from(["", "\ufeff"]), st.lists(IGNORE_LINES, min_size=1, max_size=5))
def test_ignore_rules_agree_with_git(nested_repository, byte_order_mark, lines):
    assert_agrees_with_git(nested_repository, NESTED_PATHS, lines, byte_order_mark)


@settings(max_examples=150)
@given(st.lists(WORKSPACE_GLOBS, min_size=1, max_size=3))
def test_workspace_globs_agree_with_anchored_git_rules(nested_repository, globs):
    expected = list_ignored_by_git(nested_repository, "".join(f"/{glob}\n" for glob in globs).encode())
    assert set(filter(compile_workspace_globs(globs).matches_path, NESTED_PATHS)) == expected


@posix_only
@pytest.mark.parametrize("name", POSIX_CLASSES)
def test_posix_class_agrees_with_git(ascii_repository, name):
    for pattern in (f"x[[:{name}:]]", f"x[![:{name}:]]", f"x[a[:{name}:]-z]"):
        expected = assert_agrees_with_git(ascii_repository, ASCII_PATHS, [pattern])
        assert expected
        assert set(filter(compile_workspace_globs([f"*/{pattern}"]).matches_path, ASCII_PATHS)) == expected


@posix_only
@pytest.mark.parametrize("seed", range(3))
def test_bracket_expressions_and_escapes_agree_with_git(ascii_repository, seed):
    rng = random.Random(seed)
    tokens = [*"[]]--!^\\:&~|az09* \r/", "[:digit:]", "[:nope:]", "[:", ":]"]
    matching_count = 0
    for _ in range(120):
        body = "".join(rng.choices(tokens, k=rng.randint(1, 5)))
        pattern = rng.choice(["x[{}]", "x[{}]", "*/x[{}]", "x{}"]).format(body)
        # Older versions of git take `**` after a literal prefix for a whole segment.
        if not pattern.startswith("x**"):
            matching_count += bool(assert_agrees_with_git(ascii_repository, ASCII_PATHS, [pattern]))
    assert matching_count > 30


@posix_only
@pytest.mark.parametrize("line", ["x\r\r", "x\\ ", "x\\  ", "x\\\\ ", "x\\", "*\\/xa", "x[z-a]"])
def test_line_ending_and_escape_edge_cases_agree_with_git(ascii_repository, line):
    assert_agrees_with_git(ascii_repository, ASCII_PATHS, [line])


def test_directory_only_rule_matches_a_directory_and_its_contents():
    globs = compile_ignore_rules(["build/"])
    assert globs.matches_path("a/build", is_directory=True)
    assert globs.matches_path("a/build/out")
    assert not globs.matches_path("a/build")


@pytest.mark.parametrize(
    ("glob", "matching_path", "other_path"),
    [
        ("calc.py", "calc.py", "src/calc.py"),
        (" ./docs/ ", "docs/a/b.md", "docs2/b.md"),
        ("src\\**\\*.py", "src/a.py", "src/a.pyc"),
        ("docs\\", "docs/a", "a"),
        ("[id].test.ts", "[id].test.ts", "id.test.ts"),
        ("[id].test.ts", "i.test.ts", "x.test.ts"),
        ("app/[id]/*.ts", "app/[id]/page.ts", "app/[id]/page.js"),
        ("**/[id].ts", "a/b/[id].ts", "a/b/id.ts"),
        ("a[b/*", "a[b/c", "ab/c"),
        ("[[:nope:]]", "[[:nope:]]", "n]"),
        ("!x", "!x", "x"),
        ("#x", "#x", "x"),
        ("a\nb", "a\nb", "b"),
        ("a*", "a\nb", "b\na"),
        ("a", "a", "a\n"),
        ("?.md", "文.md", "文件.md"),
    ],
)
def test_workspace_glob_syntax(glob, matching_path, other_path):
    globs = compile_workspace_globs([glob])
    assert (globs.matches_path(matching_path), globs.matches_path(other_path)) == (True, False)


@pytest.mark.parametrize(
    ("glob", "expected"),
    [(".", True), ("**", True), ("a/..", True), ("", False), (" ", False), ("/a", False), ("../*", False)],
)
def test_root_matches_everything_and_blank_or_outside_globs_match_nothing(glob, expected):
    assert compile_workspace_globs([glob]).matches_path("a/b") == expected


def test_literal_paths_have_no_special_characters():
    paths = ["**/[a]", "?\\", " b ", "c", "a", "x/a", "x\\", "b"]
    assert list(filter(compile_literal_paths(paths[:4]).matches_path, paths)) == paths[:4]


@pytest.mark.parametrize("glob", MALFORMED_GLOBS, ids=ascii)
def test_malformed_glob_raises_no_error_or_warning(glob):
    assert not compile_ignore_rules([glob, f"{glob}/x"]).matches_path("other/x")
    assert not compile_workspace_globs([glob, f"{glob}/x"]).matches_path("other/x")
    assert not matches_wildcard("other", glob)
    assert matches_wildcard(glob, glob)


@settings(max_examples=300)
@given(st.text("[]!^-\\:*?&~|#.a/ \n", max_size=12))
def test_any_glob_compiles_and_a_workspace_path_matches_itself(glob):
    compile_ignore_rules([glob]).matches_path("a/a")
    matches_wildcard("a", glob)
    name = "name" + glob.replace("/", "").replace("\\", "") + "a"
    assert compile_workspace_globs([f"{name}/{name}"]).matches_path(f"{name}/{name}")


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "glob",
    [
        "*" * 5000 + "b",
        "*a" * 2000 + "b",
        "*a" * 30 + "b",
        "**/a/" * 1000 + "b",
        "**/" * 2000 + "b",
        "[[:" * 2000,
        "[z-a",
    ],
    ids=[
        "stars",
        "2000 star groups",
        "30 star groups",
        "recursive segments",
        "repeated **",
        "open classes",
        "unclosed",
    ],
)
def test_pathological_glob_does_not_take_exponential_time(glob):
    path = "a/" * 60 + "a" * 200
    assert not GlobSet().extend(glob.encode()).matches_path(path)
    assert not compile_workspace_globs([glob]).matches_path(path)
    assert not matches_wildcard(path, glob)


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("mcp__docs__search", "mcp__*", True),
        ("group/task", "*task", True),
        ("a\\b", "a\\?", True),
        ("a\nb", "a?b", True),
        ("^", "[^a]", True),
        ("b", "[^a]", False),
        ("b", "[!a]", True),
        ("a[b", "a[*", True),
        ("[id]", "[id]", True),
        ("Bash", "bash", False),
        ("bash2", "bash", False),
    ],
)
def test_wildcard_has_the_syntax_of_fnmatchcase(name, pattern, expected):
    assert matches_wildcard(name, pattern) == expected
