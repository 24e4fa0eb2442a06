"""The quick tests cover every layer, and successive commits cover every case of a grid."""

import ast
import subprocess

import pytest
import selection

ROOT = selection.FOLDER.parents[1]


def functions_in(path):
    return {node.name for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)}


def test_every_layer_has_a_quick_test():
    engine = {f"src/{path.name}" for path in (ROOT / "src/burnish").iterdir() if path.is_dir()}
    package = ROOT / "python/burnish"
    modules = [path.relative_to(package) for path in package.rglob("[!_]*.py") if functions_in(path)]
    python = {f"burnish.{path.with_suffix('').parts[0]}" for path in modules}
    assert {layer for layers in selection.quick_tests().values() for layer in layers} == engine | python


def test_every_quick_test_exists():
    for test in selection.quick_tests():
        file, name = test.partition("[")[0].split("::")
        assert name in functions_in(selection.FOLDER / file)


@pytest.mark.parametrize("step", [1, 3, 12])
def test_consecutive_seeds_share_out_all_cases_at_an_even_cost(step):
    costs = {case: 10 if case % 12 == 0 else 1 for case in range(144)}
    shares = [selection.share(costs, step, seed, costs.get) for seed in range(1000, 1000 + step)]
    assert sorted(case for share in shares for case in share) == list(costs)
    assert len({sum(map(costs.get, share)) for share in shares}) == 1


def test_the_seed_follows_the_commit_or_else_the_tests(tmp_path, monkeypatch):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *words], cwd=tmp_path, check=True, capture_output=True)

    def record_seed():
        seeds.append(selection.seed_of_checkout(tmp_path))
        assert seeds[-1] == selection.seed_of_checkout(tmp_path)

    seeds = []
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    for text in ("one = 1", "two = 2"):
        (tmp_path / "test_it.py").write_text(text)
        record_seed()
    git("init")
    for message in ("one", "two"):
        git("commit", "--allow-empty", "--message", message)
        record_seed()
    assert len(set(seeds)) == 4
    monkeypatch.setenv("PATH", str(tmp_path))  # As if git were not installed.
    assert selection.seed_of_checkout(tmp_path) == seeds[1]
