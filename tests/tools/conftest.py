import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "tools: runs a training tool in an environment that `make test-tools` builds")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave these tests out unless `-m` names their marker."""
    if "tools" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("tools")])
        items[:] = [item for item in items if not item.get_closest_marker("tools")]
