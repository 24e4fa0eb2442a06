"""The command-line options, and fixtures. The model folders are shared, so tests must not change them."""

import contextlib
import functools
import os
import re

import devices
import launches
import multi_rank
import pytest
import selection
import tiny
import torch
from tests import cuda_runtime


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_no_timed_output(tmp_path_factory):
    """Tests leave the user's cache alone, and what they print does not depend on the machine's speed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("burnish.logs.progress.QUIET_SECONDS", 3600.0)
        yield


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
    """`launch(3)` is three rank processes, which all tests reuse."""
    with contextlib.ExitStack() as held:
        yield functools.cache(lambda size: held.enter_context(launches.Launch(size)))


@pytest.fixture(scope="session")
def cuda():
    """`cuda.run(function, *arguments)` runs it on the stand-in CUDA runtime."""
    if not cuda_runtime.is_built():
        pytest.skip(cuda_runtime.NOT_BUILT)
    with cuda_runtime.Server() as server:
        yield server


@pytest.fixture(scope="session")
def deep_folder(tmp_path_factory):
    """Like `model_folder`, with enough layers for any pipeline. With `scores`, it has a classifier."""
    return functools.cache(
        lambda family, scores=False: multi_rank.save_model(
            tmp_path_factory.mktemp(family), family, scores=scores
        )
    )


def pytest_addoption(parser, pluginmanager):
    pluginmanager.register(selection, "selection")
    parser.addoption(
        "--device", choices=("cpu", "cuda"), default="cpu", help="Where the tests marked every_device run."
    )
    parser.addoption(
        "--skip-missing-packages",
        action="store_true",
        help="Skip, and do not fail, a test that imports a package that is not installed.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "every_device: the test runs on the device that --device names")
    os.environ[devices.VARIABLE] = config.getoption("--device")
    if devices.use_cpu():
        # Otherwise a test that does not set use_cpu would take a GPU on a machine that has one.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--device is cuda, but torch finds no CUDA device.")


def pytest_collection_modifyitems(items):
    if not devices.use_cpu():
        for item in items:
            if not item.get_closest_marker("every_device"):
                item.add_marker(pytest.mark.skip(reason="CPU only: it is not marked every_device"))


def _skip_if_package_is_missing(report, config):
    """Burnish's own modules are never excused."""
    if report.failed and config.getoption("--skip-missing-packages"):
        missing = re.search(r"ModuleNotFoundError: No module named '(?!burnish)(\w+)'", report.longreprtext)
        if missing:
            reason = f"Skipped: it needs the package {missing[1]}"
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_package_is_missing((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_package_is_missing((yield), item.config)
