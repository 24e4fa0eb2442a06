"""Folders of tiny models, each written once a session. Tests must not change them."""

import contextlib
import functools

import launches
import pytest
import spread
import tiny
from tests import cuda_runtime


@pytest.fixture(params=list(tiny.FAMILIES))
def family(request):
    """Runs a test once for each model family."""
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """`model_folder("qwen2")` is the folder of `tiny.model("qwen2")` and its tokenizer."""

    @functools.cache
    def folder(family="llama", seed=0):
        return tiny.save(tiny.model(family, seed), tmp_path_factory.mktemp(family))

    return folder


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    """`classifier_folder("qwen2", num_labels=2)` is the folder of that `tiny.classifier`."""

    @functools.cache
    def folder(family="llama", num_labels=1):
        classifier = tiny.classifier(family, num_labels=num_labels)
        return tiny.save(classifier, tmp_path_factory.mktemp(f"{family}-classifier"))

    return folder


@pytest.fixture
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def launch():
    """`launch(3)` is three ranks, which serve test after test."""
    with contextlib.ExitStack() as held:
        yield functools.cache(lambda size: held.enter_context(launches.Launch(size)))


@pytest.fixture(scope="session")
def cuda():
    """`cuda.run(function, *arguments)` runs it on the stand-in CUDA runtime."""
    if not cuda_runtime.is_built():
        pytest.skip("the stand-in CUDA runtime is not built: `make test` builds it where it finds nvcc 13")
    with cuda_runtime.Server() as server:
        yield server


@pytest.fixture(scope="session")
def deep_folder(tmp_path_factory):
    """Like `model_folder`, with enough layers for any pipeline. With `scores` it is a classifier's."""
    return functools.cache(
        lambda family, scores=False: spread.save_model(tmp_path_factory.mktemp(family), family, scores=scores)
    )


def pytest_addoption(parser):
    parser.addoption(
        "--whole-grid", action="store_true", help="Run every case of the tests that take a share."
    )


@pytest.fixture
def share_of(request):
    """Gives all of some cases with --whole-grid, and else every `step`th from `first`."""
    is_whole = request.config.getoption("--whole-grid")
    return lambda cases, step, first=0: list(cases) if is_whole else list(cases)[first % step :: step]
