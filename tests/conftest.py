import pytest

from tests.models import SMOL


@pytest.fixture(scope="session")
def tokenizer():
    from kvferry.models.model import find_model
    from kvferry.models.settings import ModelSettings
    from kvferry.tokenizer.tokenizer import Tokenizer

    return Tokenizer(find_model(SMOL), ModelSettings(SMOL))
