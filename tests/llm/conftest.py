import functools

import pytest

import smalti
from small_models import random_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a family's model, and the folder that holds it."""

    @functools.cache
    def save(family):
        model, folder = random_model(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return model, folder

    return save


@pytest.fixture(scope="session")
def llama(saved):
    return smalti.llm.load(saved("llama")[1], device="cpu", chunk_tokens=100)
