import pytest

from cfg_policy import CfgPolicyError, PolicySettings
from cfg_policy.spec import Selector


@pytest.mark.parametrize(
    ("text", "key", "columns"),
    [
        ("state", "state", [0, 1, 2, 3, 4]),
        ("state[:2]", "state", [0, 1]),
        ("arm/q[-1]", "arm/q", [4]),
        ("[4, 0:2]", "", [4, 0, 1]),
        ("a.b[::2]", "a.b", [0, 2, 4]),
    ],
)
def test_selectors(text, key, columns):
    selector = Selector.parse(text)
    assert (selector.key, selector.columns(5)) == (key, columns)


@pytest.mark.parametrize("text", ["s[5]", "s[:6]", "s[3:3]", "s[-6]", "s[]", "s[x]", "s[::0]"])
def test_columns_that_are_not_there_are_refused(text):
    with pytest.raises(CfgPolicyError, match="columns"):
        Selector.parse(text).columns(5)


@pytest.mark.parametrize(
    "settings",
    [
        {"rotations": {"action": None}},
        {"kinds": {"state": "picture"}},
        {"objective": None},
        {"objective": {}},
        {"action_kind": ""},
    ],
)
def test_a_value_that_is_no_choice_is_refused(settings):
    with pytest.raises(CfgPolicyError, match="is not one of"):
        PolicySettings(**settings)
