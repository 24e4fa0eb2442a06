"""Folders of tiny models, each written once a session. Tests must not change them."""

import functools

import pytest
import tiny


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
