import pytest

from agent_lab_sidecar.common.errors import InvalidInputError
from agent_lab_sidecar.dsh.bundle import read_contract
from agent_lab_sidecar.experiments.config import read_config


def test_config_has_defaults():
    config = read_config(read_contract()["config"])
    assert (config.max_depth, config.max_tokens, config.allowed_presets) == (3, None, ("standard", "ptc", "minimal"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"listToolName": ""}, "listToolName"),
        ({"runToolName": "two words"}, "runToolName"),
        ({"compareToolName": "agent_experiment_run"}, "must differ"),
        ({"allowedPresets": []}, "allowedPresets"),
        ({"allowedPresets": ["ptc", " "]}, "allowedPresets"),
        ({"allowedPresets": ["ptc", "ptc"]}, "contains ptc more than once"),
        ({"maxDepth": -1}, "maxDepth"),
        ({"maxDepth": 1.5}, "maxDepth"),
        ({"maxTokens": 0}, "maxTokens"),
        ({"maxTokens": "many"}, "maxTokens"),
        ({"maxDepht": 2}, "Unknown key maxDepht"),
    ],
)
def test_config_error_names_the_invalid_key(overrides, message):
    with pytest.raises(InvalidInputError, match=message):
        read_config(read_contract()["config"] | overrides)
