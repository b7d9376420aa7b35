"""Every fuzz target on its seeds and on blind mutations of them, and what fuzzing has found."""

import random
from pathlib import Path

import pytest

from shufflefl_mq.config.run_file import UserSettings
from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.invitation import BrokerCredentials
from shufflefl_mq.storage.text_files import read_text
from tests.fuzz.decoders import TARGETS, open_target

MUTATIONS = 400


def mutate(seed, others, rng):
    data = bytearray(seed)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(1, len(data) + 1)
        other = rng.choice(others)
        replacement = rng.choice([b"", rng.randbytes(1), b"\xff", other[rng.randrange(len(other)) :][:20]])
        data[start : start + rng.choice([len(replacement), len(replacement), 0, 8])] = replacement
    return bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_their_mutations_are_at_worst_rejected(name):
    rng = random.Random(0)
    with open_target(name) as (decode, seeds):
        assert [seed for seed in seeds if not decode(seed)] == []
        outcomes = {decode(mutate(rng.choice(seeds), seeds, rng)) for _ in range(MUTATIONS)}
    assert outcomes == {True, False}


def parse_settings(tmp_path, text, flags=None):
    (path := tmp_path / "run.toml").write_text(text)
    return UserSettings(path, flags).resolve_settings()


def test_a_deep_key_cannot_hide_on_a_line_that_looks_like_a_comment(tmp_path):
    with pytest.raises(UserError, match="cannot nest"):
        parse_settings(tmp_path, 'x = {text = """\n#""", ' + "a." * 1000 + "a = 1}")
    assert parse_settings(tmp_path, "# " + "." * 1000 + "\nrounds = 3").rounds == 3


def test_tables_cannot_nest_deeply_across_lines(tmp_path):
    level = '{text = """\n""", ' + "a." * 90 + "a = "
    with pytest.raises(UserError, match="too deeply"):
        parse_settings(tmp_path, "x = " + level * 20 + "1" + "}" * 20)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[privacy.clip]\nvalue = 5", "privacy.clip: must be a number"),
        ("privacy = 3", "privacy: must be a table"),
        ('broker.urls = "amqps://localhost/"', "broker.urls: must be a list"),
    ],
)
def test_a_value_of_the_wrong_shape_is_not_hidden_by_a_default_or_a_flag(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_settings(tmp_path, text, {"privacy": {"delta": 1e-6}})


def test_a_path_with_a_null_character_is_a_user_error():
    with pytest.raises(UserError, match="no file can have that name"):
        read_text(Path("ca\0.pem"), 100)


def parse_credentials(url):
    return BrokerCredentials.parse({"urls": [url], "login": {"user": "user", "password": "password"}}, "test")


@pytest.mark.parametrize(
    "host", ["[::1]x", "x[::1]", "[v1.x]", "a\\b", "a b", "a..b", "é..x", "a" * 64, "127.0.\n0.1", "a/\0", ""]
)
def test_an_address_that_the_transport_could_not_read_is_rejected(host):
    with pytest.raises(UserError, match="must look like amqps://HOST"):
        parse_credentials(f"amqps://{host}/")


@pytest.mark.parametrize("host", ["[::1]:5671", "localhost", "MQ-1.example.org.", "mq_1:5671/%2F"])
def test_ordinary_addresses_are_accepted(host):
    assert parse_credentials(f"amqps://{host}").urls == (f"amqps://{host}",)


@pytest.mark.parametrize("text", ['rounds = "40"', 'privacy.delta = "1e-5"', 'privacy.epsilon = [2, "4"]'])
def test_a_number_in_quotes_is_rejected_for_its_quotes(tmp_path, text):
    with pytest.raises(UserError, match="without quotes"):
        parse_settings(tmp_path, text)


def test_a_limit_below_one_mebibyte_is_not_shown_as_zero(tmp_path):
    (path := tmp_path / "ca.pem").write_bytes(bytes(1 << 20))
    with pytest.raises(UserError, match=r"limit of 0\.5 MiB"):
        read_text(path, 1 << 19)
