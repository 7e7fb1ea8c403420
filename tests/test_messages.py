"""The wording of sizes and lists, and what is logged."""

import logging

import pytest

from trainer_fsdp_fix import CheckpointError, messages


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (14_200_000_000, "14.2 GB"), (2.5e15, "2500.0 TB")],
)
def test_sizes(size, text):
    assert messages.readable_size(size) == text


def test_a_long_list_is_cut_short():
    assert messages.listing(range(3), limit=3) == "0, 1, 2"
    assert messages.listing(iter(range(5)), limit=3, separator="; ") == "0; 1; 2 and 2 more"


def test_only_a_close_name_is_suggested():
    assert messages.suggestion("async_sav", ["timeout", "async_save"]) == " Did you mean async_save?"
    assert messages.suggestion("colour", ["timeout", "async_save"]) == ""


@pytest.fixture
def logger(monkeypatch, caplog):
    """A logger whose level and handlers do not depend on how transformers has been set up."""
    logger = logging.Logger("test", logging.WARNING)
    logger.addHandler(caplog.handler)
    monkeypatch.setattr(messages, "logger", logger)
    return logger


def test_each_topic_is_warned_about_once(logger, monkeypatch, caplog):
    monkeypatch.setattr(messages, "_warned_about", set())
    for topic, text in [("disk", "100% full"), ("disk", "still full"), ("memory", "low")]:
        messages.warn_once(topic, text)
    assert caplog.messages == ["100% full", "low"]


@pytest.mark.parametrize(
    ("level", "shown", "appears"),
    [(logging.WARNING, True, True), (logging.WARNING, False, False), (logging.ERROR, True, False)],
)
def test_the_progress_bar_follows_the_log_level(logger, monkeypatch, capsys, level, shown, appears):
    monkeypatch.setattr(messages, "PROGRESS_DELAY", 0)
    logger.setLevel(level)
    with messages.progress("Loading", 10, shown=shown) as advance:
        advance(10)
    assert ("Loading: 100%" in capsys.readouterr().err) == appears


def test_a_terminal_gets_no_escape_from_a_log_or_an_error(caplog, monkeypatch):
    monkeypatch.setattr(messages.logger, "handlers", [caplog.handler])
    messages.logger.error("%s is 100%% kept", "modèle\x1b[2J")
    assert caplog.messages[0] == "modèle\\x1b[2J is 100% kept"
    assert str(CheckpointError("a\x1b]0;title\x07\nb")) == "a\\x1b]0;title\\x07\nb"
