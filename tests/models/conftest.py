import huggingface_hub
import pytest

from support.hubs import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """This process uses it too. The client reads its environment only once, when it is imported."""
    with running_hub(tmp_path / "cache") as hub:
        endpoint, constants = hub.env["HF_ENDPOINT"], huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        hub.go_offline = lambda offline=True: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        hub.go_offline(False)
        yield hub
